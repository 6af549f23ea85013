"""The init and SFT of this checkout beside those of another, as whole commands that take turns.

git worktree add ../other COMMIT
python -m tools.benchmark_change --data FILE --other ../other
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from tools.bench import common


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--other", type=Path, required=True, help="the other checkout")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="steps of SFT, with four rows each")
    parser.add_argument("--together", action="store_true", help="run both at once, on a machine whose speed drifts")
    args = parser.parse_args()
    args.data = args.data.resolve()
    checkouts = {"this": common.ROOT, "other": args.other.resolve()}
    costs: dict[tuple[str, str], list[common.Cost]] = {}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2 if args.together else 1) as pool:
        rows = Path(scratch, "rows.jsonl")
        common.prepare(common.settings(args, Path(scratch)), rows)

        def measure(name: str, module: str, **keys: object) -> common.Cost:
            values = common.settings(args, Path(scratch, name)) | {"dataset_name_or_path": str(rows)}
            words = common.command(module, values | {"src_field": None, "tgt_field": None} | keys)
            # Each checkout converts the model into a cache of its own.
            environment = {"LORAGA_CACHE": str(Path(scratch, f"{name}-cache"))}
            return common.measure(words, args.threads, environment, folder=checkouts[name])

        list(pool.map(partial(measure, module="loraga.init", loraga_init_samples=1), checkouts))
        sft = {"max_steps": args.steps, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
        for repeat in range(args.repeats):
            for module, keys in (("loraga.init", {}), ("trainer.sft", sft)):
                names = sorted(checkouts, reverse=bool(repeat % 2))
                for name, cost in zip(names, pool.map(partial(measure, module=module, **keys), names), strict=True):
                    costs.setdefault((module, name), []).append(cost)
                    print(f"run {repeat + 1}, {module}, {name}: {cost.seconds:.1f} s", flush=True)

    print(f"\nMedians of {args.repeats}. SFT starts from the stored init.")
    for (module, name), runs in sorted(costs.items()):
        seconds, peak = median(run.seconds for run in runs), median(run.peak_bytes for run in runs)
        print(f"{module:12} {name:6} {seconds:7.1f} s {peak / 1e9:6.2f} GB")


if __name__ == "__main__":
    main()
