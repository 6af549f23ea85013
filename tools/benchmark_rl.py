"""The shipped GRPO and PPO recipes: their reward beside standard LoRA's, and what a refit costs.

    python -m tools.benchmark_rl --output outputs/rl curves refit vllm

`curves` writes rl.png, and goes on where it was if it is stopped. `vllm` needs the server that docs/rl.md starts,
with VLLM_SERVER_DEV_MODE=1 as well.
"""

import argparse
import itertools
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from tools.bench.common import measure, recipe
from trainer.metrics import read_metrics

ALGORITHMS = ("grpo", "ppo")
INITS = ("lora_ga", "standard")


def curves(args: argparse.Namespace) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = dict(zip(ALGORITHMS, figure.subplots(1, 2, sharey=True), strict=True))
    table = ["| | Init | Seed | Held-out reward before | After | Largest gen_kl_error |", "| --- " * 6 + "|"]
    for algorithm, init, seed in itertools.product(ALGORITHMS, INITS, args.seeds):
        folder = args.output / f"{algorithm}-{init}-{seed}"
        subprocess.run(recipe(algorithm, folder, lora_init=init, seed=seed), check=True)
        first, *steps = read_metrics(folder / "metrics.jsonl")
        label = init if seed == args.seeds[0] else None
        points = ([line[key] for line in steps] for key in ("step", "reward"))
        panels[algorithm].plot(*points, color=f"C{INITS.index(init)}", marker=".", label=label)
        table.append(
            f"| {algorithm.upper()} | {init} | {seed} | {first['eval_reward']:.2f} | {steps[-1]['eval_reward']:.2f} "
            f"| {max(line['gen_kl_error'] for line in steps):.0e} |"
        )
    for algorithm, axes in panels.items():
        axes.set(title=algorithm.upper(), xlabel="step", ylabel="mean reward of the step's rollouts")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(args.output / "rl.png", dpi=100)
    print("\n".join(table))


def _medians(folder: Path) -> str:
    """Two cells of a table: the median step with its refit, and the median refit."""
    lines = [line for line in read_metrics(folder / "metrics.jsonl") if "step_seconds" in line]
    step, own = (median(line[key] for line in lines) for key in ("step_seconds", "refit_seconds"))
    return f"{step:.1f} s | {own:.2f} s"


def refit(args: argparse.Namespace) -> None:
    """Five steps of GRPO's recipe with each built-in engine."""
    print("| `rollout_engine` | Step, with its refit | Refit |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for engine in ("local", "process"):
            keys = {"rollout_engine": engine, "max_steps": 5, "do_eval": False, "loraga_init_samples": 32}
            measure(recipe("grpo", Path(scratch, engine), **keys), args.threads)
            print(f"| `{engine}` | {_medians(Path(scratch, engine))} |", flush=True)


def vllm(args: argparse.Namespace) -> None:
    """Both recipes in full, and both kinds of refit."""
    print("| Recipe | `rollout_refit` | Stages | Step, with its refit | Refit | Held-out reward | `gen_kl_error` |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for algorithm, kind, stages in (("grpo", "adapter", 1), ("ppo", "adapter", 2), ("grpo", "merged", 1)):
            folder = Path(scratch, f"{algorithm}-{kind}")
            keys = {"rollout_engine": "vllm", "rollout_url": args.url, "rollout_refit": kind}
            measure(recipe(algorithm, folder, **keys, pipeline_parallel_degree=stages), args.threads)
            first, *steps = read_metrics(folder / "metrics.jsonl")
            reward = f"from {first['eval_reward']:.2f} to {steps[-1]['eval_reward']:.2f}"
            error = max(line["gen_kl_error"] for line in steps)
            print(
                f"| {algorithm.upper()} | `{kind}` | {stages} | {_medians(folder)} | {reward} | {error:.0e} |",
                flush=True,
            )


def main() -> None:
    parts = {part.__name__: part for part in (curves, refit, vllm)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--output", type=Path, default=Path("outputs/rl"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 43])
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="of the vLLM server")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
