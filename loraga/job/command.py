"""The outline of a command that takes `--config`."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from loraga import console
from loraga.compat import cpu
from loraga.compat.imports import silence_dependencies
from loraga.config.loading import load_config
from loraga.config.schema import RunConfig
from loraga.launch.degrees import Degrees, launched_processes
from loraga.launch.exits import config_command
from loraga.launch.launcher import Outcome, become_rank, is_supervised, launch, starter_of_ranks
from loraga.launch.peers import Peers
from loraga.launch.sharing import HostShare

if TYPE_CHECKING:
    from loraga.job.plan import Plan


class Command(ABC):
    """Plans a run and does it. If the layout has several processes, it starts them, and each plans and runs again."""

    module: ClassVar[str]
    summary: ClassVar[str]
    schema: ClassVar[type[RunConfig]] = RunConfig
    # Only ranks under the user's own launcher have this. A command that starts its ranks watches them itself.
    _peers: Peers | None = None

    def main(self, argv: Sequence[str] | None) -> int:
        return config_command(self.module, self.summary, argv, self._start, self.schema, self._end)

    def _end(self, status: int, message: str) -> None:
        if self._peers:
            self._peers.close(status, message)

    def _start(self, argv: list[str]) -> Outcome | None:
        launched = launched_processes()
        if (launched or 1) > 1:
            become_rank()
            if not is_supervised():
                self._peers = Peers(self.schema.model_fields["peer_timeout"].default)
        config = load_config(argv, self.schema)
        if self._peers:
            self._peers.set_timeout(config.peer_timeout)
        degrees = Degrees.from_config(config)
        processes = degrees.processes
        cpu.choose_mkl_kernels()
        cpu.share_cores(self.busy_processes(config, degrees))
        cpu.reuse_freed_memory()
        if not config.verbose:
            silence_dependencies()

        if config.dry_run:
            from loraga.job.dry_run import describe_plan

            console.say(describe_plan(config))
            return None

        settings = repr(config.model_copy(update={"device": None}))  # The ranks are told the device that was chosen.
        share = HostShare(starter_of_ranks(), settings) if processes > 1 else None
        try:
            plan = self.plan(config, share)
            if self._peers:  # Paddle's own rendezvous gives up after 900 seconds, so all slow work comes before this.
                if plan:
                    plan.checkpoint  # noqa: B018  (This converts the model.)
                self._peers.require_same({"the command": self.module} | (plan.facts() if plan else {}))
            if plan is None:
                return None
            if launched is None and processes > 1:
                plan.checkpoint  # noqa: B018  (The model is converted here, where a progress bar shows.)
                device = plan.model.device
                del plan
                gc.collect()
                return launch(self.module, argv, processes, device, config.peer_timeout)
            self.run(plan)
            return None
        finally:
            if share:
                share.clear()

    def busy_processes(self, config: RunConfig, degrees: Degrees) -> int:
        """How many processes compute at the same time."""
        return degrees.processes

    @abstractmethod
    def plan(self, config: RunConfig, share: HostShare | None) -> "Plan | None":
        """Check what can be checked without Paddle. None means that there is nothing left to do."""

    @abstractmethod
    def run(self, plan: "Plan") -> None:
        """Do this process's part. Call `import_frameworks` before anything imports PaddleNLP."""
