from firstfault.observations.nonfinite import BadValue, Operation
from firstfault.training.growth import Rung, find_climb

OVERFLOW = Operation(
    op="linear",
    kernel="mm",
    result=BadValue(value=float("inf"), dtype="float32", shape=(), element=(), count=1),
)


def climb(peaks, modules):
    rungs = [
        Rung(peak, "mm", None, module, call, f"{module}.weight", module)
        for call, (peak, module) in enumerate(zip(peaks, modules, strict=True), 1)
    ]
    return find_climb(OVERFLOW, rungs, str, lambda module: 40)


def test_a_cell_that_is_called_in_a_loop_is_named():
    found = climb([1e4**n for n in range(9)], ["cell"] * 9)

    assert found.is_cell
    assert (found.growth.calls, found.growth.weight) == (40, "cell.weight")


def test_a_stack_has_one_stage_for_each_layer():
    found = climb([1, 1e6, 1e20, 1e26, 1e32], "abcde")

    assert [name for name, _ in found.growth.stages] == list("abcde")
    assert (found.growth.amplifier, found.growth.repeated) == ("c", False)


def test_one_jump_is_no_climb():
    assert climb([1, 2, 1e30, 2e30, 4e30], "abcde") is None
