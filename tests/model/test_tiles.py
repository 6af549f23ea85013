"""Stacked experts against a loop over the experts, with Paddle's own autograd."""

import numpy as np
import paddle
import pytest

from loraga.model import tile_sizes
from loraga.model.experts import ExpertsLinear
from loraga.model.linear import MAIN, Split
from loraga.model.routing import Routes, Runner, mix

EXPERTS, TOKENS, WIDTH = 6, 40, 8
SKEWED = np.array([0.7, 0.2, 0, 0.05, 0.05, 0])


def leaf(*shape):
    return paddle.to_tensor(np.random.default_rng(sum(shape)).normal(size=shape), "float32", stop_gradient=False)


@pytest.mark.parametrize("slots", [tuple(range(EXPERTS)), (1, 2, 4)], ids=["all", "some"])
@pytest.mark.parametrize("real", [TOKENS, 31, 0])
@pytest.mark.parametrize("costs", [(2**17, 2**21, 8), (2**17, 200, 2), (1, 1, 8)], ids=["one", "batches", "large"])
def test_outputs_and_gradients_are_those_of_each_expert_alone(monkeypatch, costs, real, slots):
    monkeypatch.setattr(tile_sizes, "ON_CPU", tile_sizes.Costs(*costs))
    random = np.random.default_rng(0)
    choices = np.stack([random.choice(EXPERTS, 2, replace=False, p=SKEWED) for _ in range(TOKENS)])
    x, shares, stack, bias = leaf(TOKENS, WIDTH), leaf(TOKENS, 2), leaf(EXPERTS, WIDTH, 5), leaf(EXPERTS, 5)
    layer = ExpertsLinear(stack, bias, Split())
    lora = layer.add_adapter(MAIN, 3, 0.5, slots=slots)
    for factor in (lora.a, lora.b):
        factor.set_value(leaf(*factor.shape).numpy())
    is_real = paddle.to_tensor(np.arange(TOKENS)[:, None] < real, "float32")
    found = mix(x, real, Routes(paddle.to_tensor(choices), shares, EXPERTS), Runner(layer, WIDTH * 5)) * is_real

    expected = 0
    for expert in range(EXPERTS):
        own = lora.of_slot(expert) if expert in slots else None
        matrix = stack[expert] + 0.5 * own.a @ own.b if own else stack[expert]
        share = (shares * paddle.to_tensor(choices == expert, "float32")).sum(1, keepdim=True)
        expected = expected + (x @ matrix + bias[expert]) * share * is_real
    inputs = [x, shares, stack, bias, lora.a, lora.b]
    ours, theirs = ([y, *paddle.grad(y, inputs, leaf(TOKENS, 5))] for y in (found, expected))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_uneven_routing_does_not_multiply_the_rows(device):
    for counts in ([4096, *[1] * 127], [1] * 128, [33] * 128, [8192, *[0] * 127], 2 ** np.arange(12)):
        size = tile_sizes.tile_size(np.array(counts), 2**12, device)
        assert sum(-(-count // size) * size for count in counts) <= 1.5 * sum(counts)
    assert tile_sizes.tile_size(np.full(128, 256), 2**12, device) == 256
