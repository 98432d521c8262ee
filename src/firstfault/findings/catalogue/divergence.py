"""Two backends, precisions or ports of one model that part. `firstfault compare` checks these."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="divergence/overflow",
        needs=Needs.COMPARE,
        summary="a result that does not fit the candidate's type",
        details=(
            "The first operation whose result in the reference is beyond the candidate's type is "
            "blamed. The output need not hold a NaN: a norm that divides by infinity gives zeros. "
            "For a sum, the operation that makes most of it is blamed."
        ),
        faulty="energy = x.pow(2).mean(-1, keepdim=True)",
        fixed="energy = x.float().pow(2).mean(-1, keepdim=True)",
        limits="An overflow that does not reach the output, as in a mask, is not reported.",
    ),
    Rule(
        id="divergence/underflow",
        needs=Needs.COMPARE,
        summary="a result too small for the candidate's type",
        details="All of the operation's result lies where the type has lost digits or gives zero.",
        faulty="power = quiet.square().mean(-1)",
        fixed="power = quiet.float().square().mean(-1)",
        limits="If only some elements vanish, the finding is `divergence/lost-precision`.",
    ),
    Rule(
        id="divergence/nonfinite",
        needs=Needs.COMPARE,
        summary="a NaN or an infinity that only the candidate makes",
        details=(
            "The result would fit, and a step inside the operation does not: often an `eps` that "
            "rounds to zero. With `--backward`, gradients are covered too."
        ),
        faulty="unit = F.normalize(x, dim=-1)",
        fixed="unit = F.normalize(x.float(), dim=-1).to(x.dtype)",
        limits="Only the inputs that you give are tried.",
    ),
    Rule(
        id="divergence/lost-precision",
        needs=Needs.COMPARE,
        summary="ordinary rounding that a later operation amplifies",
        details=(
            "Each operation is as exact as its type allows, and yet the output is wrong: positions "
            "are counted in bfloat16, or two near values are subtracted. The finding traces the "
            "error back from where it jumps to the operation that lost the information."
        ),
        faulty="positions = torch.arange(length, dtype=x.dtype)",
        fixed="positions = torch.arange(length, dtype=torch.float32)",
        limits=(
            "It is reported only if a few operations in float32 remove two thirds of the error. "
            "The search goes back no further than the last product with a weight matrix."
        ),
    ),
    Rule(
        id="divergence/operation",
        needs=Needs.COMPARE,
        summary="an operation that gives another result on the same inputs",
        details=(
            "A kernel that accumulates in too narrow a type, a constant that tracing froze, or a "
            "port with another formula or a missing step. Tensors that differ and then agree "
            "again are harmless."
        ),
        faulty="return x.sum(-1) / int(x.shape[-1])  # Exported by tracing.",
        fixed="return x.mean(-1)",
        limits=(
            "Between two ports, the fault lies among the operations since the last tensors that "
            "agree. The finding lists them for both sides."
        ),
    ),
    Rule(
        id="divergence/weight",
        needs=Needs.COMPARE,
        summary="a weight that was converted wrongly",
        details="The finding names the tensor, and says so if it is only transposed.",
        faulty="new[name] = old if old.shape == wanted.shape else old.T",
        fixed="new[name] = old.T if is_dense_layer(name) else old",
        limits="A weight that the port splits, joins or folds is blamed through its operation.",
    ),
    Rule(
        id="divergence/overwrite",
        needs=Needs.COMPARE,
        summary="a tensor that the candidate changes and the reference leaves alone",
        details=(
            "It covers an operation's operands, and in a PyTorch port the inputs and any tensor "
            "that is read again after a write in place."
        ),
        faulty="x -= self.mean",
        fixed="x = x - self.mean",
        limits="Writes outside an operation's operands, and to weights, are not seen.",
    ),
    Rule(
        id="divergence/exception",
        needs=Needs.COMPARE,
        summary="an operation that raises in the candidate's type only",
        details="A constant that does not fit, a kernel that the type lacks, or mixed types.",
        faulty="scores.masked_fill(padding, -1e9)",
        fixed="scores.masked_fill(padding, torch.finfo(scores.dtype).min)",
        limits="Kernels differ by device: what raises on the CPU may run on a GPU.",
    ),
    Rule(
        id="divergence/output",
        needs=Needs.COMPARE,
        summary="outputs that differ, with no operation to blame",
        details="The difference is beyond rounding, and no experiment tied it to one operation.",
        limits="It names no cause. `operations.csv` shows where the error grows.",
    ),
    Rule(
        id="divergence/placement",
        needs=Needs.COMPARE,
        summary="a reference that did not run where it was meant to",
        details=(
            "With its GPU switched off, a ggml program may still send matrix products to BLAS or "
            "CUDA. firstfault hides those devices from the reference, and then asks the scheduler "
            "where each node ran."
        ),
        limits="For ggml only.",
    ),
    Rule(
        id="divergence/nondeterministic",
        needs=Needs.COMPARE,
        summary="a model whose output changes from run to run",
        details=(
            "This is a note. The two sides then count as parted only if they differ by four times "
            "as much as two runs of one side do."
        ),
        faulty="return Model(), inputs",
        fixed="return Model().eval(), inputs",
        limits="Two runs are compared, so a rare race can be missed.",
    ),
)
