"""A fine-tune of all weights with Transformers, on a run's own rows. It shows what room an adapter leaves."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.storage import write_json
from tools.bench.common import TORCH, as_torch_row
from trainer.plan import SFTPlan


def train_all_weights(keys: dict[str, Any], held_out: Path, unseen: Path) -> dict[str, Any]:
    """It needs the environment that `make test-peers` creates."""
    files = {"eval_dataset_name_or_path": str(held_out), "drift_dataset_name_or_path": str(unseen)}
    plan = SFTPlan(check_config(keys | files, RunConfig))
    config, steps = plan.config, plan.steps
    job: dict[str, Any] = {"rate": config.learning_rate, "beta1": config.adam_beta1, "warmup_steps": steps.warmup}
    job["steps"] = [[as_torch_row(steps.rows[i]) for i in steps.indices(step)] for step in range(steps.total)]
    for name, rows in (("held_out", plan.eval_rows), ("unseen", plan.drift_rows)):
        assert rows
        job[name] = [as_torch_row(rows[index]) for index in range(len(rows))]
    write_json(path := plan.output_dir / "job.json", job | {"padded": True})
    command, environment = (
        list(map(str, [*TORCH, "full", plan.base_folder, path])),
        os.environ | {"OMP_NUM_THREADS": "1"},
    )
    scores = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment).stdout)
    return {"rate": config.learning_rate} | {key: round(value, 4) for key, value in scores.items()}
