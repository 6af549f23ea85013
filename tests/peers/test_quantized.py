"""NF4 against bitsandbytes' CPU backend, and MXFP4 and FP8 against Transformers."""

import numpy as np
import paddle
import pytest

from loraga.base.checkpoint import Checkpoint
from loraga.base.packed import quantize
from loraga.parallel.placement import quantized_layers
from loraga.spec.quantization import NF4, stated_schemes
from tests.peers.test_families import PEERS, create
from tests.support import ours, quantized
from tests.support.commands import SFT, export, run
from tests.support.rank_jobs import PROBE

pytestmark = pytest.mark.peers


def held_weights(folder, algorithm=None):
    """What the layers multiply by, each with its place in the folder."""
    places, layers = Checkpoint(folder).places, quantized_layers(ours.load(folder, algorithm))
    held = []
    for stack, layer in layers:
        weight = layer.quantized_weight
        values = weight.of_experts(paddle.arange(len(weight.experts))).mT if weight.experts else weight.values()
        held += [(places[placement.name], own) for placement, own in stack.unstacked(values.numpy())]
    return held


def test_nf4_has_the_values_of_bitsandbytes_bit_for_bit(transformers5, tmp_path):
    rng, levels = np.random.default_rng(0), np.array(NF4.levels, "float32")
    weights = {str(shape): rng.standard_t(3, shape) for shape in [(1536, 576), (130, 176), (67, 43), (3, 5)]}
    weights["zeros"] = np.vstack([np.zeros((2, 64)), rng.normal(0, 1e-30, (2, 64))])
    # The middles of the levels, at many scales, show each rounding on the way. The last block is short.
    middles = np.resize([1, *(levels[:-1] + levels[1:]) / 2], 64)
    weights["middles"] = (rng.uniform(0.01, 3, (200, 1)) * middles).ravel()[:-16].reshape(-1, 16)
    np.savez(tmp_path / "floats.npz", **{name: weight.astype("float32") for name, weight in weights.items()})
    transformers5.call("round_to_nf4", tmp_path / "floats.npz", tmp_path / "rounded.npz")
    for name, expected in np.load(tmp_path / "rounded.npz").items():
        np.testing.assert_array_equal(quantize(weights[name].T, NF4).values().T, expected, err_msg=name)


@pytest.mark.parametrize(
    ("saver", "name", "dtype", "options"),
    [
        ("transformers5", "llama", "float32", {}),
        ("transformers5", "qwen3", "bfloat16", {"bnb_4bit_use_double_quant": True}),
        ("transformers5", "phi3", "bfloat16", {"bnb_4bit_quant_storage": "bfloat16"}),
        ("transformers5", "qwen3-moe", "bfloat16", {}),
        ("transformers4", "qwen2-moe", "float16", {"bnb_4bit_use_double_quant": True}),
        ("transformers4", "llama", "float32", {"llm_int8_skip_modules": ["lm_head", "down_proj"]}),
    ],
)
def test_a_checkpoint_of_bitsandbytes_loads_as_it_is(request, settings, tmp_path, saver, name, dtype, options):
    peer, saved = request.getfixturevalue(saver), tmp_path / "nf4"
    base = create(peer, tmp_path / "base", name, dtype=dtype)
    peer.call("save_in_nf4", base, saved, tmp_path / "values.npz", options)
    expected, held = np.load(tmp_path / "values.npz"), held_weights(saved)
    assert {place.name for place, _ in held} == {key for key in expected if quantized.LINEAR.fullmatch(key)}
    source = Checkpoint(saved)
    assert stated_schemes(source.architecture) == source.schemes  # So the dry run is right.
    if "bnb_4bit_use_double_quant" not in options:  # Quantizing the float model gives the same.
        held += [(place, values) for place, values in held_weights(base, "nf4") if place.name in expected]
    for place, values in held:
        np.testing.assert_array_equal(values, expected[place.name].T[:, place.columns], err_msg=place.name)

    adapter = run(SFT, settings, model_name_or_path=saved, tokenizer_name_or_path=base, max_steps=1) / "adapter"
    merged = export(adapter, "merged", tmp_path / "merged", "--dtype", "float32")
    found, before = peer.logits(merged, [PROBE]), ours.logits(ours.load(saved), [PROBE])
    assert np.abs(found - before).max() > 1e-3
    start = export(adapter.with_name("init"), "merged", tmp_path / "start", "--dtype", "float32")
    np.testing.assert_allclose(peer.logits(start, [PROBE]), before, atol=1e-4)


