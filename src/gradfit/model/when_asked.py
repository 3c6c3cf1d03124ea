"""Fields of a dataclass whose values may be worked out when they are first read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from gradfit.core.arrays import Value


def when_asked(work: Callable[[], Value]) -> Value:
    """Stands for the value, in a field that `may_wait`."""
    return cast(Value, _Waiting(work))


def may_wait(*names: str) -> Callable[[type[Value]], type[Value]]:
    def with_fields(owner: type[Value]) -> type[Value]:
        for name in names:
            setattr(owner, name, _Field(name))
        return owner

    return with_fields


@dataclass
class _Waiting:
    work: Callable[[], Any]


@dataclass
class _Field:
    name: str

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        values = vars(instance)
        if isinstance(waiting := values[self.name], _Waiting):
            values[self.name] = waiting.work()
        return values[self.name]

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.name] = value
