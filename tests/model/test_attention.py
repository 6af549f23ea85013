"""Plain attention in small tiles, against dense autograd on each row alone."""

import gc
from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from loraga.model import bands as banding
from loraga.model.attention import AttentionPlan, Heads
from loraga.spec.mixers import Attention
from loraga.spec.rotary import Rotary

PLAIN = Attention(heads=4, kv_heads=2, head_dim=8, rotary=Rotary((1.0, 0.3, 0.1, 0.01)), scale=0.7)
VALUE_DIM = 6
# A long row with branches that leave it at several depths, a branch of a branch, two short rows and padding.
BRANCHES = [(0, 37), (30, 32), (31, 33), (9, 11), (3, 26), (20, 41), (0, 2), (0, 1), (-1, 0), (-1, 0)]
POSITIONS = np.concatenate([np.arange(*branch) for branch in BRANCHES])


def dense_attention(spec, q, k, v, sinks):
    positions = np.maximum(POSITIONS, 0)
    allowed, path = np.zeros((len(positions), len(positions)), bool), []
    for token, position in enumerate(positions):
        path = [*path[:position], token]
        allowed[token, path[-(spec.window or len(path)) :]] = True
    angles = paddle.to_tensor(positions[:, None] * np.array(spec.rotary.frequencies), "float32")

    def by_head(x, heads):
        return x.reshape([len(x), heads, -1]).transpose([1, 0, 2]).repeat_interleave(spec.heads // heads, 0)

    def rotated(x):
        a, b = x.split(2, -1)
        return paddle.concat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    scores = paddle.matmul(rotated(by_head(q, spec.heads)), rotated(by_head(k, spec.kv_heads)), transpose_y=True)
    scores = scores * spec.scale
    if spec.score_cap:
        scores = spec.score_cap * paddle.tanh(scores / spec.score_cap)
    scores = scores + paddle.to_tensor(np.where(allowed, 0, -1e9), "float32")
    if sinks is not None:
        scores = paddle.concat([scores, sinks[:, None, None].tile([1, len(q), 1])], -1)
    weights = F.softmax(scores)[..., : len(q)]
    return (weights @ by_head(v, spec.kv_heads)).transpose([1, 0, 2]).reshape([len(q), -1])


def output_and_gradients(attend, tokens, size=1.0):
    rng = np.random.default_rng(0)
    widths = [PLAIN.heads * PLAIN.head_dim, PLAIN.kv_heads * PLAIN.head_dim, PLAIN.kv_heads * VALUE_DIM]
    inputs = [paddle.to_tensor(size * rng.normal(size=(tokens, n)), "float32", stop_gradient=False) for n in widths]
    output = attend(*inputs)
    (output * paddle.to_tensor(rng.normal(size=output.shape), "float32")).sum().backward()
    return [output.numpy(), *(x.grad.numpy() for x in inputs)]


@pytest.mark.parametrize("keys_kept", [0, 256])
@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 1),
        ({}, 6),  # The exponentials of these scores would overflow.
        ({"window": 3}, 1),
        ({"window": 18}, 1),
        ({"score_cap": 2.0}, 1),
        ({"sinks": True}, 1),
        ({"sinks": True, "window": 18, "score_cap": 2.0}, 1),
    ],
)
def test_tiles_give_the_dense_output_and_gradients(monkeypatch, options, size, keys_kept):
    monkeypatch.setattr(banding, "ON_CPU", banding.TileSize(queries=5, keys=7))
    monkeypatch.setattr(banding, "_KEYS_KEPT", keys_kept)
    spec = replace(PLAIN, **options)
    sinks = paddle.to_tensor([-1.0, 0.5, 2.0, 4.0]) if spec.sinks else None
    plan = AttentionPlan(POSITIONS, spec)
    assert plan.tiling.keeps_weights == bool(keys_kept)
    assert spec.window == 3 or max(map(len, plan.tiling.bands)) > 2
    found = output_and_gradients(lambda *qkv: plan.mix(Heads(0, spec, *qkv, sinks)), len(POSITIONS), size)
    expected = output_and_gradients(lambda *qkv: dense_attention(spec, *qkv, sinks), len(POSITIONS), size)
    for ours, dense in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - dense) < 1e-4 * np.linalg.norm(dense)  # float32 sums in another order


def test_twice_the_row_takes_twice_the_memory(monkeypatch):
    monkeypatch.setattr(banding, "ON_CPU", banding.TileSize(queries=32, keys=64))
    monkeypatch.setattr(banding, "_KEYS_KEPT", 0)
    core = paddle.base.core

    def peak(tokens):
        gc.collect()
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        before, plan = core.host_memory_stat_current_value("Allocated", 0), AttentionPlan(np.arange(tokens), PLAIN)
        output_and_gradients(lambda *qkv: plan.mix(Heads(0, PLAIN, *qkv, None)), tokens)
        return core.host_memory_stat_peak_value("Allocated", 0) - before

    assert 1.5 < peak(1536) / peak(768) < 2.1


def scores_per_token(positions, window=None):
    bands = banding.cut_into_bands(positions, window, banding.ON_CPU)
    return sum(len(band.queries) * len(tile.keys) for band in bands for tile in band.tiles) / len(positions)


@pytest.mark.parametrize("window", [128, 4096])
def test_a_window_bounds_the_scores_of_each_token(window):
    assert scores_per_token(np.arange(32768), window) < window + 100


def test_thousands_of_rows_behind_one_prompt_cost_no_more_for_each_row():
    assert scores_per_token(np.concatenate([np.arange(40), np.tile([40, 41, 42], 4000)])) < 40 + 100


def test_only_short_rows_keep_their_attention_weights():
    assert AttentionPlan(np.tile(np.arange(200), 5), PLAIN).tiling.keeps_weights
    assert not AttentionPlan(np.arange(1000), PLAIN).tiling.keeps_weights
