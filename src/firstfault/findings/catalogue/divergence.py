"""Two backends, precisions or ports of one model that part. `firstfault compare` checks these."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="divergence/overflow",
        needs=Needs.COMPARE,
        summary="a result that does not fit the candidate's type",
        details=(
            "`firstfault compare` runs a model as a trusted reference and as a candidate, such as "
            "its float16 form. It blames the first operation whose result in the reference is too "
            "large for the candidate's type. The output need not hold a NaN: a norm layer that "
            "divides by infinity gives zeros. If a sum overflows, the operation that contributes "
            "most of it is blamed."
        ),
        faulty="energy = x.pow(2).mean(-1, keepdim=True)",
        fixed="energy = x.float().pow(2).mean(-1, keepdim=True)",
        limits="An overflow that does not reach the output, as in a mask, is not reported.",
    ),
    Rule(
        id="divergence/underflow",
        needs=Needs.COMPARE,
        summary="a result too small for the candidate's type",
        details=(
            "Every element of the operation's result is so small that the candidate's type loses "
            "digits of it, or rounds it to zero."
        ),
        faulty="power = quiet.square().mean(-1)",
        fixed="power = quiet.float().square().mean(-1)",
        limits="If only some elements vanish, the finding is `divergence/lost-precision`.",
    ),
    Rule(
        id="divergence/nonfinite",
        needs=Needs.COMPARE,
        summary="a NaN or an infinity that only the candidate makes",
        details=(
            "The operation's result would fit the candidate's type, but a value inside the "
            "operation does not. Often that is an `eps` that rounds to zero. With `--backward`, "
            "gradients are covered too."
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
            "Each operation is as exact as its type allows, and yet the output is wrong. For "
            "example, positions are counted in bfloat16, or two nearly equal values are "
            "subtracted. The finding follows the error back, from the operation at which it jumps "
            "to the one that lost the information."
        ),
        faulty="positions = torch.arange(length, dtype=x.dtype)",
        fixed="positions = torch.arange(length, dtype=torch.float32)",
        limits=(
            "It is reported only if running a few operations in float32 removes two thirds of the "
            "error. The search goes back no further than the last product with a weight matrix."
        ),
    ),
    Rule(
        id="divergence/operation",
        needs=Needs.COMPARE,
        summary="an operation that gives another result on the same inputs",
        details=(
            "The cause may be a kernel that accumulates in too narrow a type, a value that an "
            "export by tracing froze into a constant, or a port with another formula or a missing "
            "step. With padding, a batch or a cache, it may be an operation that counts positions "
            "from the wrong token, or that reads the padding or the other samples. Tensors that "
            "differ and later agree again are not reported."
        ),
        faulty="return x.sum(-1) / int(x.shape[-1])  # Exported by tracing.",
        fixed="return x.mean(-1)",
        limits=(
            "Between two ports, the fault is only known to lie among the operations since the last "
            "tensors that agree. The finding lists them for both sides."
        ),
    ),
    Rule(
        id="divergence/weight",
        needs=Needs.COMPARE,
        summary="a weight that was converted wrongly",
        details=(
            "A weight of the port or the export differs from the reference's. The finding names "
            "the tensor, and says so if it is only transposed."
        ),
        faulty="new[name] = old if old.shape == wanted.shape else old.T",
        fixed="new[name] = old.T if is_dense_layer(name) else old",
        limits=(
            "If the port splits, joins or folds a weight, the operation that uses it is blamed "
            "instead."
        ),
    ),
    Rule(
        id="divergence/quantisation",
        needs=Needs.COMPARE,
        summary="a layer that loses far more than its quantisation scheme should",
        details=(
            "Each quantised layer is run on the reference's input, and judged against the error "
            "that its number of bits makes on a tensor without outliers. The finding names the "
            "channel that stretches a scale, or the range that calibration got wrong. The model is "
            "then run again with a scale per channel, with new ranges, or with the layer in float."
        ),
        faulty="quantize_dynamic(model, {nn.Linear: default_dynamic_qconfig})",
        fixed="quantize_dynamic(model, {nn.Linear: per_channel_dynamic_qconfig})",
        limits=(
            "It is reported only if changing those layers removes half of the output's error. "
            "The candidate must be a PyTorch module, or a file from ONNX Runtime's quantiser."
        ),
    ),
    Rule(
        id="divergence/overwrite",
        needs=Needs.COMPARE,
        summary="a tensor that the candidate changes and the reference leaves alone",
        details=(
            "The candidate writes in place to one of an operation's operands. In a PyTorch port, "
            "the rule also covers the model's inputs, and any tensor that is read again after a "
            "write in place."
        ),
        faulty="x -= self.mean",
        fixed="x = x - self.mean",
        limits="Writes outside an operation's operands, and to weights, are not seen.",
    ),
    Rule(
        id="divergence/exception",
        needs=Needs.COMPARE,
        summary="an operation that raises in the candidate's type only",
        details=(
            "A constant does not fit the candidate's type, the operation has no kernel for that "
            "type, or its operands have mixed types."
        ),
        faulty="scores.masked_fill(padding, -1e9)",
        fixed="scores.masked_fill(padding, torch.finfo(scores.dtype).min)",
        limits="Kernels differ by device: what raises on the CPU may run on a GPU.",
    ),
    Rule(
        id="divergence/output",
        needs=Needs.COMPARE,
        summary="outputs that differ, with no operation to blame",
        details=(
            "The outputs differ by more than rounding explains, and no rerun of the candidate tied "
            "the difference to one operation."
        ),
        limits="It names no cause. `operations.csv` shows where the error grows.",
    ),
    Rule(
        id="divergence/ill-conditioned",
        needs=Needs.COMPARE,
        summary="a difference that the reference's own rounding explains",
        details=(
            "This is a note. The outputs differ, but the reference is as far from its own result "
            "in float64 as the candidate is, or farther. The note names the operation that "
            "amplifies rounding, such as the inverse of a nearly singular matrix. It is found by "
            "running the reference with every result moved by one rounding."
        ),
        faulty="weights = (x.T @ x).inverse() @ x.T @ y",
        fixed="weights = torch.linalg.lstsq(x, y).solution",
        limits=(
            "It needs a PyTorch reference that runs in float64. A real fault after the "
            "ill-conditioned operation is hidden if it is smaller than the noise."
        ),
    ),
    Rule(
        id="divergence/placement",
        needs=Needs.COMPARE,
        summary="a reference that did not run where it was meant to",
        details=(
            "The reference should run on the CPU. But even with its GPU switched off, a ggml "
            "program may send matrix products to BLAS or CUDA. firstfault hides those devices from "
            "the reference, and then asks ggml's scheduler where each node ran."
        ),
        limits="For ggml only.",
    ),
    Rule(
        id="divergence/nondeterministic",
        needs=Needs.COMPARE,
        summary="a model whose output changes from run to run",
        details=(
            "This is a note; often dropout is still on. The reference and the candidate then count "
            "as different only if they differ by four times as much as two runs of one side do."
        ),
        faulty="return Model(), inputs",
        fixed="return Model().eval(), inputs",
        limits="Two runs are compared, so a rare race can be missed.",
    ),
)
