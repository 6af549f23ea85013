"""Puts off SIGTERM, by which a scheduler takes a job's hosts away, until the job has saved its work."""

import signal
import threading
from typing import Any


class DeferredSigterm:
    def __init__(self) -> None:
        self.has_arrived = False
        self._previous: Any = None

    def begin(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()  # No other thread may handle signals.
        if is_main and self._previous is None:
            self._previous = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL
            signal.siginterrupt(signal.SIGTERM, False)  # Paddle would take an interrupted read for a lost peer.

    def _note(self, *unused: object) -> None:
        self.has_arrived = True

    def end(self) -> None:
        """Go back to the earlier handling. A signal that has arrived meanwhile takes effect now."""
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)
            self._previous = None
            if self.has_arrived:
                signal.raise_signal(signal.SIGTERM)
