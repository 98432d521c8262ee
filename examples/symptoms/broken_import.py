"""Build a package whose extension cannot find its own library, and import it. Needs `cc`."""

import subprocess
import sys
from pathlib import Path


def build(library, source, *flags):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, *flags]
    subprocess.run(command, input=source, text=True, check=True)


Path("fastops/lib").mkdir(parents=True, exist_ok=True)
Path("fastops/__init__.py").write_text("from . import _ops\n")
build("fastops/lib/libkernels.so", "int kernel(void) { return 1; }")
source = "int kernel(void); int PyInit__ops(void) { return kernel(); }"
build("fastops/_ops.so", source, "-Lfastops/lib", "-lkernels")
sys.path.insert(0, ".")

import fastops  # noqa: E402, F401
