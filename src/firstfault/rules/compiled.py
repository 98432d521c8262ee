"""Compiled code that makes a NaN which the eager code does not."""

from __future__ import annotations

import json

from firstfault.findings import Attempt, Finding, Fix, Severity
from firstfault.observations.compiled import Miscompiled


def judge_compiled(seen: Miscompiled) -> Finding:
    what = "gradients" if seen.backward else "results"
    dropout = " Dropout was off in both, as each draws its own." if seen.without_dropout else ""
    remedy, result = f"`{seen.name}` without `torch.compile`", f"finite {what}"
    fix = f"Run {remedy}. Verified: step {seen.step}, replayed so, has {result}."
    if seen.inputs:
        options = f"--candidate compile{' --backward' * seen.backward}"
        fix += (
            " To find the operation, put this in subject.py:\n"
            "    def step():\n"
            "        model = ...  # Not compiled, and with the weights that were saved.\n"
            f"        return model, torch.load({json.dumps(seen.inputs, ensure_ascii=False)})\n"
            "and run:\n"
            f"    firstfault compare subject.py:step {options}"
        )
    else:
        fix += " `firstfault compare SUBJECT --candidate compile` looks for the operation."
    return Finding(
        rule="nonfinite/compiled",
        severity=Severity.ERROR,
        title=f"compiled `{seen.name}` gives non-finite {what}, and the eager code does not",
        cause=(
            f"Step {seen.step} was replayed twice, on the same weights and inputs. Compiled, its "
            f"{what} are non-finite again; eagerly, they are finite.{dropout} So the compiled code "
            "is at fault."
        ),
        module=seen.name,
        step=seen.step,
        location=seen.location,
        label="the compiled code runs here",
        fix=Fix(fix, verified=True, tried=(Attempt(f"run {remedy}", True, result),)),
        reproduced=True,
    )
