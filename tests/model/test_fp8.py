"""Checkpoints in FP8, against twins that hold their values as floats."""

import json
import math

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from loraga.base.cache import converted
from loraga.base.checkpoint import Checkpoint
from loraga.base.identity import checkpoint_fingerprint
from loraga.base.packed import StoredTensors
from loraga.errors import InputError
from loraga.families import open_architecture, read_architecture
from loraga.model.quantized import QuantizedWeight
from loraga.parallel.placement import quantized_layers
from loraga.spec.quantization import stated_schemes
from loraga.spec.tensors import linear_modules
from loraga.tensor_file import TensorFiles
from tests.support import families, ours, quantized, tiny
from tests.support.commands import GRPO, INIT, SFT, assert_same_run, export, export_status, manifest, run, status
from tests.support.quantized import INT8, NF4, to_fp8, write_as_fp8
from tests.support.rank_jobs import PROBE

KEY, STATED = "weight_quantize_algo", "quantization_config"
CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True, "block_structure": None}


def compressed(weights=None, targets=("Linear",), **changes):
    group = {"targets": list(targets), "weights": CHANNELS | (weights or {})}
    stated = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}
    return stated | {"ignore": ["lm_head"]} | changes


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def change_tensors(folder, changes):
    """A value of None removes that tensor."""
    path = folder / "model.safetensors"
    tensors = {name: np.array(tensor) for name, tensor in TensorFiles(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})


def assert_same_tensors(folder, expected):
    found, expected = (load_file(path / "model.safetensors") for path in (folder, expected))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-6, err_msg=name)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("small") / "base", num_hidden_layers=2)


@pytest.fixture(scope="module")
def pair(small):
    return write_as_fp8(small, small.with_name("fp8"))


@pytest.mark.parametrize(
    ("shape", "block", "shards", "bytes_per_weight"),
    [
        ((576, 512), (128, 128), 2, 1 + 4 / 128),  # DeepSeek's kv_a_proj_with_mqa ends within a block, as this does.
        ((192, 576), (128, 128), 3, 1 + 4 / 64),  # Two blocks of 96 outputs would have the same grid.
        ((50, 45), (16, 10), 3, 1 + 4 / 5),
        ((40, 96), (1, None), 2, 1 + 4 / 48),
        ((40, 96), (None, None), 2, 1 + 4 / 48),
    ],
)
def test_every_shard_has_the_values_of_the_whole_tensors_blocks(shape, block, shards, bytes_per_weight):
    codes, scales, expected = to_fp8(np.random.default_rng(0).standard_t(2, shape), block)
    stated = {"quant_method": "fp8", "weight_block_size": list(block) if all(block) else None}
    stored = StoredTensors({"w.weight": codes, "w.weight_scale_inv": scales}, {"quantization_config": stated})
    packed, (outputs, inputs) = stored["w.weight"].matrix(0), shape
    np.testing.assert_array_equal(packed.values(), expected.T)
    share = inputs // shards
    for start in range(0, inputs, share):
        held = QuantizedWeight("w", packed.scheme, (share, outputs), "float32")
        held.fill(packed.take_inputs(start, share))
        np.testing.assert_array_equal(held.values().numpy(), expected.T[start : start + share])
        size = sum(part.numpy().nbytes for tile in held.tiles for part in tile)
        assert size == packed.scheme.held_bytes((inputs, outputs), (share, outputs))
        assert size == pytest.approx(bytes_per_weight * share * outputs)


def test_stacked_gate_and_up_projections_keep_their_own_scales():
    codes, scales, expected = to_fp8(np.random.default_rng(0).normal(size=(3, 80, 16)), (40, None))
    stored = StoredTensors({"gate_up_proj": codes, "gate_up_proj_scale_inv": scales})
    np.testing.assert_array_equal([stored.dequantized("gate_up_proj", expert) for expert in range(3)], expected)


