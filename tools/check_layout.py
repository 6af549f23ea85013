"""Another name for `python -m trainer.check`."""

import sys

from trainer.check.command import main

if __name__ == "__main__":
    sys.exit(main())
