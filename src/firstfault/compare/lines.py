"""The line of a model's source that is running."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, FrameType

from firstfault.findings import Location
from firstfault.watched import sites


def callers(
    frame: FrameType | None, framework: str, outermost: CodeType
) -> tuple[sites.Site | None, sites.Site | None]:
    """The innermost line outside the framework's folder, and the innermost of the user's own."""
    innermost = None
    while frame is not None and frame.f_code is not outermost:
        file = frame.f_code.co_filename
        if not file.startswith(framework) and (owner := sites.owner(file)) != sites.PLUMBING:
            innermost = innermost or sites.site_of(frame)
            if owner == sites.USER:
                return innermost, sites.site_of(frame)
        frame = frame.f_back
    return innermost, None


def relative(location: Location) -> Location:
    return replace(location, file=location.file.removeprefix(os.path.join(os.getcwd(), "")))


def locator() -> Callable[[sites.Site | None], Location | None]:
    """For one run, which meets each line many times."""
    return functools.cache(lambda site: site and relative(site.location()))
