"""`python -m trainer.ppo --config FILE` trains a policy's adapter and writes `<output_dir>/adapter/`."""

import sys
from collections.abc import Sequence

from loraga.config.rl import PPOConfig
from trainer.rl.command import RLCommand


class _PPOCommand(RLCommand):
    module = "trainer.ppo"
    schema = PPOConfig
    summary = "Train a LoRA policy with a LoRA critic. Resumes from the newest checkpoint."


def main(argv: Sequence[str] | None = None) -> int:
    return _PPOCommand().main(argv)


if __name__ == "__main__":
    sys.exit(main())