BY_CHANNEL = {"block": (1, None), "suffix": "_scale", "scale_dtype": "bfloat16"}
BY_BLOCK = {"strategy": "block", "block_structure": [24, 48]}
NARROW = [f"model.language_model.layers.0.linear_attn.in_proj_{gate}" for gate in "ab"]
NOT_NARROW = rf"(?!.*in_proj_[ab]\.){quantized.FP8_WEIGHTS}"
NOT_DOWN, FIRST_LAYER = r".*(?<!down)_proj\.weight", r".*\.0\..*_proj\.weight"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phi3", {"scale_dtype": "float8_e8m0fnu", "stated": {"scale_fmt": "ue8m0"}}),
        ("phi3", {"only": r".*(?<!qkv)_proj\.weight", "stated": {"modules_to_not_convert": ["qkv_proj"]}}),
        ("deepseek", {"block": (16, 16)}),
        ("mistral3", {"block": (None, None)}),
        ("qwen3.5-moe", {"only": NOT_NARROW, "stated": {"modules_to_not_convert": NARROW}}),
        ("qwen3-vl-moe", {"block": (24, 24)}),
        ("gemma4", {}),
        ("gemma4-moe", {}),
        ("glm", BY_CHANNEL | {"stated": compressed()}),
        ("qwen3", {"block": (1, 32), "scale_dtype": "uint8", "stated": {"scale_fmt": "ue8m0"}}),
        ("qwen2-moe", {"block": (None, None), "scale_dtype": "bfloat16"}),
        ("gpt-oss", {"block": (24, 24)}),  # Its experts are stacked as [in, out], and gate and up alternate.
        ("llama", {"only": NOT_DOWN, "stated": {"modules_to_not_convert": ["down_proj", "mlp.gate", "*.visual"]}}),
        ("llama", {"only": FIRST_LAYER, "stated": {"ignored_layers": ["model.layers.1", r"model.layers.[2-9].*"]}}),
        ("llama", {"only": r".*(_proj|head|tokens)\.weight", "block": (24, 24)}),
        ("llama", BY_CHANNEL | {"only": NOT_DOWN, "stated": compressed(ignore=["re:.*down_proj$"])}),
        ("llama", {"only": FIRST_LAYER, "suffix": "_scale", "stated": compressed(BY_BLOCK, [r"re:.*\.0\."])}),
    ],
)
def test_each_form_is_read_and_cached_as_its_config_says(tmp_path, name, options):
    folder, twin = write_as_fp8(families.write(tmp_path / "base", name), tmp_path / "fp8", **options)
    source, floats = Checkpoint(folder), Checkpoint(twin)
    cached = converted(source, checkpoint_fingerprint(source))
    assert source.schemes and stated_schemes(source.architecture) == source.schemes == cached.schemes
    assert checkpoint_fingerprint(source) == checkpoint_fingerprint(floats)
    for tensor in source.table:
        np.testing.assert_array_equal(cached.read(tensor), floats.read(tensor), err_msg=tensor)


@pytest.mark.parametrize(("module", "keys"), [(SFT, {"fuse_attention_qkv": True}), (GRPO, tiny.ROLLOUTS)])
def test_training_and_the_merge_follow_the_twin(pair, settings, tmp_path, capsys, module, keys):
    folder, twin = pair
    settings |= keys | {"adam_epsilon": 1e-5, "learning_rate": 1e-4, "max_steps": 2}
    output = run(module, settings, model_name_or_path=folder)
    assert "with 14 weights quantized to fp8" in capsys.readouterr().out
    expected = run(module, settings, model_name_or_path=twin, output_dir=tmp_path / "twin", loraga_keep_base=True)
    assert_same_run(output, expected)
    merged = export(output, "merged", tmp_path / "merged")
    assert_same_tensors(merged, export(expected, "merged", tmp_path / "expected"))
    assert "quantization_config" not in (merged / "config.json").read_text()


def test_the_adapter_says_which_base_it_needs_and_can_go_on_the_float_original(pair, small, settings, tmp_path, capsys):
    output = run(INIT, settings, model_name_or_path=pair[0])
    assert manifest(output)["base"]["quantization"] == "fp8"
    assert "as it is stored, in FP8" in (export(output / "init", "peft", tmp_path / "peft") / "README.md").read_text()
    assert export_status(output / "init", "merged", tmp_path / "floats", "--float_base") == 2
    assert "is stored in fp8. Name the float model" in capsys.readouterr().err
    assert_same_tensors(export(output / "init", "merged", tmp_path / "floats", "--float_base", "--base", small), small)


def test_nf4_quantizes_the_fp8_values_again_and_int8_is_refused(pair, settings, tmp_path, capsys):
    folder, twin = pair
    expected, decoder = quantized.write_dequantized(twin, tmp_path / "expected", NF4), ours.load(folder, NF4)
    assert [layer.quantized_weight.scheme.name for _, layer in quantized_layers(decoder)] == [NF4] * 14
    np.testing.assert_allclose(ours.logits(decoder, [PROBE]), ours.logits(ours.load(expected), [PROBE]), atol=1e-5)
    settings |= {"model_name_or_path": folder}
    output = run(INIT, settings | {KEY: NF4})
    assert manifest(output)["base"]["quantization"] == "fp8+nf4"
    assert_same_tensors(export(output / "init", "merged", tmp_path / "merged"), expected)
    assert status(INIT, settings) == 2
    assert "was fp8+nf4 and is now fp8" in capsys.readouterr().err
    assert status(INIT, settings | {KEY: INT8, "dry_run": True}) == 2
    assert "this model is stored in FP8" in capsys.readouterr().err


