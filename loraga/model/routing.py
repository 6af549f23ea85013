"""Sends each token to its top experts, wherever they are held. No token is dropped."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.distributed.communication.group import Group

from loraga.compat.layers import needing_gradient
from loraga.parallel.exchange import exchange_counts, exchange_rows

RunExpert = Callable[[int, paddle.Tensor], paddle.Tensor]  # It maps an expert's number and its input to its output.


class Routes(NamedTuple):
    """Each token's experts and their weights, both [tokens, top_k], out of `total` experts."""

    choices: np.ndarray
    weights: paddle.Tensor
    total: int


def route(
    logits: paddle.Tensor,
    top_k: int,
    *,
    normalize: bool,
    least_sum: float = 0.0,
    choice_bias: paddle.Tensor | None = None,
) -> Routes:
    """The routes for a router's float32 `logits`. The other arguments are the fields of `spec.Experts`."""
    probs = F.softmax(logits)
    choices = paddle.topk(probs.detach() if choice_bias is None else (probs + choice_bias).detach(), top_k)[1]
    weights = paddle.take_along_axis(probs, choices, 1)
    if normalize:
        total = weights.sum(-1, keepdim=True)
        weights = weights / (total.clip(min=least_sum) if least_sum else total)
    return Routes(choices.numpy(), weights, logits.shape[1])


def mix(x: paddle.Tensor, real: int, routes: Routes, run: RunExpert, owners: Group | None = None) -> paddle.Tensor:
    """The weighted sum of each token's experts, for x of [tokens, hidden].

    The tokens from `real` on are padding, which no expert sees. `owners` is the group that the experts are
    spread over, if they are.
    """
    top_k = routes.choices.shape[1]
    chosen = routes.choices[:real].ravel()
    order = np.argsort(chosen, kind="stable")  # These are the (token, choice) pairs, sorted by expert.
    counts = np.bincount(chosen, minlength=routes.total)
    if owners is None:
        outputs, places = _run_here(run, x, order // top_k, counts), np.arange(len(order))
    else:
        outputs, places = _run_at_owners(run, x, order // top_k, counts, owners)

    sources = np.zeros(len(x) * top_k, np.int64)  # Padding takes any row, since nothing depends on its result.
    sources[order] = places
    outputs = paddle.gather(outputs, paddle.to_tensor(sources)).reshape([len(x), top_k, -1])
    return (outputs * routes.weights.astype(outputs.dtype).unsqueeze(-1)).sum(1)


def _run_here(run: RunExpert, x: paddle.Tensor, rows: np.ndarray, counts: np.ndarray) -> paddle.Tensor:
    """The experts' outputs for `rows` of `x`, of which each in turn takes its count, and then one spare row.

    The spare row keeps the result in the graph of `x` even where no expert has a token.
    """
    busy = np.flatnonzero(counts).tolist()
    *inputs, spare = paddle.split(paddle.gather(x, paddle.to_tensor(np.append(rows, 0))), [*counts[busy].tolist(), 1])
    outputs = [run(index, part).astype(x.dtype) for index, part in zip(busy, inputs, strict=True)]
    return paddle.concat([*outputs, spare])


def _run_at_owners(
    run: RunExpert, x: paddle.Tensor, rows: np.ndarray, counts: np.ndarray, owners: Group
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
    experts = np.concatenate([np.append(np.repeat(own, row), len(counts)) for row in asked])  # Spare rows sort last.
    order = np.argsort(experts, kind="stable")[: asked.sum()]
    outputs = _run_here(run, arrived, order, np.bincount(experts[order], minlength=len(counts)))
    answers = np.full(len(experts), len(order))
    answers[order] = np.arange(len(order))
    replies = needing_gradient(paddle.gather(outputs, paddle.to_tensor(answers)))
    return exchange_rows(replies, received, sent, owners), places
