"""Requirements that are not met, by the installers' own records."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from firstfault.doctor.records import Distribution, Records
from firstfault.observations.package import Unmet

# Compiled code is tied to a release of these.
_LINKED = re.compile(
    r"(py|lib)?torch|(pytorch-)?triton|jaxlib|jax-cuda.*|tensorflow|paddlepaddle.*"
    r"|nvidia-(?!ml-).*|cuda-toolkit|cudnn|nccl"
)
_OF_FRAMEWORKS = re.compile(
    rf"{_LINKED.pattern}|torch.*|(pytorch-)?lightning|jax|flax|keras|tf-keras|onnx.*|paddle.*"
    r"|numpy|scipy|numba|llvmlite|ml-dtypes|mkl|protobuf|pyarrow|pandas|scikit-learn"
    r"|transformers|tokenizers|huggingface[-_]hub|safetensors|accelerate|peft|datasets|diffusers"
    r"|sentence-transformers|trl|timm|deepspeed|bitsandbytes|xformers|flash-attn|vllm"
)

Demand = tuple[str, SpecifierSet, Distribution | None]  # A name, its releases, and what is there.


class Requirements:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._demands: dict[Distribution, list[Demand]] = {}

    def unmet_among_frameworks(self) -> Iterator[tuple[Distribution, Unmet]]:
        """Others are pip's to report: an environment that works has many."""
        for distribution in self._records.all:
            if distribution.native_files or is_of_frameworks(distribution.name):
                for demand in self.demands(distribution):
                    if is_of_frameworks(demand[0]) and not _is_met(demand):
                        yield distribution, self.fault(distribution, demand)

    def unmet(self, distribution: Distribution) -> list[Unmet]:
        demands = self.demands(distribution)
        return [self.fault(distribution, demand) for demand in demands if not _is_met(demand)]

    def demands(self, distribution: Distribution) -> list[Demand]:
        if distribution not in self._demands:
            demands = self._of_conda if distribution.conda else self._of_python
            self._demands[distribution] = list(demands(distribution))
        return self._demands[distribution]

    def on(self, required: Distribution) -> dict[Distribution, SpecifierSet]:
        """What each of the others asks of it."""
        asked: dict[Distribution, SpecifierSet] = {}
        for distribution in self._records.all:
            for _, releases, found in self.demands(distribution):
                if found is required:
                    asked[distribution] = asked.get(distribution, SpecifierSet()) & releases
        return asked

    def objector(self, required: Distribution, releases: SpecifierSet) -> Distribution | None:
        """One that accepts none of these releases."""
        asked = self.on(required)
        return next((one for one in asked if not is_possible(asked[one] & releases)), None)

    def fault(self, distribution: Distribution, demand: Demand) -> Unmet:
        name, releases, found = demand
        records, agreed = self._records, releases
        objector = self.objector(found, releases) if found else None
        for other in self.on(found).values() if found and not objector else ():
            agreed &= other
        return Unmet(
            package=records.package(distribution),
            file=distribution.folder and records.labels(f"{distribution.folder}/METADATA"),
            name=name,
            specifier=_shortest(releases),
            found=records.package(found) if found else None,
            agreed=_shortest(agreed if is_possible(agreed) else releases),
            objector=records.package(objector) if objector else None,
            is_linked=bool(_LINKED.fullmatch(name) and distribution.native_files),
        )

    def _of_python(self, distribution: Distribution, extra: str = "") -> Iterator[Demand]:
        for requirement in distribution.requirements(with_extras=bool(extra)):
            if self._applies(requirement, extra) and not (extra and self._applies(requirement, "")):
                name = canonicalize_name(requirement.name)
                found = self._records.by_name.get(name) or self._stand_in(name)
                yield name, requirement.specifier, found
                for inner in sorted(requirement.extras) if found and not extra else ():
                    yield from self._of_python(found, inner) if found else ()

    def _of_conda(self, distribution: Distribution) -> Iterator[Demand]:
        """conda mends its packages' requirements, so their Python metadata no longer holds."""
        for text in (distribution.conda or {})["depends"]:
            name, releases = [*text.split(), "", ""][:2]
            clauses = [c if c[:1] in "<>=!~" else f"=={c}" for c in releases.split(",") if c != "*"]
            with suppress(InvalidSpecifier):  # conda also has `|`, and versions of its own.
                if found := self._records.by_conda_name.get(name):
                    yield name, SpecifierSet(",".join(clauses)), found

    def _stand_in(self, name: str) -> Distribution | None:
        """Another build of the same package, such as onnxruntime-gpu for onnxruntime."""
        builds = (f"{name}-{suffix}" for suffix in ("gpu", "cpu", "headless", "rocm"))
        return next(filter(None, map(self._records.by_name.get, builds)), None)

    def _applies(self, requirement: Requirement, extra: str) -> bool:
        with suppress(UndefinedComparison, UndefinedEnvironmentName, InvalidVersion):
            marker = requirement.marker
            return marker is None or marker.evaluate({**self._interpreter, "extra": extra})
        return False

    @cached_property
    def _interpreter(self) -> dict[str, str]:
        """That of the environment, which need not be ours."""
        python = self._records.python
        in_path = re.search(r"/python(\d\.\d+)", " ".join(python.sites))
        if not (version := python.version or (in_path and f"{in_path[1]}.0")):
            return {}
        short = ".".join(version.split(".")[:2])
        return {"python_version": short, "python_full_version": version}


def is_of_frameworks(name: str) -> bool:
    return bool(_OF_FRAMEWORKS.fullmatch(name))


def is_possible(releases: SpecifierSet) -> bool:
    """Whether any version could meet it. If one does, so does one at or beside a bound."""
    candidates = [Version("0.0.1"), Version("9999")]
    for clause in releases:
        with suppress(InvalidVersion):
            bound = Version(clause.version.removesuffix(".*"))
            just_above = ".".join(map(str, [*bound.release, 0, 0, 0, 1]))
            next_one = ".".join(map(str, [*bound.release[:-1], bound.release[-1] + 1]))
            candidates += [bound, Version(just_above), Version(next_one)]
    return any(releases.contains(candidate, prereleases=True) for candidate in candidates)


def _is_met(demand: Demand) -> bool:
    _, releases, found = demand
    if found is None:
        return False
    try:
        version = Version(found.conda["version"] if found.conda else found.version)
    except InvalidVersion:
        return True
    # NVIDIA's containers have PyTorch as `2.6.0a0+df5bbc0`, and count it as 2.6.0.
    return any(releases.contains(one, prereleases=True) for one in (version, version.base_version))


def _shortest(releases: SpecifierSet) -> str:
    """Without the bounds that others make needless; the lower one first."""
    clauses = sorted(releases, key=lambda clause: (clause.operator[0] != ">", str(clause)))
    with suppress(InvalidVersion):
        if pins := [c for c in clauses if c.operator == "==" and "*" not in c.version]:
            return str(pins[0])
        lower = [clause for clause in clauses if clause.operator[0] == ">"]
        upper = [clause for clause in clauses if clause.operator[0] == "<"]
        lower.sort(key=lambda clause: (Version(clause.version), clause.operator == ">"))
        upper.sort(key=lambda clause: (Version(clause.version), clause.operator == "<="))
        rest = [clause for clause in clauses if clause.operator[0] not in "<>"]
        clauses = [*lower[-1:], *upper[:1], *rest]
    return ",".join(map(str, clauses))
