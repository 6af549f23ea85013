"""`python -m trainer.grpo --config FILE` trains a policy's adapter and writes `<output_dir>/adapter/`."""

import sys
from collections.abc import Sequence

from loraga.config.rl import GRPOConfig
from trainer.rl.command import RLCommand


class _GRPOCommand(RLCommand):
    module = "trainer.grpo"
    schema = GRPOConfig
    summary = "Train a LoRA policy on each rollout's reward relative to its group. Resumes from the newest checkpoint."


def main(argv: Sequence[str] | None = None) -> int:
    return _GRPOCommand().main(argv)


if __name__ == "__main__":
    sys.exit(main())
