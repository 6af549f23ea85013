"""The export command, read back by stock PaddleNLP. tests/peers has Transformers and PEFT."""

import json
import os
import re
import shutil
import signal
import sys

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import Trainer
from paddlenlp.transformers import AutoConfig, AutoModelForCausalLM
from safetensors.numpy import load_file

import loraga
from loraga import generate
from tests.support import stock, tiny
from tests.support.commands import INIT, SFT, export, export_status, finish, metrics, run, spawn

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


@pytest.fixture
def settings(settings):
    return settings | {"learning_rate": 1e-2, "save_steps": 2, "eval_steps": 2}


@pytest.fixture
def dev(data):
    return tiny.read_jsonl(data / "dev.jsonl")


def native(folder):
    model = AutoModelForCausalLM.from_pretrained(str(folder), dtype="float32")
    model.eval()
    return model


def read_back(kind, folder, base):
    if kind == "merged":
        return stock.load(folder)
    return LoRAModel.from_pretrained(native(folder) if kind == "offset-base" else stock.load(base), str(folder))


@pytest.mark.parametrize(
    "keys",
    [{}, FUSED | {"rslora": False}, {"lora_init": "lora_one", "target_modules": ["layers.1.*proj"]}],
    ids=str,
)
def test_every_source_in_every_format_gives_the_trainers_loss(settings, llama, dev, tmp_path, keys):
    output = run(SFT, settings, **keys)
    losses = metrics(output, "eval_loss")
    assert min(abs(losses[2] - losses[0]), abs(losses[4] - losses[2])) > 1e-3
    for source, step in (("init", 0), ("checkpoint-2", 2), ("adapter", 4)):
        for kind in ("paddlenlp", "merged", "offset-base"):
            model = read_back(kind, export(output / source, kind, tmp_path / source / kind), llama)
            assert float(stock.loss(model, dev)) == pytest.approx(losses[step], rel=2e-6), (source, kind)


@pytest.mark.parametrize("options", [{}, {"safe_serialization": True}], ids=["pickle", "safetensors"])
def test_a_fused_paddlenlp_base_merges_in_its_own_form(settings, llama, dev, tmp_path, options):
    stock.load(llama).save_pretrained(str(tmp_path / "unfused"), safe_serialization=True)
    config = AutoConfig.from_pretrained(str(tmp_path / "unfused"))
    config.fuse_attention_qkv = config.fuse_attention_ffn = True
    fused = AutoModelForCausalLM.from_pretrained(str(tmp_path / "unfused"), config=config)
    fused.save_pretrained(str(tmp_path / "base"), **options)
    output = run(SFT, settings, model_name_or_path=tmp_path / "base", fuse_attention_ffn=False)
    merged = export(output, "merged", tmp_path / "merged")
    assert "llama.layers.0.mlp.gate_up_fused_proj.weight" in load_file(merged / "model.safetensors")
    assert float(stock.loss(native(merged), dev)) == pytest.approx(metrics(output, "eval_loss")[4], rel=2e-6)


def test_stock_paddlenlp_trains_from_the_offset_base_as_we_do(settings, llama, data, tmp_path):
    """Every step takes all 21 rows. The stock loss is a token mean, so they form one batch."""
    rows, losses = tiny.read_jsonl(data / "train.jsonl"), []
    output = run(SFT, settings, per_device_train_batch_size=21, gradient_accumulation_steps=1, learning_rate=2e-3)
    folder = export(output / "init", "offset-base", tmp_path / "offset")

    class Noting(Trainer):
        def log(self, logs, **kwargs):
            losses.extend([logs["loss"]] if "loss" in logs and len(losses) < logs["global_step"] else [])

    args = stock.arguments(
        tmp_path / "stock", per_device_train_batch_size=21, max_steps=4, learning_rate=2e-3, logging_steps=1
    )
    model = LoRAModel.from_pretrained(native(folder), str(folder))
    Noting(model=model, args=args, train_dataset=rows, data_collator=stock.collate).train()
    assert losses[0] == pytest.approx(float(stock.loss(stock.load(llama), rows)), rel=1e-5)
    assert losses == pytest.approx(list(metrics(output, "loss").values()), rel=1e-5) and losses[3] < losses[0] - 0.05


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("rslora", [False, True])
def test_imports_paddlenlps_own_lora_ga(llama, data, dev, tmp_path, monkeypatch, unified, rslora):
    from paddlenlp.peft.lora import loraga_utils

    monkeypatch.setattr(paddle.Tensor, "cuda", lambda tensor, *unused: tensor)
    base = stock.load(llama)
    args = stock.arguments(tmp_path, max_steps=2, save_steps=2, learning_rate=1e-2, unified_checkpoint=unified)
    common = {
        "args": args,
        "train_dataset": tiny.read_jsonl(data / "train.jsonl"),
        "data_collator": stock.collate,
    }
    gradients = loraga_utils.LoRAGATrainer(2, False, model=base, **common).estimate_gradient(base)
    model = stock.with_lora(base, loraga=True, rslora=rslora)
    loraga_utils.loraga_svd_reinit(model, gradients, 64, args)
    Trainer(model=model, **common).train()
    for kind in ("paddlenlp", "merged"):
        loaded = read_back(kind, export(tmp_path / "checkpoint-2", kind, tmp_path / kind, "--base", llama), llama)
        np.testing.assert_allclose(stock.logits(loaded, dev), stock.logits(model, dev), atol=1e-5)


