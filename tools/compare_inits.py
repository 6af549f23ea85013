"""The study of docs/comparison.md: what each way of training learns, and what it forgets.

    python -m tools.compare_inits                                # prints the tables from the stored results
    OMP_NUM_THREADS=1 python -m tools.compare_inits --data DATA  # first makes the runs that those lack

DATA holds banking77/{train,test}.csv, advising/{train,dev}.jsonl, gsm8k/{train,test}.jsonl and
messages/conversations.jsonl. Each run takes one core. Stop it at any time: the same command goes on where it was, and
several copies of it share the work.
"""

import argparse
from pathlib import Path

from tools.study import questions, report
from tools.study.runs import STORED, Results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--results", type=Path, default=STORED, help="name a new file to measure everything again")
    parser.add_argument("--output", type=Path, default=Path("outputs/comparison"), help="for the runs and the plot")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    results = Results(args.results, args.data, args.output)
    tables = [report.cell_table(results, cell) for cell in questions.CELLS]
    tables += [report.steps_table(results), report.rates_table(results)]
    print("Rates are in units of 1e-3.", *tables, sep="\n\n")
    report.plot(Results(args.results), args.output / "forgetting.png")


if __name__ == "__main__":
    main()
