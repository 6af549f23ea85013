"""`loraga grpo` trains a policy's adapter and writes `<output_dir>/adapter/`."""

import sys

from loraga.config.rl import GRPOConfig
from trainer.rl.command import RLCommand


class _GRPOCommand(RLCommand):
    module = "trainer.grpo"
    schema = GRPOConfig


main = _GRPOCommand.main

if __name__ == "__main__":
    sys.exit(main())
