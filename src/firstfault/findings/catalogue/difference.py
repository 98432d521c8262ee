"""Two training runs that part. `firstfault diff` checks these."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="difference/setting",
        needs=Needs.DIFF,
        summary="the same call with another setting",
        details=(
            "An optimizer, a scheduler, a layer or a function gets the same tensors in both runs, "
            "and another argument. A default that applies in one run only counts too, and so does "
            "a module's training mode."
        ),
        faulty="optimizer = AdamW(model.parameters(), lr=2e-3)",
        fixed="optimizer = AdamW(model.parameters(), lr=2e-3, weight_decay=0.0)",
        limits="Of two stored runs, only the settings of optimizers and schedulers are named so.",
    ),
    Rule(
        id="difference/operation",
        needs=Needs.DIFF,
        summary="an operation that is extra, missing, replaced or moved",
        details=(
            "Both runs have the same values up to this operation. One then applies a function "
            "that the other does not, applies it after the update, or gives it other operands."
        ),
        faulty="optimizer.step()\nclip_grad_norm_(model.parameters(), 1.0)",
        fixed="clip_grad_norm_(model.parameters(), 1.0)\noptimizer.step()",
        limits="Where several changes reach one update, only the first is named.",
    ),
    Rule(
        id="difference/data",
        needs=Needs.DIFF,
        summary="other data, or the same in another order",
        details=(
            "The finding says how the two batches are related: by order, by a constant factor or "
            "offset, or not at all. It follows the difference back through the program's "
            "statements, NumPy's and a loader's workers included."
        ),
        faulty="images = raw / 256",
        fixed="images = raw / 255",
        limits="A library's statements are not followed; the line that calls it is shown.",
    ),
    Rule(
        id="difference/random",
        needs=Needs.DIFF,
        summary="an extra or a missing random draw",
        details=(
            "One more draw from a generator changes every later shuffle and dropout mask. The "
            "finding names the draw, which may be many updates before the weights differ. Each "
            "pass over a `DataLoader` draws a seed, even without shuffling."
        ),
        faulty="preview = decoder(torch.randn(8, 32))",
        fixed="preview = decoder(torch.randn(8, 32, generator=own))",
        limits="Draws from a generator that is not global are named by the edit that made them.",
    ),
    Rule(
        id="difference/seed",
        needs=Needs.DIFF,
        summary="another seed, or a seed in another place",
        details="A global generator gets another seed, is seeded again, or no longer is.",
        faulty="torch.manual_seed(int(time.time()))",
        fixed="torch.manual_seed(0)",
        limits="A seed that a library sets is shown at the line that calls the library.",
    ),
    Rule(
        id="difference/unseeded",
        needs=Needs.DIFF,
        summary="a generator that no seed reaches",
        details=(
            "The weights depend on a global generator that is used before it is seeded, or on one "
            "that took its state from the system. `np.random.seed` does not reach a generator "
            "from `np.random.default_rng()`."
        ),
        faulty="rng = np.random.default_rng()",
        fixed="rng = np.random.default_rng(0)",
        limits="An unseeded generator whose numbers do not reach the weights is not reported.",
    ),
    Rule(
        id="difference/set-order",
        needs=Needs.DIFF,
        summary="a result that depends on the order of a set",
        details=(
            "Python hashes strings anew in each process, so a set of them has another order each "
            "time. This is proved by a run in which only `PYTHONHASHSEED` changes."
        ),
        faulty="vocabulary = list(set(words))",
        fixed="vocabulary = sorted(set(words))",
        limits="Not checked if `PYTHONHASHSEED` is set, as both runs then get that.",
    ),
    Rule(
        id="difference/gradient",
        needs=Needs.DIFF,
        summary="the same forward pass with other gradients",
        details=(
            "A `detach` or `no_grad` was added or removed, gradients of an earlier pass are kept "
            "in one run only, or a hook or a custom `backward` gives another result."
        ),
        faulty="loss.backward()\noptimizer.step()",
        fixed="optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
        limits="The inside of one operation's backward pass is not traced.",
    ),
    Rule(
        id="difference/update",
        needs=Needs.DIFF,
        summary="other parameters are trained, or after more batches",
        details=(
            "Parameters are frozen or left out of the optimizer in one run only, or an update "
            "follows another number of backward passes."
        ),
        faulty="optimizer = AdamW(model.head.parameters())",
        fixed="optimizer = AdamW(model.parameters())",
        limits="An optimizer that only one of the programs has is not compared.",
    ),
    Rule(
        id="difference/kernel",
        needs=Needs.DIFF,
        summary="the same call on the same operands gives another result",
        details=(
            "The kernel is not deterministic, or two builds of it differ by more than rounding. "
            "The finding lists the flags of PyTorch and the packages that differ."
        ),
        limits="Tracing waits for the device after each operation, which can hide a race.",
    ),
    Rule(
        id="difference/rounding",
        needs=Needs.DIFF,
        summary="two runs that part by no more than rounding does",
        details=(
            "The bits differ, and the gradients agree within the noise floor of their type, which "
            "is that of `firstfault compare`. The runs are then followed further, in case a real "
            "difference comes later. Between two installs or machines this is a note; after an "
            "edit it is a warning, since the edit has changed the result."
        ),
        faulty="mean = (x / n).sum()",
        fixed="mean = x.sum() / n",
        limits="Once rounding has taken the losses 1% apart, a real difference is not looked for.",
    ),
    Rule(
        id="difference/start",
        needs=Needs.DIFF,
        summary="two stored runs that start from other weights",
        details="The finding gives the first layer that is built differently, or else the seeds.",
        limits="To find the line, `firstfault diff` has to run the programs.",
    ),
    Rule(
        id="difference/forward",
        needs=Needs.DIFF,
        summary="two stored runs whose loss differs first",
        details="Where the fingerprints allow it, the finding says that the input was the same.",
        limits="Between two fingerprints, other data cannot be told from another forward pass.",
    ),
    Rule(
        id="difference/unexplained",
        needs=Needs.DIFF,
        summary="weights that differ for a reason that the traces do not show",
        details=(
            "The update at which the runs part is known. The cause lies where nothing is traced: "
            "in compiled code, on another thread, or past the cap on one update's operations."
        ),
        limits="A program that parts from itself at another update each time may get this too.",
    ),
)
