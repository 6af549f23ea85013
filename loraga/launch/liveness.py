"""What the operating system says about a process on this host."""

import psutil


def is_alive(process: psutil.Process) -> bool:
    return _status(process) not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def is_frozen(process: psutil.Process) -> bool:
    """Whether a signal or a debugger has stopped it. A process that computes or waits is not frozen."""
    return _status(process) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def _status(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    except psutil.Error:
        return psutil.STATUS_DEAD
