"""Imports Paddle and PaddleNLP as quickly as they allow."""

import gc
import sys

from loraga.compat.quiet import muted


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
