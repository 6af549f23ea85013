"""Tiny stock sequence classifiers. As a script, it initializes one on each rank with a head of that rank's own."""

import sys
from pathlib import Path

import loraga

loraga.setup_distributed()

import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddlenlp import transformers  # noqa: E402

from tests.support import stock, tiny  # noqa: E402

SIZES = {"vocab_size": tiny.VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
ROWS = [{"input_ids": row["input_ids"], "labels": index % 3} for index, row in enumerate(tiny.token_rows(11, seed=1))]


def build(kind, head_seed=0):
    """The base, its head and the options of its LoRAConfig."""
    paddle.seed(0)
    settings = SIZES | {"num_attention_heads": 4, "num_labels": 3, "pad_token_id": 0, "initializer_range": 0.2}
    if kind == "ernie":
        base = transformers.ErnieForSequenceClassification(transformers.ErnieConfig(**settings))
        head, options = base.classifier, {"target_modules": [".*_proj", ".*linear."], "trainable_modules": ["class.*"]}
    else:
        base = transformers.Qwen2ForSequenceClassification(transformers.Qwen2Config(num_key_value_heads=2, **settings))
        head, options = base.score, {"trainable_modules": ["score.*"]}
    head.weight.set_value(np.random.default_rng(head_seed).normal(0, 0.2, head.weight.shape).astype("float32"))
    base.eval()
    return base, options


def collate(rows):
    length = max(len(row["input_ids"]) for row in rows)
    ids = np.array([row["input_ids"] + [0] * (length - len(row["input_ids"])) for row in rows])
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).astype("int64"),
        "labels": np.array([r["labels"] for r in rows]),
    }


def initialize(kind, output, head_seed=0):
    base, options = build(kind, head_seed)
    model = stock.with_lora(base, **options)
    parts = {"model": model, "args": stock.arguments(output, max_steps=2, learning_rate=1e-2)}
    parts |= {"train_dataset": ROWS, "data_collator": collate}
    return loraga.LoRAGATrainer(**parts).initialize(), parts


if __name__ == "__main__":
    initialize("ernie", Path(sys.argv[1]), head_seed=paddle.distributed.get_rank())
