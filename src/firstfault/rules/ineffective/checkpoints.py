"""A checkpoint that did not end up in the model that ran."""

from __future__ import annotations

from firstfault.findings import Finding, Location
from firstfault.observations.ineffective import CheckpointLoad
from firstfault.rules import words

# Starting a head or the top layers afresh is a common plan; starting nearly all of it is not.
_MOST_REINITIALISED = 0.7


def judge_load(load: CheckpointLoad) -> Finding | None:
    call, model = f"`{load.function}`", f"the {load.model}"
    other: tuple[Location | None, str] = (None, "")
    if load.replaced_at:
        title = "the loaded model is thrown away, and a fresh one runs"
        cause = (
            f"{call} filled a {load.model} that was deleted before it ran. The one that "
            f"runs{words.line(load.replaced_at)} still has its initial weights."
        )
        fix = (
            "`from_pretrained` returns a new model: assign its result, and run that."
            if load.function == "from_pretrained"
            else "Run the model that was loaded, or load the weights into the one that runs."
        )
        other = (load.replaced_at, "this model was never loaded")
    elif load.own_tensors:
        title = "the checkpoint is the model's own weights, so loading it changes nothing"
        cause = (
            f"All {load.parameters} tensors given to {call} share their memory with {model}; "
            "`state_dict()` makes no copy."
        )
        fix = (
            "Keep `copy.deepcopy(model.state_dict())`; or, if keys are filtered, check that any "
            "match."
        )
    elif not load.loaded or load.renamed:
        title = (
            "the checkpoint loads nothing"
            if not load.loaded
            else "part of the checkpoint is not loaded, as its keys have another prefix"
        )
        unexpected, missing = load.renamed[0] if load.renamed else (load.unexpected, load.missing)
        cause = words.sentences(
            f"{call} loaded {load.loaded} of the {load.parameters} parameters of {model}, from a "
            f"checkpoint with {load.entries} keys; the others stay as they were.",
            f"The checkpoint has the key `{unexpected}`, where the model has `{missing}`."
            if unexpected
            else "No key matched.",
            f"{len(load.renamed)} keys differ only by such a prefix."
            if len(load.renamed) > 1
            else None,
        )
        fix = (
            "Rename the keys to the model's, and check the missing and unexpected keys that the "
            "load reports, which `strict=False` lets pass."
        )
    elif load.overwritten_by and load.reinitialised >= _MOST_REINITIALISED * load.matrices:
        by = load.overwritten_by
        title = "the loaded weights are overwritten before they are used"
        cause = (
            f"{call} loaded the checkpoint, but before {model} first ran, "
            f"`{by.op}`{words.line(by.location)} initialised {load.reinitialised} of its "
            f"{load.matrices} weight matrices again."
        )
        fix = "Initialise first and load afterwards, or initialise only the new layers."
        other = (by.location, "this overwrites them")
    else:
        return None
    return words.warning(
        "ineffective/checkpoint",
        title,
        cause,
        fix,
        (load.location, "the checkpoint is loaded here"),
        other,
        (load.overwritten_from, "called from here"),
        op=load.function,
        evidence={
            "loaded": load.loaded,
            "parameters": load.parameters,
            "reinitialised": load.reinitialised,
        },
    )
