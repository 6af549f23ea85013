"""The tensor table and its names, against stock PaddleNLP's models."""

import numpy as np
import pytest
from paddlenlp.transformers import LlamaForCausalLM

from loraga.errors import InputError
from loraga.families import open_architecture
from loraga.spec.names import FUSED, fused_parts, match_targets
from loraga.spec.tensors import linear_modules, stage_layers, stage_table, tensor_table
from tests.support import stock, tiny


def shapes(table):
    return {name: list(entry.shape) for name, entry in table.items()}


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "mistral"])
def test_the_table_has_the_stock_models_names_and_shapes(tmp_path, model_type):
    folder = tiny.write_model(tmp_path, model_type, num_hidden_layers=2)
    assert shapes(tensor_table(open_architecture(folder))) == shapes(stock.load(folder).state_dict())


def test_a_fused_tensor_holds_its_parts_where_paddlenlp_puts_them(llama, tmp_path):
    plain = stock.load(llama)
    plain.save_pretrained(str(tmp_path), safe_serialization=True)
    fused = LlamaForCausalLM.from_pretrained(str(tmp_path), fuse_attention_qkv=True, fuse_attention_ffn=True)
    assert shapes(tensor_table(open_architecture(llama), FUSED)) == shapes(fused.state_dict())
    expected, found = stock.weights(plain), {}
    for name, weight in stock.weights(fused).items():
        parts = fused_parts(name, weight.shape[-1], heads=4, kv_heads=2)
        found |= {part: weight[:, columns] for part, columns in parts.items()} or {name: weight}
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(("stages", "virtual"), [(1, 1), (2, 1), (5, 1), (3, 2)])
def test_each_tensor_is_on_exactly_one_stage(tmp_path, stages, virtual):
    architecture = open_architecture(tiny.write_model(tmp_path, num_hidden_layers=12))
    table, layers = tensor_table(architecture), stage_layers(architecture, stages, virtual)
    held = [name for own in layers for name in stage_table(architecture, table, own)]
    assert sorted(held) == sorted(table) and len(layers) == stages and all(layers)


def test_a_target_matches_a_whole_name_or_its_end(tmp_path):
    modules = linear_modules(open_architecture(tiny.write_model(tmp_path, num_hidden_layers=12)))
    assert len(match_targets(modules, "all-linear")) == 12 * 7 and len(match_targets(modules, "q_proj")) == 12
    for pattern in ("layers.1.mlp.up_proj", "1.mlp.up_proj", "model.layers.1.mlp.up_proj"):  # Layer 11 ends alike.
        assert list(match_targets(modules, pattern)) == ["llama.layers.1.mlp.up_proj"]
    with pytest.raises(InputError, match=r"(?s)'proj' matches nothing.*'q_\(' is not a valid pattern"):
        match_targets(modules, ["proj", "q_("])
