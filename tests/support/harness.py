"""Run programs in real subprocesses, with and without firstfault."""

import json
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from support import warm

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "programs"
FIRSTFAULT = [sys.executable, "-m", "firstfault"]
STOPPED = 86
TIME_LIMIT_S = 300
TIMINGS = re.compile(r"'\w+_(runtime|per_second)': [^,}]+")  # In Trainer's log.

# What each warm server imports. What an adapter imports only on need is left to it.
_WATCHING = ("firstfault.watched.bootstrap", "firstfault.rules.*")
TORCH = ("torch._dynamo", *_WATCHING, "firstfault.frameworks.torch.hooks.*")
TORCH += ("firstfault.frameworks.torch.diffing.*",)
LIBRARIES = (*TORCH, "transformers.trainer", "lightning")
PADDLE = ("paddle", *_WATCHING, "firstfault.frameworks.paddle.hooks.*")
LAUNCHER = ("firstfault.cli.*", "firstfault.launch.run", "firstfault.render.*", "rich.console")
LAUNCHER += ("page_templates",)
_USES_LIBRARY = re.compile(r"transformers|lightning|accelerate")

# Appended to a program, this prints everything that watching it could have disturbed.
FINGERPRINT = """

if __name__ == "__main__":
    import gc, hashlib, sys
    import torch

    def _digest(tensor):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            return ""
        data = tensor.detach().to_dense().contiguous().reshape(-1).clone()
        return hashlib.sha256(bytes(data.view(torch.uint8).tolist())).hexdigest()[:12]

    print("random state", _digest(torch.get_rng_state()))
    for _name, _model in sorted(globals().items()):
        if issubclass(type(_model), torch.nn.Module):
            _weights = list(_model.parameters())
            _tensors = [*_weights, *_model.buffers(), *(p.grad for p in _weights)]
            print(_name, _model.training, [_digest(tensor) for tensor in _tensors])
    gc.freeze()  # Spares a second at exit.
"""


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def report(self):
        def reject(constant):
            raise AssertionError(f"report.json holds a bare {constant}")

        return json.loads((self.folder / "out/report.json").read_text(), parse_constant=reject)

    @property
    def alarms(self):
        return [finding for finding in self.report["findings"] if finding["severity"] != "note"]

    @property
    def finding(self):
        """The one alarm."""
        assert len(self.alarms) == 1, self.stderr
        assert self.report["environment"].get("internal_error") is None
        return self.alarms[0]


def environment(threads=1, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # Threads that spin while they wait would starve the other tests.
    openmp = {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}
    return {**os.environ, **openmp, "PATH": path, **variables}


def execute(command, folder, *, input="", **variables):
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment(**variables),
        input=input,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIME_LIMIT_S,
    )
    return Run(done.returncode, done.stdout, done.stderr, folder)


def warm_firstfault():
    return [warm_python(1, LAUNCHER), "-m", "firstfault"]


def firstfault(folder, *arguments, input="", **variables):
    """With variables it starts afresh, since an interpreter reads some only as it starts."""
    command = FIRSTFAULT if variables else warm_firstfault()
    return execute([*command, *arguments], folder, input=input, **variables)


def place(folder, program):
    """Put a program, given as a file or as text, under a name that gives nothing away."""
    folder.mkdir(exist_ok=True)
    text = program.read_text() if isinstance(program, Path) else textwrap.dedent(program)
    (folder / "train.py").write_text(text)
    return folder


def swapped(program, **lines):
    """Replace each line that ends in `# NAME` with the text of that name."""
    for name, new in lines.items():
        old = re.search(rf"^( *).*  # {name}\n", program, re.MULTILINE)
        text = textwrap.indent(textwrap.dedent(new).strip(), old[1])
        program = program.replace(old[0], text + "\n")
    return program


def watch(folder, program, *options, **settings):
    """The launcher and the program both start as they do for a user."""
    command = [*FIRSTFAULT, "run", "--out", "out", *options, "train.py"]
    return execute(command, place(folder, program), **settings)


def plain(folder, program, **settings):
    return execute([sys.executable, "train.py"], place(folder, program), **settings)


def warm_python(threads=1, modules=TORCH):
    return warm.interpreter(modules, environment(threads))


def warm_python_for(program, threads=1):
    text = program.read_text() if isinstance(program, Path) else program
    if "import paddle" in text:
        return warm_python(threads, PADDLE)
    return warm_python(threads, LIBRARIES if _USES_LIBRARY.search(text) else TORCH)


def warm_plain(folder, program, threads=1, **variables):
    """`plain`, without the seconds that importing the framework takes."""
    python = warm_python_for(program, threads)
    return execute([python, "train.py"], place(folder, program), threads=threads, **variables)


def warm_watch(folder, program, *options, threads=1, **variables):
    """Likewise. firstfault then arrives after the framework, and the interpreter is not unloaded.

    So this cannot test how firstfault gets in or out. Nor is the program the launcher's child.
    """
    python = warm_python_for(program, threads)
    command = [*warm_firstfault(), "run", "--out", "out", "--python", python, *options, "train.py"]
    return execute(command, place(folder, program), threads=threads, **variables)


def text_of(finding):
    return " ".join([finding["title"], finding["cause"], finding["fix"]["text"]])


def files_in(folder):
    """What a program has written, without firstfault's own folder."""
    written = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in written.items() if name.parts[0] != "out"}


def assert_ends_as_alone(folder, program, *options):
    """The same output, files and status, whether or not the program is healthy."""
    expected = warm_plain(folder / "plain", program)
    run = warm_watch(folder / "watched", program, *options)

    assert run.report["environment"]["internal_error"] is None
    assert (run.status, run.stdout) == (expected.status, expected.stdout), run.stderr
    assert files_in(run.folder) == files_in(expected.folder)
    assert run.stdout and run.report["outcome"]["complete"]
    return run


def assert_left_alone(folder, program, *options, watch=warm_watch, **settings):
    """The same output, weights, buffers, gradients and random state, and no alarm."""
    source = program.read_text() + FINGERPRINT
    expected = warm_plain(folder / "plain", source, **settings)
    assert expected.status == 0, expected.stderr

    run = watch(folder / "watched", source, *options, **settings)

    assert run.report["environment"]["internal_error"] is None
    assert (run.status, run.alarms) == (0, []), run.stderr
    assert run.report["outcome"]["complete"]
    assert len(run.report["findings"]) <= 3
    assert TIMINGS.sub("", run.stdout) == TIMINGS.sub("", expected.stdout)
    return run
