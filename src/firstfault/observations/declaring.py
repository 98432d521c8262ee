"""Frozen dataclasses that are quick to declare.

`dataclass` compiles six methods for each class. Every watched program loads some fifty of these and
uses few, which made that a third of the time to attach. Here only `__init__` is compiled.
"""

from dataclasses import FrozenInstanceError, dataclass, fields
from typing import TYPE_CHECKING, Any

__all__ = ["plain_data"]


def _values(item: Any) -> tuple[Any, ...]:
    return tuple(getattr(item, field.name) for field in fields(item))


class _Shared:
    def __eq__(self, other: object) -> bool:
        return _values(self) == _values(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(_values(self))

    def __repr__(self: Any) -> str:
        shown = (f"{field.name}={getattr(self, field.name)!r}" for field in fields(self))
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        self.__dict__[name] = value


if TYPE_CHECKING:
    from dataclasses import dataclass as plain_data
else:

    def plain_data(*, frozen, kw_only=False):
        def declare(kind):
            for name in ("__eq__", "__hash__", "__repr__", *["__setattr__"] * frozen):
                setattr(kind, name, vars(_Shared)[name])
            kind.__doc__ = kind.__doc__ or kind.__name__  # Or a slow one is made of the signature.
            return dataclass(kind, eq=False, repr=False, kw_only=kw_only)

        return declare
