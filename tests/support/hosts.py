"""Two hosts on this machine: network namespaces that one virtual cable joins, and nothing else reaches."""

import shutil
import subprocess
import sys

from tests.support.commands import spawn

ADDRESSES = ("10.77.0.1", "10.77.0.2")
_UNSHARE = ["unshare", "--net", "--uts", "--mount"]


def why_unavailable():
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"two hosts need {' and '.join(missing)}"
    trial = [*_UNSHARE, "sh", "-c", "ip link add type veth && mount --bind /etc/hosts /etc/hosts"]
    result = subprocess.run(trial, capture_output=True, text=True, timeout=30)
    return f"two hosts need the privilege to make namespaces: {result.stderr.strip()}" if result.returncode else None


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
        return ["nsenter", "--target", str(self._keepers[number].pid), "--net", "--uts", "--mount", "--wd=."]

    def ip(self, number, words):
        subprocess.run([*self._on(number), "ip", *words.split()], check=True, timeout=30)

    def launch(self, number, script, arguments, variables):
        """The command of docs/distributed.md, with one CPU rank on each host."""
        launcher = [sys.executable, "-m", "paddle.distributed.launch", "--master", f"{ADDRESSES[0]}:8090"]
        launcher += ["--nnodes", 2, "--rank", number, "--host", ADDRESSES[number], "--nproc_per_node", 1]
        launcher += ["--log_dir", self._folder / f"log-{number}"]
        shutil.rmtree(self._folder / f"log-{number}", ignore_errors=True)
        return spawn(
            [*self._on(number), *launcher, script, *arguments], env={"NO_PROXY": "*", "no_proxy": "*"} | variables
        )

    def close(self):
        for keeper in self._keepers:
            keeper.communicate(timeout=30)
