"""A mixture-of-experts block: each token goes to its top experts, wherever they are held, and none is dropped."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from loraga.compat.layers import full_precision, needing_gradient
from loraga.parallel.exchange import exchange_counts, exchange_rows
from loraga.parallel.layout import Layout


def expert_blocks(model: Any) -> Iterator[Any]:
    return (layer for layer in model.sublayers() if "experts" in layer._sub_layers)


def keep_own_experts(model: Any, layout: Layout) -> None:
    """Leave each data replica its consecutive share of the experts, marked as fleet expects."""
    for block in expert_blocks(model):
        share = len(block.experts) // layout.dp_degree
        for index, expert in enumerate(list(block.experts)):
            if index // share != layout.dp_rank:
                block.experts[index] = None
            for parameter in expert.parameters():
                parameter.no_sync = True


def mix(block: Any, x: paddle.Tensor, real: int, top_k: int, *, normalize: bool, owners: Any = None) -> paddle.Tensor:
    """The block's output for [tokens, hidden]. The tokens from `real` on are padding, which no expert sees.

    `owners` is the group that the experts are spread over, if they are.
    """
    with full_precision():
        probs = F.softmax(x.astype("float32") @ block.gate.weight.astype("float32"))
        choices = paddle.topk(probs.detach(), top_k)[1]
        weights = paddle.take_along_axis(probs, choices, 1)
        if normalize:
            weights = weights / weights.sum(-1, keepdim=True)
    chosen = choices.numpy()[:real].ravel()
    order = np.argsort(chosen, kind="stable")  # the (token, choice) pairs, by expert
    counts = np.bincount(chosen, minlength=len(block.experts))
    if owners is None:
        outputs, places = _run_here(block, x, order // top_k, counts), np.arange(len(order))
    else:
        outputs, places = _run_at_owners(block, x, order // top_k, counts, owners)

    sources = np.zeros(len(x) * top_k, np.int64)  # padding takes any row, and nothing depends on its result
    sources[order] = places
    outputs = paddle.gather(outputs, paddle.to_tensor(sources)).reshape([len(x), top_k, -1])
    mixed = (outputs * weights.astype(outputs.dtype).unsqueeze(-1)).sum(1)
    if "shared_expert" in block._sub_layers:
        mixed = mixed + F.sigmoid(block.shared_expert_gate(x)) * block.shared_expert(x)
    return mixed


def _run_here(block: Any, x: paddle.Tensor, rows: np.ndarray, counts: np.ndarray) -> paddle.Tensor:
    """The experts' outputs for `rows` of `x`, of which each in turn takes its count, and then one spare row.

    The spare row keeps the result in the graph of `x` even where no expert has a token.
    """
    busy = np.flatnonzero(counts).tolist()
    *inputs, spare = paddle.split(paddle.gather(x, paddle.to_tensor(np.append(rows, 0))), [*counts[busy].tolist(), 1])
    outputs = [block.experts[index](part).astype(x.dtype) for index, part in zip(busy, inputs, strict=True)]
    return paddle.concat([*outputs, spare])


def _run_at_owners(
    block: Any, x: paddle.Tensor, rows: np.ndarray, counts: np.ndarray, owners: Any
) -> tuple[paddle.Tensor, np.ndarray]:
    """Outputs as from `_run_here`, and where among them each of `rows` is.

    Every message ends in a spare row, so that all ranks take part in the backward pass's exchanges too.
    """
    wanted = counts.reshape(owners.nranks, -1)  # [owner, its expert]
    asked = exchange_counts(wanted, owners)  # [sender, own expert]
    sent, received = (wanted.sum(1) + 1).tolist(), (asked.sum(1) + 1).tolist()
    places = np.delete(np.arange(sum(sent)), np.cumsum(sent) - 1)
    outgoing = np.zeros(sum(sent), np.int64)
    outgoing[places] = rows
    arrived = exchange_rows(paddle.gather(x, paddle.to_tensor(outgoing)), sent, received, owners)

    own = np.arange(len(counts)).reshape(wanted.shape)[owners.rank]
    experts = np.concatenate([np.append(np.repeat(own, row), len(counts)) for row in asked])  # spare rows sort last
    order = np.argsort(experts, kind="stable")[: asked.sum()]
    outputs = _run_here(block, arrived, order, np.bincount(experts[order], minlength=len(counts)))
    answers = np.full(len(experts), len(order))
    answers[order] = np.arange(len(order))
    replies = needing_gradient(paddle.gather(outputs, paddle.to_tensor(answers)))
    return exchange_rows(replies, received, sent, owners), places
