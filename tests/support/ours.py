"""The package's own model in one process, for comparing its logits."""

import numpy as np
import paddle

from loraga.data.encoder import Row
from loraga.model.build import build_model, load_weights
from loraga.model.cache import converted
from loraga.model.checkpoint import Checkpoint
from loraga.model.fingerprint import checkpoint_fingerprint
from loraga.model.packed import PackedModel
from loraga.parallel.layout import Layout


def load(folder, flash=False, **settings):
    source = Checkpoint(folder)
    model = build_model(source.architecture, Layout(), **settings)
    load_weights(model, converted(source, checkpoint_fingerprint(source)))
    return PackedModel(model, source.architecture, Layout(), flash=flash)


@paddle.no_grad()
def logits(packed, rows):
    """[tokens, vocab], from one packed batch."""
    ids = np.concatenate([row["input_ids"] for row in rows])
    positions = np.concatenate([np.arange(len(row["input_ids"])) for row in rows])
    hidden = packed.model(input_ids=paddle.to_tensor(ids), position_ids=paddle.to_tensor(positions))
    return paddle.matmul(
        hidden, packed.model.lm_head.weight, transpose_y=packed.model.config.tie_word_embeddings
    ).numpy()


def as_rows(rows):
    return [Row.from_shifted(np.array(row["input_ids"][:-1]), np.array(row["labels"][1:])) for row in rows]