def test_the_peft_export_on_a_4_bit_base_is_the_merged_export(transformers5, settings, tmp_path):
    base = create(transformers5, tmp_path / "base", "llama")
    keys = {"model_name_or_path": base, "weight_quantize_algo": "nf4", "max_steps": 2, "learning_rate": 1e-2}
    adapter = run(SFT, settings | keys) / "adapter"
    merged, peft = (export(adapter, kind, tmp_path / kind) for kind in ("merged", "peft"))
    expected = transformers5.logits(merged, [PROBE])
    np.testing.assert_allclose(transformers5.call("logits_in_nf4", base, PROBE, peft), expected, atol=1e-4)
    on_floats = transformers5.logits(base, [PROBE], peft)
    assert np.abs(on_floats - expected).max() > 1e-2
    floats = export(adapter, "merged", tmp_path / "floats", "--float_base")
    np.testing.assert_allclose(transformers5.logits(floats, [PROBE]), on_floats, atol=1e-4)


@pytest.mark.parametrize("loader", PEERS)
def test_mxfp4_has_the_values_of_transformers(request, tmp_path, loader):
    peer = request.getfixturevalue(loader)
    base = quantized.pack_experts_at_random(create(peer, tmp_path / "base", "gpt-oss"))
    peer.call("save_experts", base, tmp_path / "experts.npz")
    expected, held = np.load(tmp_path / "experts.npz"), held_weights(base)
    assert len(held) == 3 * 4 * 3
    for place, values in held:
        np.testing.assert_array_equal(values, expected[place.name][place.expert][:, place.columns])


@pytest.mark.parametrize(
    ("name", "options", "stated"),
    [
        ("deepseek", {}, {"weight_block_size": [4, 4]}),
        ("qwen3.5", {}, {"weight_block_size": [16, 16], "modules_to_not_convert": ["in_proj_a", "in_proj_b"]}),
        ("phi3", {}, {"weight_block_size": [32, 16], "scale_fmt": "ue8m0"}),
        ("mistral3", {}, {"weight_block_size": None, "modules_to_not_convert": ["model.vision_tower", "lm_head"]}),
        ("qwen3-moe", {"save_original_format": False}, {"weight_block_size": [16, 8]}),
    ],
)
def test_a_checkpoint_that_transformers_put_in_fp8(transformers5, settings, tmp_path, name, options, stated):
    """On CPU, Transformers dequantizes the weights as it loads them, but it passes over stacked experts."""
    base, saved = create(transformers5, tmp_path / "base", name, **options), tmp_path / "fp8"
    transformers5.call("save_in_fp8", base, saved, tmp_path / "floats", stated)
    reference = tmp_path / "floats" if options else saved
    source = Checkpoint(saved)
    assert source.schemes and stated_schemes(source.architecture) == source.schemes
    expected = transformers5.logits(reference, [PROBE])
    assert np.abs(expected - transformers5.logits(base, [PROBE])).max() > 1e-2
    np.testing.assert_allclose(ours.logits(ours.load(saved), [PROBE]), expected, atol=1e-4)

    keys = {"model_name_or_path": saved, "tokenizer_name_or_path": base, "max_steps": 1, "learning_rate": 1e-2}
    adapter = run(SFT, settings | keys) / "adapter"
    merged, peft = (export(adapter, kind, tmp_path / kind) for kind in ("merged", "peft"))
    trained = transformers5.logits(reference, [PROBE], peft)
    assert np.abs(trained - expected).max() > 1e-2
    np.testing.assert_allclose(transformers5.logits(merged, [PROBE]), trained, atol=1e-4)