def test_a_merge_has_floats_for_the_parts_that_are_not_loaded(settings, tmp_path):
    base, rng = families.write(tmp_path / "base", "gemma3-multimodal"), np.random.default_rng(1)
    shapes = {"vision_tower.fc1.weight": (30, 70), "vision_tower.experts.down_proj": (3, 50, 60)}
    change_tensors(base, {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()})
    folder, twin = write_as_fp8(base, tmp_path / "fp8", only=r"vision_tower.*|.*_proj\.weight")
    attention = next(name for name in load_file(base / "model.safetensors") if "k_proj" in name).rsplit(".", 2)[0]
    change_tensors(folder, {f"{attention}.{x}": np.ones(1, "float32") for x in ("k_scale", "k_proj.input_scale")})
    change_config(folder, lambda config: config["text_config"].update(quantization_config=config.pop(STATED)))
    change_config(folder, lambda config: config.update(dtype="float32"))
    source = Checkpoint(folder)
    assert stated_schemes(source.architecture) == source.schemes
    merged = export(run(INIT, settings, model_name_or_path=folder) / "init", "merged", tmp_path / "merged")
    assert_same_tensors(merged, twin)
    assert STATED not in (merged / "config.json").read_text()


def test_deepseeks_extra_prediction_layer_is_merged_as_floats(settings, tmp_path):
    base = families.write(tmp_path / "base", "deepseek", num_hidden_layers=3)
    change_config(base, lambda config: config.update(num_hidden_layers=2, dtype="float32"))
    folder, twin = write_as_fp8(base, tmp_path / "fp8", (16, 16))
    np.testing.assert_allclose(*(ours.logits(ours.load(path), [PROBE]) for path in (folder, twin)), atol=1e-5)
    output = run(INIT, settings, model_name_or_path=folder, target_modules="kv_b_proj")
    assert_same_tensors(export(output / "init", "merged", tmp_path / "merged"), twin)


@pytest.mark.skipif(not families.PUBLISHED.is_dir(), reason="needs the published configs")
@pytest.mark.parametrize(("name", "scale_bytes"), [("Qwen3-32B-FP8", 4 / 128), ("Devstral-Small-2-24B", 0)])
def test_a_published_config_has_about_a_byte_for_each_linear_weight(name, scale_bytes):
    architecture = open_architecture(families.PUBLISHED / name)
    schemes, modules = stated_schemes(architecture), linear_modules(architecture)
    size = sum(schemes[f"{module}.weight"].held_bytes(shape, shape) for module, shape in modules.items())
    assert size / sum(map(math.prod, modules.values())) == pytest.approx(1 + scale_bytes, abs=1e-3)


def test_floats_under_a_config_that_still_says_fp8_load_as_floats(pair, tmp_path):
    folder, _ = write_as_fp8(pair[1], tmp_path / "floats", only="nothing")
    assert not Checkpoint(folder).schemes and not Checkpoint(folder).quantization


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}_scale_inv": None}, f"FP8 tensors that have no weight_scale_inv or weight_scale: {UP}"),
        ({f"{UP}_scale_inv": np.ones((4, 2), "float32")}, "doesn't cover in blocks of 24"),
        ({f"{UP}_scale_inv": np.ones((1, 8, 2), "float32")}, "don't fit its shape"),
        ({UP: np.ones((176, 64), "float32")}, f"no use for: {UP}_scale_inv"),
        ({UP: np.ones((176, 64), ml_dtypes.float8_e5m2)}, "has dtype F8_E5M2"),
    ],
)
def test_damaged_files_are_refused(small, tmp_path, changes, message):
    folder, _ = write_as_fp8(small, tmp_path / "fp8")
    change_tensors(folder, changes)
    with pytest.raises(InputError, match=message):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 with fmt = 'e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype = 'fp4'"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "weight_block_size = 128"),
        ({"quant_method": "fp8", "ignored_layers": "lm_head"}, "ignored_layers = 'lm_head'"),
        (compressed(format="pack-quantized"), "compressed-tensors with format = 'pack-quantized'"),
        (compressed({"type": "int"}), "weights.type = 'int'"),
        (compressed({"symmetric": False}), "weights.symmetric = False"),
        (compressed(transform_config={"config_groups": {}}), "a transform_config"),
        (compressed(config_groups={"a": {"weights": CHANNELS}, "b": {"weights": BY_BLOCK}}), "different block sizes"),
    ],
)
def test_other_forms_are_refused_by_name(small, stated, message):
    config = json.loads((small / "config.json").read_text()) | {STATED: stated}
    with pytest.raises(InputError, match=f"{message} is not supported"):
        read_architecture(config, "config.json")
