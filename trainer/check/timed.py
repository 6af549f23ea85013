"""`trainer.sft`, which also writes its speed, its memory and its fused kernels' verdicts to `measured.json`."""

import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from loraga.storage import write_json
from trainer.sft import SFTCommand

if TYPE_CHECKING:
    from trainer.base import AdapterTrainer

MEASURED = "measured.json"


class _TimedCommand(SFTCommand):
    module = "trainer.check.timed"

    def observe(self, trainer: "AdapterTrainer") -> None:
        import paddle
        from paddlenlp.trainer import TrainerCallback

        from loraga.estimate.measure import peak_memory
        from loraga.job.run import kernel_verdicts
        from loraga.model.fused_check import LONG_ROWS

        ends: list[float] = []

        class Timer(TrainerCallback):
            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                if paddle.get_device() != "cpu":
                    paddle.device.synchronize()
                ends.append(time.perf_counter())

            def on_train_end(self, *args: Any, **kwargs: Any) -> None:
                measured = {
                    "step_seconds": (ends[-1] - ends[0]) / (len(ends) - 1),  # The first step also allocates.
                    "peak_bytes": trainer.layout.gather(peak_memory()),
                    "kernels": {
                        kernel: asdict(verdict) | {"is_usable": verdict.is_usable, "text": str(verdict)}
                        for kernel, verdict in kernel_verdicts(trainer.run.plan.model, LONG_ROWS).items()
                    },
                }
                if trainer.layout.is_first:
                    write_json(trainer.run.plan.output_dir / MEASURED, measured)

        trainer.add_callback(Timer())


def main(argv: Sequence[str] | None = None) -> int:
    return _TimedCommand().main(argv)


if __name__ == "__main__":
    sys.exit(main())
