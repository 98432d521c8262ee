"""Files as people save them read as clean ones do, and past a limit the refusal is one line."""

import codecs
import io
import json
import os
import shutil
import sys
import threading
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import ROOT

from firstfault import files
from firstfault.cli import main
from firstfault.compare import input_files
from firstfault.doctor.symptoms import recognise
from firstfault.errors import UsageError
from firstfault.launch import silencing
from firstfault.storage.capsule_folder import read_capsule

FORMATS = ROOT / "tests/formats"
FOLDER = "mes données (2)"
MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
LOG = "époque 1\nImportError: /opt/_m.so: undefined symbol: f\nCUBLAS_STATUS_ALLOC_FAILED\n"
PROJECT = '# Café\n[tool.firstfault]\nignore = ["leak"]\nfail-on = "warning"\n'


def on_windows(text, encoding="utf-8"):
    return MARKS[encoding] + text.rstrip("\n").replace("\n", "\r\n").encode(encoding)


def saved_again(folder, target, encoding):
    shutil.copytree(folder, target)
    for file in [*target.rglob("*.json"), *target.rglob("*.csv")]:
        file.write_bytes(on_windows(file.read_text(), encoding))
    return target


def command(*arguments):
    """In this process: the status, and all that was printed."""
    said = io.StringIO()
    with redirect_stdout(said), redirect_stderr(said):
        return main(list(map(str, arguments))), said.getvalue()


def log_as_read(stream):
    with (
        mock.patch.object(sys, "stdin", io.TextIOWrapper(stream)),
        mock.patch("firstfault.cli.explain._explain_error") as explain,
    ):
        command("explain", "-")
    return explain.call_args.args[0]


def refusal(*arguments):
    status, said = command(*arguments)
    assert (status, said.count("\n")) == (2, 1), said
    return said


def sparse(file, size, start=b"", end=b""):
    with file.open("wb") as stream:
        stream.write(start)
        stream.seek(size)
        stream.write(end or b"\0")
    return file


@given(
    st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc", "Cf"]), min_size=1), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([("utf-8", b""), *MARKS.items()]),
)
def test_any_text_reads_alike_however_it_was_saved(lines, newline, form):
    encoding, mark = form

    assert files.decoded(mark + newline.join(lines).encode(encoding)) == "\n".join(lines)


@pytest.mark.parametrize("encoding", MARKS)
@pytest.mark.parametrize(
    ("stored", "arguments"),
    [
        ("run-1", ["report", "."]),
        ("run-1", ["report", ".", "--format", "html"]),
        ("nodes-1", ["report", "node-0", "node-1", "--format", "json"]),
        (".", ["doctor", "--diff", "run-1", "report-1.json"]),
    ],
    ids=["report", "curves", "nodes", "diff"],
)
def test_folder_that_was_saved_again_shows_the_same(
    tmp_path, monkeypatch, stored, arguments, encoding
):
    monkeypatch.chdir(FORMATS / stored)
    expected = command(*arguments)

    monkeypatch.chdir(saved_again(FORMATS / stored, tmp_path / FOLDER, encoding))

    assert command(*arguments) == expected and expected[0] != 2


@pytest.mark.parametrize("stored", ["capsule-1", "capsule-2", "operation-1"])
def test_capsule_that_was_saved_again_holds_the_same(tmp_path, stored):
    copy = saved_again(FORMATS / stored, tmp_path / FOLDER, "utf-16-le")

    assert read_capsule(copy) == read_capsule(FORMATS / stored)


