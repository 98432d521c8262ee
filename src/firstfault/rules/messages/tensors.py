"""Messages about shapes, devices and types."""

from __future__ import annotations

import re
from collections.abc import Callable

from firstfault.rules.messages.entry import SHAPE, Entry, N

_TYPE = r"['`(]?([\w.:]{1,40}\w)['`)]?"


def _of_product(_: str, got: str, built: str, __: str) -> str:
    large, small = sorted((int(got), int(built)), reverse=True)
    ratio = f"{large:,} is {large // small} x {small:,}. " if small and not large % small else ""
    return (
        f"{ratio}After a `flatten`, the input's size or a stride has changed; build the layer for "
        f"{got} features. Otherwise the features are not on the last axis."
    )


def _of_channels(shape: str, built: str, *_: str) -> str:
    sizes = re.findall(r"\d+", shape)
    if sizes[-1:] == [built]:
        return f"The last axis is {built}, so the channels come last: `x.movedim(-1, 1)`."
    if sizes[:1] == ["1"]:
        return "The channel axis may be absent, so that the batch is read as one: `x.unsqueeze(1)`."
    return "Build the layer for these channels, or convert the input, as from grey or RGBA to RGB."


def _of_types(*names: str) -> str:
    kinds = set(names)
    if "float64" in kinds:
        return "NumPy and Python floats are float64. Cast the data once, as it is made: `.float()`."
    if kinds & {"float16", "bfloat16"}:
        return "A part of the model or the data was cast and the rest not, or autocast has ended."
    return "Class labels and indices must be int64; inputs and other targets must be floats."


def _shape(pattern: str, title: str, meaning: str, advice: str | Callable[..., str]) -> Entry:
    return Entry("exception/shape", pattern, title, meaning, advice)


def _mixed(pattern: str, title: str = "{0} meets {1} in one operation") -> Entry:
    meaning = "This operation does not convert between types, as `+` and `*` do."
    return Entry("exception/type", pattern, title, meaning, _of_types)


def _sized(pattern: str, title: str) -> Entry:
    meaning = "The layer's constructor was given another size than the input has on that axis."
    advice = "The layer before it was changed, or the axes are in another order."
    return _shape(pattern, title, meaning, advice)


def _product(pattern: str) -> Entry:
    meaning = "A matrix product needs the last axis of its input to equal its weight's first."
    title = "a layer built for {1} features got {0}"
    return _shape(pattern, title, meaning, lambda got, built: _of_product("", got, built, ""))


_CHANNELS = (
    "a convolution built for {1} channels got {2}",
    "Axis 1 of its input {0} is the channels.",
)
_ELEMENTWISE = (
    "An elementwise operation lines up its operands from the last axis, and each pair of sizes "
    "must be equal or 1."
)
_PAIRED = "Stored state meets a short last batch, or an odd size was halved and doubled again."
_JOINED = "Joined tensors must agree on every axis but the one along which they are joined."
_RESHAPED = "A reshape cannot change the number of elements."
_FIXED_SIZE = "A size is written out, and the batch or the input differs. Use `x.flatten(1)`."
_TARGETS = (
    "Class scores are [batch, classes, ...] and their labels [batch, ...], with no class axis."
)
_MOVED = (
    "`.to()` moves parameters and buffers, but no plain attribute and no layer in a list. A tensor "
    "made in `forward` needs `device=`, and `x.to(device)` must be assigned."
)

