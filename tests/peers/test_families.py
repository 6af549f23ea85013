"""Checkpoints that Transformers saved load to the function that Transformers computes."""

import numpy as np
import pytest

from tests.support import ours, tiny

pytestmark = pytest.mark.peers

SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rope_theta": 5000.0,
    "rms_norm_eps": 1e-4,
    "eos_token_id": 1,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True}),
    "gemma": ("gemma", {"head_dim": 24}),
    "gemma-untied": ("gemma", {"head_dim": 16, "tie_word_embeddings": False}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 7}),
    "qwen2-moe": ("qwen2_moe", tiny.EXPERTS["qwen2_moe"]),
    "qwen2-moe-normalized": ("qwen2_moe", tiny.EXPERTS["qwen2_moe"] | {"norm_topk_prob": True}),
    "mixtral": ("mixtral", tiny.EXPERTS["mixtral"] | {"sliding_window": 7}),
}


@pytest.mark.parametrize(("shard_size", "dtype"), [("1GB", "float32"), ("100KB", "bfloat16")])
@pytest.mark.parametrize("saver", ["transformers4", "transformers5"])
@pytest.mark.parametrize("name", MODELS)
def test_logits(request, tmp_path, name, saver, shard_size, dtype):
    peer, (model_type, settings) = request.getfixturevalue(saver), MODELS[name]
    peer.call("create", tmp_path, model_type, shard_size, dtype, SIZES | settings)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "100KB")
    rows = [*tiny.token_rows(6, seed=3), tiny.long_row()]
    expected = peer.logits(tmp_path, rows)
    variants = [{}, {"flash": True}]
    if model_type in ("llama", "qwen2"):
        variants.append({"fuse_attention_qkv": True, "fuse_attention_ffn": True})
    for variant in variants:
        np.testing.assert_allclose(
            ours.logits(ours.load(tmp_path, **variant), rows), expected, atol=1e-4, err_msg=str(variant)
        )
