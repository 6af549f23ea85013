"""A quantized base against the float model that has its dequantized weights."""

import json
import shutil

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

from loraga import generate, prepare
from loraga.base import cache, checkpoint
from loraga.base.packed import quantize
from loraga.errors import LoRAGAError
from loraga.model import quantized as layers
from loraga.model.linear import Linear, Split
from loraga.parallel.placement import quantized_layers
from loraga.rollout.engine import LocalEngine
from loraga.rollout.interface import EngineModel
from loraga.spec.quantization import SCHEMES
from tests.support import families, ours, quantized, stock, tiny
from tests.support.commands import (
    GRPO,
    INIT,
    PPO,
    SFT,
    assert_same_run,
    export,
    export_status,
    flags,
    init_factors,
    manifest,
    metrics,
    run,
    status,
    worst_error,
)
from tests.support.quantized import INT8, NF4
from tests.support.rank_jobs import PROBE

KEY = "weight_quantize_algo"
both = pytest.mark.parametrize("algorithm", [NF4, INT8])


@pytest.fixture(scope="module")
def twins(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dequantized")
    return {algorithm: quantized.write_dequantized(llama, folder / algorithm, algorithm) for algorithm in (NF4, INT8)}


@pytest.fixture(scope="module")
def trained(llama, data, tmp_path_factory):
    """A run in NF4, and its settings."""
    settings = tiny.settings(llama, data, tmp_path_factory.mktemp("trained")) | {KEY: NF4, "save_steps": 2}
    return run(SFT, settings), settings


@both
@pytest.mark.parametrize(("outputs", "inputs", "shards"), [(70, 128, 2), (130, 176, 2), (67, 86, 2), (5, 45, 3)])
def test_every_shard_has_the_values_of_the_whole_tensors_blocks(algorithm, outputs, inputs, shards):
    weight = np.random.default_rng(0).standard_t(4, (outputs, inputs)).astype("float32")
    expected, scheme, share = quantized.dequantized(weight, algorithm).T, SCHEMES[algorithm], inputs // shards
    packed = quantize(weight.T, scheme)
    np.testing.assert_allclose(packed.values(), expected, rtol=2e-6)  # The levels are derived anew in float64.
    for start in range(0, inputs, share):
        held = layers.QuantizedWeight("w", scheme, (share, outputs), "float32")
        held.fill(packed.take_inputs(start, share))
        np.testing.assert_array_equal(held.values().numpy(), packed.values()[start : start + share])
        size = sum(part.numpy().nbytes for tile in held.tiles for part in tile)
        assert size == scheme.held_bytes((inputs, outputs), (share, outputs))


@both
def test_a_layer_of_several_tiles_has_autograds_gradient_and_dequantizes_twice(algorithm, monkeypatch):
    monkeypatch.setattr(layers, "_CPU_TILE", 64 * 96)
    rng, made = np.random.default_rng(0), []
    packed = quantize(rng.normal(size=(96, 150)), SCHEMES[algorithm])
    weight = layers.QuantizedWeight("w", packed.scheme, (96, 150), "float32")
    weight.fill(packed)
    dequantize = weight._dequantized
    monkeypatch.setattr(weight, "_dequantized", lambda *args: made.append(len(args[0])) or dequantize(*args))
    layer, results = Linear(weight, None, Split()), []
    for function in (layer, lambda x: x @ paddle.to_tensor(np.ascontiguousarray(packed.values()))):
        x = paddle.to_tensor(np.cos(np.arange(7 * 96, dtype="float32")).reshape(7, 96), stop_gradient=False)
        y = function(x)
        (y * y).sum().backward()
        results.append({"y": y.numpy(), "gradient": x.grad.numpy()})
    assert worst_error(*results) < 1e-6
    assert made == [64, 64, 22] * 2


@both
@pytest.mark.parametrize("estimator", ["exact", "sketch"])
def test_the_init_is_that_of_the_dequantized_model(settings, data, llama, twins, algorithm, estimator):
    keys = {KEY: algorithm, "loraga_estimator": estimator, "loraga_init_samples": 64, "max_steps": 1}
    output, dense = run(SFT, settings | keys), stock.load(twins[algorithm])
    factors = init_factors(output)
    for name, gradient in stock.dense_gradients(dense, tiny.read_jsonl(data / "train.jsonl")).items():
        a, b = (np.linalg.qr(x)[0] for x in (factors[f"{name}.lora_A"], factors[f"{name}.lora_B"].T))
        captured = np.sum((a.T @ gradient) ** 2) + np.sum((gradient @ b) ** 2)
        assert captured / np.sum(np.linalg.svd(gradient)[1][:8] ** 2) == pytest.approx(1, abs=0.005), name
    held_out = tiny.read_jsonl(data / "dev.jsonl")
    loss, of_floats = (float(stock.loss(x, held_out)) for x in (dense, stock.load(llama)))
    assert abs(metrics(output, "eval_loss")[0] - loss) < 3e-6 < abs(of_floats - loss) / 3


@pytest.mark.parametrize(
    ("module", "algorithm", "keys"),
    [
        (SFT, NF4, {"lora_plus_scale": 4.0, "fuse_attention_qkv": True, "fuse_attention_ffn": True}),
        (SFT, INT8, {"lora_init": "whitened", "learning_rate": "auto"}),
        (SFT, NF4, {"lora_init": "lora_one", "target_modules": "layers.1.*_proj", "recompute": True}),
        (SFT, INT8, {"lora_init": "standard", "lora_dropout": 0.2}),
        (GRPO, NF4, tiny.ROLLOUTS | {"learning_rate": 1e-4, "rollout_engine": "process"}),
        (PPO, INT8, tiny.ROLLOUTS | {"learning_rate": 1e-4}),
    ],
)
def test_training_follows_the_dequantized_model(settings, twins, tmp_path, module, algorithm, keys):
    settings |= keys | {"adam_epsilon": 1e-5}  # A smaller ε would magnify the rounding of gradients near zero.
    floats = {"model_name_or_path": twins[algorithm], "output_dir": tmp_path / "floats", "loraga_keep_base": True}
    output = run(module, settings | {KEY: algorithm})
    assert_same_run(output, run(module, settings | floats))
    assert module == SFT or max(metrics(output, "gen_kl_error").values()) < 1e-5


def test_only_the_linear_layers_are_quantized_and_hold_no_floats(tmp_path):
    base = tiny.write_model(tmp_path / "base", "qwen2_moe")
    decoder, stored = ours.load(base, NF4), load_file(base / "model.safetensors")
    linear = {name for name in stored if quantized.LINEAR.fullmatch(name)}
    assert sum(len(placement.names) for placement, _ in quantized_layers(decoder)) == len(linear)
    assert len(decoder.parameters()) == len(stored) - len(linear)
    expected = ours.logits(ours.load(quantized.write_dequantized(base, tmp_path / "twin", NF4)), [PROBE])
    np.testing.assert_allclose(ours.logits(decoder, [PROBE]), expected, atol=1e-5)


def test_the_engine_and_the_critic_share_the_policys_weights(settings, monkeypatch):
    filled, fill = [], layers.QuantizedWeight.fill
    monkeypatch.setattr(layers.QuantizedWeight, "fill", lambda self, x: filled.append(self.name) or fill(self, x))
    run(PPO, settings | tiny.ROLLOUTS | {KEY: NF4, "max_steps": 2})
    assert len(filled) == len(set(filled)) == 28


def test_a_refit_adds_its_update_to_the_dequantized_weight(llama, twins):
    engine, dense = LocalEngine(EngineModel(checkpoint.Checkpoint(llama, algorithm=NF4))), stock.load(twins[NF4])
    module, left, right = "llama.layers.0.self_attn.k_proj", np.full((64, 3), 0.1, "f4"), np.eye(3, 32, dtype="f4")
    weight, of_the_base = dense.state_dict()[f"{module}.weight"], stock.logits(dense, [PROBE])
    weight.set_value(weight.numpy() + left @ right)
    engine.refit({module: (left, right)})
    with pytest.raises(LoRAGAError, match=module):
        engine.refit({module: (left, np.ones((3, 64), "f4"))})
    fitted = ours.logits(engine.model, [PROBE])
    np.testing.assert_allclose(fitted, stock.logits(dense, [PROBE]), atol=1e-5)
    engine.refit({})
    np.testing.assert_allclose(ours.logits(engine.model, [PROBE]), of_the_base, atol=1e-5)
    assert np.abs(of_the_base - fitted).max() > 1e-3 and len(quantized_layers(engine.model)) == 28


def test_a_model_in_paddlenlps_format_is_quantized_alike(llama, twins, settings, tmp_path, capsys):
    expected = ours.logits(ours.load(twins[NF4]), [PROBE])
    for is_safe in (True, False):
        native = tmp_path / f"native-{is_safe}"
        stock.load(llama).save_pretrained(str(native), safe_serialization=is_safe)
        np.testing.assert_allclose(ours.logits(ours.load(native, NF4), [PROBE]), expected, atol=1e-5)
        keys = {KEY: NF4, "model_name_or_path": native, "tokenizer_name_or_path": llama}
        init = run(INIT, settings | keys, output_dir=tmp_path / f"out-{is_safe}") / "init"
        assert ("is read whole" in capsys.readouterr().err) != is_safe
        merged = export(init, "merged", tmp_path / f"merged-{is_safe}")
        np.testing.assert_allclose(ours.logits(ours.load(merged), [PROBE]), expected, atol=1e-5)


def test_mxfp4_experts_stay_packed_and_the_rest_can_be_quantized(settings, tmp_path, capsys):
    base = quantized.pack_experts_at_random(families.write(tmp_path / "base", "gpt-oss"))
    for algorithm, count in ((None, 36), (NF4, 48)):
        held = {name: layer for at, layer in quantized_layers(ours.load(base, algorithm)) for name in at.names}
        assert len(held) == count
        ((codes, scales),) = held["gpt_oss.layers.0.mlp.experts.0.down_proj.weight"].quantized_weight.tiles
        assert codes.numpy().nbytes + scales.numpy().nbytes == len(codes) * 64 * 64 * 17 // 32
    assert status(INIT, settings, model_name_or_path=base, loraga_keep_base=False) == 2
    assert "a quantized base can't take an offset" in capsys.readouterr().err


def test_another_quantization_is_refused(trained, tmp_path, capsys):
    output, settings = trained
    assert manifest(output)["base"]["quantization"] == NF4
    attempts = [
        (SFT, {"max_steps": 6}),
        (SFT, {"do_train": False}),
        (INIT, {}),
        (SFT, {"output_dir": tmp_path / "a", "loraga_init_path": output / "init"}),
        (SFT, {"output_dir": tmp_path / "b", "resume_from_checkpoint": output / "checkpoint-2"}),
        (GRPO, tiny.ROLLOUTS | {"output_dir": tmp_path / "c", "init_adapter_path": output / "adapter"}),
    ]
    for (module, keys), other in zip(attempts, [None, INT8] * 3, strict=True):
        assert status(module, settings | keys | {KEY: other}) == 2
        assert f"(weight_quantize_algo) was nf4 and is now {other or 'none'}" in capsys.readouterr().err
    later = shutil.ignore_patterns("adapter", "checkpoint-4")
    resumed = shutil.copytree(output, tmp_path / "resumed", ignore=later)
    assert_same_run(run(SFT, settings, output_dir=resumed), output, tolerance=1e-6)


def test_the_exports(trained, llama, twins, data, tmp_path, capsys):
    output, _ = trained
    merged, rows = export(output, "merged", tmp_path / "merged"), tiny.read_jsonl(data / "dev.jsonl")
    assert float(stock.loss(stock.load(merged), rows)) == pytest.approx(metrics(output, "eval_loss")[4], rel=1e-6)
    assert "not the function" not in capsys.readouterr().err

    floats = export(output, "merged", tmp_path / "floats", "--float_base")
    assert "not the function that was trained" in capsys.readouterr().err
    weights = [load_file(folder / "model.safetensors") for folder in (floats, llama, merged, twins[NF4])]
    for name in weights[0]:
        np.testing.assert_allclose(weights[0][name] - weights[1][name], weights[2][name] - weights[3][name], atol=1e-6)

    for kind in ("peft", "paddlenlp"):
        card = (export(output, kind, tmp_path / kind) / "README.md").read_text()
        assert f"expects {llama} with its linear layers quantized to NF4" in card and card in capsys.readouterr().out
        assert ("BitsAndBytesConfig" in card) == (kind == "peft")


def test_float_base_is_refused_where_it_means_nothing(settings, tmp_path, capsys):
    assert export_status(run(INIT, settings) / "init", "merged", tmp_path / "merged", "--float_base") == 2
    assert "--float_base is for an adapter of a quantized base" in capsys.readouterr().err


def test_generate_holds_the_quantized_base(trained, llama, twins, tmp_path, capsys, monkeypatch):
    output, _ = trained
    merged, logits, sample = export(output, "merged", tmp_path / "merged"), [], LocalEngine.sample

    def noting(engine, *args):
        logits.append((len(quantized_layers(engine.model)), ours.logits(engine.model, [PROBE])))
        return sample(engine, *args)

    monkeypatch.setattr(LocalEngine, "sample", noting)
    for source, twin in (({"adapter": output}, merged), ({"model": llama, KEY: INT8}, twins[INT8])):
        assert generate.main(flags(source | {"prompt": "hello", "max_new_tokens": 3})) == 0
        assert logits[-1][0] == 28
        np.testing.assert_allclose(logits[-1][1], ours.logits(ours.load(twin), [PROBE]), atol=1e-5)


def test_a_prepared_model_is_not_quantized_again_and_its_damage_is_found(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "cache_root", lambda: tmp_path / "cache")
    settings |= {KEY: NF4}
    assert prepare.main(flags(settings)) == 0
    (file,) = tmp_path.glob("cache/models/*/model.safetensors")
    assert file.stat().st_size < 0.35 * (4 * 218_000)  # The model has that many float32 values.
    monkeypatch.setattr(checkpoint, "quantize", None)
    run(INIT, settings)
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    assert status(INIT, settings, output_dir=tmp_path / "again") == 2
    assert "doesn't match its checksum" in capsys.readouterr().err


def test_a_checkpoint_in_nf4_trains_as_its_float_model_does(tmp_path, settings, capsys):
    """Each row of down_proj has 43 inputs, so every other one starts within a byte."""
    base = tiny.write_model(tmp_path / "base", intermediate_size=43, num_hidden_layers=2)
    saved = quantized.write_as_bitsandbytes(base, tmp_path / "saved")
    expected = run(SFT, settings | {KEY: NF4}, model_name_or_path=base, output_dir=tmp_path / "expected")
    output = run(SFT, settings, model_name_or_path=saved)
    assert_same_run(output, expected, tolerance=1e-6)
    assert status(SFT, settings | {KEY: NF4}, model_name_or_path=saved, max_steps=5) == 0  # The key changes nothing.
    assert status(SFT, settings | {KEY: INT8}, model_name_or_path=saved) == 2
    assert "this model is stored in NF4" in capsys.readouterr().err

    merged = export(output / "init", "merged", tmp_path / "merged")
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
    twin = quantized.write_dequantized(base, tmp_path / "twin", NF4)
    assert worst_error(*(load_file(folder / "model.safetensors") for folder in (merged, twin))) < 1e-6
    assert export_status(output, "merged", tmp_path / "floats", "--float_base") == 2
    assert "Name the float model that it was made from in --base" in capsys.readouterr().err
    floats = export(output / "init", "merged", tmp_path / "floats", "--float_base", "--base", base)
    assert "only the shapes" in capsys.readouterr().err
    assert worst_error(*(load_file(folder / "model.safetensors") for folder in (floats, base))) == 0


def test_the_files_decide_what_is_quantized_and_the_key_quantizes_the_rest(llama, twins, settings, tmp_path, capsys):
    saved = quantized.write_as_bitsandbytes(llama, tmp_path / "saved", skipped=["down_proj"])
    stated = (saved / "config.json").read_text()
    shutil.copy(llama / "config.json", saved)
    for algorithm, count, recorded in ((None, 24, "bitsandbytes_nf4"), (NF4, 28, "bitsandbytes_nf4+nf4")):
        output = run(INIT, settings | {KEY: algorithm}, model_name_or_path=saved, output_dir=tmp_path / recorded)
        assert f"with {count} weights quantized" in capsys.readouterr().out
        assert manifest(output)["base"]["quantization"] == recorded
    merged = export(output / "init", "merged", tmp_path / "merged")
    assert worst_error(*(load_file(folder / "model.safetensors") for folder in (merged, twins[NF4]))) < 1e-6

    (merged / "config.json").write_text(stated)
    assert status(INIT, settings, model_name_or_path=merged) == 2
    assert "quantization_config says NF4, but every tensor is a float" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "lost", "keys", "message"),
    [
        ({"quant_type": "fp4"}, None, {}, "stored in bitsandbytes' fp4"),
        ({"blocksize": 32}, None, {}, "nf4 with blocks of 32"),
        ({"shape": [64, 640]}, None, {}, "don't fit the shape"),
        ({}, "absmax", {}, "q_proj.weight lacks"),
        ({"skipped": ["k_proj"]}, None, {"fuse_attention_qkv": True}, "only some parts of"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_refused(llama, settings, tmp_path, capsys, changes, lost, keys, message):
    saved = quantized.write_as_bitsandbytes(llama, tmp_path / "saved", **changes)
    tensors = load_file(saved / "model.safetensors")
    tensors.pop(f"model.layers.0.self_attn.q_proj.weight.{lost}", None)
    save_file(tensors, saved / "model.safetensors")
    assert status(INIT, settings | keys, model_name_or_path=saved) == 2
    assert message in capsys.readouterr().err
