"""A training step of a mixture of experts: with few and with many experts, and beside PEFT's.

    python -m tools.benchmark_experts count peft

The models are random. A step takes one row of 512 tokens, all labelled. `peft` needs the environment that
`make test-peers` creates, and about 8 GB.
"""

import argparse
from pathlib import Path
from typing import Any

from loraga.base.random_model import write_random_model, write_random_rows
from tools.bench import common, steps

ROW_TOKENS = 512
SMALL = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2}
QWEN3_30B = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts_per_tok": 8}
# With PEFT, a step of "eager" takes minutes, and "batched_mm" would copy a matrix for each token, which is 77 GB.
QUICKEST_EXPERTS = {"experts_implementation": "grouped_mm"}


def _model(folder: Path, width: int, ffn: int, experts: int, layers: int, **config: Any) -> Path:
    mixture: dict[str, Any] = {
        "model_type": "qwen3_moe",
        "num_experts": experts,
        "moe_intermediate_size": ffn,
        "norm_topk_prob": True,
    }
    return write_random_model(folder, width, ffn, layers=layers, **mixture, **config)


def count(args: argparse.Namespace, folder: Path) -> None:
    """Two layers of width 64. The two models take turns, since a step is short enough to feel the machine's drift."""
    models = {experts: _model(folder / f"model-{experts}", 64, 64, experts, 2, **SMALL) for experts in (8, 256)}
    rows = write_random_rows(folder / "short.jsonl", 40, ROW_TOKENS)
    print("\n| Optimizer | Step with 8 experts | With 256 | Ratio |\n| --- | --- | --- | --- |")
    for optim in ("adamw", "whitened"):
        seconds: dict[int, list[float]] = {experts: [] for experts in models}
        for _ in range(args.repeats):
            for experts, model in models.items():
                seconds[experts].append(steps.ours(model, rows, folder, args.threads, optim=optim).seconds)
        few, many = map(min, seconds.values())
        print(f"| {optim} | {1000 * few:.1f} ms | {1000 * many:.1f} ms | {many / few:.2f} |", flush=True)


def peft(args: argparse.Namespace, folder: Path) -> None:
    """One of Qwen3-30B-A3B's 48 layers, with its 128 experts, and as small a share of its vocabulary."""
    vocab = 3168
    model = _model(folder / "qwen3", 2048, 768, 128, 1, vocab_size=vocab, **QWEN3_30B)
    rows = write_random_rows(folder / "rows.jsonl", 4, ROW_TOKENS, vocab)
    print("\n| Tool | Step | Peak memory | Its time over ours |\n| --- | --- | --- | --- |")
    ours = steps.ours(model, rows, folder, args.threads)
    print(f"| loraga | {ours} | |", flush=True)
    targets = {
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    for dtype in steps.peer_dtypes():
        theirs = steps.peft(model, rows, folder, args.threads, dtype=dtype, lora=targets, loading=QUICKEST_EXPERTS)
        print(f"| PEFT, {dtype} | {theirs} | {theirs.seconds / ours.seconds:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    common.run_parts(parser, count, peft)


if __name__ == "__main__":
    main()
