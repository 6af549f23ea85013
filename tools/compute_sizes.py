"""Computed, not measured: each process's memory and SVD traffic for 7B and 70B models at rank 8.

python -m tools.compute_sizes
"""

import tempfile
from pathlib import Path

import numpy as np

from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.console import byte_size
from loraga.estimate.sizes import PROBES, side_widths
from loraga.job.memory import stage_memory
from loraga.job.model_plan import ModelPlan
from loraga.storage import write_json

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"7B": (4096, 11008, 32, 32, 32), "70B": (8192, 28672, 80, 64, 8)}  # Llama 2's
LAYOUTS = [("7B", 1, 1), ("7B", 2, 2), ("70B", 8, 8)]
SUBSPACE, ITERATIONS, SKETCH = 48, 3, 160  # the SVD's columns and least iterations, and the sketch's width


def main() -> None:
    print("| Model | Layout | Weights (bf16) | Exact state | Sketch state | Whitening | Sent, exact | Sent, sketch |")
    print("| --- " * 8 + "|")
    for name, pp, tp in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            sizes = dict(zip(_KEYS, SHAPES[name], strict=True))
            write_json(Path(folder, "config.json"), {"model_type": "llama", "vocab_size": 32000, **sizes})
            keys = {"pipeline_parallel_degree": pp, "tensor_parallel_degree": tp, "optim": "adamw"}
            plan = ModelPlan.make(check_config({"model_name_or_path": folder, **keys}, RunConfig), "gpu")
        stage = max(stage_memory(plan), key=lambda stage: stage.weights)
        inputs, outputs = (sum(plan.targets[module][axis] for module in stage.modules) for axis in (0, 1))
        per_number = 4 * 2 * (tp - 1) / tp  # the bytes that each process sends in a ring all-reduce
        exact = ITERATIONS * SUBSPACE * (inputs + outputs) + PROBES * inputs
        shapes = [plan.targets[module] for module in stage.modules]
        sketch = PROBES * inputs + sum(np.dot(shape, side_widths(shape[0], shape[1], SKETCH)) for shape in shapes)
        figures = (stage.weights, stage.exact, stage.sketch, stage.whitening, exact * per_number, sketch * per_number)
        print(f"| {name} | {plan.degrees} | {' | '.join(map(byte_size, figures))} |")


if __name__ == "__main__":
    main()
