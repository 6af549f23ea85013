"""Turns off the logs of Paddle and PaddleNLP, which print hundreds of lines for a run that goes well."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator

from loraga.compat.patching import do_nothing


def silence_dependencies() -> None:
    os.environ.setdefault("GLOG_minloglevel", "2")
    logging.disable(logging.WARNING)
    warnings.showwarning = do_nothing  # a filter would not last: Paddle resets them


@contextlib.contextmanager
def muted(mute: bool) -> Iterator[None]:
    """Drop what is printed, for the places where Paddle bypasses logging."""
    with contextlib.ExitStack() as stack:
        if mute:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield
