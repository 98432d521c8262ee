"""Messages about autograd, samples, checkpoints, memory and indices."""

from __future__ import annotations

from firstfault.rules import words
from firstfault.rules.messages.entry import SHAPE, Entry, N

_KEY = r'"([^"]{1,200})"'
_LARGE = "A size far above the usual comes from a broadcast, `one_hot` or one long sample."
_OVERWRITTEN = (
    "An operation kept this tensor for backward, and it was written to since. The traceback shows "
    "the backward pass, not the write."
)
_WRITERS = (
    "`+=`, `x[i] = ...`, `inplace=True`, or an optimizer's step between forward and backward."
)
_FREED = (
    "Backward frees what the graph had kept, and a later backward has reached that graph.",
    "A tensor from an earlier step, such as a hidden state or a running loss, needs `.detach()`. "
    "`retain_graph=True` only hides that.",
)
_PADDING = "Pad, crop or resize in the data set, or give the loader a `collate_fn` that pads."
_STACKED = "A loader stacks each field of its samples, which needs one shape."
_DROPS = "Trainer removes each column that is no named argument of the model's `forward`."
_FULL = (
    "If it fails in the first steps, lower the batch size or checkpoint activations. If later, "
    "something keeps tensors, such as a list of losses without `.item()`."
)


def _of_keys(missing: str, unexpected: str) -> str:
    if unexpected.endswith(f".{missing}"):
        prefix = unexpected.removesuffix(missing)
        return f"The saved keys have the prefix `{prefix}`. Remove it from each as you load."
    if missing.endswith(f".{unexpected}"):
        prefix = missing.removesuffix(unexpected)
        return f"The model's keys have the prefix `{prefix}`. Load before you wrap the model."
    if "." not in unexpected and unexpected not in ("weight", "bias"):
        return "The file holds a dict around the state dict. Pass its entry for the model."
    return "Layers were renamed, or the file is of another class. `strict=False` would skip them."


def _of_bytes(number: str) -> str:
    return f"That is {words.size(int(number))}. {_LARGE}"


