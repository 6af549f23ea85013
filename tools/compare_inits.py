"""Standard LoRA, LoRA-GA and LoRA-One on banking77, each with its own learning-rate sweep.

    python -m tools.compare_inits --data banking77 --output outputs/comparison

--data is a folder with PolyAI's train.csv and test.csv. Each sweep widens until its best rate lies inside
it, and that rate is then repeated with further seeds. Stop it at any time: the same command goes on where
it was, and several copies of it share the work. It ends by writing comparison.md and comparison.png.
"""

import argparse
import csv
import json
import os
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from filelock import FileLock, Timeout
from matplotlib.figure import Figure

from tools.bench.common import command
from trainer.metrics import read_metrics

BASE_RATE = 1e-3  # the rates are this times a power of two
# name: its settings, and the exponent at which its sweep starts
VARIANTS: dict[str, tuple[dict[str, Any], int]] = {
    "standard": ({"lora_init": "standard"}, 1),
    "lora_ga": ({"lora_init": "lora_ga"}, 0),
    "lora_one": ({"lora_init": "lora_one"}, 1),
    "lora_ga-gamma16": ({"loraga_stable_gamma": 16}, -1),
    "lora_ga-gamma256": ({"loraga_stable_gamma": 256}, 0),
    "lora_ga-gamma1024": ({"loraga_stable_gamma": 1024}, 1),
    "lora_ga-A2rBr": ({"loraga_direction": "A2rBr"}, 0),
    "lora_ga-plus4": ({"lora_plus_scale": 4}, -1),
    "lora_ga-512rows": ({"loraga_init_samples": 512}, 0),
}


@dataclass(frozen=True)
class Study:
    args: argparse.Namespace

    def settings(self) -> dict[str, Any]:
        return {
            "model_name_or_path": self.args.model,
            "dataset_name_or_path": str(self.args.data / "train.csv"),
            "eval_dataset_name_or_path": str(self.args.output / "held-out.csv"),
            "prompt_template": "Query: {src}\nIntent:\n",
            "per_device_train_batch_size": 16,
            "max_steps": self.args.steps,
            "warmup_ratio": 0.1,
            "disable_tqdm": True,
        }

    def prepare(self) -> None:
        """Draw the held-out rows, and make sure that earlier runs in the folder belong to this study."""
        output = self.args.output
        output.mkdir(parents=True, exist_ok=True)
        identity = json.dumps(self.settings() | {"held_out": self.args.held_out})
        with FileLock(output / ".lock"):
            if (output / "study.json").exists():
                if (output / "study.json").read_text() != identity:
                    raise SystemExit(f"{output} holds a study with other settings: see its study.json")
                return
            with (self.args.data / "test.csv").open(newline="", encoding="utf-8") as file:
                header, *rows = csv.reader(file)
            with (output / "held-out.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([header, *random.Random(0).sample(rows, self.args.held_out)])
            (output / "study.json").write_text(identity)

    def folder(self, variant: str, exponent: int, seed: int) -> Path:
        return self.args.output / variant / f"seed{seed}" / f"rate{exponent}"

    def result(self, variant: str, exponent: int, seed: int) -> dict[str, float] | None:
        folder = self.folder(variant, exponent, seed)
        return read_metrics(folder / "metrics.jsonl")[-1] if (folder / "adapter").exists() else None

    def sweep(self, variant: str) -> dict[int, dict[str, float]]:
        """The first seed's finished runs, by exponent."""
        found = {exponent: self.result(variant, exponent, 0) for exponent in range(-8, 8)}
        return {exponent: result for exponent, result in found.items() if result}

    def next_run(self, variant: str) -> tuple[int, int] | None:
        sweep = self.sweep(variant)
        best = min(sweep, key=lambda exponent: sweep[exponent]["eval_loss"], default=VARIANTS[variant][1])
        wanted = [
            (best, 0),
            (best + 1, 0),
            (best - 1, 0),
            *((best, seed) for seed in range(1, self.args.seeds)),
        ]
        wanted += [(exponent, 0) for exponent in self.args.common_exponents if "-" not in variant]
        return next((run for run in wanted if self.result(variant, *run) is None), None)

    def run(self, variant: str, exponent: int, seed: int) -> None:
        folder = self.folder(variant, exponent, seed)
        values = self.settings() | VARIANTS[variant][0] | {"seed": seed}
        environment = os.environ | {"OMP_NUM_THREADS": str(self.args.threads)}
        print(f"{variant}, rate {BASE_RATE * 2**exponent:g}, seed {seed}", flush=True)
        if variant != "standard":  # one init for all the rates
            if not (folder.parent / "init").exists():
                subprocess.run(
                    command("loraga.init", values | {"output_dir": str(folder.parent)}),
                    env=environment,
                    check=True,
                )
            values["loraga_init_path"] = str(folder.parent / "init")
        values |= {"learning_rate": BASE_RATE * 2**exponent, "output_dir": str(folder)}
        subprocess.run(command("trainer.sft", values), env=environment, check=True)

    def report(self) -> str:
        sweeps = {variant: sweep for variant in VARIANTS if (sweep := self.sweep(variant))}
        exponents = sorted({exponent for sweep in sweeps.values() for exponent in sweep})
        lines = ["Held-out loss (exact match) by learning rate, first seed:", ""]
        lines += [
            f"| | {' | '.join(f'{BASE_RATE * 2**e:g}' for e in exponents)} |",
            "| --- " * (len(exponents) + 1) + "|",
        ]
        for variant, sweep in sweeps.items():
            cells = [
                f"{sweep[e]['eval_loss']:.3f} ({sweep[e]['eval_exact_match']:.0%})" if e in sweep else ""
                for e in exponents
            ]
            lines.append(f"| {variant} | {' | '.join(cells)} |")
        lines += [
            "",
            "At each one's best rate:",
            "",
            "| | Rate | Loss by seed | Mean | Exact match by seed | Mean |",
            "| --- " * 6 + "|",
        ]
        for variant, sweep in sweeps.items():
            best = min(sweep, key=lambda exponent: sweep[exponent]["eval_loss"])
            runs = [run for seed in range(16) if (run := self.result(variant, best, seed))]
            losses, matches = ([run[key] for run in runs] for key in ("eval_loss", "eval_exact_match"))
            edge = "" if best - 1 in sweep and best + 1 in sweep else " (at the edge)"
            lines.append(
                f"| {variant} | {BASE_RATE * 2**best:g}{edge} | {', '.join(f'{x:.3f}' for x in losses)} "
                f"| {mean(losses):.3f} "
                f"| {', '.join(f'{x:.0%}' for x in matches)} | {mean(matches):.0%} |"
            )
        self._plot(sweeps)
        return "\n".join(lines) + "\n"

    def _plot(self, sweeps: dict[str, dict[int, dict[str, float]]]) -> None:
        figure = Figure(figsize=(10, 3.8), layout="constrained")
        titles = {"eval_loss": "held-out loss", "eval_exact_match": "exact match"}
        for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            for variant, sweep in sweeps.items():
                style = {"linestyle": ":", "linewidth": 1} if "-" in variant else {"linewidth": 2}
                axes.plot(
                    [BASE_RATE * 2**e for e in sweep],
                    [run[key] for run in sweep.values()],
                    marker="o",
                    label=variant,
                    **style,
                )
            axes.set(
                xscale="log", xlabel="peak learning rate, in 1e-3", ylabel=f"{title} after {self.args.steps} steps"
            )
            rates = sorted({BASE_RATE * 2**exponent for sweep in sweeps.values() for exponent in sweep})
            axes.set_xticks(rates, [f"{rate / BASE_RATE:g}" for rate in rates])
            if key == "eval_loss":
                axes.set_yscale("log")
                axes.set_yticks([0.4, 0.5, 0.7, 1, 2, 4], ["0.4", "0.5", "0.7", "1", "2", "4"])
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
        figure.savefig(self.args.output / "comparison.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS), help="none only reports")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--held_out", type=int, default=192)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument(
        "--common_exponents",
        type=int,
        nargs="*",
        default=[-3, 1, 2],
        help="rates 1e-3 x 2^n that all three methods also run",
    )
    parser.add_argument("--threads", type=int, default=1)
    study = Study(parser.parse_args())
    study.prepare()
    for variant in study.args.variants:
        try:
            with FileLock(study.args.output / f".{variant}.lock", timeout=0):
                while run := study.next_run(variant):
                    study.run(variant, *run)
        except Timeout:
            print(f"Another copy is working on {variant}")
    report = study.report()
    (study.args.output / "comparison.md").write_text(report)
    print(report)


if __name__ == "__main__":
    main()
