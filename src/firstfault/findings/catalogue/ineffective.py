"""Things that the program asked for and did not get."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="ineffective/clipping",
        needs=Needs.AUDIT,
        summary="gradient clipping that does not bound the update as asked",
        details=(
            "The gradients that the update uses are measured against the limit. Clipping may get "
            "no parameters (an iterator that is used up), come before backward or after the "
            "update, be given another model's parameters, or drop its result. It may also bound "
            "the update at another scale, when a GradScaler or the program rescales the gradients "
            "afterwards. In Paddle, a clipping object may never reach an optimizer's constructor, "
            "or be given to LBFGS, which ignores it."
        ),
        faulty="optimizer.step()\nnn.utils.clip_grad_norm_(model.parameters(), 1.0)",
        fixed="nn.utils.clip_grad_norm_(model.parameters(), 1.0)\noptimizer.step()",
        limits=(
            "Misplaced clipping is a note while no examined update exceeds the limit. A limit of "
            "a million or more is taken for a way to log the norm. Noise that is added after "
            "clipping is healthy."
        ),
        unseen="no clipping was seen",
    ),
    Rule(
        id="ineffective/decay",
        needs=Needs.AUDIT,
        summary="weight decay that reaches no parameter",
        details=(
            "The only parameter group with a weight decay is empty, as when a filter matches no "
            "name; or the decay is under a key that the optimizer does not read. In Paddle, "
            "`apply_decay_param_fun` may test attribute paths, where it is given internal names."
        ),
        faulty='groups = [{"params": weights, "weight_decay_rate": 0.01}]',
        fixed='groups = [{"params": weights, "weight_decay": 0.01}]',
        limits="Unknown keys are judged only for the framework's own optimizers.",
        unseen="no optimizer's update was seen",
    ),
    Rule(
        id="ineffective/penalty",
        needs=Needs.AUDIT,
        summary="a term of the loss that gives no gradient",
        details=(
            "A term that is added to the loss changes its value and trains nothing. It was "
            "computed from `.data`, through `.item()` or a threshold, by `autograd.grad` without "
            "`create_graph`, or over an iterator that is used up; or backward was called on the "
            "loss without it."
        ),
        faulty="loss = error + 1e-4 * sum(p.data.square().sum() for p in model.parameters())",
        fixed="loss = error + 1e-4 * sum(p.square().sum() for p in model.parameters())",
        limits=(
            "Only terms that are added as single numbers are examined. A sum over a filter that "
            "matches nothing cannot be told from a term that is switched off."
        ),
        unseen="no backward pass was audited",
    ),
    Rule(
        id="ineffective/no-gradient",
        needs=Needs.AUDIT,
        summary="trainable parameters that no gradient reaches",
        details=(
            "The loss depends on the parameters, but the gradient stops on the way: at a "
            "`detach`, a trip through NumPy, an argmax, a rounding, or a reentrant checkpoint "
            "whose inputs need no gradient. The finding names that operation. It also covers a "
            "layer whose result is dropped, and a loop that never calls backward. A loss that is "
            "exactly 0 throughout, as when every label is masked, is an error."
        ),
        faulty="x = checkpoint(block, frozen_embedding(ids), use_reentrant=True)",
        fixed="x = checkpoint(block, frozen_embedding(ids), use_reentrant=False)",
        limits=(
            "A part that is not used, such as a pooler, or that runs under `no_grad`, is a note. "
            "An explicit `detach` may be the first phase of a plan, so it is reported after 1,024 "
            "updates or at the end."
        ),
        unseen="no optimizer's update was audited",
    ),
    Rule(
        id="ineffective/loss",
        needs=Needs.AUDIT,
        summary="a loss that is cut off from the model",
        details=(
            "Backward runs and reaches no parameter at all. That happens when the loss is rebuilt "
            "from numbers, and `requires_grad=True` silences the error that says so."
        ),
        faulty="loss = torch.tensor([term.item() for term in terms], requires_grad=True).mean()",
        fixed="loss = torch.stack(terms).mean()",
        limits=(
            "Where the values pass through code outside PyTorch, the line of the cut may not be "
            "found."
        ),
        unseen="no optimizer's update was audited",
    ),
    Rule(
        id="ineffective/no-optimizer",
        needs=Needs.AUDIT,
        summary="parameters that get gradients and belong to no optimizer",
        details=(
            "They were created or unfrozen after the optimizer was built, are held in a plain "
            "list, or were left out and still have their initial values; or the optimizer holds "
            "only frozen parameters, or only another model's."
        ),
        faulty="optimizer = AdamW(model.parameters())\nmodel.head = nn.Linear(512, 10)",
        fixed="model.head = nn.Linear(512, 10)\noptimizer = AdamW(model.parameters())",
        limits=(
            "Loaded or trained weights that are left out, such as a backbone or a teacher, are a "
            "note. Parameters that the program moves itself are healthy."
        ),
        unseen="no optimizer's update was audited",
    ),
    Rule(
        id="ineffective/not-moving",
        needs=Needs.AUDIT,
        summary="parameters that get gradients and do not change",
        details=(
            "Up to 512 elements of each parameter are compared over 32 updates or more, after any "
            "warm-up. In bfloat16 and float16, an update that is smaller than the gap between two "
            "values is rounded away. The rule also covers a learning rate of 0, and an optimizer "
            "that is never stepped."
        ),
        faulty="model = model.to(torch.bfloat16)",
        fixed=(
            'with torch.autocast("cuda", dtype=torch.bfloat16):  # Parameters stay float32.\n    '
            "..."
        ),
        limits=(
            "A group whose learning rate is 0 beside others that train is taken to be frozen on "
            "purpose."
        ),
        unseen="too few updates were seen",
    ),
    Rule(
        id="ineffective/accumulation",
        needs=Needs.AUDIT,
        summary="gradients that are cleared before any update uses them",
        details=(
            "In three updates in a row, everything that a backward pass computed was cleared, "
            "with no update and no reading in between."
        ),
        faulty=(
            "with accelerator.accumulate(model):\n    optimizer.zero_grad()\n    "
            "accelerator.backward(loss)\n    optimizer.step()"
        ),
        fixed=(
            "with accelerator.accumulate(model):\n    accelerator.backward(loss)\n    "
            "optimizer.step()\n    optimizer.zero_grad()"
        ),
        limits=(
            "The first 32 passes of an update are examined. A batch that is dropped now and then, "
            "and the gradients that a GAN's generator leaves on its critic, are healthy."
        ),
        unseen="no backward pass was audited",
    ),
    Rule(
        id="ineffective/schedule",
        needs=Needs.AUDIT,
        summary="a learning-rate schedule that is misdirected, idle or in the wrong unit",
        details=(
            "The scheduler's steps are counted beside updates, batches and epochs. It may drive "
            "an optimizer that has been replaced, never be stepped, be written in updates and "
            "stepped per epoch, or be stepped per batch until the rate has collapsed. A rate that "
            "is stored as `optimizer.lr` is never read. In Paddle, an optimizer may be given a "
            "scheduler's value in its place, or a group a rate where it takes a factor."
        ),
        faulty="return [optimizer], [warm_up]  # Lightning steps it once per epoch.",
        fixed='return [optimizer], [{"scheduler": warm_up, "interval": "step"}]',
        limits=(
            "A schedule that is stepped too rarely, or not at all, often shows only at the end of "
            "the run: until then it looks like a long one. Only subclasses of `LRScheduler` are "
            "seen."
        ),
        unseen="no scheduler was seen",
    ),
    Rule(
        id="ineffective/setting",
        needs=Needs.AUDIT,
        summary="a key of a parameter group that the optimizer does not read",
        details=(
            "The key is a misspelling of one of the optimizer's settings, or PyTorch's name for "
            "it, and its value differs from the one in effect."
        ),
        faulty='groups = [{"params": weights, "betas": (0.5, 0.9)}]',
        fixed='groups = [{"params": weights, "beta1": 0.5, "beta2": 0.9}]',
        limits=(
            "Only for Paddle's own optimizers. A key that resembles no setting, or that the "
            "program reads itself, is healthy."
        ),
        unseen="no update by a Paddle optimizer was seen",
    ),
    Rule(
        id="ineffective/checkpoint",
        needs=Needs.AUDIT,
        summary="a checkpoint that loaded nothing, or was overwritten before use",
        details=(
            "`load_state_dict` or `from_pretrained` matched no key, or missed keys that differ "
            "only by a prefix; it was given the model's own tensors; the weights were initialised "
            "again; or the loaded model was dropped for a fresh one. A load is judged when the "
            "model first runs, so a second attempt is healthy."
        ),
        faulty='model.load_state_dict(saved, strict=False)  # Its keys start with "module.".',
        fixed='model.load_state_dict({k.removeprefix("module."): v for k, v in saved.items()})',
        limits="A partial load for a new head, and starting a few layers afresh, are healthy.",
        unseen="no checkpoint was loaded",
    ),
)