def test_the_base_may_move_but_not_change(settings, llama, tmp_path, capsys):
    base = shutil.copytree(llama, tmp_path / "base")
    output = run(SFT, settings, model_name_or_path=base)
    moved = base.rename(tmp_path / "moved")
    other, wider = (
        tiny.write_model(tmp_path / "other", seed=7),
        tiny.write_model(tmp_path / "wider", hidden_size=96),
    )
    for more, cause in (
        ([], "--base"),
        (["--base", other], "another fingerprint"),
        (["--base", wider], "no layers that fit"),
    ):
        assert export_status(output / "checkpoint-2", "merged", tmp_path / "merged", *more) == 2
        assert cause in capsys.readouterr().err and not (tmp_path / "merged").exists()
    export(output / "checkpoint-2", "merged", tmp_path / "merged", "--base", moved)
    assert export_status(output / "adapter", "merged", moved, "--base", moved) == 2
    assert "already exists" in capsys.readouterr().err


def test_a_bf16_merge_is_bit_identical_at_step_0_and_reports_what_survives(settings, tmp_path, capsys):
    base = tiny.write_model(tmp_path / "base", dtype=ml_dtypes.bfloat16, shards=3)
    survived = {}
    for rate in (1e-6, 1e-2):
        output = run(SFT, settings, model_name_or_path=base, learning_rate=rate, output_dir=tmp_path / str(rate))
        capsys.readouterr()
        rounded = export(output, "merged", output / "bf16", "--dtype", "bfloat16")
        printed = capsys.readouterr()
        survived[rate] = float(re.search(r"([\d.]+)% of the update survived", printed.out)[1]) / 100
        assert ("lost much" in printed.err) == (rate == 1e-6)
        exact = export(output, "merged", output / "exact", "--dtype", "float32")
        assert json.loads((exact / "config.json").read_text())["torch_dtype"] == "float32"
        before, after, wanted = (
            np.concatenate(
                [
                    t.astype("float64").ravel()
                    for f in sorted(d.glob("*.safetensors"))
                    for _, t in sorted(load_file(f).items())
                ]
            )
            for d in (base, rounded, exact)
        )
        assert np.array_equal(after, wanted.astype("float32").astype(ml_dtypes.bfloat16).astype("float64"))
        assert survived[rate] == pytest.approx(
            1 - np.sum((after - wanted) ** 2) / np.sum((wanted - before) ** 2), abs=0.005
        )
    assert survived[1e-6] < 0.5 and survived[1e-2] > 0.99

    untouched = export(output / "init", "merged", tmp_path / "untouched")
    assert sorted(os.listdir(untouched)) == sorted(os.listdir(base))
    for file in base.glob("*.safetensors"):
        original, written = load_file(file), load_file(untouched / file.name)
        assert {n: (t.dtype, t.tobytes()) for n, t in written.items()} == {
            n: (t.dtype, t.tobytes()) for n, t in original.items()
        }


def test_an_interrupted_merge_leaves_nothing_that_looks_complete(settings, tmp_path):
    output = run(INIT, settings, model_name_or_path=tiny.write_model(tmp_path / "base", shards=4))
    arguments = [
        "--adapter",
        str(output / "init"),
        "--format",
        "merged",
        "--output",
        str(tmp_path / "merged"),
    ]
    script = f"""
import os, sys
from loraga.export import command, formats
write = formats.stream_tensors
formats.stream_tensors = lambda path, *rest: os.kill(os.getpid(), 9) if "00003" in path.name else write(path, *rest)
command.main({arguments})
"""
    assert finish(spawn([sys.executable, "-c", script]))[0] == -signal.SIGKILL
    assert not (tmp_path / "merged").exists()
    code, log = finish(spawn([sys.executable, "-X", "importtime", "-m", "loraga.export", *arguments]))
    assert code == 0 and "paddle.base" not in log and "torch" not in log
    assert len(list((tmp_path / "merged").glob("*.safetensors"))) == 4 and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gemma", "mistral"])
