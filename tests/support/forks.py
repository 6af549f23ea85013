"""Starts Python processes by forking a server that has already imported Paddle and PaddleNLP, which takes seconds.

After `install`, `subprocess.Popen` does this inside a `forking` block, and whenever the product starts a Python. The
result is a real child, with its own id, exit status, streams, signals, environment and command line. The server forks
twice while the caller is a "subreaper", so Linux hands the orphan to the caller. Each child first forks a server of its
own, from which it gets its ranks and engines in the same way.

A fork differs from a fresh interpreter in three ways. The frameworks are in `sys.modules` from its start. What they
print while they are imported is not seen, nor are Paddle's C++ logs below errors. And all forks of one server hash
strings alike, so they walk through a set in the same order. A test of any of these needs a fresh interpreter.

The server runs this file as a script. It imports nothing of the product, whose imports stay as they are.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import inspect
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
from contextvars import ContextVar
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

ROOT = str(Path(__file__).parents[2])
# Variables with these prefixes are read once, as Python or a library starts. A server serves only its own values.
_READ_AT_START = (
    *("PYTHON", "LD_", "LC_", "LANG", "HOME", "XDG_", "OMP_", "MKL_", "FLAGS_", "GLOG_", "CUSTOM_DEVICE_ROOT"),
    *(
        "HF_HOME",
        "HF_HUB_",
        "HF_ENDPOINT",
        "HUGGINGFACE_",
        "TRANSFORMERS_",
        "TQDM_",
        "MPL",
        "SIMULATOR_LACKS",
        "SIMULATOR_LOADS",
    ),
)
_QUIET = {"GLOG_minloglevel": "2"}  # The commands set this before they import Paddle, which in a fork is too late.
_ROOM = " " * 16384  # It pads the server's arguments and environment, which its forks overwrite with their own.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

_libc = ctypes.CDLL(None, use_errno=True)
_execute_afresh = subprocess.Popen._execute_child
_server_number = ContextVar("server_number", default=None)
_lock = threading.Lock()
_own_server = None  # In a fork, this is the connection to its own server, and the variables that it can serve.


def install():
    """Where the system has no subreapers, every process stays a fresh one."""
    if sys.platform == "linux" and _libc.prctl(_PR_SET_CHILD_SUBREAPER, 0) == 0:
        subprocess.Popen._execute_child = _execute_child


@contextlib.contextmanager
def forking(server_number=0):
    """A Python that is started in this block is a fork. Servers of different numbers hash strings differently."""
    token = _server_number.set(server_number)
    try:
        yield
    finally:
        _server_number.reset(token)


def is_read_at_start(variable):
    return variable.startswith(_READ_AT_START)


def end_with_parent():
    """A `preexec_fn` that leaves no process behind if pytest is killed."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


# The side that asks for a process


def _execute_child(popen, *arguments):
    """Takes the place of the method with which `Popen` forks and executes its command."""
    call = types.SimpleNamespace(**inspect.signature(_execute_afresh).bind(popen, *arguments).arguments)
    command = [] if isinstance(call.args, str | bytes | os.PathLike) else list(map(os.fsdecode, call.args))
    variables = {name: os.fsdecode(value) for name, value in (os.environ if call.env is None else call.env).items()}
    server = _server_for(variables) if _can_be_a_fork(command) else None
    if server is None:
        _execute_afresh(popen, *arguments)
        return
    streams = {0: call.p2cread, 1: call.c2pwrite, 2: call.errwrite}
    descriptors = {number: number if given == -1 else given for number, given in streams.items()}
    descriptors |= {number: number for number in call.pass_fds}
    request = {
        "command": command,
        "variables": variables,
        "cwd": os.path.abspath(call.cwd or "."),
        "preparations": [os.setsid if call.start_new_session else None, call.preexec_fn],
    }
    with _lock:
        popen.pid = _ask_for_fork(server, request, descriptors)
    popen._child_created = True
    popen._close_pipe_fds(call.p2cread, call.p2cwrite, call.c2pread, call.c2pwrite, call.errread, call.errwrite)


def _can_be_a_fork(command):
    """Whether it is `python [-u]` with a module, code or a script. Any other option gets a fresh interpreter."""
    target = _after_options(command)
    if command[:1] != [sys.executable] or not target:
        return False
    if target[0] == "-c":
        return "watchdog" not in target[1]  # A watchdog needs no Paddle, so a fresh one is quick.
    return target[0] == "-m" or not target[0].startswith("-")


def _after_options(command):
    return command[2:] if command[1:2] == ["-u"] else command[1:]


def _server_for(variables):
    """The connection to a server for a process with these variables, or None if that process is to be fresh."""
    if _own_server:
        connection, served = _own_server
        return connection if served == _start_up_variables(variables) else None
    callers = (frame.f_globals.get("__package__") or "" for frame, _ in traceback.walk_stack(None))
    is_products = any(package.partition(".")[0] in ("loraga", "trainer") for package in callers)
    if _server_number.get() is None and not is_products:
        return None
    return _start_server(_start_up_variables(variables), _server_number.get() or 0)


def _start_up_variables(variables):
    chosen = {name: value for name, value in (_QUIET | variables).items() if value and is_read_at_start(name)}
    if chosen.get("PYTHONPATH") == ROOT:  # A fork can add this one folder to its path by itself.
        del chosen["PYTHONPATH"]
    return frozenset(chosen.items())


