"""Finish the capsules that a watched process drafts, and drop those that no finding needs."""

from __future__ import annotations

import itertools
import json
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from firstfault.findings import Finding
from firstfault.storage.capsule_folder import DRAFT_PREFIX, MANIFEST


class Capsules:
    """One for each finding, however many processes of a sweep meet its fault."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[str, str] = {}  # By the finding's id, and by the draft's name.

    def kept(self, finding: Finding) -> Finding:
        """Pass a finding whose secrets are hidden."""
        draft = finding.capsule
        if draft is None:
            return finding
        name = self._names.get(draft) or self._names.get(finding.id)
        if name is None and (name := self._finish(self._folder / Path(draft).name, finding)):
            self._names[finding.id] = self._names[draft] = name
        return replace(finding, capsule=name)

    def drop_drafts(self, names: Collection[str] | None = None) -> None:
        """All, or only those."""
        for draft in self._folder.glob(f"{DRAFT_PREFIX}*"):
            if names is None or draft.name in names:
                shutil.rmtree(draft, ignore_errors=True)

    def _finish(self, draft: Path, finding: Finding) -> str | None:
        try:
            manifest = json.loads((draft / MANIFEST).read_bytes())
            manifest["finding"] = replace(finding, capsule=None, saved=None).to_json()
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
            names = itertools.chain(["capsule"], (f"capsule-{n}" for n in itertools.count(2)))
            name = next(name for name in names if not (self._folder / name).exists())
            draft.rename(self._folder / name)
        except (OSError, ValueError):
            return None
        return name
