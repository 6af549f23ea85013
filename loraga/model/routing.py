"""Sends each token to its top experts, wherever they are held. No token is dropped.

The tokens are sorted on the device. Only the experts' counts go to the host, once in each layer.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.distributed.communication.group import Group

from loraga.compat.layers import needing_gradient
from loraga.model.tile_sizes import tile_size
from loraga.model.tiles import Tiles
from loraga.parallel.exchange import exchange_counts, exchange_rows
from loraga.spec.feed_forward import Routing


class Runner(NamedTuple):
    """The experts that this process holds."""

    run: Callable[[paddle.Tensor, Tiles], paddle.Tensor]  # It maps the rows of all their tiles to their outputs.
    entries: float  # This is the size of one expert's matrices.


class Routes(NamedTuple):
    """Each token's experts and their weights, both [tokens, top_k], out of `total` experts."""

    choices: paddle.Tensor
    weights: paddle.Tensor
    total: int


def route(logits: paddle.Tensor, spec: Routing, choice_bias: paddle.Tensor | None = None) -> Routes:
    """The routes for a router's float32 `logits`."""
    scores = F.sigmoid(logits) if spec.sigmoid else F.softmax(logits)
    ranks = (scores if choice_bias is None else scores + choice_bias).detach()
    if spec.top_groups < spec.groups:
        ranks = _in_best_groups(ranks, spec)
    choices = paddle.topk(ranks, spec.top_k)[1]
    weights = paddle.take_along_axis(scores, choices, 1)
    if spec.normalize:
        total = weights.sum(-1, keepdim=True)
        weights = weights / (total.clip(min=spec.least_sum) if spec.least_sum else total)
    return Routes(choices, weights if spec.scale == 1 else weights * spec.scale, logits.shape[1])


def _in_best_groups(ranks: paddle.Tensor, spec: Routing) -> paddle.Tensor:
    """`ranks` of [tokens, experts], lowered out of reach in all but each token's best groups."""
    by_group = ranks.reshape([0, spec.groups, -1])
    merits = paddle.topk(by_group, 2)[0].sum(-1)
    best = paddle.topk(merits, spec.top_groups)[1]
    penalties = paddle.put_along_axis(paddle.full_like(merits, -1e30), best, 0.0, 1)
    return (by_group + penalties.unsqueeze(-1)).reshape(ranks.shape)


def mix(x: paddle.Tensor, real: int, routes: Routes, experts: Runner, owners: Group | None = None) -> paddle.Tensor:
    """The weighted sum of each token's experts, for x of [tokens, hidden].

    The tokens from `real` on are padding, which no expert sees. `owners` is the group that the experts are
    spread over, if they are.
    """
    top_k, chosen = routes.choices.shape[1], routes.choices.flatten()  # These are the (token, choice) pairs.
    if real < len(x):  # Padding chooses an expert that doesn't exist.
        chosen = chosen.masked_fill(paddle.arange(len(chosen)) >= real * top_k, routes.total)
    if owners is None:
        order, counts = _sorted(chosen, routes.total)
        outputs, places = _run_here(experts, x, order // top_k, counts, counts.numpy())
        sources = paddle.gather(places, paddle.argsort(order))
    else:
        order, outputs = _run_at_owners(experts, x, chosen, routes.total, owners)
        sources = paddle.argsort(order)[: len(chosen)].clip(max=len(outputs) - 1)
    # Padding takes any row, since nothing depends on its result.
    outputs = paddle.gather(outputs, sources).reshape([len(x), top_k, -1])
    return paddle.matmul(routes.weights.astype(outputs.dtype).unsqueeze(1), outputs).flatten(1).astype(x.dtype)


def _sorted(keys: paddle.Tensor, limit: int) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The order that sorts `keys`, and how often each key below `limit` occurs."""
    order = paddle.argsort(keys, stable=True)
    bounds = paddle.searchsorted(paddle.gather(keys, order), paddle.arange(limit + 1))
    return order, bounds[1:] - bounds[:-1]


def _holders(ends: paddle.Tensor, count: int) -> paddle.Tensor:
    """For each of `count` places, which of the stretches with these `ends` it lies in. The last takes any beyond."""
    return paddle.searchsorted(ends, paddle.arange(count), right=True).clip(max=len(ends) - 1)


def _run_here(
    experts: Runner, x: paddle.Tensor, rows: paddle.Tensor, counts: paddle.Tensor, host_counts: np.ndarray
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The experts each take their count of these `rows` of `x` in turn. Returns the outputs, and each row's place.

    A spare row after those gets any place. There is always a tile, so that the experts are always in the graph.
    """
    size = tile_size(host_counts, experts.entries, paddle.get_device())
    of_tiles = np.repeat(np.arange(len(counts)), -(-host_counts // size)) if host_counts.any() else [len(counts) - 1]
    tile_counts = (counts + (size - 1)) // size
    ends, tile_ends = counts.cumsum(), tile_counts.cumsum()
    tiles = Tiles(size, host_counts, np.array(of_tiles), _holders(tile_ends, len(of_tiles)))
    padding_before = (tile_ends - tile_counts) * size - (ends - counts)  # This is how far each expert's rows move.

    padded = paddle.arange(len(of_tiles) * size).reshape([-1, size])
    moved, last = (paddle.gather(values, tiles.index).unsqueeze(1) for values in (padding_before, ends - 1))
    sources = paddle.minimum(padded - moved, last).flatten().clip(min=0)  # Padding repeats its expert's last row.
    outputs = experts.run(paddle.gather(x, paddle.gather(rows, sources)), tiles)
    places = paddle.arange(len(rows)) + paddle.gather(padding_before, _holders(ends, len(rows)))
    return outputs, places.clip(max=len(outputs) - 1)


def _run_at_owners(
    experts: Runner, x: paddle.Tensor, chosen: paddle.Tensor, total: int, owners: Group
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The order in which the pairs were sent, and their outputs in that order.

    Each owner has a slot for each of its experts, and then one for a spare row. So every message has a row, and all
    ranks take part in the backward pass's exchanges too.
    """
    share = total // owners.nranks
    slots = share + 1
    keys = paddle.concat([chosen + chosen // share, paddle.arange(owners.nranks) * slots + share])
    order, counts = _sorted(keys, owners.nranks * slots)
    asking = exchange_counts(counts.reshape([-1, slots]), owners)
    wanted, asked = paddle.stack([counts, asking.flatten()]).numpy().reshape(2, -1, slots)  # [owner or sender, slot]
    sent, received = wanted.sum(1).tolist(), asked.sum(1).tolist()
    tokens = (order[: sum(sent)] // (len(chosen) // len(x))).clip(max=len(x) - 1)  # A spare pair takes any token.
    arrived = exchange_rows(paddle.gather(x, tokens), sent, received, owners)

    by_slot = paddle.argsort(_holders(asking.flatten().cumsum(), len(arrived)) % slots, stable=True)
    outputs, places = _run_here(experts, arrived, by_slot, asking.sum(0)[:share], asked.sum(0)[:share])
    replies = paddle.gather(outputs, paddle.gather(places, paddle.argsort(by_slot))).astype(x.dtype)
    return order, exchange_rows(needing_gradient(replies), received, sent, owners)
