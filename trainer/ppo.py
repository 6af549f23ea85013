"""`loraga ppo` trains a policy's adapter and writes `<output_dir>/adapter/`."""

import sys

from loraga.config.rl import PPOConfig
from trainer.rl.command import RLCommand


class _PPOCommand(RLCommand):
    module = "trainer.ppo"
    schema = PPOConfig


main = _PPOCommand.main

if __name__ == "__main__":
    sys.exit(main())
