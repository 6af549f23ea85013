"""Time, peak memory and captured energy of the init: loraga's, PEFT's and PaddleNLP's, side by side.

    python -m tools.benchmark_init --data gsm8k/train.jsonl

Each is a whole command in its own process, on the same rows and threads, and they take turns. It needs
the environment that `make test-peers` creates. PaddleNLP's needs about 0.3 GB of memory for each row.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median

from loraga.base.hub import locate
from loraga.compat.cpu import choose_mkl_kernels
from loraga.families import stock_config
from loraga.storage import write_json
from tools.bench import common

HERE = Path(__file__).with_name("bench")
TORCH = [common.ROOT / ".venv-peers" / "bin" / "python", HERE / "torch_side.py"]


def captured_energy(model: str, rows: Path, files: dict[str, Path]) -> dict[str, list[float]]:
    """For each file of factors, every module's share of the optimal energy."""
    words = [*TORCH, "score", locate(model), rows, *(f"{name}={path}" for name, path in files.items())]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # torch's threads crawl on a busy host
    return json.loads(subprocess.run(list(map(str, words)), capture_output=True, check=True, env=environment).stdout)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tools", nargs="+", default=["loraga", "sketch", "PEFT", "PaddleNLP"])
    args = parser.parse_args()
    choose_mkl_kernels()  # for PaddleNLP; loraga sets it itself, and torch's newer MKL ignores it
    mkl = {key: os.environ.pop(key) for key in ["MKL_DEBUG_CPU_TYPE"] if key in os.environ}

    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), Path(scratch, "rows.jsonl")
        plan = common.prepare(common.settings(args, folder), rows)

        # PaddleNLP needs its own config.json beside the converted weights.
        native = shutil.copytree(plan.convert_model().folder, folder / "native")
        write_json(native / "config.json", stock_config(plan.model.architecture))

        def ours(estimator: str) -> tuple[list[str], Path]:
            values = common.settings(args, folder / estimator) | {"loraga_estimator": estimator}
            return common.command("loraga.init", values), folder / estimator / "init" / "init.safetensors"

        known: dict[str, tuple[Sequence[object], Path]] = {
            "loraga": ours("exact"),
            "sketch": ours("sketch"),
            "PEFT": (
                [*TORCH, "peft", locate(args.model), rows, folder],
                folder / "adapter_model.safetensors",
            ),
            "PaddleNLP": (
                [sys.executable, HERE / "paddlenlp_side.py", native, rows, folder],
                folder / "factors.safetensors",
            ),
        }
        costs: dict[str, list[common.Cost]] = {name: [] for name in args.tools}
        for repeat in range(args.repeats):
            for name in costs:
                cost = common.measure(known[name][0], args.threads, mkl if name == "PaddleNLP" else None)
                costs[name].append(cost)
                print(
                    f"run {repeat + 1}, {name}: {cost.seconds:.1f} s, {cost.peak_bytes / 1e9:.2f} GB",
                    flush=True,
                )
        energy = captured_energy(args.model, rows, {name: known[name][1] for name in costs})

    assert plan.request.sample
    print(
        f"\n{args.rows} rows, {plan.request.sample.record()['tokens']} tokens, "
        f"{args.threads} thread(s), medians of {args.repeats}"
    )
    print("| | Time | Peak memory | Captured energy, mean | Worst module |\n| --- | --- | --- | --- | --- |")
    for name, runs in costs.items():
        seconds, peak = median(run.seconds for run in runs), median(run.peak_bytes for run in runs)
        print(
            f"| {name} | {seconds:.1f} s | {peak / 1e9:.2f} GB | {mean(energy[name]):.4%} | {min(energy[name]):.4%} |"
        )


if __name__ == "__main__":
    main()
