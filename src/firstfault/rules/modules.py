"""A module that is not installed, or that a file of the user's hides."""

from __future__ import annotations

import os
import sys

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations.package import HiddenModule, Installer
from firstfault.rules import installing

# Modules that are not named as the distributions that have them.
DISTRIBUTIONS = {
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "yaml": "pyyaml",
    "paddle": "paddlepaddle",
    "distutils": "setuptools",
    "pkg_resources": "setuptools<81",
}
_NAMED_ALIKE = (
    *("numpy", "scipy", "pandas", "matplotlib", "numba", "pyarrow", "tqdm", "jax", "flax", "keras"),
    *("torch", "torchvision", "torchaudio", "tensorflow", "onnx", "onnxruntime", "lightning"),
    *("transformers", "tokenizers", "safetensors", "accelerate", "peft", "diffusers", "timm"),
)


def distribution_of(module: str) -> str | None:
    """Only where it is known: anyone may publish a package under a module's name."""
    return module if module in _NAMED_ALIKE else DISTRIBUTIONS.get(module)


def judge_absent(module: str, interpreter: str | None, installer: Installer) -> Finding:
    if distribution := distribution_of(module):
        fix = installing.fix("Install it", [installing.install(installer, distribution)], installer)
    elif module in sys.stdlib_module_names:
        fix = "It belongs to the standard library. Use a release and build of Python that has it."
    else:
        fix = (
            "If it is your own, put its folder on PYTHONPATH. Otherwise look up which package has "
            "it, as the names may differ, and install that with "
            f"`{installing.install(installer, 'PACKAGE')}`."
        )
    return Finding(
        rule="package/import",
        severity=Severity.ERROR,
        title=f"this Python has no module `{module}`",
        cause=f"The program ran in {interpreter}, and nothing on that one's path has that name.",
        module=module,
        fix=Fix(fix),
        evidence={"interpreter": interpreter},
    )


def judge_hidden(seen: HiddenModule, error: str) -> Finding:
    is_package = os.path.basename(seen.file) == "__init__.py"
    local = os.path.dirname(seen.file) if is_package else seen.file
    other = "the standard library's" if seen.is_standard else "the installed"
    return Finding(
        rule="package/import",
        severity=Severity.ERROR,
        title=f"your {os.path.basename(local)}{'/' * is_package} hides {other} `{seen.name}`",
        cause=(
            f"Python looks in the program's folder first, so `import {seen.name}` gets {local}. "
            f"The failure reads: {error}"
        ),
        module=seen.name,
        fix=Fix(f"Rename {local}, and change the imports that mean it."),
        evidence={"file": seen.file, "hidden": seen.hidden, "asked": seen.asked},
    )
