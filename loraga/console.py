"""What the user sees while a run goes on. As a rule, only the first process speaks."""

import os
import sys

from tqdm import tqdm


def process_rank() -> int:
    return int(os.environ.get("PADDLE_TRAINER_ID", "0"))


def say(message: str) -> None:
    if process_rank() == 0:
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def hint(*messages: str) -> None:
    """For what is worth knowing, but no sign of a mistake."""
    for message in messages:
        say(f"note: {message}")


def warn(*messages: str) -> None:
    if process_rank() == 0:
        for message in messages:
            warn_from_any_rank(message)


def warn_from_any_rank(message: str) -> None:
    """For what only this process knows of."""
    tqdm.write(f"warning: {message}", file=sys.stderr)


def progress(description: str, total: int | None, unit: str, *, hidden: bool = False, done: int = 0) -> tqdm:
    """A progress bar. Short phases never show one, and a log file gets an update twice a minute."""
    terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        disable=hidden or process_rank() != 0,
        delay=0.5 if terminal else 5,
        mininterval=0.2 if terminal else 30,
        maxinterval=60,
    )


def byte_size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
