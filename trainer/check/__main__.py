import sys

from trainer.check.command import main

sys.exit(main())
