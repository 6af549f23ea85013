"""Imports Paddle and PaddleNLP as quickly as they allow, and this package in a child process."""

import gc
import sys
from pathlib import Path

from loraga.compat.quiet import muted


def child_command(code: str) -> list[str]:
    """The command of a Python process that runs `code`, and finds this copy of the package wherever it starts."""
    root = str(Path(__file__).parents[2])
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r}); {code}"]


def import_frameworks(*, mute: bool) -> None:
    """They create half a million lasting objects. The garbage collector would spend seconds on them, again at exit."""
    if "paddlenlp" in sys.modules:
        return
    collecting = gc.isenabled()
    gc.disable()
    try:
        with muted(mute):  # it warns against using several threads, which its MKL build handles well
            import paddle  # noqa: F401
        import paddlenlp  # noqa: F401

        gc.freeze()
    finally:
        if collecting:
            gc.enable()
