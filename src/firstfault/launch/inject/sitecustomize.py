"""Starts firstfault in each interpreter that the command starts, then runs the user's own hook.

This folder is put on PYTHONPATH. The interpreter may be of another environment and of any age.
Run as `python sitecustomize.py MODULE [ARGS...]`, it calls `main` of one of our modules instead.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _imported(name):  # type: ignore[no-untyped-def]
    import importlib.util

    # By location: putting our site-packages on the path would shadow the program's packages.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location(
        "firstfault", os.path.join(package, "__init__.py"), submodule_search_locations=[package]
    )
    assert spec and spec.loader
    sys.modules["firstfault"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return importlib.import_module(name)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if __name__ == "__main__":
    sys.exit(_imported(sys.argv.pop(1)).main())  # type: ignore[no-untyped-call]
if "FIRSTFAULT_RUN" in os.environ and sys.version_info >= (3, 10):
    try:  # noqa: SIM105
        _imported("firstfault.watched.bootstrap").start()  # type: ignore[no-untyped-call]
    except Exception:
        pass  # The launcher hears nothing from this process, and says so.

# Our folder is off the path now, so this finds the hook that we displaced, if there is one.
_this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # type: ignore[import-not-found,unused-ignore]  # noqa: F401
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
    sys.modules["sitecustomize"] = _this
