"""A training step on a random model of Qwen3.5-0.8B's width, beside PEFT's, and on longer rows.

    python -m tools.benchmark_delta_net peft lengths

It needs the environment that `make test-peers` creates. The model has 4 of the 24 layers: three of Gated DeltaNet and
one of attention. Its vocabulary is cut to a sixth too, so that the head keeps its share of the arithmetic. A step takes
one row, in which every token has a label.
"""

import argparse
from functools import cache
from pathlib import Path

from loraga.base.random_model import write_random_model, write_random_rows
from tools.bench import common, steps

ROW_TOKENS = 1024
VOCAB = 41_472
CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": VOCAB,
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262_144,
}


@cache
def _model(folder: Path) -> Path:
    return write_random_model(folder / "model", 1024, 3584, layers=4, shards=1, **CONFIG)


def _rows(folder: Path, tokens: int, count: int) -> Path:
    return write_random_rows(folder / f"{tokens}.jsonl", count, tokens, VOCAB)


@cache
def _ours(folder: Path, tokens: int, count: int, threads: int) -> steps.Step:
    return steps.ours(_model(folder), _rows(folder, tokens, count), folder, threads)


def peft(args: argparse.Namespace, folder: Path) -> None:
    print(f"\n| Rows of {ROW_TOKENS:,} tokens | Step | Peak memory | Its time over ours |\n| --- | --- | --- | --- |")
    ours = _ours(folder, ROW_TOKENS, args.steps, args.threads)
    print(f"| loraga, float32 | {ours} | |", flush=True)
    for dtype in steps.peer_dtypes():
        theirs = steps.peft(_model(folder), _rows(folder, ROW_TOKENS, args.steps), folder, args.threads, dtype=dtype)
        print(f"| PEFT, {dtype} | {theirs} | {theirs.seconds / ours.seconds:.2f} |", flush=True)


def lengths(args: argparse.Namespace, folder: Path) -> None:
    print("\n| Tokens in the row | Step | Peak memory | Time for each token |\n| --- | --- | --- | --- |")
    for tokens in (ROW_TOKENS, 2 * ROW_TOKENS, 4 * ROW_TOKENS):
        ours = _ours(folder, tokens, args.steps if tokens == ROW_TOKENS else 3, args.threads)
        print(f"| {tokens:,} | {ours} | {1000 * ours.seconds / tokens:.2f} ms |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--steps", type=int, default=4, help=f"steps on rows of {ROW_TOKENS} tokens. Longer rows take 3."
    )
    parser.add_argument("--threads", type=int, default=1)
    common.run_parts(parser, peft, lengths)


if __name__ == "__main__":
    main()