@pytest.mark.parametrize("encoding", MARKS)
def test_settings_hold_however_they_were_saved(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_bytes(on_windows(PROJECT, encoding))

    assert silencing.read_project(tmp_path / FOLDER) == ({"leak/label-in-input"}, "warning")


@pytest.mark.parametrize(
    "raw",
    [on_windows(LOG, "utf-16-le"), LOG.encode("cp1252"), bytes(4096) + LOG.encode()],
    ids=["PowerShell", "Latin-1", "rotated"],
)
def test_log_holds_the_same_errors_however_it_was_saved(raw):
    found = recognise(log_as_read(io.BytesIO(raw)))

    assert found == recognise(LOG) and len(found) == 2


def test_only_the_ends_of_a_huge_log_are_read(tmp_path):
    log = sparse(tmp_path / "log", 2**40, b"first\n", b"\nlast")

    assert log_as_read(log.open("rb")).replace("\0", "").split() == ["first", "last"]
    assert len(log_as_read(open("/dev/zero", "rb"))) < 33 * 2**20  # noqa: SIM115


def test_comment_on_the_last_line_of_a_script_from_windows_counts(tmp_path):
    script = on_windows("a = 1\nb = (\n    2\n)  # firstfault: ignore[leak]\n")
    (tmp_path / "train.py").write_bytes(script)

    assert list(silencing.comments_in(str(tmp_path / "train.py"))) == [2, 3, 4]


def test_report_may_come_through_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_WAIT_FOR_WRITER_S", 300)
    os.mkfifo(pipe := tmp_path / "pipe")
    raw = (FORMATS / "report-1.json").read_bytes()
    threading.Thread(target=pipe.write_bytes, args=[raw], daemon=True).start()

    assert "gradient explodes" in command("report", pipe)[1]


@pytest.mark.parametrize(
    ("stored", "name", "arguments"),
    [
        ("run-1", "report.json", ["report", "."]),
        ("run-1", "report.json", ["doctor", "--diff", ".", "."]),
        ("nodes-1", "node-1/ranks-1.json", ["report", "node-0", "node-1"]),
        ("capsule-1", "capsule.json", ["replay", "."]),
        ("capsule-1", "tensors.safetensors", ["replay", "."]),
    ],
)
@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (os.mkfifo, "is a pipe, and nothing was written"),
        (lambda file: file.symlink_to("/dev/zero"), "is a device"),
        (lambda file: sparse(file, 2**40), "MiB, too large for"),
    ],
    ids=["pipe", "device", "terabyte"],
)
def test_what_has_no_end_is_refused(
    tmp_path, monkeypatch, stored, name, arguments, make, complaint
):
    monkeypatch.setattr(files, "_WAIT_FOR_WRITER_S", 0)
    monkeypatch.chdir(folder := shutil.copytree(FORMATS / stored, tmp_path / "copy"))
    (folder / name).unlink()
    make(folder / name)

    assert complaint in refusal(*arguments)


@pytest.mark.parametrize("levels", [100, 101, 400, 100_000])
@pytest.mark.parametrize("form", ["text", "html", "markdown", "sarif", "json"])
def test_report_shows_up_to_the_stated_depth_and_no_further(tmp_path, levels, form):
    nested = '{"a": ' * (levels - 4) + "0" + "}" * (levels - 4)
    text = (FORMATS / "report-1.json").read_text()
    for key in ("evidence", "environment"):
        text = text.replace(f'"{key}": {{', f'"{key}": {{"deep": {nested},')
    (tmp_path / "report.json").write_text(text)

    status, said = command("report", tmp_path, "--format", form)

    assert (status, "more than 100 levels" in said) == ((0, False) if levels == 100 else (2, True))


def test_settings_and_curves_past_their_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(FORMATS / "run-1", tmp_path / "copy"))

    sparse(folder / "metrics.csv", 2**40)
    assert "has a line of over 1 MiB" in refusal("report", ".", "--format", "html")
    sparse(folder / "pyproject.toml", 2**40)
    assert "holds over 4 MiB" in refusal("doctor")
    (folder / "pyproject.toml").write_text("[tool.firstfault]\nignore = " + "[" * 5000)
    assert "more than 100 levels" in refusal("doctor")


def test_input_past_its_limit_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "packed.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.getinfo("x.npy").file_size = 2**40
    huge = [sparse(tmp_path / name, 2**40) for name in ("a.npy", "a.safetensors")]

    for file in [tmp_path / "packed.npz", *huge]:
        with pytest.raises(UsageError, match="holds over 4 GiB"):
            input_files.read_arrays(file)
    with pytest.raises(UsageError, match="holds over 16 MiB"):
        input_files.read_text(sparse(tmp_path / "a.txt", 2**40))


def slots(value):
    """Each container in it, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value[:3]))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


ODD_VALUES = [None, True, -1, 10**30, 0.5, "", "nan", "\ud800", [], [[]], [None], {}, {"a": []}]


@settings(max_examples=100)
@given(
    st.sampled_from(["node-0/report.json", "node-1/report.json", "node-1/ranks-1.json"]),
    st.sampled_from(["text", "markdown", "sarif"]),
    st.sampled_from(ODD_VALUES),
    st.data(),
)
def test_any_wrong_value_in_a_folder_is_shown_or_refused(tmp_path_factory, name, form, odd, data):
    folder = tmp_path_factory.getbasetemp() / "edited"
    shutil.copytree(FORMATS / "nodes-1", folder, dirs_exist_ok=True)
    stored = json.loads((folder / name).read_bytes())
    places = list(slots(stored))
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = odd
    (folder / name).write_text(json.dumps(stored))

    status, said = command("report", folder / "node-0", folder / "node-1", "--format", form)

    assert status == 0 or (status, said.count("\n")) == (2, 1)
