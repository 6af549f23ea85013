"""The outline of a command that runs a config: read the config, plan the run, and do it here or on ranks."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from loraga import console
from loraga.compat import cpu
from loraga.compat.imports import silence_dependencies
from loraga.config.loading import load_config
from loraga.config.schema import RunConfig
from loraga.job.dry_run import describe_plan
from loraga.job.plan import Plan
from loraga.launch.degrees import Degrees, is_rank, launched_processes
from loraga.launch.exits import config_command
from loraga.launch.launcher import end_with_starter, is_supervised, launch
from loraga.launch.peers import Peers


class Command(ABC):
    """A subclass gives `plan` and `run`.

    If the layout has several processes, the user's process only plans, so that mistakes show at once. It then starts
    the ranks, and each of them goes through this same command, plans again and runs.
    """

    module: ClassVar[str]  # Each rank calls this module's `main`.
    schema: ClassVar[type[RunConfig]] = RunConfig
    # Ranks under Paddle's launcher watch each other through this. A command that starts its ranks watches them itself.
    _peers: Peers | None = None

    @abstractmethod
    def plan(self, config: RunConfig) -> Plan | None:
        """Check what can be checked without Paddle. None means that there is nothing left to do."""

    @abstractmethod
    def run(self, plan: Plan) -> None:
        """Do this process's part. Call `import_frameworks` before anything imports PaddleNLP."""

    def read_config(self, argv: list[str]) -> RunConfig:
        return load_config(argv, self.schema)

    def busy_processes(self, config: RunConfig, degrees: Degrees) -> int:
        """How many processes compute at the same time."""
        return degrees.processes

    @classmethod
    def main(cls, argv: Sequence[str] | None = None) -> int:
        """Run the command, and return its exit status."""
        command = cls()
        return config_command(cls.module, argv, command._execute, on_end=command._tell_peers)

    def _execute(self, argv: list[str]) -> None:
        if is_rank():
            end_with_starter()
            if not is_supervised():  # They connect first, so that all hosts hear of a mistake in one host's config.
                self._peers = Peers(self.schema.model_fields["peer_timeout"].default)
        config = self.read_config(argv)
        if self._peers:
            self._peers.set_timeout(config.peer_timeout)
        degrees = Degrees.from_config(config)
        prepare_process(self.busy_processes(config, degrees), verbose=config.verbose)
        if config.dry_run:
            console.say(describe_plan(config))
            return

        plan = self.plan(config)
        if plan and degrees.processes > 1:
            plan.convert_model()  # Once ranks meet, no progress bar shows and Paddle waits only 900 seconds.
        if self._peers:
            facts = plan.facts() if plan else {}
            self._peers.require_same({"the command": self.module} | facts)
        if plan is None:
            return
        if degrees.processes == 1 or launched_processes():
            self.run(plan)
        else:
            device = plan.model.device
            del plan  # The ranks need the memory.
            gc.collect()
            launch(self.module, argv, degrees.processes, device, config.peer_timeout)

    def _tell_peers(self, status: int, message: str) -> None:
        if self._peers:
            self._peers.close(status, message)


def prepare_process(busy_processes: int, *, verbose: bool) -> None:
    """Make the settings that must come before Paddle's import."""
    cpu.choose_mkl_kernels()
    cpu.share_cores(busy_processes)
    cpu.reuse_freed_memory()
    if not verbose:
        silence_dependencies()
