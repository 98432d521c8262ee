"""One table of programs, and of what every adapter must make of each."""

from dataclasses import dataclass, field

from support.harness import STOPPED, swapped

LOOP = """\
import copy, math
seed(0)
X, labels = fw.rand([96, 4]) + 0.1, fw.arange(96) % 3
pass  # data
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))  # model
optimizer = adam(model, 0.01)  # optimizer
pass  # before
for step in range(12):  # loop
    x, y = X[step % 12 * 8 :][:8], labels[step % 12 * 8 :][:8]  # batch
    pass  # top
    loss = F.cross_entropy(model(x), y)  # forward
    loss.backward()  # backward
    optimizer.step()  # update
    clear(optimizer)  # clear
    pass  # after
pass  # end
print([value.tolist() for value in model.state_dict().values()], fw.rand([2]).tolist())
"""
# For programs that train several times.
TRIALS = """\
import copy
seed(0)
x = fw.randn([64, 4])
y = 10 * x.sum(1, keepdim=True)
def fresh():
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
def step(model, optimizer, inputs=x):
    clear(optimizer)
    loss = F.mse_loss(model(inputs), y)
    loss.backward()
    optimizer.step()
    return loss.item()
def train(rate, model=None, steps=12):
    model = model or fresh()
    optimizer = sgd(model, rate)
    return [step(model, optimizer) for _ in range(steps)][-1]
spoiled = x.clone()
spoiled[3, 1] = float("nan")
"""
# For what takes a loss curve.
CURVE = """\
import copy, math
seed(0)
X = fw.rand([1600, 2])
Y = X[:, :1] * X[:, 1:] + 0.01 * fw.randn([1600, 1])
pass  # data
model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))  # model
optimizer = adam(model, 0.03)  # optimizer
for step in range(100):  # loop
    x, y = X[step % 100 * 16 :][:16], Y[step % 100 * 16 :][:16]  # batch
    pass  # top
    loss = F.mse_loss(model(x), y)  # forward
    clear(optimizer)
    loss.backward()
    optimizer.step()
    pass  # after
print([value.tolist() for value in model.state_dict().values()], fw.rand([2]).tolist())
"""


def loop(**lines):
    return swapped(LOOP, **lines)


def curve(**lines):
    return swapped(CURVE, **lines)


class Found:
    """A finding: its rule, words of its text, part of its line, and any fields of the report."""

    def __init__(self, rule, *says, never=(), at="", verified=None, severity="error", **fields):
        self.says, self.never, self.at, self.verified = says, never, at, verified
        self.fields = {"rule": rule, "severity": severity, **fields}


def warning(rule, *says, **fields):
    return Found(rule, *says, severity="warning", **fields)


@dataclass
class Scenario:
    program: str
    findings: list[Found]
    on_fault: str | None = None  # Without one, it must print and exit as it does alone.
    options: tuple[str, ...] = ()
    status: int = 0
    twins: tuple[str, ...] = ()  # The fixed program and look-alikes: none may raise an alarm.
    like: str | None = None  # Alone, this program prints what the watched one does.
    prints: str | None = None
    tells: str = ""  # Words on stderr.
    deeds: list[tuple[str, int]] = field(default_factory=list)  # Interventions, with their steps.
    saves: list[str] | None = None  # The checkpoints that are left.
    clean_states: int | None = None
    # Two programs that print the same. The first runs in the watched one's folder, with the lines
    # that the finding prints in place of LOAD.
    resumes: tuple[str, str] | None = None


def one_line(name, faulty, found, *twins, status=0, **lines):
    """A fault in the line of this name. Each twin is another text for that line."""
    program, *others = (loop(**lines, **{name: text}) for text in (faulty, *twins))
    return Scenario(program, [found], status=status, twins=tuple(others))


