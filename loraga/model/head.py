"""The output head and the cross-entropy in one step, so that a batch's logits never exist at once."""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F

# On CPU, a block of logits below 32 MiB is served from memory that malloc already holds.
_BLOCK_LOGITS = {"cpu": 2**23 - 2**10, "gpu": 2**27}


def score_labels(
    hidden: paddle.Tensor, labels: paddle.Tensor, weight: paddle.Tensor, vocab_axis: int, shards: Any
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Each label's log-probability, and whether it is the likeliest token.

    `hidden` is [tokens, hidden_size] and `weight` is frozen. `shards` is the group that the vocabulary
    is split over, or None.
    """
    rows = max(32, _BLOCK_LOGITS["cpu" if hidden.place.is_cpu_place() else "gpu"] // weight.shape[vocab_axis])
    count = -(-len(labels) // rows)
    edges = [len(labels) * index // count for index in range(count + 1)]
    with_slope = paddle.is_grad_enabled() and not hidden.stop_gradient
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        blocks = [
            _score_block(hidden[start:end], labels[start:end], weight, vocab_axis, shards, with_slope)
            for start, end in zip(edges, edges[1:], strict=False)
        ]
        log_probs, correct, *slope = (paddle.concat(parts) for parts in zip(*blocks, strict=True))
    return _Attach.apply(hidden, lambda: (log_probs, *slope)) if with_slope else log_probs, correct


def _score_block(
    hidden: paddle.Tensor,
    labels: paddle.Tensor,
    weight: paddle.Tensor,
    vocab_axis: int,
    shards: Any,
    with_slope: bool,
) -> list[paddle.Tensor]:
    size = weight.shape[vocab_axis]
    logits = paddle.matmul(hidden.astype(weight.dtype), weight, transpose_y=vocab_axis == 0).astype("float32")
    labels = labels - (shards.rank * size if shards else 0)
    held = ((labels >= 0) & (labels < size)).astype("float32")
    labels = labels.clip(0, size - 1)
    chosen = paddle.gather(logits.reshape([-1]), labels + paddle.arange(len(labels)) * size) * held
    top = logits.max(-1)
    probs = F.softmax(logits)
    del logits
    log_total = local_log_total = top - probs.max(-1).log()
    if shards:
        parts: list[paddle.Tensor] = []
        dist.all_gather(parts, paddle.stack([log_total, top, chosen]), shards)
        log_totals, tops, chosens = paddle.stack(parts, axis=1)
        log_total, top, chosen = paddle.logsumexp(log_totals, 0), tops.max(0), chosens.sum(0)
    results = [chosen - log_total, (chosen >= top).astype("float32")]
    if with_slope:  # d log p / d hidden = the label's output vector - the expected output vector
        expected = paddle.matmul(probs.astype(weight.dtype), weight, transpose_y=vocab_axis == 1).astype(
            "float32"
        )
        own = paddle.gather(weight, labels) if vocab_axis == 0 else paddle.index_select(weight, labels, 1).T
        slope = (
            own.astype("float32") * held[:, None] - expected * (local_log_total - log_total).exp()[:, None]
        )
        if shards:
            slope = slope.contiguous()
            dist.all_reduce(slope, group=shards)
        results.append(slope)
    return results


class _Attach(paddle.autograd.PyLayer):
    """Joins values to the graph, given each one's gradient with respect to its row of `hidden`."""

    @staticmethod
    def forward(ctx: Any, hidden: paddle.Tensor, computed: Callable[[], Any]) -> paddle.Tensor:
        values, ctx.slope = computed()  # as tensor arguments, they would count as inputs
        ctx.dtype = hidden.dtype
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return (ctx.slope * gradient[:, None]).astype(ctx.dtype)
