"""The package's exceptions. A command prints their message without a traceback."""

from collections.abc import Sequence


class LoRAGAError(Exception):
    """The root of every error that this package raises on purpose."""


class InputError(LoRAGAError, ValueError):
    """A mistake in a setting, file or model that the user gave. Commands exit with status 2."""


class PeerLostError(LoRAGAError):
    """Another process ended. That process holds the real cause."""


def raise_problems(problems: Sequence[str], heading: str = "") -> None:
    """Raise one `InputError` that lists all `problems`, if there are any."""
    if len(problems) == 1:
        raise InputError(f"{heading}: {problems[0]}" if heading else problems[0])
    if problems:
        heading = heading or f"{len(problems)} problems"
        raise InputError("\n  - ".join([f"{heading}:", *problems]))


def abbreviate(names: Sequence[object], limit: int = 4) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(map(str, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
