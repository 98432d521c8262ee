from dataclasses import replace

from firstfault.findings import Severity
from firstfault.observations.divergence import (
    Comparison,
    Difference,
    Fault,
    Kind,
    Measured,
    Operation,
    OutputChange,
    Proof,
)
from firstfault.rules.divergence.checks import checks_of
from firstfault.rules.divergence.faults import findings_of

OFF = Difference(nmse=0.04, size=4)
PRODUCT = Operation(name="MUL_MAT", dtype="float32", ran_on="BLAS")
CLEAN = Comparison(output=OutputChange(name="y", difference=Difference()), limit=0.01)


def findings(**fields):
    return findings_of({"x": replace(CLEAN, **fields)}, "x")


def test_reference_that_left_the_cpu_is_warned_of():
    (finding,) = findings(strays=(PRODUCT, PRODUCT))

    assert (finding.rule, finding.severity) == ("divergence/placement", Severity.WARNING)
    assert "2 `MUL_MAT` on BLAS" in finding.cause
    assert findings() == ()


def test_forcing_that_took_no_effect_proves_nothing():
    proof = Proof(remedy="in float32", suspects=(), after=OFF, calls_changed=0, cured=False)
    fault = Fault(kind=Kind.OPERATION, blamed=Measured(PRODUCT, OFF, OFF, 1e-3), proof=proof)

    (finding,) = findings(faults=(fault,))

    assert finding.fix is None and "suspect" not in finding.cause


def test_what_was_not_measured_is_not_passed():
    states = {check.rule: check.state for check in checks_of(CLEAN, ())}

    assert (states["divergence/output"], states["divergence/weight"]) == ("passed", "skipped")
