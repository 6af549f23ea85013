"""What is left of an update once an export is in 16 bits, and what the export says about serving it."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from loraga.adapter.files import Adapter
from tests.support import families, tiny
from tests.support.commands import INIT, ROOT, SFT, adapter_factors, export, export_status, run, worst_error

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
VLLM_RANKS = [1, 8, 16, 32, 64, 128, 256, 320, 512]
ROUTER, NORM = "model.layers.0.block_sparse_moe.gate.weight", "model.norm.weight"


def weights(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def flat(folder):
    return np.concatenate([tensor.astype("float64").ravel() for _, tensor in sorted(weights(folder).items())])


def kept(merged, exact, base):
    return 1 - np.sum((flat(merged) - flat(exact)) ** 2) / np.sum((flat(exact) - flat(base)) ** 2)


def change_tensor(model, name, change):
    tensors = weights(model)
    save_file(tensors | {name: change(tensors[name])}, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("keys", [{}, {"fuse_attention_qkv": True, "fuse_attention_ffn": True}], ids=["apart", "fused"])
def test_a_small_update_survives_rounding_each_factor_to_bfloat16(settings, tmp_path, keys):
    output = run(SFT, settings, learning_rate=1e-5, **keys)
    for kind in ("peft", "paddlenlp"):
        factors = weights(export(output, kind, tmp_path / kind))
        for name in [name for name in factors if "lora_A" in name]:
            pair = [factors[name], factors[name.replace("lora_A", "lora_B")]][:: -1 if kind == "peft" else 1]
            exact = np.matmul(*(factor.astype("float64") for factor in pair))
            rounded = np.matmul(*(factor.astype(BFLOAT16).astype("float64") for factor in pair))
            # Bfloat16 changes an entry by 0.17% on average, and each term of the product has two factors.
            assert np.linalg.norm(rounded - exact) < 0.005 * np.linalg.norm(exact), (kind, name)


def test_a_paddlenlp_export_opens_as_the_adapter_that_it_came_from(settings, tmp_path):
    output = run(SFT, settings, learning_rate=1e-2)
    trained, exported = Adapter.load(output / "adapter"), Adapter.load(export(output, "paddlenlp", tmp_path / "first"))
    assert worst_error(exported.factors, trained.factors) < 1e-6 and worst_error(exported.start, trained.start) < 1e-6
    again = export(tmp_path / "first", "paddlenlp", tmp_path / "again")
    assert worst_error(adapter_factors(again), adapter_factors(tmp_path / "first")) < 1e-6


@pytest.mark.parametrize(
    ("stored", "rate", "narrower", "expected"),
    [
        ("bfloat16", 1e-2, [], "bfloat16"),
        ("bfloat16", 2e-4, ["bfloat16"], "float16"),
        ("bfloat16", 1e-6, ["bfloat16", "float16"], "float32"),
        ("float16", 1e-6, ["float16"], "float32"),
        ("float32", 1e-2, [], "float32"),
    ],
)
def test_a_default_merge_has_the_narrowest_dtype_that_keeps_the_update(
    settings, tmp_path, capsys, stored, rate, narrower, expected
):
    base = tiny.write_model(tmp_path / "base", dtype=stored, shards=2)
    output = run(SFT, settings, model_name_or_path=base, learning_rate=rate)
    exact = export(output, "merged", tmp_path / "exact", "--dtype", "float32")
    capsys.readouterr()
    merged = export(output, "merged", tmp_path / "merged")
    assert kept(merged, exact, base) >= 0.9
    printed = capsys.readouterr()
    assert f"The merge is in {expected}" in printed.out and not printed.err
    assert {tensor.dtype.name for tensor in weights(merged).values()} == {expected}
    assert json.loads((merged / "config.json").read_text())["torch_dtype"] == expected
    assert sorted(path.name for path in merged.iterdir()) == sorted(path.name for path in base.iterdir())
    for dtype in narrower:
        assert kept(export(output, "merged", tmp_path / dtype, "--dtype", dtype), exact, base) < 0.9


def test_a_tensor_that_the_base_stores_wider_stays_so(settings, tmp_path):
    base = tiny.write_model(tmp_path / "base", "mixtral", dtype=BFLOAT16)
    change_tensor(base, ROUTER, lambda router: router.astype("float32") * np.float32(1.0001))
    output = run(SFT, settings, model_name_or_path=base, learning_rate=2e-4)
    merged = weights(export(output, "merged", tmp_path / "merged"))
    assert merged[NORM].dtype == np.float16 and merged[ROUTER].tobytes() == weights(base)[ROUTER].tobytes()


def test_float16_is_passed_over_where_it_would_overflow(settings, tmp_path, capsys):
    large = tiny.write_model(tmp_path / "large", dtype=BFLOAT16)
    unused_token = np.arange(tiny.VOCAB)[:, None] == 0
    change_tensor(large, "model.embed_tokens.weight", lambda rows: np.where(unused_token, BFLOAT16.type(1e5), rows))
    gemma = families.write(tmp_path / "gemma", "gemma2")
    save_file({name: t.astype(BFLOAT16) for name, t in weights(gemma).items()}, gemma / "model.safetensors")
    for base in (gemma, large):
        output = run(SFT, settings, model_name_or_path=base, learning_rate=2e-4, output_dir=base.with_suffix(".run"))
        merged = export(output, "merged", output / "merged")
        assert {tensor.dtype.name for tensor in weights(merged).values()} == {"float32"}
        assert "float16 would keep" not in capsys.readouterr().out.replace("bfloat16", "")
    assert export_status(output, "merged", output / "half", "--dtype", "float16") == 2
    assert "can't hold this model's largest weights" in capsys.readouterr().err and not (output / "half").exists()


def test_factors_that_are_not_finite_are_not_exported(settings, tmp_path, capsys):
    folder = shutil.copytree(run(SFT, settings, max_steps=1) / "adapter", tmp_path / "diverged")
    factors = adapter_factors(folder)
    factors["llama.layers.1.mlp.up_proj.lora_B"][0, 0] = np.nan
    save_file(factors, folder / "peft_model-00001-of-00001.safetensors")
    assert export_status(folder, "merged", tmp_path / "merged") == 2
    assert "NaN or infinite values in llama.layers.1.mlp.up_proj.lora_B" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"lora_rank": 6}, "give --max-lora-rank 16."),
        ({"lora_rank": 8, "lora_init": "lora_one"}, "give --max-lora-rank 8."),
    ],
)
def test_a_peft_export_names_a_rank_that_vllm_takes(settings, tmp_path, capsys, keys, advice):
    export(run(INIT, settings, **keys) / "init", "peft", tmp_path / "peft")
    assert advice in capsys.readouterr().out


def test_a_peft_export_of_gpt_oss_says_that_llama_cpp_needs_a_merge(settings, tmp_path, capsys):
    output = run(INIT, settings, model_name_or_path=families.write(tmp_path / "base", "gpt-oss"))
    export(output / "init", "peft", tmp_path / "peft")
    assert "llama.cpp can't convert them" in capsys.readouterr().out


def test_the_docs_give_only_what_the_servers_take():
    text = " ".join((ROOT / "docs" / "export.md").read_text().split())
    assert {int(rank) for rank in re.findall(r"--max-lora-rank (\d+)", text)} <= set(VLLM_RANKS)
    assert str(VLLM_RANKS)[1:-1].replace(", 512", " or 512") in text
    assert "vllm serve" in text and "vllm.entrypoints" not in text
    assert "GPT-OSS's `peft` export has no conversion" in text