ENTRIES = (
    _shape(
        rf"shapes cannot be multiplied \({N}x{N} and {N}x{N}\)",
        "a layer built for {2} features got {1}",
        "A matrix product, as in `Linear({2}, {3})`, got rows of {1} numbers. The {0} is all of "
        "the input's other axes multiplied, and need not be the batch size.",
        _of_product,
    ),
    _product(
        rf"dimension of Input\(X\) is \[{N}\], and the \[\d\] dimension of Input\(Y\) is \[{N}\]"
    ),
    _shape(
        rf"batch2 tensor to be: {SHAPE} but got: {SHAPE}",
        "a batched matrix product needs {0} and got {1}",
        "For [b, n, k] times [b, k, m], the second operand must begin with b and k.",
        "A `transpose(-2, -1)` is missing, or the batch is on another axis in one of them.",
    ),
    _shape(rf"expected input{SHAPE} to have {N} channels, but got {N}", *_CHANNELS, _of_channels),
    _shape(
        rf"input's shape is {SHAPE}; the filter's channels is {N}",
        "a convolution built for {1} channels got {0}",
        _CHANNELS[1],
        _of_channels,
    ),
    _shape(
        r"Expected \dD \(unbatched\) or \dD \(batched\) input|expected \dD( or \dD)? input \(got|"
        r"Expected input to be \dD or \dD|Tensors must have same number of dimensions|"
        r"Dimension out of range \(expected|too many indices for tensor of dimension",
        "a tensor has another number of axes than is expected",
        "An axis was lost or added on the way.",
        "A bare `squeeze()` also drops a batch of one; or a batch or channel axis was never added.",
    ),
    _shape(
        r"Kernel size can't be greater than actual input size|Output size is too small",
        "the input has become smaller than the kernel",
        "Each stride and pooling shrinks it, and too little is left for this layer.",
        "Use larger inputs, padding, fewer poolings or an adaptive pooling.",
    ),
    _shape(
        rf"size of tensor a \({N}\) must match the size of tensor b \({N}\) at non-singleton "
        rf"dimension {N}",
        "sizes {0} and {1} meet on axis {2}",
        _ELEMENTWISE,
        _PAIRED,
    ),
    _shape(
        rf"Broadcast dimension mismatch.{{0,80}}?X = {SHAPE} and the shape of Y = {SHAPE}",
        "shapes {0} and {1} do not broadcast",
        _ELEMENTWISE,
        _PAIRED,
    ),
    _shape(
        rf"output with shape {SHAPE} doesn't match the broadcast shape {SHAPE}",
        "a result of shape {1} does not fit into {0}",
        "An operation in place cannot enlarge the tensor that it writes to.",
        "A grey image meets three means in `Normalize`, or `+=` has the smaller tensor on its "
        "left.",
    ),
    _shape(
        rf"expanded size of the tensor \({N}\) must match the existing size \({N}\)",
        "an axis of {1} cannot be expanded to {0}",
        "Only an axis of size 1 can be expanded, as in an assignment to a slice.",
        "A sequence is longer than a stored table or mask, or the last batch is short.",
    ),
    _shape(
        rf"shape '{SHAPE}' is invalid for input of size {N}",
        "{1} elements cannot take the shape {0}",
        _RESHAPED,
        _FIXED_SIZE,
    ),
    _shape(
        rf"X's size = {N}, (?:'shape'|shape) is {SHAPE}",
        "{0} elements cannot take the shape {1}",
        _RESHAPED,
        _FIXED_SIZE,
    ),
    _shape(
        r"view size is not compatible with input tensor's size and stride",
        "`view` was given a tensor that is not contiguous",
        "After `transpose` or `permute`, this shape needs a copy, which `view` never makes.",
        "Use `reshape`.",
    ),
    _shape(
        rf"must match except in dimension \d+\. Expected size {N} but got size {N}",
        "tensors of sizes {0} and {1} cannot be joined",
        _JOINED,
        _PAIRED,
    ),
    _shape(
        rf"input\[0\]'s shape = {SHAPE}, input\[\d+\]'s shape = {SHAPE}",
        "tensors of shapes {0} and {1} cannot be joined",
        _JOINED,
        _PAIRED,
    ),
    _shape(
        rf"input batch_size \({N}\) to match target batch_size \({N}\)",
        "the loss got {0} predictions and {1} labels",
        "Their first axes differ, so a reshape has moved something into or out of the batch axis.",
        "`x.view(-1, n)` with a wrong `n`; or only one of the two was flattened over time.",
    ),
    _shape(
        r"multi-target not supported|Expected target size \[|only batches of spatial targets|"
        r"Input\(Logits\) and Input\(Label\) should in same shape",
        "the labels' shape does not fit the class scores",
        _TARGETS,
        "Squeeze an axis of 1, or take `argmax` of one-hot labels. For sequences, flatten both.",
    ),
    _shape(
        rf"[Tt]arget size \({SHAPE}\) (?:must be the same as|that is different to the) input "
        rf"size \({SHAPE}\)",
        "the target is {0} and the prediction {1}",
        "This loss compares them element by element.",
        "Squeeze the prediction's last axis of 1. For one label among classes, use cross-entropy.",
    ),
    _shape(
        rf"more than 1 value per channel when training, got input size {SHAPE}",
        "BatchNorm got a batch of one, {0}",
        "In training mode it needs at least two values of each channel to take a variance.",
        "The last batch has one sample: pass `drop_last=True`. To predict, call `model.eval()`.",
    ),
    _sized(
        rf"running_mean should contain {N} elements not {N}",
        "BatchNorm built for {1} channels got {0}",
    ),
    _sized(
        rf"normalized_shape={SHAPE}, .{{0,80}}? got input of size ?{SHAPE}",
        "LayerNorm built for {0} got {1}",
    ),
    _sized(
        rf"got weight of shape {SHAPE} and input of shape {SHAPE}",
        "GroupNorm built for {0} channels got {1}",
    ),
    _sized(
        rf"equal to input_size\. Expected {N}, got {N}", "an RNN built for {0} features got {1}"
    ),
    _sized(
        rf"expecting embedding dimension of {N}, but got {N}",
        "attention built for {0} features got {1}",
    ),
    _shape(
        rf"Expected hidden(?:\[\d\])? size {SHAPE}, got {SHAPE}",
        "an RNN needs a state of {0} and got {1}",
        "The state is [layers x directions, batch, hidden], also with `batch_first=True`.",
        "`batch_first` is not as the input has it, or a kept state meets a short last batch.",
    ),
    _shape(
        rf"shape of the mask {SHAPE} at index \d+ does not match the shape of the indexed "
        rf"tensor {SHAPE}",
        "a mask of {0} does not fit a tensor of {1}",
        "A boolean mask must have the sizes of the axes that it indexes.",
        "One of the two was shifted, flattened or filtered, and the other not.",
    ),
    _shape(
        r"implicitly created only for scalar outputs|elements cannot be converted to Scalar",
        "one number was needed, and the tensor has several",
        "`backward()` and `item()` take a tensor of one element.",
        "The loss was not reduced, as with `reduction='none'` or `DataParallel`. Take its mean.",
    ),
    Entry(
        "exception/device",
        r"found at least two devices, ([\w:]{1,20}) and ([\w:]{1,20})",
        "tensors on {0} and {1} meet in one operation",
        "PyTorch never moves a tensor by itself.",
        _MOVED,
    ),
    Entry(
        "exception/device",
        r"to be on the same device, but got|is not on the expected device|Input type "
        r"\((?:torch\.(?:cuda|mps)|MPS)[\w.]+\) and "
        r"weight type \(torch\.(?!cuda|mps)|Input type \(torch\.(?!cuda|mps)[\w.]+\) and weight "
        r"type \((?:torch\.(?:cuda|mps)|MPS)|"
        r"indices should be either on cpu or on the same device|tensors are not at the same device",
        "tensors on two devices meet in one operation",
        "PyTorch never moves a tensor by itself.",
        _MOVED,
    ),
    Entry(
        "exception/device",
        r"can't convert ([\w:]{1,20}) device type tensor to numpy",
        "NumPy was given a tensor on {0}",
        "NumPy, and so scikit-learn and Matplotlib, can only read the host's memory.",
        "Pass `x.detach().cpu()`.",
    ),
    _mixed(rf"must have the same dtype, but got {_TYPE} and {_TYPE}"),
    _mixed(rf"to have the same dtype, but got: {_TYPE} != {_TYPE}"),
    _mixed(
        r"query, key, and value to have the same dtype",
        "attention got queries, keys and values of different types",
    ),
    _mixed(
        rf"(?:Input type|input dtype) {_TYPE} (?:and (?:weight|bias) type|does not match weight "
        rf"dtype) {_TYPE}",
        "a layer of {1} got an input of {0}",
    ),
    _mixed(
        rf"[Ee]xpected (?:object of )?scalar type {_TYPE} but (?:found|got scalar type) {_TYPE}"
    ),
    _mixed(rf"Found dtype {_TYPE} but expected {_TYPE}"),
    _mixed(rf"trying to retrieve {_TYPE} does not match the type of data {_TYPE}"),
    _mixed(r"mixed dtype \(CPU\)", "a normalization's input and weights differ in type"),
    _mixed(
        rf"result type {_TYPE} can't be cast to the desired output type {_TYPE}",
        "a result of {0} cannot be written into {1}",
    ),
    Entry(
        "exception/type",
        rf"(?:target dtype to be Long or Byte, but got|scalar types: Long, Int; but got|only "
        rf"support int32 and int64, but get) {_TYPE}",
        "labels or indices are {0}, and must be integers",
        "An embedding and a classification loss use them to look up a row.",
        "Make them int64 where they are made. `torch.Tensor(...)` and `torch.zeros` give floats.",
    ),
    Entry(
        "exception/type",
        rf"(?:\" not implemented for|complex dtype\. Got:|Selected wrong DataType|but got mask "
        rf"with dtype) {_TYPE}",
        "this operation does not take {0}",
        "It has no kernel for that type on this device.",
        "Means and layers need floats, class labels int64, and masks bool. Cast where it is made.",
    ),
)
