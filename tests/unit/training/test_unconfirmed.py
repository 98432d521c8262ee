"""A NaN that ruins no weight is judged by what the program does with it."""

import math
import sys
from math import isnan as is_broken
from math import nan

import numpy as np
import pytest
from support.fake_adapter import Training

from firstfault.findings import Severity
from firstfault.watched import events


def severities(training):
    training.core.finish()
    return [finding.severity for finding in training.findings]


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([1, 1, nan, 1], Severity.NOTE),
        ([nan] * 8 + [1], Severity.ERROR),
        ([nan] * 7 + [1], Severity.NOTE),
        ([nan] * 3, Severity.ERROR),
        ([1] + [nan] * 99, Severity.NOTE),
        ([1] + [nan] * 100, Severity.ERROR),
    ],
)
def test_bad_loss_with_finite_gradients_is_an_error_only_if_it_stays(tmp_path, losses, expected):
    training = Training(tmp_path)

    for loss in losses:
        training.step(loss=loss)

    assert (severities(training), len(training.diagnosed)) == ([expected], 1)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([{}] * 20, []),
        ([{"loss": nan}] * 7, [Severity.NOTE]),
        ([{"loss": nan}] * 8, [Severity.ERROR]),
        ([{"loss": nan}] * 4 + [{}] + [{"loss": nan}] * 4, [Severity.NOTE]),
        ([{"scale": 2.0**-11}], [Severity.ERROR]),
    ],
)
def test_skips_of_a_scaler_are_an_error_only_where_no_scale_helps(tmp_path, steps, expected):
    training = Training(tmp_path)

    for step in steps:
        training.step(math.inf, skipped=True, **step)

    assert severities(training) == expected
    assert {summary.gradient_norm for summary in training.history.summaries} == {None}


@pytest.mark.parametrize(("on_fault", "mended"), [("continue", False), ("skip", True)])
def test_bad_buffers_are_put_back_only_on_request(tmp_path, on_fault, mended):
    training = Training(tmp_path, on_fault)

    training.step(bad_buffers=["running_var"])

    assert (training.buffers_mended, training.weight.value) == ([mended], 0.9)
    assert training.findings[0].rule == "nonfinite/buffer"


def is_bad(value):
    return not math.isfinite(value)


def check(value):
    return is_bad(value)


def check_rate(value, rate=0.1):
    return math.isnan(rate)


class Meter:
    def add(self, value):
        self.is_sound = value == value


def tests_as_it_reads(read):
    if math.isnan(read()):
        print("loss", read())


def tests_far_below(read):
    loss = read()
    steps = 0
    for _ in range(5):
        steps += 1
    rate = 0.1
    rate /= steps
    rate *= 2
    steps -= 1
    if math.isnan(loss):
        print("loss", loss)


def prints_and_then_tests(read):
    loss = read()
    print("loss", loss)
    return loss != loss


def tests_under_another_name(read):
    print("loss", loss := read())
    return is_broken(loss)


def tests_in_a_helper_of_a_helper(read):
    loss = read()
    print("loss", loss)
    return check(loss)


def tests_in_a_method(read):
    meter = Meter()
    meter.add(read())
    print("loss", nan)


def tests_what_a_function_returns(read):
    def evaluate():
        return read()

    losses = [evaluate(), 1.0]
    print("losses", losses)
    return np.isfinite(losses)


def tests_the_total_of_a_long_loop(read):
    total = read()
    for _ in range(500):
        total += 1
    if np.isnan(total):
        print("total", total)


def filters_a_list(read):
    losses = [read(), 1.0]
    print(losses)
    return [loss for loss in losses if loss == loss]


def sums_a_generator(read):
    losses = [read(), 1.0]
    print(losses)
    return sum(1 for loss in losses if math.isnan(loss))


def compares_with_infinity(read):
    loss = read()
    print("loss", loss)
    return loss == float("inf")


def tests_an_item(read):
    losses = {"train": 1.0, "validation": read()}
    print(losses)
    return math.isnan(losses["validation"])


def tests_another_item(read):
    losses = {"train": 1.0, "validation": read()}
    print(losses)
    return math.isnan(losses["train"])


