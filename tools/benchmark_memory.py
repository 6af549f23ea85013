"""The dry run's estimates against measured peaks, on small random models.

    python -m tools.benchmark_memory [CASE ...] [--device gpu]

Each cell leaves out the weights, which the dry run counts exactly, so that they don't flatter the comparison.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from loraga.base.random_model import write_random_model, write_random_rows
from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.job.memory import init_peak, stage_memory, training_peak
from loraga.job.model_plan import ModelPlan
from tools.bench.allocated import PEAKS
from tools.bench.common import command, measure

_WIDTH, _FFN, _LAYERS = 256, 768, 4
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 2048}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
MODELS: dict[str, dict[str, Any]] = {
    "Llama": {},
    "Gemma 2": {"model_type": "gemma2", "sliding_window": 2048, "attn_logit_softcapping": 50.0},
    "Qwen3 MoE": {"model_type": "qwen3_moe", **_EXPERTS},
    "Qwen3 MoE, 128 experts": {"model_type": "qwen3_moe", **_EXPERTS, "num_experts": 128},
    "Qwen3.5": {
        "model_type": "qwen3_5_text",
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 128},
        **{"linear_value_head_dim": 128, "linear_conv_kernel_dim": 4},
    },
    "Gemma 4": {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        **{"sliding_window": 128, "global_head_dim": 128, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0},
        **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 2048},
    },
    "Gemma 4 MoE": {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        **{"sliding_window": 128, "global_head_dim": 128, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
        **{"enable_moe_block": True, "num_experts": 8, "top_k_experts": 4, "moe_intermediate_size": 96},
    },
    "DeepSeek V3": {
        "model_type": "deepseek_v3",
        **{"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64},
        **{"num_key_value_heads": 4, "head_dim": 32, "first_k_dense_replace": 1, "n_shared_experts": 1},
        **{"n_routed_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 96, "n_group": 1, "topk_group": 1},
    },
}
_RECOMPUTE, _STAGES = {"recompute": True}, {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("Llama", {}),
    "short": ("Llama", {"max_length": 128, "per_device_train_batch_size": 8, "loraga_estimator": "sketch"}),
    "nf4": ("Llama", {"weight_quantize_algo": "nf4", "lora_dropout": 0.1}),
    "shards": ("Llama", _RECOMPUTE | {"tensor_parallel_degree": 2}),
    "experts": ("Qwen3 MoE", {"optim": "whitened"}),
    "spread": ("Qwen3 MoE", {"data_parallel_degree": 2, "use_expert_parallel": True, "loraga_init_samples": 4}),
    # With so few tokens, the SVD and the optimizer count for more than the activations.
    "thin": ("Llama", {"max_length": 16, "lora_rank": 16, "optim": "whitened", "loraga_estimator": "sketch"}),
    "many": ("Qwen3 MoE, 128 experts", {}),
    "many-thin": ("Qwen3 MoE, 128 experts", {"max_length": 16, "optim": "whitened", "loraga_estimator": "sketch"}),
    "delta": ("Qwen3.5", {}),
    "delta-recompute": ("Qwen3.5", _RECOMPUTE),
    "stages": ("Gemma 4", _STAGES | {"loraga_init_samples": 4}),
    "side-experts": ("Gemma 4 MoE", _RECOMPUTE),
    "latent": ("DeepSeek V3", {}),
}
_COMMON = {
    "max_length": 768,
    "per_device_train_batch_size": 2,
    "loraga_init_samples": 2,
    "loraga_estimator": "exact",
    "learning_rate": 1e-5,
    "max_steps": 2,  # The optimizer's state exists from the second step on.
    "save_strategy": "no",
}
HEADING = (
    "| Case | Model | Stage | Init, estimated / measured | Training, estimated / measured |\n" + "| --- " * 5 + "|"
)


def compare(case: str, model: str, own: dict[str, Any], device: str, folder: Path) -> None:
    keys: dict[str, Any] = _COMMON | own | {"device": device, "output_dir": str(folder / "out")}
    config = _HEADS | MODELS[model] | {"max_position_embeddings": 32768}
    base = write_random_model(folder / "model", _WIDTH, _FFN, layers=_LAYERS, **config)
    count = keys["per_device_train_batch_size"] * keys.get("gradient_accumulation_steps", 1)
    count *= keys.get("data_parallel_degree", 1)
    rows = write_random_rows(folder / "rows.jsonl", count, keys["max_length"])
    keys |= {"model_name_or_path": str(base), "dataset_name_or_path": str(rows)}
    measure(command("tools.bench.allocated", keys), threads=1, environment={"LORAGA_CACHE": str(folder / "cache")})
    processes = json.loads((folder / "out" / PEAKS).read_text())["processes"]

    plan = ModelPlan.make(check_config(keys, RunConfig), device)
    for number, stage in enumerate(stage_memory(plan)):
        estimates = {
            "init": init_peak(plan, stage, number, keys["loraga_estimator"]),
            "training": training_peak(plan, stage, number),
        }
        cells = [case, model, str(number)]
        for phase, parts in estimates.items():
            estimated = sum(parts.values()) - stage.weights
            measured = max(process[phase] for process in processes if process["stage"] == number) - stage.weights
            cells.append(f"{estimated / 1e6:.0f} / {measured / 1e6:.0f} MB, {estimated / measured - 1:+.0%}")
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if not set(args.cases) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    print(HEADING)
    for case in args.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            compare(case, *CASES[case], args.device, Path(folder))


if __name__ == "__main__":
    main()
