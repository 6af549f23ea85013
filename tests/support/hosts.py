"""Two hosts on this machine: network namespaces that one virtual cable joins, and nothing else reaches."""

import ctypes
import os
import shutil
import subprocess
import sys
from functools import partial

from tests.support import forks
from tests.support.commands import spawn

ADDRESSES = ("10.77.0.1", "10.77.0.2")
_UNSHARE = ["unshare", "--net", "--uts", "--mount"]


def why_unavailable():
    if missing := [tool for tool in ("unshare", "ip") if not shutil.which(tool)]:
        return f"two hosts need {' and '.join(missing)}"
    trial = [*_UNSHARE, "sh", "-c", "ip link add type veth && mount --bind /etc/hosts /etc/hosts"]
    result = subprocess.run(trial, capture_output=True, text=True, timeout=30)
    return f"two hosts need the privilege to make namespaces: {result.stderr.strip()}" if result.returncode else None


def _enter_namespaces_of(pid):
    """A `preexec_fn` that does what `nsenter` does, and also works for a fork."""
    forks.end_with_parent()
    libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
    for kind in ("net", "uts", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"could not enter the {kind} namespace")
    os.chdir(folder)


class Hosts:
    """As on Debian and Ubuntu, each host's name maps to 127.0.1.1."""

    def __init__(self, folder):
        self._folder, self._keepers = folder, []
        for number in range(2):
            (table := folder / f"hosts-{number}").write_text(f"127.0.0.1 localhost\n127.0.1.1 host{number}\n")
            script = f"hostname host{number} && mount --bind '{table}' /etc/hosts && echo ready && exec cat"
            keeper = subprocess.Popen([*_UNSHARE, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert keeper.stdout.readline() == b"ready\n"
            self._keepers.append(keeper)
        self.ip(0, f"link add cable type veth peer name cable netns {self._keepers[1].pid}")
        for number, address in enumerate(ADDRESSES):
            for words in (f"address add {address}/24 dev cable", "link set lo up", "link set cable up"):
                self.ip(number, words)

    def _on(self, number):
        return partial(_enter_namespaces_of, self._keepers[number].pid)

    def ip(self, number, words):
        subprocess.run(["ip", *words.split()], preexec_fn=self._on(number), check=True, timeout=30)

    def launch(self, number, script, arguments, variables):
        """The command of docs/distributed.md, with one CPU rank on each host."""
        launcher = [sys.executable, "-m", "paddle.distributed.launch", "--master", f"{ADDRESSES[0]}:8090"]
        launcher += ["--nnodes", 2, "--rank", number, "--host", ADDRESSES[number], "--nproc_per_node", 1]
        launcher += ["--log_dir", self._folder / f"log-{number}"]
        shutil.rmtree(self._folder / f"log-{number}", ignore_errors=True)
        no_proxy = {"NO_PROXY": "*", "no_proxy": "*"}
        return spawn([*launcher, script, *arguments], env=no_proxy | variables, prepare=self._on(number))

    def close(self):
        for keeper in self._keepers:
            keeper.communicate(timeout=30)
