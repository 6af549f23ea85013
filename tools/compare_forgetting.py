"""What each way of training learns and forgets, for docs/comparison.md.

    python -m tools.compare_forgetting                                # prints the tables from the stored results
    OMP_NUM_THREADS=1 python -m tools.compare_forgetting --data DATA  # first makes the runs that those lack

DATA is the folder that tools.compare_inits takes, with messages/conversations.jsonl added. Stop it at any time: the
same command goes on where it was, and several copies of it share the work.
"""

import argparse
from pathlib import Path

from tools.study import forgetting
from tools.study.runs import Results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--results", type=Path, default=forgetting.FORGETTING, help="name a new file to measure again")
    parser.add_argument("--output", type=Path, default=Path("outputs/comparison"), help="for the runs and the plot")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    results = Results(args.results, args.data, args.output)
    print(*(forgetting.table(results, cell) for cell in forgetting.CELLS), sep="\n\n")
    forgetting.plot(Results(args.results), args.output / "forgetting.png")


if __name__ == "__main__":
    main()
