"""Each fault is named, its printed fix works, and its twins are left alone."""

import re

import pytest
from paddle_adapter.scenarios import expectation, run_all, sources, variant, watch_all
from support.cures import pasted, with_edits

FAULTY = sources("faulty")
TORCH_WORDS = re.compile(r"torch|PyTorch|requires_grad|zero_grad|\.clamp|param_groups")


def text_of(finding):
    parts = [finding["title"], finding["cause"], finding["fix"]["text"], finding["aftermath"]]
    return " ".join([*filter(None, parts), f"step {finding['step']}"])


def test_each_fault_is_named_and_each_verified_fix_works_when_pasted(tmp_path, subtests):
    batch = watch_all(tmp_path / "watched", FAULTY)

    cured = {}
    for name, source in FAULTY.items():
        with subtests.test(name):
            line, kind, rule, words = expectation(source)
            (finding,) = batch.alarms(name)
            places = [finding["location"]] if kind == "expect" else finding["related"]
            text = text_of(finding)
            assert finding["rule"] == rule
            assert (f"{name}.py", line) in [(place["file"], place["line"]) for place in places]
            assert [word for word in words if word not in text] == []
            assert not TORCH_WORDS.search(text)
            assert batch.status(name) == 0
            if finding["fix"]["verified"]:
                cured[name] = with_edits(source, finding["fix"]["edits"])
    assert len(batch.run.alarms) == len(FAULTY)

    printed = batch.run.stderr.partition("--> long_sentence.py")[2]
    cured["as_printed"] = pasted(FAULTY["long_sentence"], printed)
    check = "\nassert all(p.isfinite().all() for p in model.parameters())\n"
    after = run_all(tmp_path / "pasted", {name: text + check for name, text in cured.items()})
    assert {"long_sentence", "loop_by_hand", "fused_recurrence", "both_logs"} < cured.keys()
    assert [name for name in cured if after.status(name)] == [], after.run.stderr
    assert [name for name in cured if re.search("nan|inf", after.output(name))] == []


@pytest.mark.parametrize("kind", ["fixed", "alike"])
def test_twins_get_no_alarm(tmp_path, kind):
    twins = {name: twin for name, source in FAULTY.items() if (twin := variant(source, kind))}

    batch = watch_all(tmp_path, twins)

    assert batch.run.alarms == [], batch.run.stderr
    assert [name for name in twins if batch.status(name)] == [], batch.run.stderr
