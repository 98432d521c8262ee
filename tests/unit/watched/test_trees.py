"""The one walker: what it takes for a container, and that it runs none of the user's code."""

from collections import OrderedDict, UserDict, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from firstfault.compare.calls import flattened
from firstfault.frameworks.torch.base.values import tensors_in
from firstfault.watched.trees import leaves, mapped


class Pair(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@dataclass(slots=True)
class Slotted:
    first: object
    second: object


class Items(list):
    pass


CONTAINERS = [
    Pair,
    Frozen,
    Slotted,
    lambda *both: both,
    lambda *both: list(both),
    lambda *both: Items(both),
    lambda a, b: {"a": a, "b": b},
    lambda a, b: OrderedDict(a=a, b=b),
    lambda a, b: UserDict(a=a, b=b),
    lambda a, b: defaultdict(list, a=a, b=b),
]
SHAPES = st.recursive(
    st.integers(1, 9) | st.just("text"),
    lambda inner: st.tuples(st.sampled_from(CONTAINERS), inner, inner),
    max_leaves=8,
)


def built(shape, change=lambda number: number):
    if isinstance(shape, tuple):
        return shape[0](built(shape[1], change), built(shape[2], change))
    return change(shape) if isinstance(shape, int) else shape


def numbers_of(shape):
    if isinstance(shape, tuple):
        return numbers_of(shape[1]) + numbers_of(shape[2])
    return [shape] if isinstance(shape, int) else []


@given(SHAPES)
def test_finding_naming_and_changing_agree_on_every_container(shape):
    value = built(shape)

    changed = mapped(value, lambda number: -number, int)

    assert leaves(value, int) == list(flattened(value, int).values()) == numbers_of(shape)
    assert repr(changed) == repr(built(shape, lambda number: -number))
    assert repr(value) == repr(built(shape))


@pytest.mark.parametrize("base", [dict, OrderedDict, UserDict, list, tuple])
def test_no_method_of_the_users_is_run(base):
    class Own(base):
        pass

    value = Own({1: 1} if base not in (list, tuple) else [1])
    for name in ("init", "iter", "len", "getitem", "setitem", "getattr", "setattr", "reduce_ex"):
        setattr(Own, f"__{name}__", lambda *_: pytest.fail("it was run"))
    Own.items = Own.values = Own.keys = Own.__init__

    changed = mapped(value, lambda number: number + 1, int)

    assert (type(changed), leaves(changed, int), leaves(value, int)) == (Own, [2], [1])


def test_output_that_holds_a_value_as_item_and_attribute_has_both_changed():
    class Output(OrderedDict):
        pass

    output = Output(logits=1.5)
    output.logits, output.loss = output["logits"], None

    changed = mapped(output, lambda number: 2 * number, float)

    assert (changed["logits"], changed.logits, changed.loss) == (3.0, 3.0, None)


def test_cycle_ends():
    cycle = [1.0]
    cycle.append(cycle)

    assert set(leaves(cycle, float)) == set(flattened(cycle, float).values()) == {1.0}
    assert mapped(cycle, lambda number: -number, float)[1][0] == -1.0


def test_pytorchs_own_containers():
    numbers = torch.tensor([3.0, 1.0])
    top, normal = numbers.topk(1), torch.distributions.Normal(numbers, numbers)

    changed = mapped([top, numbers.shape], torch.neg, torch.Tensor)

    assert changed[0].values == -3 and type(changed[1]) is torch.Size
    assert len(tensors_in({"policy": normal, "top": top, "ids": list(range(99))})) == 4