ENTRIES = (
    Entry(
        "exception/in-place",
        rf"modified by an inplace operation: \[[\w.]+ {SHAPE}\].{{0,120}}? is at version {N}; "
        rf"expected version {N}",
        "a tensor of shape {0} that backward needs was overwritten",
        f"{_OVERWRITTEN} Its count of writes went from {{2}} to {{1}}.",
        _WRITERS,
    ),
    Entry(
        "exception/in-place",
        r"modified by an inplace operation",
        "a tensor that backward needs was overwritten",
        _OVERWRITTEN,
        _WRITERS,
    ),
    Entry(
        "exception/in-place",
        r"leaf Variable that requires grad is being used in an in-place",
        "a parameter was written to while gradients were on",
        "Autograd cannot record a write to the tensor that it takes the gradient of.",
        "Update it under `torch.no_grad()`, or compute a new tensor from it.",
    ),
    Entry(
        "exception/inference-mode",
        r"[Ii]nference tensors cannot be saved|update to inference tensor",
        "a tensor from inference mode is used outside it",
        "Autograd cannot save such a tensor, and it cannot be changed in place.",
        "A layer has cached it during an evaluation. Use `torch.no_grad()` there.",
    ),
    Entry(
        "exception/freed-graph",
        r"backward through the graph a second time|backward twice for the same subgraph",
        "backward reached the graph of an earlier backward",
        *_FREED,
    ),
    Entry(
        "exception/no-graph",
        r"does not require grad and does not have a grad_fn|not have been used in the graph",
        "the loss is not connected to what is trained",
        "No chain of recorded operations leads from a tensor that requires a gradient to it.",
        "`detach`, `item`, `argmax`, NumPy or `torch.tensor(...)` cut it; or `no_grad` is on, or "
        "every parameter is frozen. `loss.requires_grad = True` only hides that.",
    ),
    Entry(
        "exception/uncaught",
        r"Can't call numpy\(\) on Tensor that requires grad",
        "NumPy was given a tensor that has a graph",
        "NumPy's operations are not recorded, so the gradient would be lost.",
        "For a metric or a plot, pass `x.detach()`. Inside a loss, use PyTorch's functions.",
    ),
    Entry(
        "exception/deepcopy",
        r"\(graph leaves\) support the deepcopy protocol",
        "`deepcopy` met a tensor that has a graph",
        "A module keeps a computed tensor as an attribute, such as its attention weights.",
        "Store it with `.detach()`. The old `weight_norm` and pruning keep such a tensor too.",
    ),
    Entry(
        "exception/collate",
        rf"equal size, but got {SHAPE} at entry {N} and {SHAPE} at entry {N}",
        "samples of shapes {0} and {2} cannot be stacked",
        f"{_STACKED} {{1}} and {{3}} are positions in the batch, not indices of the data set.",
        _PADDING,
    ),
    Entry(
        "exception/collate",
        r"resize storage that is not resizable|in list of batch should be of equal size|"
        r"expected sequence of length \d+ at dim|activate truncation and/or padding",
        "samples differ in size",
        f"{_STACKED} In a worker this shows as storage that is not resizable.",
        _PADDING,
    ),
    Entry(
        "exception/collate",
        r"batch must contain tensors, numpy arrays, numbers, dicts or lists; found (?:<class "
        r"')?([\w.<]{1,80})",
        "a sample holds a `{0}`, which cannot be collated",
        "The loader's default collate function knows no way to stack that type.",
        "Convert it in `__getitem__`, as with `ToTensor`. For None, filter those samples out.",
    ),
    Entry(
        "exception/dropped-column",
        r"did not return a loss from the inputs",
        "the model got no labels, and so returned no loss",
        _DROPS,
        "Name the targets' column `labels`, and use a model that has a head for the task.",
    ),
    Entry(
        "exception/dropped-column",
        r"batch received was empty|No columns in the dataset match the model's forward|"
        r"should supply an encoding or a list of encodings|Invalid key: \d+ is out of bounds for "
        r"size 0",
        "none of the model's inputs is left in the samples",
        _DROPS,
        "Tokenize the data set first, or pass `remove_unused_columns=False` if the collator does.",
    ),
    Entry(
        "exception/state-dict",
        rf"Missing key\(s\) in state_dict: {_KEY}.{{0,100000}}?Unexpected key\(s\) in "
        rf"state_dict: {_KEY}",
        "the model has `{0}`, and the checkpoint `{1}`",
        "Tensors are matched by their names, which are the paths of attributes in the model.",
        _of_keys,
    ),
    Entry(
        "exception/state-dict",
        rf"(Missing|Unexpected) key\(s\) in state_dict: {_KEY}",
        "only one of the model and the checkpoint has `{1}`",
        "A missing key is the model's; an unexpected one is the checkpoint's.",
        "The model was built with other layers or settings. `strict=False` would skip them.",
    ),
    Entry(
        "exception/state-dict",
        rf"size mismatch for ([\w.]{{1,200}}): copying a param with shape {SHAPE} from "
        rf"checkpoint, the shape in current model is {SHAPE}",
        "`{0}` is {2} in the model and {1} in the checkpoint",
        "The model was built with another size than the saved one. `strict=False` does not help.",
        "A vocabulary or a list of classes was built anew, or a setting has its default again.",
    ),
    Entry(
        "exception/state-dict",
        r"You set `?ignore_mismatched_sizes`? to `?False",
        "a layer has another size than in the pretrained checkpoint",
        "An argument such as `num_labels` changed the configuration that was saved.",
        "For a new head, pass `ignore_mismatched_sizes=True`, and train it.",
    ),
    Entry(
        "exception/state-dict",
        r"Expected state_dict to be dict-like, got <class '([\w.<>]{1,200})'",
        "`load_state_dict` was given a `{0}`",
        "It takes the dict that `state_dict()` returns.",
        "Pass `torch.load(path)` for a path, and `.state_dict()` of a model that was saved whole.",
    ),
    Entry(
        "exception/state-dict",
        r"loaded state dict (?:has a different number of parameter groups|contains a parameter "
        r"group)",
        "the optimizer has other parameters than the saved one",
        "Its state is matched to its parameter groups by position.",
        "Layers were frozen, unfrozen or added. Build it as it was when saved, and then load.",
    ),
    Entry(
        "crash/out-of-memory",
        r"(?:out of memory\. Tried to allocate|error on GPU \d+\. Cannot allocate) ([\d.]{1,20} "
        r"?\w+)"
        r"(?:.{0,200}?(?:of which|available memory is only) ([\d.]{1,20} ?\w+))?",
        "the device had no room for {0} more",
        "That is only the last request. What fills the device was allocated before it.",
        lambda _, free: words.sentences(free and f"{free} was free.", _FULL),
    ),
    Entry(
        "crash/out-of-memory",
        rf"(?:you tried to allocate|Fail to alloc memory of) {N} (?:bytes|size)",
        "the host refused a tensor of {0} bytes",
        "One request was larger than the memory, or the address space, that is left.",
        _of_bytes,
    ),
    Entry(
        "crash/out-of-memory",
        rf"Unable to allocate ([\d.]{{1,20}} \w+) for an array with shape {SHAPE}",
        "the host refused a NumPy array of {0}, of shape {1}",
        "One request was larger than the memory, or the address space, that is left.",
        _LARGE,
    ),
    Entry(
        "crash/out-of-memory",
        r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
        "a loader's worker was killed",
        "The kernel does that when the machine or the container runs out of memory.",
        "Use fewer workers, or keep the data set in arrays, which workers share, and not in lists.",
    ),
    Entry(
        "index/vocabulary",
        r"index out of range in self",
        "an id is past the end of an embedding table",
        "An id must be at least 0 and below `num_embeddings`; a position, below the longest "
        "length.",
        "Tokens were added without resizing the table, or a sequence was not truncated.",
    ),
    Entry(
        "index/label",
        r"Target (-?\d{1,20}) is out of bounds",
        "the label {0} is no class of the model's",
        "Labels must lie between 0 and the number of outputs less one.",
        "The labels count from 1, or a marker such as 255 needs `ignore_index`.",
    ),
)
# These say where it failed, and count only if nothing says why.
IN_WORKER = (
    Entry(
        "exception/data-set",
        r"Caught (\w{1,80}) in DataLoader worker process",
        "a data set or a collate function raised {0} in a worker",
        "The second traceback, after `Original`, is the worker's. It does not name the sample.",
        "One file is missing or broken, or `__len__` counts more samples than there are.",
    ),
    Entry(
        "crash/signal",
        r"DataLoader worker \(pid\(s\) [\d, ]{1,200}\) exited unexpectedly",
        "a loader's worker died",
        "The reason, if there was one, is further up in the log.",
        "/dev/shm or the memory is full, or a native library crashed in the data set.",
    ),
)
