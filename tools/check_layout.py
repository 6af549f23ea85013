"""Train a small random Llama in one process and in a layout, and print how far the results differ.

    python -m tools.check_layout --pipeline_parallel_degree 2 --tensor_parallel_degree 2 --data_parallel_degree 2

It takes any config keys as flags. The model has 6 layers and 4 heads.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from loraga.adapter.files import Init
from loraga.config.loading import load_config
from loraga.config.schema import RunConfig
from loraga.job.degrees import Degrees
from tools.bench.common import command
from tools.bench.random_model import write_random_model, write_random_rows
from trainer.metrics import read_metrics

TOLERANCE = 1e-3


def main() -> int:
    flags = sys.argv[1:]
    if not flags or "--help" in flags:
        print(__doc__)
        return 0
    replicas = Degrees.from_config(load_config(["--model_name_or_path", "random", *flags], RunConfig)).replicas
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        values = {
            "model_name_or_path": str(write_random_model(folder / "model", 512, 1024, layers=6)),
            "dataset_name_or_path": str(write_random_rows(folder / "rows.jsonl", 32, 24)),
            "per_device_train_batch_size": 2,
            "max_steps": 3,
        }
        for name, accumulation, more in (("one", 2 * replicas, []), ("many", 2, flags)):
            keys = values | {"output_dir": str(folder / name), "gradient_accumulation_steps": accumulation}
            subprocess.run(
                [*command("trainer.sft", keys), *more], env=os.environ | {"LORAGA_CACHE": scratch}, check=True
            )
        one, many = (Init.load(folder / name).factors for name in ("one", "many"))
        errors = {
            "init": max(float(np.linalg.norm(many[name] - one[name]) / np.linalg.norm(one[name])) for name in one)
        }
        lines = list(zip(*(read_metrics(folder / name / "metrics.jsonl") for name in ("one", "many")), strict=True))
        errors |= {
            key: max(abs(second[key] / first[key] - 1) for first, second in lines) for key in ("loss", "grad_norm")
        }
    print("Largest relative differences: " + ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    return int(max(errors.values()) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