@pytest.mark.wide
def test_generate_says_what_the_adapter_learned(settings, tmp_path, capsys, model_type):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"src": "a", "tgt": "yes!"}, {"src": "b", "tgt": "no"}])
    keys = {
        "model_name_or_path": tiny.write_model(tmp_path / "model", model_type),
        "dataset_name_or_path": rows,
    }
    steps = {"max_steps": 50, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    output = run(SFT, settings, prompt_template="Q {src}:", **keys, **steps)
    for prompt, answer in (("a", "yes!"), ("b", "no")):
        capsys.readouterr()
        assert generate.main(["--adapter", str(output / "adapter"), "--prompt", prompt]) == 0
        assert capsys.readouterr().out == f"{answer}\n"


@pytest.mark.parametrize("trained_fused", [False, True])
def test_an_adapter_on_a_model_with_the_other_fusion_fails_loudly(settings, llama, trained_fused):
    output = run(SFT, settings, **FUSED if trained_fused else {})
    config = stock.load(llama).config
    config.fuse_attention_qkv = config.fuse_attention_ffn = not trained_fused
    with pytest.raises(ValueError, match="missing_keys"):
        LoRAModel.from_pretrained(type(stock.load(llama))(config), str(output / "adapter"))


@pytest.mark.parametrize("kind", ["tokenizer.json", "tokenizer.model"])
def test_a_tokenizer_from_elsewhere_is_exported_for_paddlenlp_to_load(settings, tmp_path, kind):
    import sentencepiece
    from paddlenlp.transformers import AutoTokenizer

    from loraga.data.tokens.tokenizer import Tokenizer

    model, home, text = tiny.write_model(tmp_path / "model"), tmp_path / "tokenizer", "seven and two make nine"
    home.mkdir()
    for path in model.glob("tokenizer*"):
        path.rename(home / path.name)
    if kind == "tokenizer.model":
        (home / "tokenizer.json").unlink()
        (home / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}')
        with (home / kind).open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([text]), model_writer=file, vocab_size=16, minloglevel=2
            )
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"src": text, "tgt": text}])
    output = run(SFT, settings, model_name_or_path=model, tokenizer_name_or_path=home, dataset_name_or_path=rows)
    assert (export(output, "merged", tmp_path / "merged") / kind).read_bytes() == (home / kind).read_bytes()
    stock_tokenizer = AutoTokenizer.from_pretrained(str(export(output, "offset-base", tmp_path / "offset")))
    assert stock_tokenizer(text)["input_ids"] == Tokenizer(home).encode(text, special_tokens=True)
    assert (
        generate.main(["--adapter", str(output), "--prompt", "two", "--temperature", "5", "--max_new_tokens", "9"]) == 0
    )


def test_an_adapter_exports_with_a_warning_when_its_tokenizer_is_gone(settings, tmp_path, capsys):
    (home := tmp_path / "tokenizer").mkdir()
    output = run(SFT, settings, tokenizer_name_or_path=tiny.write_tokenizer(home), max_steps=1)
    (home / "access_token.txt").touch()
    assert {"tokenizer.json", "access_token.txt"} & set(os.listdir(export(output, "peft", tmp_path / "a"))) == {
        "tokenizer.json"
    }
    home.rename(tmp_path / "moved")
    assert (export(output, "peft", tmp_path / "b") / "adapter_config.json").exists()
    assert "lacks the tokenizer" in capsys.readouterr().err


def test_a_scripts_adapter_exports_without_base_if_its_lora_config_names_one(settings, llama, tmp_path, capsys):
    init_path = run(INIT, settings) / "init"
    record = json.loads((init_path / "manifest.json").read_text())
    record["base"]["name"] = None  # So it is for a script whose model doesn't know where it came from.
    (init_path / "manifest.json").write_text(json.dumps(record))
    for name, base in (("named", str(llama)), ("unnamed", None)):
        model = stock.with_lora(stock.load(llama), base_model_name_or_path=base)
        loraga.save_adapter(model, loraga.apply_init(model, init_path), tmp_path / name)
        model.save_pretrained(str(init_path.with_name(name)))
    for source in (tmp_path / "named", init_path.with_name("named")):
        config = export(source, "peft", source / "peft") / "adapter_config.json"
        assert json.loads(config.read_text())["base_model_name_or_path"] == str(llama)

    assert export_status(tmp_path / "unnamed", "peft", tmp_path / "peft") == 2
    assert "Name it with --base" in capsys.readouterr().err
    path = tmp_path / "unnamed" / "lora_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(llama)}))
    export(tmp_path / "unnamed", "peft", tmp_path / "peft")
