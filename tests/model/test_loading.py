"""Model formats, the cache, the fingerprint and the packed forward pass."""

import os
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

from loraga.base.cache import converted
from loraga.base.checkpoint import Checkpoint
from loraga.base.identity import checkpoint_fingerprint
from loraga.spec import names
from loraga.tensor_file import TensorFiles, write_tensors
from tests.support import ours, stock, tiny
from tests.support.commands import INIT, finish, run, spawn

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
ROWS = tiny.token_rows(8, seed=4)


def fingerprint(folder):
    return checkpoint_fingerprint(Checkpoint(folder))


@pytest.mark.parametrize(
    "model", [{}, {"tie_word_embeddings": True}, {"model_type": "qwen2"}, {"model_type": "mistral"}], ids=str
)
def test_packed_rows_give_the_stock_logits_and_gradients(tmp_path, model):
    folder = tiny.write_model(tmp_path, max_position_embeddings=512, **model)
    decoder, reference = ours.load(folder), stock.load(folder)
    rows = [*ROWS[:6], tiny.long_row(), *ROWS[6:]]
    np.testing.assert_allclose(ours.logits(decoder, rows), stock.logits(reference, rows), atol=1e-5)

    found = ours.gradients(decoder, rows)
    for name, expected in stock.dense_gradients(reference, rows).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-6)


@pytest.mark.parametrize("tied", [False, True])
def test_every_format_gives_the_same_function_and_fingerprint(tmp_path, tied):
    from paddlenlp.transformers import LlamaForCausalLM

    source = tiny.write_model(tmp_path / "source", tie_word_embeddings=tied)
    folders = [tiny.write_model(tmp_path / "shards", shards=3, tie_word_embeddings=tied)]
    for name, options in {
        "pickle": {},
        "safe": {"safe_serialization": True},
        "pickles": {"max_shard_size": "200KB"},
    }.items():
        stock.load(source).save_pretrained(str(tmp_path / name), **options)
        folders.append(tmp_path / name)
    config = LlamaForCausalLM.config_class.from_pretrained(str(tmp_path / "safe"), **FUSED)
    LlamaForCausalLM.from_pretrained(str(tmp_path / "safe"), config=config).save_pretrained(
        str(tmp_path / "fused"), safe_serialization=True
    )
    assert "llama.layers.0.self_attn.qkv_proj.weight" in Checkpoint(tmp_path / "fused").stored

    expected = stock.logits(stock.load(source), ROWS)
    for folder in (*folders, tmp_path / "fused"):
        assert fingerprint(folder) == fingerprint(source), folder
        for settings in ({}, {"fusion": names.FUSED}):
            np.testing.assert_allclose(ours.logits(ours.load(folder, **settings), ROWS), expected, atol=1e-5)


def test_the_fingerprint_ignores_the_dtype_and_sees_other_weights(llama, tmp_path):
    assert fingerprint(tiny.write_model(tmp_path / "bf16", dtype=ml_dtypes.bfloat16)) == fingerprint(llama)
    assert fingerprint(tiny.write_model(tmp_path / "other", seed=1)) != fingerprint(llama)


def test_the_cache_keeps_the_dtype_follows_the_source_and_may_be_deleted(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAGA_CACHE", str(tmp_path / "cache"))
    model = tiny.write_model(tmp_path / "model", dtype=ml_dtypes.bfloat16)
    before = {path: path.stat().st_mtime_ns for path in model.iterdir()}
    run(INIT, settings, model_name_or_path=model)
    assert {path: path.stat().st_mtime_ns for path in model.iterdir()} == before

    def cached():
        return converted(Checkpoint(model), fingerprint(model))

    first, name = cached(), "llama.layers.0.mlp.up_proj.weight"
    written = first.files[0].stat().st_mtime_ns
    assert first.read(name).dtype == ml_dtypes.bfloat16 and cached().files[0].stat().st_mtime_ns == written
    shutil.rmtree(tmp_path / "cache")
    assert np.array_equal(first.read(name), cached().read(name))  # also while a run has it open
    os.truncate(first.files[0], 1000)
    assert np.array_equal(cached().read(name), Checkpoint(model).read(name))
    tiny.write_model(model, seed=9)
    assert np.array_equal(cached().read(name), Checkpoint(model).read(name))


def test_runs_that_start_together_convert_once(llama, tmp_path):
    script = f"""
from pathlib import Path
from loraga.base import cache
from loraga.base.checkpoint import Checkpoint
import time
convert = cache._convert
cache._convert = lambda *args: (print("converting"), time.sleep(1), convert(*args))
print(cache.converted(Checkpoint(Path({str(llama)!r})), "x").folder)
"""
    processes = [spawn([sys.executable, "-c", script], env={"LORAGA_CACHE": str(tmp_path)}) for _ in range(4)]
    results = [finish(process) for process in processes]
    assert [code for code, _ in results] == [0] * 4, results
    assert sum("converting" in output for _, output in results) == 1
    assert len({Path(output.splitlines()[-1]) for _, output in results}) == 1


def test_thousands_of_tensors_hold_one_file_open(tmp_path):
    write_tensors(tmp_path / "many.safetensors", {str(n): np.full(3, n, np.float32) for n in range(3000)})
    before = psutil.Process().num_fds()
    tensors = dict(TensorFiles(tmp_path / "many.safetensors"))
    assert psutil.Process().num_fds() <= before + 1
    assert [tensors[str(n)][2] for n in range(3000)] == list(range(3000))
