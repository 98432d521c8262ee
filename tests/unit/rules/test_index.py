from hypothesis import given
from hypothesis import strategies as st

from firstfault.observations.candidates import GrowTable
from firstfault.observations.index import BadIndex, Tokenizer, Use
from firstfault.rules.choosing import for_index
from firstfault.rules.index import judge_index


def judge(use, value, size, **rest):
    return judge_index(BadIndex(step=0, op="lookup", use=use, value=value, size=size, **rest))


@given(rows=st.integers(8, 10_000), first=st.integers(0, 2), excess=st.integers(0, 500))
def test_longest_input_ends_on_the_last_row(rows, first, excess):
    finding = judge(Use.EMBEDDING, rows, rows, counts_from=first, high=rows + excess)

    assert finding.rule == "index/position"
    assert first + finding.evidence["longest_input"] - 1 == rows - 1


def test_token_ids_that_count_up_by_chance_are_not_positions():
    finding = judge(Use.EMBEDDING, 50, 50, counts_from=0, high=50, config={"vocab_size": 50})

    assert finding.rule == "index/vocabulary"


def test_tokenizer_without_a_limit_is_blamed_for_a_long_sequence():
    tokenizer = Tokenizer(size=100, max_length=int(1e30), token=None, special_tokens=2)

    finding = judge(Use.EMBEDDING, 514, 514, counts_from=2, high=700, tokenizer=tokenizer)

    assert finding.rule == "index/length-sentinel"
    assert "model_max_length = 512" in finding.fix.text and "510 for text" in finding.fix.text


def test_labels_are_said_to_start_at_one_only_on_enough_evidence():
    few, many = (judge(Use.CLASS, 5, 5, low=1, high=5, counted=count) for count in (4, 400))

    assert "start at 1" not in few.title + few.cause
    assert "start at 1" in many.title


@given(use=st.sampled_from(Use), size=st.integers(1, 10**6), offset=st.integers(-(10**9), 10**9))
def test_cause_always_gives_the_value_and_the_size(use, size, offset):
    value = size + offset if offset >= 0 else offset

    cause = judge(use, value, size).cause

    assert f"gets {value}" in cause
    assert str(size) in cause.replace(",", "")


def test_table_of_token_types_grows_for_the_types_and_not_for_what_they_were_made_from():
    types = {"use": Use.EMBEDDING, "value": 1, "size": 1, "high": 1, "argument": "token_type_ids"}

    plan = for_index(BadIndex(step=0, op="embedding", population=(0, 501, 502), **types))

    assert plan.ladders[0] == (GrowTable(2),)
