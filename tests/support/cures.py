"""What is expected of the fixes and capsules of the faulty programs, whose runs are shared."""

import re
import textwrap

from firstfault.frameworks.torch.base.stored_tensors import loaded
from firstfault.frameworks.torch.capsule import program
from firstfault.storage.capsule_folder import read_capsule
from support.harness import firstfault, warm_plain

# Words of the verified fix. Every other program's fix must not claim to be verified.
CURES = {
    "input/faulty": "Drop each sample",
    "input/rare_row_made_in_set_up": "Drop each sample",
    "input/spectrogram_in_spawned_worker": "Drop each sample",
    "input/target_masked_too_late": "Drop each sample",
    "compiled/faulty": "Run `net` without `torch.compile`",
    "forward/faulty": "softmax(dim=1) + 1e-12).log()",
    "forward/accuracy_hides_it": "to the divisor",
    "forward/advantage_of_one": "returns.std(correction=0)",
    "forward/all_keys_padded": "all padding unmasked",
    "forward/both_logs_of_a_sigmoid": "in 2 places",
    "forward/compiled_model": "to the divisor",
    "forward/ctc_target_too_long": "criterion.zero_infinity = True",
    "forward/generate_with_cache": "firstfault.run_in_float32(model.transformer)",
    "forward/lightning_accumulates": "to the divisor",
    "forward/mask_times_infinity": "hidden * (-1e9)",
    "forward/nan_becomes_index": "to the divisor",
    "forward/stateful_and_random": "epsilon of 0.01",
    "forward/trainer_custom_loss": ".clamp(min=1)",
    "backward/faulty": "cosine.clamp(min=-0.999999, max=0.999999)",
    "backward/custom_optimizer": "+ 1e-12).sqrt()",
    "backward/distance_diagonal_in_checkpoint": "+ 1e-12).sqrt()",
    "backward/gradient_normalised_by_hand": "/= parameter.grad.norm() + 1e-12",
    "backward/graph_spans_two_optimizers": "(raw + 1e-12).pow",
    "backward/long_sequence_in_rnn": "firstfault.clip_error(model, ",
    "backward/long_sentence_in_decoder": "state.register_hook",
    "backward/loop_written_by_hand": "state.register_hook",
    "backward/repeated_eigenvalues": "along the diagonal",
    "buffer/faulty": "Drop each sample",
    "optimizer/faulty": "eps=0.0001",
    "optimizer/hand_written_rmsprop": "to the divisor",
    "explosion/faulty": "lr=5e-6",
    "explosion/rate_jumps_late": "from 10 to 0.1",
    "position/faulty": "to 16 tokens",
    "position/bert_too_long": "to 16 tokens",
    "position/sinusoid_too_short": "to 10 tokens",
    "length-sentinel/faulty": "to 16 tokens",
    "token-type/faulty": "token_type_ids=segments * 0",
    "vocabulary/faulty": "model.resize_token_embeddings(6)",
    "label/faulty": "ratings[picked] - 1",
    "label/void_pixels": "CrossEntropyLoss(ignore_index=255)",
}
# A verified fix is pasted in, and the program must then run to a finite end without firstfault.
# Programs that take seconds to import are left to benchmarks/pasted_fixes.py.
SLOW_TO_START = re.compile(r"transformers|lightning|torch\.compile|spawn")
FINITE_WEIGHTS = """
for _model in [value for value in globals().values() if isinstance(value, torch.nn.Module)]:
    assert all(weight.isfinite().all() for weight in _model.state_dict().values())
"""
WITHOUT_CAPSULE = re.compile(
    r"(compiled|unlocated|signal|killed|out-of-memory)/|.*(as_max_length|bert_too_long|sinusoid_too_short)"
)
REPLAYED_BY_COMMAND = {"backward/long_sentence_in_decoder", "label/faulty"}
ORDER = re.compile(
    r"(Replace|Before|After)\s+lines?\s+(\d+)(?:\s+to\s+(\d+))?,?\s+(?:with|add):\n((?: {13}.*\n)+)"
)


def pasted(source, printed):
    """Do to a script what its printed fix says, as a person would."""
    action, first, last, code = ORDER.search(printed[printed.index("\nfix ") :]).groups()
    lines, first, last = source.splitlines(keepends=True), int(first), int(last or first)
    start = first if action == "After" else first - 1
    indent = re.match(" *", lines[first - 1])[0]
    lines[start : last if action == "Replace" else start] = [
        textwrap.indent(textwrap.dedent(code), indent)
    ]
    return "".join(lines)


def with_edits(source, edits):
    """Do to a script what the report's `edits` say, as an editor would."""
    lines = source.splitlines()
    for edit in edits:
        start = edit["last_line"] if edit["action"] == "after" else edit["line"] - 1
        lines[start : edit["last_line"] if edit["action"] == "replace" else start] = edit["lines"]
    return "\n".join(lines) + "\n"


def assert_cured(run, name):
    fix = run.finding["fix"]
    assert bool(fix["verified"]) == (name in CURES) == ("Verified" in fix["text"]), run.stderr
    assert CURES.get(name, "") in fix["text"]
    if "state.register_hook" in CURES.get(name, ""):
        assert fix["tried"][0] == {
            "remedy": "clip the gradient norm to 1",
            "cured": False,
            "result": "the gradient is not finite",
        }
    if fix["edits"] and not SLOW_TO_START.search((run.folder / "train.py").read_text()):
        run_pasted(run)


def run_pasted(run):
    """The output of the program with its printed fix, which must end soundly."""
    source = pasted((run.folder / "train.py").read_text(), run.stderr)
    after = warm_plain(run.folder / "pasted", source + FINITE_WEIGHTS)
    assert after.status == 0, after.stderr
    assert not re.search(r"\b(nan|inf)\b|False", after.stdout)
    return after.stdout


def assert_capsule_replays(run, name):
    assert (run.finding["capsule"] is None) == bool(WITHOUT_CAPSULE.match(name)), run.stderr
    assert not list((run.folder / "out").glob(".*"))
    if run.finding["capsule"] is None:
        return
    (run.folder / "train.py").unlink()
    folder = run.folder / "out" / run.finding["capsule"]
    capsule = read_capsule(folder)
    tensors = {key: loaded(stored) for key, stored in capsule.tensors.items()}
    assert capsule.fault in program.run(capsule.path, tensors, "cpu")
    script = (folder / "repro.py").read_text()
    shown = warm_plain(folder, script)
    assert re.search("nan|inf", shown.stdout) or re.search("IndexError|Runtime", shown.stderr)
    assert (shown.status != 0) == (capsule.fault == "raises")
    if name in REPLAYED_BY_COMMAND:
        again = firstfault(run.folder / "out", "replay", "--out", "out", "capsule")
        assert (again.status, again.finding["id"]) == (1, run.finding["id"])
