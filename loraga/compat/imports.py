"""Imports Paddle and PaddleNLP quickly and without their logs, and this package in a child process."""

import contextlib
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from loraga.compat.patching import do_nothing


def child_command(code: str) -> list[str]:
    """The command of a Python process that runs `code`, and finds this copy of the package wherever it starts."""
    root = str(Path(__file__).parents[2])
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r}); {code}"]


def import_frameworks(*, mute: bool) -> None:
    """Import both with the garbage collector off. It would spend seconds on their half a million lasting objects."""
    if "paddlenlp" in sys.modules:
        return
    collecting = gc.isenabled()
    gc.disable()
    try:
        with muted(mute):  # Paddle warns against using several threads, which its MKL build handles well.
            import paddle  # noqa: F401
        import paddlenlp  # noqa: F401

        gc.freeze()
    finally:
        if collecting:
            gc.enable()


def silence_dependencies() -> None:
    """Turn off the logs of Paddle and PaddleNLP, which print hundreds of lines for a run that goes well."""
    os.environ.setdefault("GLOG_minloglevel", "2")
    logging.disable(logging.WARNING)
    warnings.showwarning = do_nothing  # A filter would not last, because Paddle resets them.


@contextlib.contextmanager
def muted(mute: bool) -> Iterator[None]:
    """Drop what is printed, for the places where Paddle bypasses logging."""
    with contextlib.ExitStack() as stack:
        if mute:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield
