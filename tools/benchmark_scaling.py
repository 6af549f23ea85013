"""How the init scales: with the rows, pipeline stages and experts, and in the bytes that ranks send.

python -m tools.benchmark_scaling --data gsm8k/train.jsonl rows stages traffic experts
"""

import argparse
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from loraga.base.random_model import write_random_model, write_random_rows
from loraga.console import byte_size
from tools.bench import common


def rows(args: argparse.Namespace, folder: Path) -> None:
    print("| Rows | Tokens | Time | Peak memory |\n| --- | --- | --- | --- |")
    for count in (args.rows, 10 * args.rows):
        values = common.settings(args, folder) | {"loraga_init_samples": count}
        cost = common.measure(common.command("loraga.init", values), args.threads)
        tokens = common.manifest(folder)["sample"]["tokens"]
        print(f"| {count} | {tokens} | {cost.seconds:.1f} s | {byte_size(cost.peak_bytes)} |", flush=True)


def stages(args: argparse.Namespace, folder: Path) -> None:
    seconds: dict[int, list[float]] = {1: [], 2: []}
    work: dict[int, list[float]] = {1: [], 2: []}
    peaks = {}
    for repeat in range(args.repeats):
        for degree in seconds:
            values = common.settings(args, folder) | {"pipeline_parallel_degree": degree}
            seconds[degree].append(common.measure(common.command("loraga.init", values), 1).seconds)
            phases = [process["phases"] for process in common.manifest(folder)["processes"]]
            work[degree].append(max(own["estimate"]["seconds"] + own["svd"]["seconds"] for own in phases))
            peaks[degree] = ", ".join(byte_size(own["svd"]["peak_bytes"]) for own in phases)
            print(f"run {repeat + 1}, PP {degree}: {seconds[degree][-1]:.1f} s", flush=True)
    print("| Stages, one thread each | Time | Speed-up | Of it, estimate and SVD | Peak memory by stage |")
    print("| --- " * 5 + "|")
    for degree, times in seconds.items():
        whole = f"{median(times):.1f} s | {median(seconds[1]) / median(times):.2f}"
        print(f"| {degree} | {whole} | {median(work[degree]):.1f} s | {peaks[degree]} |", flush=True)


def traffic(args: argparse.Namespace, folder: Path) -> None:
    """Loopback bytes during the SVD, for one random Llama layer at three widths. Keep the host quiet."""
    os.environ["LORAGA_CACHE"] = str(folder)  # these models should not stay in the user's cache
    data = write_random_rows(folder / "rows.jsonl")
    models = {width: write_random_model(folder / str(width), width, 3 * width, layers=1) for width in (256, 512, 1024)}
    print("| Layout | Estimator | Width | Sum of in + out | Gradient | Sent | Products |\n" + "| --- " * 7 + "|")
    for key in ("tensor_parallel_degree", "data_parallel_degree"):
        jobs = [
            {
                "model_name_or_path": str(model),
                "dataset_name_or_path": str(data),
                "output_dir": str(folder / f"{key}-{estimator}-{width}"),
                "loraga_estimator": estimator,
                key: 2,
            }
            for estimator in ("exact", "sketch")
            for width, model in models.items()
        ]
        launcher = [
            sys.executable,
            "-m",
            "paddle.distributed.launch",
            "--nproc_per_node",
            2,
            "--host",
            "127.0.0.1",
        ]
        script = common.ROOT / "tools" / "bench" / "traffic_rank.py"
        commands = [common.command("loraga.init", job)[3:] for job in jobs]
        common.measure([*launcher, "--log_dir", folder, script, json.dumps(commands), folder / "sent.json"], 1)
        for job, (sent, products) in zip(jobs, json.loads((folder / "sent.json").read_text()), strict=True):
            shapes = [module["shape"] for module in common.manifest(Path(str(job["output_dir"])))["modules"].values()]
            sizes = f"{sum(map(sum, shapes))} | {byte_size(4 * sum(a * b for a, b in shapes))} | {byte_size(sent)}"
            print(
                f"| {key[0].upper()}P 2 | {job['loraga_estimator']} | {shapes[0][0]} | {sizes} | {products} |",
                flush=True,
            )


def experts(args: argparse.Namespace, folder: Path) -> None:
    """Two random Qwen2-MoE layers of width 1024, in which each token takes four experts of width 704."""
    os.environ["LORAGA_CACHE"] = str(folder)
    data = write_random_rows(folder / "rows.jsonl", args.rows)
    sizes = {"moe_intermediate_size": 704, "shared_expert_intermediate_size": 2816, "num_experts_per_tok": 4}
    print("| Experts | Their parameters | Estimator | Time | Of it, estimate and SVD | Gradient state | Peak memory |")
    print("| --- " * 7 + "|")
    for count in (8, 64):
        model = write_random_model(
            folder / f"experts{count}", 1024, 2816, layers=2, model_type="qwen2_moe", num_experts=count, **sizes
        )
        values = common.settings(args, folder) | {"model_name_or_path": str(model), "dataset_name_or_path": str(data)}
        values |= {"src_field": None, "tgt_field": None}
        common.prepare(values, folder / "sample.jsonl")
        for estimator in ("exact", "sketch"):
            cost = common.measure(common.command("loraga.init", values | {"loraga_estimator": estimator}), args.threads)
            manifest = common.manifest(folder)
            (process,) = manifest["processes"]
            parameters = sum(math.prod(m["shape"]) for name, m in manifest["modules"].items() if ".experts." in name)
            work = sum(process["phases"][phase]["seconds"] for phase in ("estimate", "svd"))
            print(
                f"| {count} | {parameters / 1e6:.0f} M | {estimator} | {cost.seconds:.1f} s | {work:.1f} s "
                f"| {byte_size(process['gradient_bytes'])} | {byte_size(cost.peak_bytes)} |",
                flush=True,
            )


def main() -> None:
    parts = {part.__name__: part for part in (rows, stages, traffic, experts)}
    parser = common.parser(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--repeats", type=int, default=3, help="for stages")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        common.prepare(common.settings(args, Path(scratch)), Path(scratch, "sample.jsonl"))
        for name in args.parts:
            parts[name](args, Path(scratch))


if __name__ == "__main__":
    main()
