import sys

from loraga.export.command import main

if __name__ == "__main__":
    sys.exit(main())
