import sys

from loraga.cli import main

sys.exit(main())
