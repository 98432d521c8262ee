"""The two programs of a diff, and a checkout of an earlier commit beside the working tree."""

from __future__ import annotations

import filecmp
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from firstfault.errors import UsageError
from firstfault.findings import Location
from firstfault.watched import sites

BEFORE, AFTER = "before", "after"
_NOT_READ = (".py", ".md", ".rst", ".ipynb", ".gitignore")  # As settings or data.


@dataclass(frozen=True)
class Side:
    name: str
    command: Sequence[str]
    cwd: str
    revision: str = ""
    tree: str = ""  # The working tree, and
    checkout: str = ""  # the folder that stands in for it.
    changed: Sequence[str] = ()  # Tracked files other than Python's.

    def locate(self, file: str, line: int, start: int | None, end: int | None) -> Location:
        found = sites.locate(file, line, start, end)
        if self.checkout and Path(file).is_relative_to(self.checkout):
            return replace(found, file=f"{self.revision}:{Path(file).relative_to(self.checkout)}")
        return found


def at_revision(side: Side, revision: str, scratch: Path) -> Side:
    """Its tracked files are those of the commit. All others are links into the working tree."""
    script = next((word for word in side.command[1:] if os.path.isfile(word)), None)
    start = os.path.dirname(os.path.abspath(script)) if script else side.cwd
    tree = _git(start, f"{start} is in no git repository", "rev-parse", "--show-toplevel").strip()
    named = ("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    commit = _git(tree, f"{revision} is no commit of {tree}", *named).strip()
    checkout = os.path.realpath(scratch / "checkout" / os.path.basename(tree))
    os.makedirs(checkout)
    # With an index of its own, git leaves the user's alone.
    index = str(scratch / "index")
    for words in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={checkout}/"]):
        _git(tree, f"{revision} cannot be checked out", *words, GIT_INDEX_FILE=index)
    _link_the_rest(tree, checkout)

    def moved(path: str) -> str:
        inside = os.path.relpath(os.path.realpath(path), tree)
        is_outside = inside.split(os.sep)[0] == ".."
        return path if is_outside else os.path.normpath(os.path.join(checkout, inside))

    if script and not os.path.exists(moved(script)):
        raise UsageError(f"{script} is not in {revision}")
    cwd = moved(side.cwd)
    os.makedirs(cwd, exist_ok=True)

    def word_for(word: str) -> str:
        is_named_in_full = os.path.isabs(word) or cwd == side.cwd
        return moved(word) if is_named_in_full and os.path.exists(word) else word

    command = [side.command[0], *map(word_for, side.command[1:])]
    words = ["--no-optional-locks", "diff-index", "-z", "--name-only", commit, "--"]
    names = filter(None, _git(tree, f"{tree} cannot be listed", *words).split("\0"))
    changed = [n for n in names if not n.endswith(_NOT_READ) and _differs(tree, checkout, n)]
    return Side(BEFORE, command, cwd, revision, tree, checkout, changed)


def _differs(tree: str, checkout: str, name: str) -> bool:
    """Git lists a file that has only been touched, too."""
    ours, theirs = Path(tree, name), Path(checkout, name)
    return not (ours.is_file() and theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False))


def _link_the_rest(tree: str, checkout: str) -> None:
    """Data and environments are seldom tracked. A submodule is taken as it is now."""
    problem = f"{tree} cannot be listed"
    names = _git(tree, problem, "ls-files", "-z", "--others", "--directory").split("\0")
    staged = _git(tree, problem, "ls-files", "-z", "--stage").split("\0")
    names += [entry.partition("\t")[2] for entry in staged if entry.startswith("160000")]
    for name in (name.rstrip("/") for name in names if name and "__pycache__" not in name):
        link = Path(checkout, name)
        if link.is_dir() and not any(link.iterdir()):
            link.rmdir()
        if not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(tree, name))


def _git(folder: str, problem: str, *words: str, **variables: str) -> str:
    if not shutil.which("git"):
        raise UsageError("--rev needs git, which was not found")
    environment = {**os.environ, **variables}
    done = subprocess.run(["git", "-C", folder, *words], capture_output=True, env=environment)
    if done.returncode:
        raise UsageError(f"--rev: {problem}")
    return os.fsdecode(done.stdout)
