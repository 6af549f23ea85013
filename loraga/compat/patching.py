"""Attribute overrides that are undone when a block ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def overridden(target: Any, **values: Any) -> Iterator[None]:
    """Set attributes on a class, module or instance. On a Layer they shadow its parameters."""
    plain: Any = type if isinstance(target, type) else object  # Its methods bypass those that a Layer defines.
    before = {name: vars(target).get(name, _ABSENT) for name in values}

    def assign(changes: dict[str, Any]) -> None:
        for name, value in changes.items():
            if value is _ABSENT:
                plain.__delattr__(target, name)
            else:
                plain.__setattr__(target, name, value)

    assign(values)
    try:
        yield
    finally:
        assign(before)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
