"""Every rule, once. `firstfault explain`, the report's checks and docs/rules.md all read this."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Needs(Enum):
    """What must have been seen before a rule counts as passed."""

    PROCESS = auto()
    FRAMEWORK = auto()
    MODEL = auto()
    UPDATE = auto()


@dataclass(frozen=True, kw_only=True)
class Rule:
    id: str
    needs: Needs
    summary: str
    details: str
    limits: str
    faulty: str = ""
    fixed: str = ""

    @property
    def family(self) -> str:
        return self.id.partition("/")[0]


_NONFINITE = (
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
            "infinity such as an attention mask is not blamed."
        ),
        faulty="loss = -(target * probability.log()).sum()",
        fixed="loss = -(target * logits.log_softmax(dim=-1)).sum()",
        limits=(
            "A fused kernel is one operation. A non-finite training loss whose gradients are "
            "finite harms no weight, and is only a note."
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
            "No update spoiled it. It was never initialised, came from a bad checkpoint, or was "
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
            "value that spoiled the buffer. The program is not stopped."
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
            "The optimizer's own arithmetic failed. Most often the parameters are float16, in "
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
        id="nonfinite/unlocated",
        needs=Needs.MODEL,
        summary="a non-finite value whose birth could not be found",
        details=(
            "The value is real, but replaying the step did not make it again, or it came from "
            "code that is not taped. The finding says which, and gives the earliest call whose "
            "result is still alive and bad. Run again with `--deep-from STEP`, which checks each "
            "operation as it runs."
        ),
        limits="`--deep` is many times slower, and runs compiled code eagerly.",
    ),
)

_INDEX = (
    Rule(
        id="index/position",
        needs=Needs.FRAMEWORK,
        summary="a sequence longer than the model's position table",
        details=(
            "The indices count up along the sequence and run off the table. The finding gives "
            "the longest input that fits. That can be less than the table's size: RoBERTa and "
            "its relatives number positions from `padding_idx + 1`, so 514 rows hold 512 tokens, "
            "special tokens included."
        ),
        faulty="block_size = config.max_position_embeddings",
        fixed="block_size = config.max_position_embeddings - config.pad_token_id - 1",
        limits="Models with rotary or relative positions have no table, and raise no error.",
    ),
    Rule(
        id="index/length-sentinel",
        needs=Needs.FRAMEWORK,
        summary='a tokenizer\'s "no limit" value used as a length',
        details=(
            "A tokenizer that does not know its model's limit sets `model_max_length` to "
            "`int(1e30)`. As a block size, or with `truncation=True`, that cuts nothing; as a "
            "size or a `max_length`, it overflows."
        ),
        faulty="block_size = tokenizer.model_max_length",
        fixed="block_size = min(tokenizer.model_max_length, 512)",
        limits="Found when it ends in an exception, while the tokenizer or the variable is alive.",
    ),
    Rule(
        id="index/token-type",
        needs=Needs.FRAMEWORK,
        summary="a token type that the model has no row for",
        details=(
            "BERT marks the second sentence of a pair with token type 1. RoBERTa was trained "
            "without token types, and its table has one row."
        ),
        faulty="model(input_ids=ids, token_type_ids=segments)",
        fixed="model(input_ids=ids)",
        limits="The table or the argument must be named for token types or segments.",
    ),
    Rule(
        id="index/vocabulary",
        needs=Needs.FRAMEWORK,
        summary="an id past the end of an embedding table",
        details=(
            "The tokenizer has more tokens than the model has rows, because tokens were added or "
            "it belongs to another model; or ids start at 1, or are not consecutive."
        ),
        faulty='tokenizer.add_tokens(["<image>"])',
        fixed='tokenizer.add_tokens(["<image>"])\nmodel.resize_token_embeddings(len(tokenizer))',
        limits="The token's text is given only for a Transformers tokenizer that is still alive.",
    ),
    Rule(
        id="index/label",
        needs=Needs.FRAMEWORK,
        summary="a class label outside 0 to classes - 1",
        details=(
            "A loss or `one_hot` got a label that has no class: labels start at 1, the head has "
            "too few outputs, or a marker such as 255 or -1 is not the loss's `ignore_index`."
        ),
        faulty="loss = F.cross_entropy(logits, stars)  # 1 to 5, with five outputs.",
        fixed="loss = F.cross_entropy(logits, stars - 1)",
        limits="Labels that start at 1 are told from a missing class by the labels at hand.",
    ),
    Rule(
        id="index/out-of-range",
        needs=Needs.FRAMEWORK,
        summary="any other index outside its tensor",
        details=(
            "Tensor indexing, `gather`, `scatter`, `index_select` and their kin. The finding "
            "gives the value, its place, the size of the dimension and the line that computed "
            "the index. On CUDA the index is clamped before the kernel sees it, and IndexError "
            "is raised before any result is read or any weight is updated."
        ),
        faulty="cell = (centre * cells).long()  # A centre of 1.0 gives `cells`.",
        fixed="cell = (centre * cells).long().clamp(max=cells - 1)",
        limits="An exception that the program catches is not a finding.",
    ),
)

_CRASH = (
    Rule(
        id="crash/signal",
        needs=Needs.PROCESS,
        summary="a process that died of SIGSEGV, SIGBUS, SIGFPE, SIGILL or SIGABRT",
        details=(
            "The finding gives the step, the Python line, the native library, and what the "
            "faulting address was: a read-only memory map, a file that shrank, full shared "
            "memory, a null pointer or the end of the stack. Loader workers are covered."
        ),
        faulty='x = torch.from_numpy(np.load(path, mmap_mode="r")[:32])\nx.clamp_(-1, 1)',
        fixed='x = torch.from_numpy(np.load(path, mmap_mode="r")[:32].copy())\nx.clamp_(-1, 1)',
        limits=(
            "The library and the address are known on Linux on x86-64 only. If the command "
            "still exits with 0, this is a note."
        ),
    ),
    Rule(
        id="crash/killed",
        needs=Needs.PROCESS,
        summary="a process that was ended by SIGKILL",
        details=(
            "SIGKILL comes from the kernel's out-of-memory killer, a scheduler or a person. The "
            "finding gives the step, the last line seen and the course of memory use. Where the "
            "kernel counted a kill for memory during the run, it is `crash/out-of-memory`."
        ),
        limits="No handler runs, so the line is that of the last PyTorch call that was seen.",
    ),
    Rule(
        id="crash/out-of-memory",
        needs=Needs.PROCESS,
        summary="an allocation that failed, or a kill for lack of memory",
        details=(
            "The finding gives the step, the line, the size asked for, and whether memory had "
            "been growing. Growth from step to step means that something is kept, often a loss "
            "with its graph. Without growth, one step needs more than there is."
        ),
        faulty="losses.append(loss)",
        fixed="losses.append(loss.item())",
        limits="It does not say which object holds the memory.",
    ),
)

RULES = {rule.id: rule for rule in (*_NONFINITE, *_INDEX, *_CRASH)}
