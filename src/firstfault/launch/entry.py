"""Run `main` of one of our modules in another interpreter, which needs no firstfault of its own.

python entry.py MODULE [ARGS...]
"""

import sys

if __name__ == "__main__":
    del sys.path[0]  # This folder, whose modules have common names.
    import importlib.util
    import os

    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location(
        "firstfault", os.path.join(package, "__init__.py"), submodule_search_locations=[package]
    )
    assert spec and spec.loader
    sys.modules["firstfault"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    importlib.import_module(sys.argv.pop(1)).main()
