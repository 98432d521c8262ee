"""Build real ELF files, packages and archives for doctor's tests, and ask the real loader."""

import os
import shutil
import sys
import sysconfig
import venv
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.harness import execute, firstfault

MKL = Path(sys.prefix, "lib/libmkl_rt.so.2")
EXTENSION = sysconfig.get_config_var("EXT_SUFFIX")
GIVES_42 = "int part(void) { return 42; }"
GIVES_7 = "int part(void) { return 7; }"
USES_PART = "int part(void); int answer(void) { return part(); }"
ALONE = "int answer(void) { return 42; }"
MAIN = '#include <stdio.h>\nint answer(void); int main(void) { printf("%d\\n", answer()); }'
# Loads each library in turn, as Python and Java do, and prints the last one's answer.
HOST = r"""
    #include <dlfcn.h>
    #include <stdio.h>
    int main(int count, char **paths) {
        void *library = 0;
        for (int n = 1; n < count; n++)
            if (!(library = dlopen(paths[n], RTLD_NOW)))
                return fprintf(stderr, "%s\n", dlerror()), 1;
        printf("%d\n", ((int (*)(void)) dlsym(library, "answer"))());
    }
"""
MODULE = """
    #include <Python.h>
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "NAME"};
    PyMODINIT_FUNC PyInit_NAME(void) {
        PyObject *module = PyModule_Create(&definition);
        PyModule_AddIntConstant(module, "answer", answer());
        return module;
    }
"""


def require(is_there, what):
    """CI sets FIRSTFAULT_TEST_ALL, so that nothing there is skipped unseen."""
    if not is_there:
        (pytest.fail if os.environ.get("FIRSTFAULT_TEST_ALL") else pytest.skip)(f"needs {what}")


def tool(name):
    require(shutil.which(name), name)
    return shutil.which(name)


def emulated(cpu):
    require(os.uname().machine == "x86_64", "an x86-64 machine")
    return [tool("qemu-x86_64"), "-cpu", cpu]


class Workshop:
    def __init__(self, folder):
        self.folder = folder

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, content=""):
        path = self / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def compile(self, name, source, *flags, language="c"):
        path = self / name
        path.parent.mkdir(parents=True, exist_ok=True)
        compiler = tool("g++" if language == "c++" else "gcc")
        command = [compiler, "-x", language, "-", "-x", "none", "-o", path, "-Wl,--no-as-needed"]
        built = execute([*command, *flags], self.folder, input=source)
        assert built.status == 0, built.stderr
        return path

    def library(self, name, source, *flags, soname=None, runpath=None, rpath=None, language="c"):
        flags = [*flags, "-shared", "-fPIC", f"-Wl,-soname,{soname or Path(name).name}"]
        return self.compile(name, source, *flags, *search(runpath, rpath), language=language)

    def program(self, name, *flags, source=MAIN, runpath=None, rpath=None):
        return self.compile(name, source, *flags, *search(runpath, rpath))

    def extension(self, name, source, *flags, runpath=None):
        """A Python module with the attribute `answer`."""
        text = source + "\n" + MODULE.replace("NAME", Path(name).name)
        return self.module(name, text, *flags, runpath=runpath)

    def module(self, name, text, *flags, runpath=None):
        flags = [*flags, "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        return self.compile(f"{name}{EXTENSION}", text, *flags, *search(runpath, None))

    def archive(self, name, members):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(self / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, content in members.items():
                archive.writestr(
                    member, content.read_bytes() if isinstance(content, Path) else content
                )
        return self / name

    def venv(self, *, with_mkl=False):
        """One with firstfault, and nothing else. Returns its site-packages."""
        venv.create(self / "env", symlinks=True)
        site = next(self.folder.glob("env/lib/python*/site-packages"))
        for name in ("firstfault", "iced_x86", "packaging", "tomli"):
            if spec := find_spec(name):
                (site / name).symlink_to(Path(spec.origin).parent)
        if with_mkl:
            require(MKL.exists(), "the package mkl==2022.0.2")
            for library in [*MKL.parent.glob("libmkl_*"), MKL.parent / "libiomp5.so"]:
                (self / "env/lib" / library.name).symlink_to(library)
        return site

    @property
    def python(self):
        return self / "env/bin/python"

    def run(self, *command, **settings):
        return execute(command, self.folder, **settings)

    def doctor(self, *arguments, **settings):
        shutil.rmtree(self / "out", ignore_errors=True)
        return firstfault(self.folder, "doctor", "--out", "out", *arguments, **settings)

    def inside(self, command, *arguments, under=(), **settings):
        """A command of firstfault, run by the venv's interpreter."""
        shutil.rmtree(self / "out", ignore_errors=True)
        out = [] if command == "explain" else ["--out", "out"]
        return self.run(
            *under, self.python, "-m", "firstfault", command, *out, *arguments, **settings
        )


def search(runpath, rpath):
    tags = "--enable-new-dtags" if runpath else "--disable-new-dtags"
    return [f"-Wl,{tags},-rpath,{runpath or rpath}"] if runpath or rpath else []


def for_other_machine(path):
    """The loader reads nothing of such a file but this field."""
    data = bytearray(path.read_bytes())
    data[18:20] = (183 if os.uname().machine == "x86_64" else 62).to_bytes(2, "little")
    path.write_bytes(data)
    return path


def alarm(run):
    """The one alarm of an examination, with all its text under `text`."""
    assert len(run.alarms) == 1, run.stdout + run.stderr
    found = run.alarms[0]
    return {**found, "text": " ".join([found["title"], found["cause"], found["fix"]["text"]])}


def assert_clean(run):
    assert run.report["environment"]["internal_error"] is None
    assert (run.status, run.alarms) == (0, []), run.stdout + run.stderr
