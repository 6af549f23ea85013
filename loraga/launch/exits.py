"""Turns however a command ends into an exit status and one message."""

import io
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from loraga import console, usage
from loraga.cli import COMMANDS, HELP_FLAGS
from loraga.errors import InputError, JobFailedError, LoRAGAError
from loraga.launch.degrees import is_rank
from loraga.launch.launcher import TERMINATED, report_to_supervisor

OnEnd = Callable[[int, str], None]  # It is given the exit status and the message.

# A rank that merely lost a peer waits this long, so that the launcher reports the one that failed.
_BYSTANDER_SECONDS = 15
# Paddle's backward pass rewraps exceptions, so a lost peer is known by these words in the traceback.
_LOST_PEER = ("PeerLostError", "gloo/transport", "tcp_utils")


class _Terminated(BaseException):
    """SIGTERM has arrived. Like KeyboardInterrupt, it passes every `except Exception`."""


def _terminate(*unused: object) -> NoReturn:
    raise _Terminated


def config_command(
    module: str, argv: Sequence[str] | None, action: Callable[[list[str]], None], on_end: OnEnd | None = None
) -> int:
    """The `main` of a command that runs a config. It shows its help, or gives its arguments to `action`."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words and not HELP_FLAGS.intersection(words):
        return exit_status(lambda: action(words), on_end)
    (name,) = (name for name, (own_module, _) in COMMANDS.items() if own_module == module)
    print(usage.help_text(name, every_key="--keys" in words), file=sys.stdout if words else sys.stderr)
    return 0 if words else 2


def exit_status(action: Callable[[], None], on_end: OnEnd | None = None) -> int:
    """Do `action`. The status is 0 on success, 2 for a mistake in the input, and another number for anything else."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The user's text is printed, and the locale may lack its characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    status, message = _outcome(action)
    is_reported = report_to_supervisor(status, message)
    if status and not is_reported:
        print(f"error: {message}", file=sys.stderr, flush=True)
    # Paddle's launcher exits with its first rank's status, and terminates all ranks once one has failed. So its ranks
    # ignore SIGTERM and wait a moment, which lets each of them end with its own status.
    waits = is_rank() and not is_reported and status in (2, TERMINATED)
    if waits:
        signal.signal(signal.SIGTERM, lambda *unused: None)
    if on_end:
        on_end(status, message)
    if waits:
        time.sleep(1)
    return status


def _outcome(action: Callable[[], None]) -> tuple[int, str]:
    # Unless it is training, a rank dies at once on SIGTERM, even in a collective, where Python's handlers can't run.
    handles_sigterm = not is_rank() and threading.current_thread() is threading.main_thread()
    previous_handler = signal.signal(signal.SIGTERM, _terminate) if handles_sigterm else None
    try:
        action()
        return 0, ""
    except KeyboardInterrupt:
        return 130, "interrupted"
    except _Terminated:
        return TERMINATED, "terminated"
    except JobFailedError as error:
        return error.status, str(error)
    except Exception as error:
        details = traceback.format_exc().rstrip()
        if is_rank() and any(sign in details for sign in _LOST_PEER):
            time.sleep(_BYSTANDER_SECONDS)
        if isinstance(error, LoRAGAError):
            return 2 if isinstance(error, InputError) else 1, str(error)
        return 1, f"rank {console.process_rank()} failed:\n{details}" if is_rank() else details
    finally:
        if previous_handler is not None:
            signal.signal(signal.SIGTERM, previous_handler)
