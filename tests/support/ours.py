"""The package's own model in one process, for comparing its logits."""

import numpy as np
import paddle

from loraga.base.cache import converted
from loraga.base.checkpoint import Checkpoint
from loraga.base.identity import checkpoint_fingerprint
from loraga.data.batches.rows import Row
from loraga.model.build import build_decoder, load_weights
from loraga.model.builder import Options
from loraga.parallel.batches import Packer
from loraga.parallel.layout import Layout
from loraga.parallel.placement import base_tensors


def load(folder, algorithm=None, **options):
    source = Checkpoint(folder, algorithm=algorithm)
    decoder = build_decoder(source.architecture, Layout(), Options(quantized=source.schemes, **options))
    load_weights(decoder, converted(source, checkpoint_fingerprint(source)))
    return decoder


@paddle.no_grad()
def logits(decoder, rows):
    """[tokens, vocab], from one packed batch."""
    ids = np.concatenate([row["input_ids"] for row in rows])
    positions = np.concatenate([np.arange(len(row["input_ids"])) for row in rows])
    return decoder.head.logits(decoder(paddle.to_tensor(ids), paddle.to_tensor(positions))).numpy()


def backward(decoder, rows, temperature=1.0):
    """The backward pass of the mean loss, from one packed batch."""
    (batch,) = Packer(Layout()).batches(as_rows(rows), 1)
    hidden = decoder(batch.inputs["input_ids"], batch.inputs["position_ids"])
    log_probs, _ = decoder.score(hidden, batch.labels, temperature)
    (-log_probs.mean()).backward()


def gradients(decoder, rows, temperature=1.0):
    """Each linear weight's gradient of the mean loss."""
    backward(decoder, rows, temperature)
    return held_gradients(decoder)


def held_gradients(decoder):
    table, gradients = decoder.builder.table, {}
    for stack, weight in base_tensors(decoder):
        if stack.names[0] in table and table[stack.names[0]].role == "linear":
            held = np.zeros(weight.shape) if weight.grad is None else weight.grad.numpy()
            gradients |= {placement.name.removesuffix(".weight"): own for placement, own in stack.unstacked(held)}
    return gradients


def as_rows(rows):
    return [Row.from_shifted(np.array(row["input_ids"][:-1]), np.array(row["labels"][1:])) for row in rows]
