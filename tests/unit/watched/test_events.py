import json
import typing

import pytest

from firstfault.launch.collector import Collector
from firstfault.watched import events

KINDS = [kind for kind in vars(events).values() if hasattr(kind, "_fields")]


def test_every_declared_event_can_be_sent():
    assert set(KINDS) == set(typing.get_args(events.Event))


@pytest.mark.parametrize("kind", KINDS)
def test_event_comes_back_as_it_was_sent(kind):
    event = kind(*(f"{name}\n\u00e9" for name in kind._fields))

    received = events.decode(events.encode(event))

    assert (type(received), received, events.encode(event).count(b"\n")) == (kind, event, 1)


@pytest.mark.parametrize("told", [["Rumour", {}], ["Message", {"words": "hello"}]])
def test_unknown_event_is_a_failure_of_ours_and_later_ones_are_read(tmp_path, told):
    said = []
    lines = json.dumps(told).encode() + b"\n" + events.encode(events.Message("hello"))
    (tmp_path / "1.events").write_bytes(lines)
    collector = Collector(tmp_path, id, said.append)

    collector.poll(final=True)

    assert (collector.failed_checks["launcher"].error, said) == ("TypeError", ["hello"])


def test_line_that_a_full_disk_cut_short_is_passed_over(tmp_path):
    said, line = [], events.encode(events.Message("hello"))
    (tmp_path / "1.events").write_bytes(line[:9] + b"\n" + line)
    collector = Collector(tmp_path, id, said.append)

    collector.poll(final=True)

    assert (collector.failed_checks, said) == ({}, ["hello"])
