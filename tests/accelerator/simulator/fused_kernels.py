"""Stand-ins for the fused operators of Paddle's CUDA build, below Paddle's own Python functions.

Each is its formula in float32, rounded once. It refuses the dtypes and shapes that its kernel in Paddle's source does.
"""

import math
import os

import paddle
import paddle.nn.functional as F

HALF = (paddle.float16, paddle.bfloat16)


def operators(attention_dtypes=HALF):
    """Each by its name in `paddle._C_ops`. SIMULATOR_LACKS names those that the device is not to have."""

    def flashmask_attention(q, k, v, ends, seed, dropout, causal, *unused):
        assert q.dtype == k.dtype == v.dtype and q.dtype in attention_dtypes, (q.dtype, k.dtype, v.dtype)
        assert q.ndim == 4 and k.shape == v.shape and q.shape[2] % k.shape[2] == 0
        assert q.shape[3] % 8 == 0 and q.shape[3] <= 256 and causal and not dropout
        with paddle.amp.auto_cast(False):
            scores = _scores(q, k, ends)
            output = (F.softmax(scores) @ _by_query_head(v, q)).transpose([0, 2, 1, 3]).astype(q.dtype)
            # The log-sums' shape has a multiple of 128 tokens, but the kernel writes them end to end.
            shape = [*scores.shape[:2], -(-q.shape[1] // 128) * 128]
            written = paddle.logsumexp(scores.detach(), -1).flatten()
            log_sums = paddle.concat([written, paddle.full([math.prod(shape)], math.nan)])[: math.prod(shape)].reshape(
                shape
            )
        return output, None, log_sums.contiguous(), paddle.zeros([2], "int64")

    present = [flashmask_attention, flashmask_attention_grad, fused_rotary_position_embedding, rms_norm, swiglu]
    return {op.__name__: op for op in present if op.__name__ not in os.environ.get("SIMULATOR_LACKS", "").split()}


def with_flash_flags(get_flags):
    """Only CUDA builds have these flags."""
    flags = {"FLAGS_flash_attn_version": 2, "FLAGS_cudnn_deterministic": False}
    return lambda names: flags if isinstance(names, list) and set(names) <= set(flags) else get_flags(names)


def _by_query_head(x, q):
    """[batch, q's heads, tokens, head_dim] in float32."""
    heads = paddle.arange(q.shape[2]) // (q.shape[2] // x.shape[2])
    return paddle.index_select(x.astype("float32"), heads, 2).transpose([0, 2, 1, 3])


def _scores(q, k, ends):
    """Key j is seen by the queries from j up to, but without, ends[j]."""
    tokens = paddle.arange(q.shape[1], dtype="int32")
    is_seen = (tokens[:, None] >= tokens[None]) & (tokens[:, None] < ends.reshape([1, -1]))
    scores = paddle.matmul(_by_query_head(q, q), _by_query_head(k, q), transpose_y=True) * q.shape[3] ** -0.5
    return scores + (is_seen.astype("float32") - 1) * 1e30


def flashmask_attention_grad(q, k, v, ends, output, log_sums, seed, gradient, dropout, causal):
    """As in FlashAttention, the weights come from the given log-sums, and the softmax's term from the given output."""
    assert q.dtype == output.dtype == gradient.dtype and log_sums.dtype == paddle.float32 and seed.dtype == paddle.int64
    assert log_sums.shape == [1, q.shape[2], -(-q.shape[1] // 128) * 128]
    weights = (
        _scores(q, k, ends) - log_sums.flatten()[: q.shape[1] * q.shape[2]].reshape([1, q.shape[2], -1, 1])
    ).exp()
    queries, keys, values, outputs, dy = (_by_query_head(x, q) for x in (q, k, v, output, gradient))
    d_scores = weights * (paddle.matmul(dy, values, transpose_y=True) - (dy * outputs).sum(-1, keepdim=True))
    d_scores = d_scores * q.shape[3] ** -0.5
    by_head = d_scores @ keys, paddle.matmul(d_scores, queries, True), paddle.matmul(weights, dy, True)
    return [
        own.transpose([0, 2, 1, 3]).reshape([*x.shape[:3], -1, x.shape[3]]).sum(3).astype(x.dtype)
        for own, x in zip(by_head, (q, k, v), strict=True)
    ]


def fused_rotary_position_embedding(q, k, v, sin, cos, position_ids, pairs_neighbours, time_major, base):
    assert q.dtype == sin.dtype == cos.dtype and sin.shape == cos.shape and position_ids is None and not time_major
    assert q.ndim == 4 and sin.shape in ([1, q.shape[1], 1, q.shape[3]], [q.shape[1], q.shape[3]])

    def turn(x):
        wide, table = x.astype("float32"), [1, -1, 1, x.shape[3]]
        pairs = wide.reshape([0, 0, 0, -1, 2] if pairs_neighbours else [0, 0, 0, 2, -1])
        axis = 4 if pairs_neighbours else 3
        first, second = pairs.split(2, axis)
        partner = paddle.concat([-second, first], axis).reshape(x.shape)
        return (wide * cos.astype("float32").reshape(table) + partner * sin.astype("float32").reshape(table)).astype(
            x.dtype
        )

    with paddle.amp.auto_cast(False):
        return tuple(None if x is None else turn(x) for x in (q, k, v))


def rms_norm(x, weight, normalized_shape, eps):
    assert x.dtype == weight.dtype and list(normalized_shape) == x.shape[-1:] == weight.shape
    with paddle.amp.auto_cast(False):
        wide = x.astype("float32")
        scale = ((wide * wide).mean(-1, keepdim=True) + eps).rsqrt()
        return (wide * scale * weight.astype("float32")).astype(x.dtype), scale.detach().flatten()


def swiglu(gate, up):
    if up is None:
        gate, up = gate.split(2, -1)
    assert gate.dtype == up.dtype and gate.shape == up.shape
    with paddle.amp.auto_cast(False):
        return (F.silu(gate.astype("float32")) * up.astype("float32")).astype(gate.dtype)
