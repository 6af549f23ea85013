"""Plot the losses of several runs over each other.

python -m tools.plot_runs outputs/standard outputs/lora_ga --output losses.png
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from loraga.report.loss_plot import plot_losses
from trainer.metrics import read_metrics


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="each run's output_dir")
    parser.add_argument("--output", type=Path, default=Path("losses.png"))
    args = parser.parse_args(argv)
    runs = {str(folder): read_metrics(folder / "metrics.jsonl") for folder in args.runs}
    if empty := [name for name, lines in runs.items() if not lines]:
        parser.error(f"{empty[0]} has no metrics.jsonl, or an empty one")
    plot_losses(runs, args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
