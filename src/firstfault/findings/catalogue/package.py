"""Installed packages that do not fit together."""

from functools import partial

from firstfault.findings.catalogue.rule import Needs, Rule

_rule = partial(Rule, needs=Needs.DOCTOR, language="sh")

RULES = (
    _rule(
        id="package/requirement",
        summary="a requirement among the frameworks' packages that is not met",
        details=(
            "A package asks for another release of PyTorch, NumPy, Transformers or their kin than "
            "the installed one. It is an error if an import fails of it. It is a note if the "
            "import works, unless compiled code depends on that release. The fix is a release that "
            "suits every package that requires it."
        ),
        faulty="pip install --no-deps transformers==4.57.6 tokenizers==0.15.2",
        fixed="pip install transformers==4.57.6",
        limits="Other packages' requirements count only when an import fails in them.",
    ),
    _rule(
        id="package/variant",
        summary="a CUDA build beside a CPU build, or beside one for another CUDA",
        details=(
            "torchvision and other extensions must be built for the same device as PyTorch. PyPI's "
            "are for CUDA on Linux, and their versions do not say so."
        ),
        faulty="pip install torch==2.13.0+cpu torchvision==0.28.0",
        fixed="pip install torch==2.13.0+cpu torchvision==0.28.0+cpu",
        limits="A package that has a file that fits, or does not require PyTorch, is no alarm.",
    ),
    _rule(
        id="package/abi",
        summary="an extension that was built for another NumPy or PyTorch",
        details=(
            "A module that was compiled for NumPy 1 cannot use NumPy 2. One that was compiled for "
            "another PyTorch needs symbols that this one lacks. Both are read from the files, "
            "whatever the package's requirements allow."
        ),
        faulty="pip install pandas==2.0.3 'numpy>=2'",
        fixed="pip install pandas==2.0.3 'numpy<2'",
        limits=(
            "A module that needs a newer NumPy, or that reaches NumPy through pybind11 or Rust, is "
            "found only when it fails."
        ),
    ),
    _rule(
        id="package/collision",
        summary="two distributions that have installed one native file",
        details=(
            "The later one overwrites the file, and both stay listed as installed. It is an error "
            "if a load fails of it, and a warning if a build for the GPU was overwritten. "
            "Otherwise it is a note."
        ),
        faulty="pip install onnxruntime-gpu && pip install onnxruntime",
        fixed="pip install onnxruntime-gpu",
        limits="Packages of pure Python are not compared, nor are two of conda's.",
    ),
    _rule(
        id="package/incomplete",
        summary="a distribution whose native files are gone",
        details=(
            "Its record lists libraries that do not exist. Removing one of two packages that "
            "shared a file does that, and the installer then says that all is well."
        ),
        faulty="pip install nvidia-nccl-cu12 nvidia-nccl-cu11 && pip uninstall nvidia-nccl-cu11",
        fixed="pip install --force-reinstall --no-deps nvidia-nccl-cu12",
        limits="If only some of its modules are gone and nothing fails, this is a note.",
    ),
    _rule(
        id="package/import",
        summary="a package that fails as it is imported, or a module that is absent or hidden",
        details=(
            "If a package raises though its requirements are met, the finding names it, what it "
            "asked for, and the release of the other package that lacks it. It also names a module "
            "that the program's interpreter does not have, and a file beside the program, such as "
            "random.py, that is imported in place of a standard or installed module."
        ),
        limits=(
            "No index is asked, so which release would have a name is not known, and the package "
            "to install is named only for well-known modules."
        ),
    ),
)
