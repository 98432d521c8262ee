"""Finish the capsules that a watched process drafts, and drop those that no finding needs."""

from __future__ import annotations

import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

from firstfault.findings import Finding
from firstfault.storage.capsule_folder import DRAFT_PREFIX, MANIFEST


class Capsules:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[str, str | None] = {}

    def kept(self, finding: Finding) -> Finding:
        """Pass a finding whose secrets are hidden."""
        draft = finding.capsule
        if draft is None:
            return finding
        if draft not in self._names:
            self._names[draft] = self._finish(self._folder / Path(draft).name, finding)
        return replace(finding, capsule=self._names[draft])

    def drop_drafts(self) -> None:
        for draft in self._folder.glob(f"{DRAFT_PREFIX}*"):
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
