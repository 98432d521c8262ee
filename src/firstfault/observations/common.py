"""What observations of every family share."""

from dataclasses import dataclass

from firstfault.findings import Location

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Maker:
    """The operation that made or last wrote a tensor."""

    op: str
    location: Location | None


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The part of a batch that came from a loader."""

    position: int | None
    index: int | str | None  # As passed to the data set.
    dataset: str
    loaded_at: Location | None