def tests_only_when_debugging(read, is_debugging=False):
    loss = read()
    print("loss", loss)
    return is_debugging and math.isnan(loss)


class Monitor:
    def __init__(self):
        self.history = [1.0]

    def check(self):
        return math.isnan(self.history[-1])


def has_a_monitor_test_another_number(read):
    print("loss", read())
    monitor = Monitor()
    monitor.check()


def only_prints(read):
    print("loss", read())


def names_a_test_in_a_string(read):
    print("isnan", read())


def tests_another_number(read):
    loss, rate = read(), 0.1
    if math.isnan(rate):
        return
    print("loss", loss)


def tests_in_a_branch_that_does_not_run(read, is_strict=False):
    loss = read()
    if is_strict:
        assert not math.isnan(loss)
    print("loss", loss)


def calls_a_helper_that_tests_another_number(read):
    loss = read()
    check_rate(loss)
    print("loss", loss)


HANDLES = [
    *(tests_as_it_reads, tests_far_below, prints_and_then_tests, tests_under_another_name),
    *(tests_in_a_helper_of_a_helper, tests_in_a_method, tests_what_a_function_returns),
    *(tests_the_total_of_a_long_loop, filters_a_list, sums_a_generator),
    *(compares_with_infinity, tests_an_item),
]
IGNORES = [
    *(only_prints, names_a_test_in_a_string, tests_another_number),
    *(tests_in_a_branch_that_does_not_run, calls_a_helper_that_tests_another_number),
    *(tests_another_item, tests_only_when_debugging, has_a_monitor_test_another_number),
]
for program in (*HANDLES, *IGNORES):
    program.__test__ = False


@pytest.mark.parametrize("program", HANDLES)
def test_nan_that_the_program_tests_is_no_finding(tmp_path, program):
    training = Training(tmp_path)

    program(lambda: training.read(nan))

    assert (severities(training), sys.gettrace()) == ([], None)
    assert training.diagnosed == [] or program is tests_the_total_of_a_long_loop


@pytest.mark.parametrize("program", IGNORES)
def test_nan_that_the_program_only_prints_is_an_error(tmp_path, program):
    training = Training(tmp_path)

    program(lambda: training.read(nan))

    assert (severities(training), sys.gettrace()) == ([Severity.ERROR], None)
    assert "printed the value" in training.findings[0].aftermath


def test_loop_that_reads_nan_after_nan_is_diagnosed_while_it_runs(tmp_path, is_strict=False):
    training = Training(tmp_path)

    for _ in range(50):
        loss = training.read(nan)
        if is_strict:
            assert not math.isnan(loss)

    assert len(training.diagnosed) == 1
    assert severities(training) == [Severity.NOTE]


def test_test_that_may_follow_the_training_leaves_only_a_note(tmp_path):
    training, losses = Training(tmp_path), []

    def train():
        for _ in range(3):
            losses.append(training.read(nan))
            print(losses)
            training.step()
        return np.nanmean([*losses, 1.0])

    train()

    assert severities(training) == [Severity.NOTE]
    assert "may test it later" in training.findings[0].aftermath


def test_dict_that_locals_gave_stays_as_it_was(tmp_path):
    def train(read, rate=0.1):
        settings = locals()
        loss, rate = read(), 0.5
        return settings, math.isnan(loss * rate)

    training = Training(tmp_path)
    settings, _ = train(lambda: training.read(nan))

    assert (sorted(settings), settings["rate"], severities(training)) == (["rate", "read"], 0.1, [])


def test_one_test_does_not_excuse_the_nans_of_later_model_calls(tmp_path):
    training = Training(tmp_path)

    tests_as_it_reads(lambda: training.read(nan))
    training.step()
    only_prints(lambda: training.read(nan))

    assert severities(training) == [Severity.ERROR]


def test_debugger_keeps_its_trace_function_and_no_guess_is_made(tmp_path):
    training, debugger = Training(tmp_path), lambda *told: None

    sys.settrace(debugger)
    try:
        prints_and_then_tests(lambda: training.read(nan))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)

    assert severities(training) == []
    assert "whether the program tests" in training.told(events.NotChecked)[0].text
