"""Runs in the peers' environment, which `make test-peers` creates.

torch_side.py peft MODEL ROWS OUTPUT          PEFT's LoRA-GA at rank 8
torch_side.py score MODEL ROWS NAME=FILE...   each file's factors against Transformers' dense gradient
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

LORA_RANK = 8


def backward(model: Any, rows_file: str) -> None:
    """The mean loss over all labels, a row at a time, so that no time goes to padding."""
    rows = [json.loads(line) for line in Path(rows_file).read_text().splitlines()]
    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    for row, count in zip(rows, counts, strict=True):
        loss = model(**{key: torch.tensor([values]) for key, values in row.items()}, use_cache=False).loss
        (loss * count / sum(counts)).backward()


def run_peft(model: Any, rows_file: str, output: str) -> None:
    from peft import LoraConfig, LoraGAConfig, get_peft_model
    from peft.tuners.lora import preprocess_loraga

    config = LoraConfig(
        r=LORA_RANK,
        lora_alpha=2 * LORA_RANK,
        use_rslora=True,
        target_modules=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
        init_lora_weights="lora_ga",
        lora_ga_config=LoraGAConfig(direction="ArB2r"),
    )
    preprocess_loraga(model, config, lambda: backward(model, rows_file))
    get_peft_model(model, config).save_pretrained(output)


def score(model: Any, rows_file: str, *entries: str) -> None:
    """Print each module's captured energy, A and B together, over that of the exact singular vectors."""
    backward(model, rows_file)
    files = {entry.split("=")[0]: load_file(entry.split("=")[1]) for entry in entries}
    shares: dict[str, list[float]] = {name: [] for name in files}
    for name, parameter in model.named_parameters():
        if module := re.search(r"layers\..*_proj(?=\.weight)", name):
            gradient = parameter.grad.double()
            gram = gradient @ gradient.T if len(gradient) < gradient.shape[1] else gradient.T @ gradient
            best = torch.linalg.eigvalsh(gram)[-2 * LORA_RANK :].sum()
            for tool, tensors in files.items():
                a, b = (next(t for key, t in tensors.items() if f"{module[0]}.lora_{w}" in key).double() for w in "AB")
                a, b = (torch.linalg.qr(t if len(t) > LORA_RANK else t.T)[0] for t in (a, b))
                shares[tool].append(float(((gradient @ a).square().sum() + (b.T @ gradient).square().sum()) / best))
    print(json.dumps(shares))


if __name__ == "__main__":
    task, folder, *rest = sys.argv[1:]
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    run_peft(loaded, *rest) if task == "peft" else score(loaded, *rest)
