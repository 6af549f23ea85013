"""Plot the losses or rewards of several runs over each other.

python -m tools.plot_runs outputs/standard outputs/lora_ga --output losses.png
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from loraga.report.curves import plot_metric
from trainer.metrics import read_metrics


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="each run's output_dir")
    parser.add_argument("--output", type=Path, default=Path("losses.png"))
    parser.add_argument("--metric", default="loss", help="a key of metrics.jsonl, such as reward")
    args = parser.parse_args(argv)
    runs = {str(folder): read_metrics(folder / "metrics.jsonl") for folder in args.runs}
    if empty := [name for name, lines in runs.items() if not any(args.metric in line for line in lines)]:
        parser.error(f"{empty[0]} has no metrics.jsonl with a {args.metric} in it")
    plot_metric(runs, args.output, args.metric)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