A_ZERO = "X[26, 1] = 0"  # In the batch of step 3.
LOG = "loss = F.cross_entropy(model(fw.log(x)), y)"
ROOT_OF_ZERO = "loss = (model(x) * (step not in {})).square().sum().sqrt()"
NORMED = "model = nn.Sequential(nn.Linear(4, 8), BatchNorm(8), nn.Linear(8, 3))"
TABLE = "model = nn.Sequential(nn.Embedding({}, 4), nn.Linear(4, 3))"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), {})"
SCALED = {
    "before": "scaler = fixed_scaler(2.0**100)",
    "backward": "scaler.scale(loss).backward()",
    "update": "scaler.step(optimizer)\nscaler.update()",
}
NAN_AT = "loss = F.cross_entropy(model(x), y) * (1 - 2 * fw.full([], float(step in {}))).sqrt()"
VALIDATES = """\
scores = []
for sign in (1, -1, 1):
    with fw.no_grad():
        score = F.mse_loss((sign * model(X).abs()).sqrt(), fw.zeros([96, 3]))
    scores.append(score.item())
mean = sum(scores) / 3
"""
WARM_UP = "optimizer, schedule = scheduled(model, 0.1, lambda n: min((n + 1e-3) / 8, max(0, 24 - n) / 16))"
ROLLS_BACK = (
    TRIALS
    + """
model = fresh()
optimizer = adam(model, 1e-2)
for number in range(20):
    kept = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    loss = step(model, optimizer, spoiled if number in {} else x)
    if loss != loss and number < 15:
        load(model, kept[0])
        {}
print(loss)
"""
)
BOTH, RECOVERED = (
    "load(optimizer, kept[1])",
    "firstfault: recovered for now: the program put finite weights back",
)
FOLDS = (
    TRIALS
    + """
model = fresh()
start = copy.deepcopy(model.state_dict())
optimizer = adam(model, 1e-3)
for number in range(10):
    if number == 2:
        best = copy.deepcopy(model.state_dict())
    if not step(model, optimizer, spoiled if number == 4 else x) < 1e9:
        {}
load(model, {})
print(train(1e-3, model))
"""
)
BY_STEP = ("--checkpoint-dir", "saved", "--checkpoint-every")
DROPS_OUT = {
    "model": "model = nn.Sequential(nn.Linear(4, 8), BatchNorm(8), nn.Dropout(0.2), nn.Linear(8, 3))",
    "optimizer": "optimizer, schedule = scheduled(model, 0.1, lambda n: 0.9**n)",
}
RESTORE = "import firstfault\ndone = firstfault.restore({!r}, model=model, optimizer=optimizer, schedule=schedule)"


def by_epochs(first="0", **lines):
    epoch = "def epoch():\n  for x, y in loader_of(X, labels):"
    end = f"for _ in range({first}, 3):\n    epoch()\n    schedule.step()"
    return loop(**DROPS_OUT, **lines, loop=epoch, batch="pass", end=end)


PLACEHOLDER = "Y[803] = -9999.0"  # In the batch of step 50.
FROM_A_LOADER = {"loop": "for x, y in loader_of(X[:880], Y[:880]):", "batch": "pass"}
RATES = "set_rate(optimizer, 0.03 if step < 60 else 0.003 if step < 80 else {})"
DECAYS = {
    "optimizer": "optimizer, schedule = scheduled(model, 0.15, lambda n: 0.96**n)",
    "after": "schedule.step()",
}
RESUMES = """\
if step == 88:
    weights = copy.deepcopy(model.state_dict())
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    load(model, weights)
    optimizer, schedule = scheduled(model, 0.15, lambda n: 0.96 ** (n + {}))
"""
GAN = curve(
    data="judge = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))\ntheirs = adam(judge, 0.03)\n"
    "real, loss_of = fw.ones([16, 1]), F.binary_cross_entropy_with_logits",
    optimizer="optimizer = own_sgd(model, 2e-6)",
    top="clear(theirs)\n(loss_of(judge(y), real) + loss_of(judge(model(x).detach()), 1 - real)).backward()\ntheirs.step()",
    forward="loss = loss_of(judge(model(x)), real)",
)  # fmt: skip
Q_LEARNING = "with fw.no_grad():\n    y = y + 0.5 * model(x + 0.1) - 1000 * (step == 50)"


