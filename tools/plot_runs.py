"""`python -m tools.plot_runs RUN RUN ...` is `loraga compare`, with its plot in losses.png."""

import sys

from trainer.compare import main

if __name__ == "__main__":
    sys.exit(main(["--output", "losses.png", *sys.argv[1:]]))
