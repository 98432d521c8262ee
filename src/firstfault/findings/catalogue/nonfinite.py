"""NaNs and infinities."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="nonfinite/input",
        needs=Needs.MODEL,
        summary="a NaN or infinity that came in with the data",
        details=(
            "The value was in a tensor before the step used it. The finding gives its place in "
            "the batch and, for a DataLoader with a map-style data set, the sample's index. That "
            "sample is then loaded again, to find the NumPy or PyTorch operation that spoils it."
        ),
        faulty='table = np.genfromtxt("readings.csv", delimiter=",")  # Blank cells become NaN.',
        fixed="table = table[np.isfinite(table).all(axis=1)]",
        limits=(
            "NaNs that the program masks out are not faults. An iterable data set has no sample "
            "index. A rare random augmentation may not recur in the two seconds allowed."
        ),
    ),
    Rule(
        id="nonfinite/forward",
        needs=Needs.MODEL,
        summary="an operation of the forward pass that makes a NaN or infinity",
        details=(
            "An operation got finite operands and gave a non-finite result that reached a "
            "gradient, a printed value or an exception: a logarithm of 0, a division by 0, a "
            "result too large for its type, a softmax over a wholly masked row, a mean over no "
            "labels. The value is followed back from the damage, so an earlier, harmless "
            "infinity such as an attention mask is not blamed. If the operand lies well outside "
            "the operation's domain, the finding says where it came from: a marker such as -999 "
            "in the data, or a model's result that nothing bounds."
        ),
        faulty="loss = -(target * probability.log()).sum()",
        fixed="loss = -(target * logits.log_softmax(dim=-1)).sum()",
        limits=(
            "A fused kernel is one operation. A non-finite training loss whose gradients are "
            "finite harms no weight, and is only a note unless every step has one."
        ),
    ),
    Rule(
        id="nonfinite/backward",
        needs=Needs.UPDATE,
        summary="a gradient that turns non-finite although the loss is finite",
        details=(
            "The fault arose during backward and is shown at the forward line that it belongs "
            "to. It is an infinite derivative (`sqrt` at 0), an overflow in the branch that "
            "`torch.where` did not take, a hand-written backward, or a gradient that grows from "
            "layer to layer or from time step to time step until it overflows. Clipping the "
            "parameters' gradients cures none of these: it runs after backward has failed."
        ),
        faulty="distance = (a - b).square().sum(dim=1).sqrt()",
        fixed="distance = ((a - b).square().sum(dim=1) + 1e-12).sqrt()",
        limits=(
            "Overflows that a GradScaler skips are healthy, until its scale has fallen below "
            "0.001 and the gradient is still not finite."
        ),
    ),
    Rule(
        id="nonfinite/parameter",
        needs=Needs.MODEL,
        summary="a parameter that was non-finite before the step used it",
        details=(
            "No update was seen to spoil it. It may be uninitialised, from a bad checkpoint, or "
            "written by the program between two updates. The finding says when it was last seen "
            "finite, and which line created it or last wrote to it."
        ),
        faulty="self.transitions = nn.Parameter(torch.empty(tags, tags))",
        fixed="self.transitions = nn.Parameter(torch.empty(tags, tags).uniform_(-0.1, 0.1))",
        limits=(
            "Uninitialised memory that happens to be finite is not found. A parameter that holds "
            "-inf on purpose is healthy while its gradients are finite."
        ),
    ),
    Rule(
        id="nonfinite/buffer",
        needs=Needs.MODEL,
        summary="a buffer, such as BatchNorm's running statistics, that turned non-finite",
        details=(
            "Buffers are written during forward, so skipping the update does not protect them, "
            "and training does not read BatchNorm's. The training loss stays healthy while "
            "evaluation and every saved model are ruined. The finding names the step and the "
            "value that spoiled the buffer. No update is stopped for it."
        ),
        faulty="loss = model(batch)  # In train mode.\nif not loss.isfinite():\n    continue",
        fixed="if not batch.isfinite().all():\n    continue\nloss = model(batch)",
        limits="Buffers are checked at updates. One that starts out non-finite is left alone.",
    ),
    Rule(
        id="nonfinite/optimizer",
        needs=Needs.UPDATE,
        summary="an update that makes non-finite weights from finite gradients",
        details=(
            "The optimizer's own arithmetic failed, as with float16 parameters, in "
            "which Adam's eps of 1e-8 and small squared gradients both round to 0. The update is "
            "repeated on a copy to find the operation."
        ),
        faulty="model.half()\noptimizer = torch.optim.Adam(model.parameters())",
        fixed=(
            'with torch.autocast("cuda", dtype=torch.float16):  # Parameters stay float32.\n    ...'
        ),
        limits=(
            "This is seen just after the update, so the weights are already spoiled. On an "
            "accelerator it is seen at the next update."
        ),
    ),
    Rule(
        id="nonfinite/explosion",
        needs=Needs.UPDATE,
        summary="training that diverged over several steps until a value overflowed",
        details=(
            "The operation that overflowed is innocent. The evidence is the history of the loss, "
            "the gradient norm and the weight norm, beside the learning rate. An L-BFGS step "
            "that overshoots between two evaluations of its closure is of this kind too."
        ),
        faulty="optimizer = torch.optim.SGD(model.parameters(), lr=3.0)",
        fixed="optimizer = torch.optim.SGD(model.parameters(), lr=0.03)",
        limits=(
            "Growth alone is never reported; a value must overflow. The last 256 steps are kept."
        ),
    ),
    Rule(
        id="nonfinite/compiled",
        needs=Needs.MODEL,
        summary="a NaN or an infinity that compiled code makes and the eager code does not",
        details=(
            "The step is finite when replayed eagerly, and fails again when the compiled code is "
            "run on the same weights and inputs. If that code draws random numbers, both are run "
            "once more with dropout off. The fix gives the `firstfault compare` command that looks "
            "for the operation."
        ),
        limits=(
            "It is looked for only under `--on-fault stop`, and only in PyTorch. If the "
            "fault needs the compiled code's own random numbers, it is `nonfinite/unlocated`. "
            "`compare` uses the default compiler and settings."
        ),
    ),
    Rule(
        id="nonfinite/unlocated",
        needs=Needs.MODEL,
        summary="a non-finite value whose birth could not be found",
        details=(
            "The value is real, but replaying the step did not make it again, or it came from "
            "code that is not taped. The finding says which, and gives the earliest call whose "
            "result is still alive and bad. Run again with `--deep-from STEP`, which checks each "
            "operation as it runs. In a long sweep, one finding of this rule counts the faults "
            "that were not diagnosed."
        ),
        limits="`--deep` is many times slower, and runs compiled code eagerly.",
    ),
)
