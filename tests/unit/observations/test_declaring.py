import copy
import dataclasses
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstfault.observations.common import Maker
from firstfault.observations.declaring import plain_data


def declared_by(decorator):
    @decorator(frozen=True, kw_only=True)
    class Reading:
        name: str
        value: float = 0.0

    return Reading


OURS, STOCK = declared_by(plain_data), declared_by(dataclasses.dataclass)
FIELDS = st.fixed_dictionaries(
    {"name": st.sampled_from("ab")}, optional={"value": st.sampled_from([0.0, 1.5, -0.0])}
)


@given(FIELDS, FIELDS)
def test_plain_data_compares_hashes_and_prints_as_a_frozen_dataclass(first, second):
    def behaviour(kind):
        one, other = kind(**first), kind(**second)
        changed = dataclasses.replace(one, name="c")
        return one == other, hash(one), repr(one), dataclasses.asdict(changed)

    assert behaviour(OURS) == behaviour(STOCK)
    assert OURS(**first) != STOCK(**first)


def test_plain_data_is_frozen_and_survives_a_trip_from_a_fork():
    maker = Maker("sqrt", None)

    with pytest.raises(dataclasses.FrozenInstanceError):
        maker.op = "log"
    assert pickle.loads(pickle.dumps(maker)) == copy.deepcopy(maker) == maker
