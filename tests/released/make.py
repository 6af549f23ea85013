"""Stores what a release writes, so that later releases can be held to it.

Run it once for a release, from that release's checkout: `python -m tests.released.make FOLDER`. The folder `1/`
holds what commit 4870d7a wrote in format version 1. Never write it again.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from tests.released import script
from tests.support import ours, tiny
from tests.support.commands import INIT, PPO, SFT, export, run

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "dtype": "float16"}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gemma": {"head_dim": 8},
    "mistral": {"sliding_window": 12},
    "qwen2_moe": {"num_experts": 3, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12},
    "mixtral": {"num_local_experts": 3},
}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
CRITIC = {"critic_lora_rank": 2, "critic_target_modules": ["q_proj", "down_proj"]}
BEST = {"load_best_model_at_end": True, "evaluation_strategy": "steps", "eval_steps": 2}
RUNS = {
    "sft-fused": (SFT, "llama", FUSED | BEST),
    "sft-moe": (SFT, "qwen2_moe", {}),
    "ppo": (PPO, "qwen2", tiny.ROLLOUTS | CRITIC | {"loraga_init_samples": 32, "learning_rate": 1e-4}),
    "init-gemma": (INIT, "gemma", {}),
    "init-mistral": (INIT, "mistral", {"lora_init": "lora_one"}),
    "init-mixtral": (INIT, "mixtral", {"loraga_estimator": "sketch"}),
}
PROBE = [{"input_ids": list(range(20, 36))}]


def main(folder):
    (folder / "data").mkdir(parents=True)
    os.chdir(folder)
    tiny.write_jsonl(Path("data/train.jsonl"), tiny.token_rows(21, seed=1))
    tiny.write_jsonl(Path("data/dev.jsonl"), tiny.token_rows(5, seed=2))
    for family, options in MODELS.items():
        tiny.write_model(Path("models", family), family, **SIZES | options)

    commands = {}
    for name, (module, family, keys) in RUNS.items():
        settings = tiny.settings(f"models/{family}", "data", f"runs/{name}") | {"lora_rank": 2, "save_steps": 2} | keys
        commands[name] = [module, settings]
        output = run(module, settings)
        source = output / ("init" if module == INIT else "adapter")
        export(source, "peft", Path("peft", name))
        merged = export(source, "merged", Path("merged"), "--dtype", "float32")
        np.save(output / "logits.npy", ours.logits(ours.load(merged), PROBE)[:, :16])
        shutil.rmtree(merged)
        shutil.rmtree(output / "checkpoint-4", ignore_errors=True)
    Path("commands.json").write_text(json.dumps(commands, indent=1) + "\n")
    script.main(Path("models/llama"), Path("data/train.jsonl"), Path("runs/script"))

    # Nothing reads these again.
    for pattern in ("*.html", "*.png", ".lock", "*.pdopt", "*.pth", "*.bin"):
        for path in folder.rglob(pattern):
            path.unlink()
    for path in folder.rglob("*.json"):  # The records name their base by its absolute path.
        path.write_text(path.read_text().replace(f"{folder}/", ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
