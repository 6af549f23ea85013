"""Named adapters on the decoder's layers, against stock PaddleNLP with each update added to its weight."""

import numpy as np
import pytest

from loraga.adapter.layers import cancel_start
from loraga.adapter.merged import adapter_disabled
from loraga.model.build import add_adapter, using_adapter
from loraga.model.linear import MAIN
from loraga.parallel.placement import find_targets
from tests.support import ours, quantized, stock, tiny
from tests.support.commands import worst_error

ROWS = tiny.token_rows(3, seed=4)
Q, UP, DOWN = (f"llama.layers.{name}" for name in ("0.self_attn.q_proj", "1.mlp.up_proj", "3.mlp.down_proj"))
# Each module has its own rank and scale. One has both adapters, and the others have one each.
SIZES = {MAIN: {Q: (4, 2.0), UP: (1, 0.5)}, "second": {Q: (2, 1.0), DOWN: (6, 3.0)}}


def draw(factors, seed):
    rng = np.random.default_rng(seed)
    for _, factor in factors:
        factor.set_value(rng.normal(0, 0.1, factor.shape).astype("float32"))
    return {placement.name: factor.numpy() for placement, factor in factors}


def dense_model(base, name, values, start=None):
    model = stock.load(base)
    for module, (_, scaling) in SIZES[name].items():
        update = values[f"{module}.lora_A"] @ values[f"{module}.lora_B"]
        if start:
            update -= start[f"{module}.lora_A"] @ start[f"{module}.lora_B"]
        weight = model.state_dict()[f"{module}.weight"]
        weight.set_value(weight.numpy() + scaling * update)
    return model


@pytest.mark.parametrize(("algorithm", "keep_base"), [(None, False), (None, True), (quantized.NF4, True)])
def test_each_adapter_acts_alone_on_the_original_base(llama, tmp_path, algorithm, keep_base):
    base = quantized.write_dequantized(llama, tmp_path / "floats", algorithm) if algorithm else llama
    decoder = ours.load(llama, algorithm)
    for weight in decoder.parameters():
        weight.stop_gradient = True
    factors = {name: add_adapter(decoder, name, sizes) for name, sizes in SIZES.items()}
    start = draw(factors[MAIN], seed=0)
    for target in find_targets(decoder):
        cancel_start(target.layer, keep_base=keep_base)
    values = {name: draw(factors[name], seed) for seed, name in enumerate(SIZES, 1)}
    assert {name for name in decoder.state_dict() if ".lora_" in name} == set(values[MAIN])

    for name, other in (("second", MAIN), (MAIN, "second")):
        dense = dense_model(base, name, values[name], start if name == MAIN else None)
        with using_adapter(decoder, name):
            np.testing.assert_allclose(ours.logits(decoder, ROWS), stock.logits(dense, ROWS), atol=1e-4)
            ours.backward(decoder, ROWS)
        expected, gradients = {}, stock.dense_gradients(dense, ROWS)
        for module, (_, scaling) in SIZES[name].items():
            expected[f"{module}.lora_A"] = scaling * gradients[module] @ values[name][f"{module}.lora_B"].T
            expected[f"{module}.lora_B"] = scaling * values[name][f"{module}.lora_A"].T @ gradients[module]
        found = {placement.name: factor.grad.numpy() for placement, factor in factors[name]}
        assert worst_error(found, expected) < 1e-4  # float32 sums in another order
        assert all(factor.grad is None for _, factor in factors[other])
        for _, factor in factors[name]:
            factor.clear_gradient(False)

    with adapter_disabled(decoder):
        np.testing.assert_allclose(ours.logits(decoder, ROWS), stock.logits(stock.load(base), ROWS), atol=1e-4)
