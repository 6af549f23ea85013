"""The package's exceptions. A command prints their message without a traceback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class LoRAGAError(Exception):
    """The root of every error that this package raises on purpose."""


class InputError(LoRAGAError, ValueError):
    """A mistake in a setting, file or model that the user gave. Commands exit with status 2."""


class PeerLostError(LoRAGAError):
    """Another process ended. That process holds the real cause."""


class JobFailedError(LoRAGAError):
    """Ends a command with an exit status of its own, such as that of the rank which failed first."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def raise_problems(problems: Sequence[str], heading: str = "") -> None:
    """Raise one `InputError` that lists all `problems`, if there are any."""
    if len(problems) == 1:
        raise InputError(f"{heading}: {problems[0]}" if heading else problems[0])
    if problems:
        heading = heading or f"{len(problems)} problems"
        raise InputError("\n  - ".join([f"{heading}:", *problems]))


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Put `place`, such as a file and line, before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def abbreviate(names: Sequence[object], limit: int = 4) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(map(str, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