SCENARIOS = {
    # A NaN is traced to where it was made.
    "log of 0": one_line(
        "forward", "loss = -fw.log(F.sigmoid(model(x) * (1e4 if step == 5 else 1))).mean()",
        Found("nonfinite/forward", "`log` of 0", "went ahead", at="fw.log", step=5, op="log", verified=True),
        "loss = -fw.log(F.sigmoid(model(x) * (1e4 if step == 5 else 1)) + 1e-7).mean()",
    ),
    "spread of one": one_line(
        "forward", "loss = model(x[: 1 if step == 2 else 8])[:, :1].std()",
        Found("nonfinite/forward", "`std` of a single element", "float32[1, 1]", at=".std()", step=2),
        "loss = model(x[: 2 if step == 2 else 8])[:, :1].std()",
    ),
    "distance to itself": one_line(
        "forward", "loss = fw.sqrt(squares).mean()",
        Found("nonfinite/backward", "`sqrt` has no finite gradient at 0", "(squares + 1e-12)", at="fw.sqrt", step=0, verified=True),
        "loss = fw.sqrt(squares + 1e-9).mean()", "loss = fw.sqrt(squares.clip(min=1e-9)).mean()",
        top="z = model(x)\nsquares = ((z.unsqueeze(0) - z.unsqueeze(1)) ** 2).sum(-1)",
    ),
    "gradient normalised by hand": one_line(
        "update", "for p in model.parameters():\n    p.grad = p.grad / p.grad.norm()\noptimizer.step()",
        Found("nonfinite/backward", "divides by zero", at="p.grad.norm()", step=2),
        "for p in model.parameters():\n    p.grad = p.grad / (p.grad.norm() + 1e-9)\noptimizer.step()",
        backward="(loss * (step != 2)).backward()",
    ),
    "NaN in the data": one_line(
        "data", "X = X.numpy()\nX[26, 1] = math.nan\nX = fw.as_tensor(X)",
        Found("nonfinite/input", "holds NaN", "position 2", step=3),
        "X[26, 1] = math.nan\nX = X.nan_to_num()",
    ),
    "NaN in a loaded weight": one_line(
        "before", "saved = copy.deepcopy(model.state_dict())\nsaved['2.weight'] = saved['2.weight'].detach() * math.nan\nload(model, saved)",
        Found("nonfinite/parameter", "2.weight` holds NaN", "checkpoint", at="_state_dict(state)", step=0),
        "load(model, copy.deepcopy(model.state_dict()))",
    ),
    "skipped batch spoils the statistics": one_line(
        "model", NORMED, Found("nonfinite/buffer", "mean", "running statistics"),
        NORMED.replace("BatchNorm", "nn.LayerNorm"),
        data=A_ZERO, forward=LOG + "\nif not fw.isfinite(loss):\n    continue",
    ),
    "an infinite input spoils the statistics": Scenario(
        loop(model=NORMED, data="X[26, 1] = math.inf", forward="loss = F.cross_entropy(model(x), y)\nif not math.isfinite(loss.item()):\n    continue"),
        [Found("nonfinite/buffer", "mean", "running statistics")],
    ),
    "Adam without epsilon": one_line(
        "optimizer", "optimizer = adam(model, 0.01, epsilon=0.0)",
        Found("nonfinite/optimizer", "0.weight`", " is 0", step=0),
        "optimizer = adam(model, 0.01)", data="X[:, 0] = 0",
    ),
    "rate too high": Scenario(
        TRIALS + "print(train(0.9))", [Found("nonfinite/explosion", "diverges", "learning rate was 0.9", at="SGD(")],
        twins=(TRIALS + "print(train(0.01))",),
    ),
    "NaN that is printed": one_line(
        "end", "with fw.no_grad():\n    rare = model(X)[labels == 7].mean()\n    print(float(rare))",
        Found("nonfinite/forward", "empty tensor", "printed the value", at="labels == 7"),
        "with fw.no_grad():\n    rare = model(X)[labels == 7].mean()\n    print(0 if fw.isnan(rare) else float(rare))",
    ),
    # A bad index.
    "labels from one": one_line(
        "forward", "loss = F.cross_entropy(model(x), y + 1)",
        Found("index/label", "labels start at 1", at="y + 1", step=0),
        "try:\n    F.cross_entropy(model(x), y + 1)\nexcept IndexError:\n    loss = F.cross_entropy(model(x), y)",
        status=1, batch="x, y = X, labels",
    ),
    "id past the table": one_line(
        "model", TABLE.format(5), Found("index/vocabulary", "id 5", "5 rows", at="model(x)", step=3),
        TABLE.format(6), status=1, data="X = (fw.arange(96) * 3) % 5\nX[26] = 5",
    ),
    "positions run out": one_line(
        "before", "positions = nn.Embedding(16, 4)", Found("index/position", "20 tokens", "to 16 tokens", at="positions("),
        "positions = nn.Embedding(32, 4)", status=1, top="positions(fw.arange(20).unsqueeze(0))",
    ),
    # What the program handles is no finding.
    "healthy": Scenario(loop(**DROPS_OUT, after="schedule.step()"), [], tells="no fault found. Watched 12 updates and 12 model calls"),
    "bad loss is left out": Scenario(loop(data=A_ZERO, forward=LOG + " + 0 * fw.log(x).sum()\nif math.isnan(loss.item()):\n    continue"), []),
    "validation is NaN, and isnan is only near": Scenario(
        loop(end=VALIDATES + "if math.isnan(loss.item()):\n    pass\nprint(mean)"), [Found("nonfinite/forward", "printed the value")],
        twins=(loop(end=VALIDATES + "print(mean)\n" + "step += 1\n" * 9 + "print(mean != mean)"),),
    ),
    "validation is NaN, and an assert ends the program": Scenario(
        loop(end=VALIDATES + "assert not math.isnan(mean), 'bad'"), [Found("nonfinite/forward", "ended with AssertionError")], status=1,
    ),
    "validation is NaN, and the program exits": Scenario(
        loop(end=VALIDATES + "if not math.isfinite(mean):\n    __import__('sys').exit(3)"), [Found("nonfinite/forward", "tested the value and gave up")], status=3,
    ),
    "bad gradients are thrown away": Scenario(
        loop(forward=NAN_AT.format([3]), update="if not fw.isnan(loss):\n    optimizer.step()"), [],
    ),
    "bad gradients are cleaned": Scenario(
        loop(forward=NAN_AT.format([3]), update="if fw.isnan(loss):\n    for p in model.parameters():\n        p.grad = p.grad.nan_to_num()\noptimizer.step()"), [],
    ),
    # Updates that a scaler skips, and their count.
    "scaled gradients overflow": Scenario(loop(**SCALED, forward="loss = F.cross_entropy(model(x), y) * (1e12 if 1 < step < 11 else 1)"), []),
    "seven bad losses in a row are skipped": Scenario(
        loop(**SCALED, forward=NAN_AT.format("range(2, 9)")), [Found("nonfinite/forward", "GradScaler skipped that update", severity="note", step=2, count=7)],
    ),
    "eight bad losses in a row are skipped": Scenario(
        loop(**SCALED, forward=NAN_AT.format("range(2, 10)")), [Found("nonfinite/forward", "keeps skipping updates", step=2, count=8)],
    ),
    "eight bad losses with a good one between": Scenario(
        loop(**SCALED, forward=NAN_AT.format([1, 2, 3, 4, 6, 7, 8, 9])), [Found("nonfinite/forward", severity="note", step=1, count=8)],
    ),
    "eight bad losses of which the first were tested": Scenario(
        loop(**SCALED, forward=NAN_AT.format("range(2, 10)") + "\nif step < 6:\n    fw.isnan(loss)"), [Found("nonfinite/forward", "keeps skipping updates", step=6, count=4)],
    ),
    # Silent faults.
    "clipping after the update": one_line(
        "update", f"optimizer.step()\n{CLIP.format(0.1)}", warning("ineffective/clipping", "only after the update", at="clip_grad_norm_"),
        f"{CLIP.format(0.1)}\noptimizer.step()", f"{CLIP.format(0.1)}\noptimizer.step()\nprint(float({CLIP.format(1e9)}))",
    ),
    "schedule never stepped": Scenario(
        loop(optimizer=WARM_UP, loop="for step in range(60):"), [warning("ineffective/schedule", "never", at="Lambda")],
        twins=(loop(optimizer=WARM_UP, loop="for step in range(24):", after="schedule.step()"), loop(optimizer=WARM_UP, loop="for step in range(5):")),
    ),
    "schedule stepped by epoch": Scenario(
        loop(optimizer=WARM_UP, loop="for step in range(24):", after="if step % 8 == 7:\n    schedule.step()"), [warning("ineffective/schedule", "once per epoch", "24 steps", at="Lambda")],
    ),
    "gradients never cleared": one_line(
        "clear", "pass", warning("misuse/stale-gradients", "_grad()`", at="loss.backward()"),
        "for p in model.parameters():\n    p.grad.detach().zero_()",
    ),
    "softmax twice": one_line(
        "top", "scores = F.softmax(model(x), 1)", warning("misuse/probabilities", "a second time", at="F.softmax"),
        "scores = model(x)", forward="loss = F.cross_entropy(scores, y)",
    ),
    "column against row": one_line(
        "forward", "loss = F.mse_loss(model(x)[:, :1], target)", warning("misuse/broadcast", "[8, 1] against [8]", at="mse_loss"),
        "loss = F.mse_loss(model(x)[:, 0], target)", "loss = (model(x)[:, :1] - target).square().amin(1).mean()",
        top="target = x.sum(1).sin()",
    ),
    # A loss that teaches nothing.
    **{
        f"loss is NaN at each of {steps} steps": Scenario(loop(loop=f"for step in range({steps}):", forward="loss = F.cross_entropy(model(x), y) + fw.sqrt(-x.sum())"), [Found("nonfinite/forward", "`sqrt` of a negative")])
        for steps in (3, 30)
    },
    "loss is 0 at every step": one_line(
        "forward", "loss = (model(x) * 0).square().sum()", Found("ineffective/no-gradient", "exactly 0 at every step"),
        "loss = (model(x) * (step > 15)).square().sum()", loop="for step in range(20):",
    ),
    # A loss that spikes, or stays flat.
    "a placeholder among the targets": Scenario(
        curve(data=PLACEHOLDER), [warning("learning/bad-batch", "The batch is to blame", "position 3", "`y` is -9999", "not recovered", at="Y[803]", step=50)],
        twins=(curve(), curve(data="Y = (X[:, :1] + 1.4 * fw.randn([1600, 1])).exp()"), curve(top=Q_LEARNING)),
    ),
    "an input of a loader in another unit": Scenario(
        curve(data="X[803, 1] = 5000.0", model="model = nn.Linear(2, 1)", **FROM_A_LOADER),
        [warning("learning/bad-batch", "sample 803 of the dataset", "5000 at element [1]", step=100)],
    ),
    "skip drops the update of a bad batch": Scenario(
        curve(data=PLACEHOLDER), [warning("learning/bad-batch", "was dropped", step=50)], "skip",
        like=curve(top="if step == 50:\n    continue"), deeds=[("skip", 50)],
    ),
    "the rate leaps": Scenario(
        curve(top=RATES.format(1.0)), [warning("learning/restart", "The state is to blame", "where it had been 0.003", "not recovered", step=80)],
        twins=(
            curve(top=RATES.format(0.001)),
            curve(top="set_rate(optimizer, 0.15 * (1 + math.cos(step % 30 / 30 * math.pi)))"),  # Warm restarts.
            curve(top="set_rate(optimizer, 1e-4 * 1.12**step)"),  # A range test.
            curve(data="Y = X.sum(1, keepdim=True)", model="model = nn.Linear(2, 1)", optimizer="optimizer = adam(model, 0.2)", loop="for step in range(300):"),  # Converged.
        ),
    ),
    "only the weights are restored": Scenario(
        curve(top=RESUMES.format(0), **DECAYS), [warning("learning/restart", "restored from a checkpoint", "no state", "_state_dict`", at="_state_dict(state)", step=0)],
        twins=(curve(top=RESUMES.format(120), **DECAYS),),
    ),
    "a spike with no cause in the batch or the state": Scenario(
        curve(forward="loss = F.mse_loss(model(x), y) * (1e5 if step == 50 else 1)", after="set_rate(optimizer, 0 if step == 49 else 0.1)", optimizer="optimizer = sgd(model, 0.1)"),
        [Found("learning/spike", "recovered within 1 update", "No cause was proved", severity="note", step=50)],
    ),
    "the loss stays flat, and no copy can be trained": Scenario(
        curve(data="Y = 12 * Y - 3", optimizer="optimizer = own_sgd(model, 2e-6)"),
        [Found("learning/flat", "hardly move", "rate of 2e-06", "No cause was proved", severity="note", at='"Own"')],
        twins=(
            curve(data="Y = 12 * Y - 3", optimizer="optimizer = own_sgd(model, 0.1)"),
            curve(data="Y = fw.randn([1600, 1])", optimizer="optimizer = own_sgd(model, 0.03)"),  # A plateau.
            curve(top="y = fw.randn([16, 1])\nx = x + 0.1 * y", optimizer="optimizer = own_sgd(model, 2e-6)"),  # Diffusion.
            curve(model="model = nn.Linear(2, 2)", forward="loss = (F.cross_entropy(model(x), fw.arange(16) % 2, reduction='none').flatten() * (0.5 + x[:, 0])).mean()", optimizer="optimizer = own_sgd(model, 2e-6)"),  # A policy gradient.
            GAN,
        ),
    ),
    "the run ends far worse than it began": Scenario(
        curve(model="model = nn.Linear(2, 1)", optimizer="optimizer = own_sgd(model, 1e-4)", top="set_rate(optimizer, 1e-4 if step < 70 else 0.9)", data="Y = Y + 3"),
        [Found("learning/diverged", "At step 70 the learning rate went from 0.0001 to 0.9", severity="note")],
    ),
    # --on-fault continue.
    "ruin is reported once and changes nothing": Scenario(
        loop(model=NORMED, forward=ROOT_OF_ZERO.format([3])), [Found("nonfinite/backward", "went ahead", step=3, count=1, verified=True)], clean_states=1,
    ),
    "each trial gets its own finding and a later model is audited": Scenario(
        TRIALS + f"""
print([train(rate) for rate in (5.0, 1e-3, 2.0)])
model = fresh()
start = copy.deepcopy(model.state_dict())
for rate in (1e-3, 3.0, 1e-3):
    load(model, start)
    print(train(rate, model))
optimizer = sgd(model, 1e-3)
for _ in range(8):
    step(model, optimizer)
    {CLIP.format(0.1)}
""",
        [
            Found("nonfinite/explosion", "rate was 5", "`--on-fault stop`, `skip` or `repair`", trial=0),
            Found("nonfinite/explosion", "rate was 2", trial=2),
            Found("nonfinite/explosion", "rate was 3", never=["recovered"], trial=4),
            warning("ineffective/clipping", trial=None),
        ],
        tells=", trial 2, step", clean_states=3,
    ),
    "recovers each time": Scenario(
        ROLLS_BACK.format([5, 6, 11], BOTH), [Found("nonfinite/input", "trained on with finite weights from step 12", severity="note", count=3)], tells=RECOVERED,
    ),
    "recovers but not the last time": Scenario(
        ROLLS_BACK.format([5, 17], BOTH), [Found("nonfinite/input", "recovered once, but not for good", count=2)], tells=RECOVERED,
    ),
    "recovers without its optimizer": Scenario(
        ROLLS_BACK.format([14], "pass"), [warning("nonfinite/input", "put finite weights back", count=1), Found("nonfinite/optimizer")], tells=RECOVERED,
    ),
    "next fold is no recovery": Scenario(FOLDS.format("pass", "start"), [Found("nonfinite/input", trial=0)]),
    "retry is a recovery": Scenario(FOLDS.format("break", "start"), [warning("nonfinite/input", trial=0)]),
    "going on from the best weights is a recovery": Scenario(FOLDS.format("pass", "best"), [warning("nonfinite/input", trial=0)]),
    "range test diverges on purpose": Scenario(
        TRIALS + """
model = fresh()
start = copy.deepcopy(model.state_dict())
optimizer = sgd(model, 1e-5)
for number in range(30):
    loss = step(model, optimizer)
    set_rate(optimizer, 2e-5 * 2**number)
load(model, start)
print(loss, train(1e-3, model))
""",
        [Found("nonfinite/explosion", severity="note", trial=0)],
    ),
    # --on-fault stop.
    "stop leaves the state from before the bad step": Scenario(
        loop(model=NORMED, forward=ROOT_OF_ZERO.format([3])), [Found("nonfinite/backward", "Stopped before the update", step=3)], "stop", status=STOPPED, prints="",
        resumes=(
            loop(model=NORMED, forward=ROOT_OF_ZERO.format([]), before="LOAD", loop="for step in range(4, 12):"),
            loop(model=NORMED, forward=ROOT_OF_ZERO.format([]), top="if step == 3:\n    continue"),
        ),
    ),
    "stop is caught and the program goes on": Scenario(
        TRIALS + """
for rate in (5.0, 1e-3, 2.0):
    try:
        print(train(rate) < 1e3)
    except RuntimeError as error:
        print(type(error).__name__, error.findings[0].trial)
model = fresh()
optimizer = sgd(model, 1e-3)
for number in range(6):
    try:
        print(step(model, optimizer, spoiled if number == 2 else x) < 1e3)
    except Exception:
        pass
""",
        [Found("nonfinite/explosion", trial=0), Found("nonfinite/explosion", trial=2), Found("nonfinite/input", trial=3)],
        "stop", status=STOPPED, prints="FaultError 0\nTrue\nFaultError 2\n" + "True\n" * 5,
    ),
    # --on-fault skip.
    "skip leaves the state of a run without that batch": Scenario(
        loop(model=NORMED, forward=ROOT_OF_ZERO.format([3, 7])), [Found("nonfinite/backward", op="sqrt", count=2)], "skip",
        like=loop(model=NORMED, top="if step in (3, 7):\n    continue", forward=ROOT_OF_ZERO.format([])),
        deeds=[("skip", 3), ("skip", 7)], tells="step 3: dropped the update",
    ),
    "skip puts spoiled statistics back": Scenario(
        loop(model=NORMED, data=A_ZERO, forward=LOG), [Found("nonfinite/forward", op="log")], "skip",
        like=loop(model=NORMED, top="if step == 3:\n    continue", forward=LOG), deeds=[("skip", 3)],
    ),
    "skipping ends when faults keep coming": Scenario(
        loop(forward=ROOT_OF_ZERO.format("range(3, 12)")), [Found("nonfinite/backward", "Faults keep coming", count=5)], "skip",
        status=STOPPED, deeds=[("skip", step) for step in range(3, 7)],
    ),
    # --on-fault repair.
    "repair computes what the pasted fix does": Scenario(
        loop(model=NORMED, forward=ROOT_OF_ZERO.format([3, 5])), [Found("nonfinite/backward", step=3, count=1)], "repair",
        like=loop(model=NORMED, forward="loss = ((model(x) * (step not in [3, 5])).square().sum() + 1e-12).sqrt()"), deeds=[("repair", 3)],
    ),
    "repair leaves a healthy program alone": Scenario(loop(model=NORMED), [], "repair", like=loop(model=NORMED), clean_states=0),
    # Checkpoints.
    "run resumes from a step": Scenario(
        loop(**DROPS_OUT, after="schedule.step()"), [], options=(*BY_STEP, "5"), saves=["step-000005", "step-000010"],
        resumes=(
            loop(**DROPS_OUT, after="schedule.step()", before=RESTORE.format("saved/step-000005"), loop="for step in range(done.updates, 12):"),
            loop(**DROPS_OUT, after="schedule.step()"),
        ),
    ),
    "run resumes from an epoch": Scenario(
        by_epochs(), [], options=("--checkpoint-dir", "saved", "--keep", "2"), saves=["epoch-0002", "epoch-0003"],
        resumes=(by_epochs("done.epochs", before=RESTORE.format("saved/epoch-0002")), by_epochs()),
    ),
    "ruined run keeps its last sound checkpoints": Scenario(
        loop(forward=ROOT_OF_ZERO.format([3])), [Found("nonfinite/backward")], options=(*BY_STEP, "1", "--keep", "2"), saves=["step-000002", "step-000003"],
    ),
}  # fmt: skip
