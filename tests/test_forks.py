"""The tests' forked processes behave as fresh ones do, and their launcher as Paddle's."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.commands import finish, launch, launch_with_paddle, spawn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fork server")

DESCRIBE = """
import atexit, json, os, signal, sys, tempfile
atexit.register(print, "the exit handlers ran")
handlers = [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
facts = [__name__, sys.argv, sys.path[0], os.getppid(), os.getcwd(), tempfile.gettempdir(), handlers, input()]
print(json.dumps(facts), "paddlenlp" in sys.modules, sep="\\n")
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["-c", DESCRIBE], ["-m", "describe"], ["-u", "describe.py"]], ids="cmu")
def test_a_fork_sees_what_a_fresh_interpreter_does(tmp_path, target):
    (tmp_path / "describe.py").write_text(DESCRIBE)
    command, results = [sys.executable, *target, "an argument"], []
    for fresh in (True, False):
        process = spawn(command, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}, fresh=fresh, stdin=subprocess.PIPE)
        lines = process.communicate("typed\n", timeout=60)[0].splitlines()
        assert lines.pop(1) == str(not fresh)
        results.append((process.returncode, lines))
    assert results[0] == results[1] and results[0][0] == 7


def test_a_forks_child_is_a_fork_too_and_no_server_outlives_them():
    grandchild = "import os, sys, time; print(os.getpid(), 'paddlenlp' in sys.modules, flush=True); time.sleep(600)"
    code = f"import subprocess, sys; sys.exit(-subprocess.run([sys.executable, '-c', {grandchild!r}]).returncode)"
    process = spawn([sys.executable, "-c", code], env={"NOTE": "seen"})
    pid, is_fork = process.stdout.readline().split()
    sleeper, members = psutil.Process(int(pid)), process.children(recursive=True)
    assert is_fork == "True" and sleeper.ppid() == process.pid
    assert sleeper.cmdline()[:3] == [sys.executable, "-c", grandchild] and sleeper.environ()["NOTE"] == "seen"
    sleeper.terminate()
    assert finish(process, 60) == (signal.SIGTERM, "")
    deadline = time.monotonic() + 30
    while any(map(is_running, members)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, members))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


RANK = """
import json, os, pathlib, sys
import numpy, paddle
own = {"hash": hash("text"), "numpy": numpy.random.rand(), "paddle": paddle.rand([4]).tolist()}
own["place"] = [paddle.distributed.get_rank(), paddle.distributed.get_world_size()]
own["variables"] = {name: value for name, value in os.environ.items() if name.startswith("PADDLE_")}
pathlib.Path(sys.argv[1], os.environ["PADDLE_TRAINER_ID"]).write_text(json.dumps(own))
"""


@pytest.mark.wide
def test_ranks_get_the_variables_of_paddles_launcher_and_share_no_chance(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    found = {}
    for start in (launch, launch_with_paddle):
        folder = tmp_path / start.__name__
        assert start(2, tmp_path / "rank.py", folder, logs=folder)[0] == 0
        found[start] = [json.loads((folder / str(number)).read_text()) for number in range(2)]
        assert [own["place"] for own in found[start]] == [[0, 2], [1, 2]]

    for ours, paddles in zip(found[launch], found[launch_with_paddle], strict=True):
        unused = {"PADDLE_AUTO_CLUSTER", "PADDLE_BACKUP_ENV_PATH", "PADDLE_LOG_DIR"}
        assert set(ours["variables"]) == set(paddles["variables"]) - unused
        for name, value in ours["variables"].items():
            assert value == paddles["variables"][name] or value.startswith("127.0.0.1:"), name
    first, second = found[launch]
    assert first["numpy"] != second["numpy"] and first["paddle"] != second["paddle"]
    assert first["hash"] != second["hash"] or "PYTHONHASHSEED" in os.environ


@pytest.mark.wide
def test_the_first_rank_that_fails_ends_the_launch(tmp_path):
    script = "import os, time\nassert os.environ['PADDLE_TRAINER_ID'] == '0', 'planted'\ntime.sleep(600)"
    (tmp_path / "rank.py").write_text(script)
    code, output = launch(2, tmp_path / "rank.py", logs=tmp_path)
    assert code == 1 and "AssertionError: planted" in output
