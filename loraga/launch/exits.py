"""Turns however a command ends into an exit status and one message."""

import io
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from loraga import console
from loraga.config.loading import help_text
from loraga.config.schema import RunConfig
from loraga.errors import InputError, JobFailedError, LoRAGAError
from loraga.launch.degrees import launched_processes
from loraga.launch.launcher import TERMINATED, Outcome, report_to_supervisor

# A rank that merely lost a peer waits this long, so that the launcher reports the one that failed.
_BYSTANDER_SECONDS = 15


class _Terminated(BaseException):
    pass


def _terminate(*unused: object) -> NoReturn:
    raise _Terminated


def config_command(
    module: str,
    summary: str,
    argv: Sequence[str] | None,
    action: Callable[[list[str]], Outcome | None],
    schema: type[RunConfig] = RunConfig,
    on_end: Callable[[int, str], None] | None = None,
) -> int:
    """The `main` of a command that takes `--config`. It shows its help, or gives its arguments to `action`."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or "--help" in words or "-h" in words:
        print(help_text(f"python -m {module}", summary, schema), file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    return exit_status(lambda: action(words), on_end)


def exit_status(action: Callable[[], Outcome | None], on_end: Callable[[int, str], None] | None = None) -> int:
    """0 on success, 2 for a mistake in the input, and another number for anything else.

    `on_end` is given the status and the message.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # The user's text is printed, and the locale may lack its characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    is_rank = (launched_processes() or 1) > 1
    # Unless it is training, a rank dies at once on SIGTERM, even in a collective, where Python's handlers can't run.
    handles = not is_rank and threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, _terminate) if handles else None
    try:
        status, message = action() or (0, "")
    except KeyboardInterrupt:
        status, message = 130, "interrupted"
    except _Terminated:
        status, message = TERMINATED, "terminated"
    except JobFailedError as error:
        status, message = error.status, str(error)
    except Exception as error:
        details = traceback.format_exc().rstrip()
        # Paddle's backward pass rewraps exceptions, so a lost peer is known by its text.
        if is_rank and any(sign in details for sign in ("PeerLostError", "gloo/transport", "tcp_utils")):
            time.sleep(_BYSTANDER_SECONDS)
        if isinstance(error, LoRAGAError):
            status, message = 2 if isinstance(error, InputError) else 1, str(error)
        else:
            status, message = 1, f"rank {console.process_rank()} failed:\n{details}" if is_rank else details
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
    waits = False
    if not report_to_supervisor((status, message)) and status:
        print(f"error: {message}", file=sys.stderr, flush=True)
        # The launcher exits with its first rank's status, and terminates all ranks once one has failed. So this rank
        # ignores SIGTERM and waits a moment, which lets every rank end with its own status.
        if waits := is_rank and status in (2, TERMINATED):
            signal.signal(signal.SIGTERM, lambda *unused: None)
    if on_end:
        on_end(status, message)
    if waits:
        time.sleep(1)
    return status