@functools.lru_cache(maxsize=6)  # A server takes 0.4 GB, and ends when its connection is dropped.
def _start_server(start_up_variables, number):
    variables = {name: value for name, value in os.environ.items() if not is_read_at_start(name)}
    variables |= dict(start_up_variables, ROOM_FOR_VARIABLES=_ROOM)
    ours, theirs = Pipe()
    # The option makes `_can_be_a_fork` false, and the new session keeps the terminal's signals away.
    command = [sys.executable, "-Xfork-server", __file__, str(theirs.fileno()), _ROOM]
    # A fork keeps the server's stream objects. Those of a file would try to seek in whatever the fork is given.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with theirs:
        ours.process = subprocess.Popen(
            command, env=variables, start_new_session=True, pass_fds=[theirs.fileno()], **pipes
        )
    try:
        ours.recv()
    except EOFError:
        raise RuntimeError(f"the fork server could not start:\n{ours.process.communicate()[0]}") from None
    return ours


def _ask_for_fork(server, request, descriptors):
    """`descriptors` maps each of the child's descriptors to one of ours. Returns the child's id."""
    answer, answering = Pipe(duplex=False)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        with answering, socket.socket(fileno=os.dup(server.fileno())) as channel:
            socket.send_fds(channel, [b"!"], [answering.fileno(), *descriptors.values()])
            server.send((request, list(descriptors)))
        outcome = answer.recv()
    finally:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 0)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


# The server's side


def _serve(connection):
    """Fork for each request, until the connection closes. It returns only in a fork, and with that fork's request."""
    while True:
        with socket.socket(fileno=os.dup(connection.fileno())) as channel:
            sign, received, _, _ = socket.recv_fds(channel, 1, 64)
        if not sign:
            os._exit(0)
        message = connection.recv_bytes()
        if (middle := os.fork()) == 0:
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == middle:
                time.sleep(0.001)
            connection.close()
            return message, received
        os.waitpid(middle, 0)
        for descriptor in received:
            os.close(descriptor)


def _wait_for_command(connection, set_by_imports):
    """Serve, and in each fork set up the process that was asked for. There it returns the command to run."""
    global _own_server
    while True:
        message, (answering, *received) = _serve(connection)
        with Connection(answering, readable=False) as answer:
            try:
                request, numbers = pickle.loads(message)
                os.chdir(request["cwd"])
                for prepare in filter(None, request["preparations"]):
                    prepare()
            except Exception as error:
                answer.send(error)
                os._exit(1)
            ours, connection = Pipe()
            if os.fork() == 0:  # This is the fork's own server, in the same session and namespaces.
                ours.close()
                for descriptor in received:
                    os.close(descriptor)
                continue
            connection.close()
            os.environ.clear()
            os.environ.update(set_by_imports | request["variables"])
            _show_to_others(request["command"], request["variables"])
            answer.send(os.getpid())
        _own_server = Connection(_moved_above(os.dup(ours.fileno()), numbers)), _start_up_variables(dict(os.environ))
        ours.close()
        for number, descriptor in zip(numbers, [_moved_above(x, numbers) for x in received], strict=True):
            os.dup2(descriptor, number)
            os.close(descriptor)
        return request["command"]


def _moved_above(descriptor, numbers):
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1)
    os.close(descriptor)
    return moved


def _show_to_others(command, variables):
    """Overwrite the memory from which `ps` and psutil read a process's command line and environment."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    arguments_start, arguments_end, variables_start, variables_end = map(int, fields[45:49])
    for start, end, words in (
        (arguments_start, arguments_end, command),
        (variables_start, variables_end, map("=".join, variables.items())),
    ):
        if size := end - start:
            ctypes.memmove(start, os.fsencode("\0".join(words))[: size - 1].ljust(size, b"\0"), size)


def _renew_what_imports_set():
    import numpy as np
    import paddle

    paddle.distributed.parallel._global_parallel_env = paddle.distributed.ParallelEnv()  # It holds the process's rank.
    np.random.seed()  # Otherwise all forks would draw the same numbers, and hide a seed that is missing.
    paddle.seed(int.from_bytes(os.urandom(4), "little"))
    tempfile.tempdir = None


def _run(command):
    """What the interpreter would do with this command line."""
    if command[1] == "-u":
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(line_buffering=True, write_through=True)
    if os.environ.get("PYTHONPATH") == ROOT:
        sys.path.insert(0, ROOT)
    first, *rest = _after_options(command)
    if first == "-m":
        sys.argv = rest
        sys.path.insert(0, os.getcwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, "")
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).resolve().parent))
        runpy.run_path(first, run_name="__main__")


def main():
    connection, before = Connection(int(sys.argv[1])), dict(os.environ)
    gc.disable()
    import matplotlib.backends.backend_agg  # noqa: F401
    import matplotlib.figure  # noqa: F401
    import paddlenlp  # noqa: F401

    gc.freeze()
    gc.enable()
    set_by_imports = dict(os.environ.items() - before.items())
    install()
    connection.send("ready")
    sys.path.insert(0, ROOT)  # A request may name a function of the tests.
    command = _wait_for_command(connection, set_by_imports)
    del sys.path[0]
    _renew_what_imports_set()
    _run(command)


if __name__ == "__main__":
    sys.path[0] = ROOT  # It was this folder.
    from tests.support import forks  # A fork's `__main__` is its command, so the server needs its usual name.

    del sys.path[0]
    forks.main()
