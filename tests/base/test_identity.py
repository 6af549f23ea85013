"""A base is known by all its weights, not only by those that the fingerprint samples."""

import json
import os
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import loraga
from loraga import generate
from loraga.base import identity
from tests.support import ours, stock, tiny
from tests.support.commands import INIT, SFT, export, export_status, manifest, run, status

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
EMBEDDING = "model.embed_tokens.weight"
# The fingerprint samples the rows 0, 17, 35 and so on.
UNSAMPLED_ROWS = [*range(1, 16), *range(18, 33)]


def rewrite(model, name, index, change):
    """Change some entries, and leave the file's inode, size and modification time as they were."""
    path = model / "model.safetensors"
    before, tensors = path.stat(), load_file(path)
    tensors[name][index] = change(tensors[name][index])
    save_file(tensors, model / "changed", {"format": "pt"})
    path.write_bytes((model / "changed").read_bytes())
    (model / "changed").unlink()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def forget_digests(folder):
    """Give the records in `folder` the form that they had before there was a digest."""
    for path in [*folder.glob("*/manifest.json"), *folder.glob("*/loraga.json")]:
        record = json.loads(path.read_text())
        for holder in (record, record.get("init", record)):
            holder["base"].pop("digest", None)
        path.write_text(json.dumps(record))


@pytest.fixture
def base(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "base")


@pytest.fixture
def settings(settings, base):
    return settings | {"model_name_or_path": base, "max_steps": 2, "save_steps": 2}


def test_other_vocabulary_rows_are_refused_wherever_a_record_is_used(settings, base, tmp_path, capsys):
    output = run(SFT, settings)
    rewrite(base, EMBEDDING, UNSAMPLED_ROWS, np.negative)
    changed = manifest(run(INIT, settings, output_dir=tmp_path / "changed"))["base"]
    assert changed["fingerprint"] == manifest(output)["base"]["fingerprint"]

    def is_refused(code):
        return code == 2 and "another fingerprint" in capsys.readouterr().err

    for source in ("init", "checkpoint-2", "adapter"):
        assert is_refused(export_status(output / source, "merged", tmp_path / "merged"))
    assert is_refused(generate.main(["--adapter", str(output), "--prompt", "a"]))
    assert is_refused(status(INIT, settings))
    assert is_refused(status(SFT, settings, output_dir=tmp_path / "new", loraga_init_path=output / "init"))
    with pytest.raises(loraga.InputError, match="another fingerprint"):
        loraga.apply_init(stock.with_lora(stock.load(base)), output / "init")
    shutil.rmtree(output / "init")
    assert is_refused(status(SFT, settings, max_steps=4))


@pytest.mark.parametrize("names_init", [False, True])
def test_a_run_from_records_without_a_digest_saves_one(settings, base, tmp_path, capsys, names_init):
    if names_init:
        settings |= {"loraga_init_path": run(INIT, settings, output_dir=tmp_path / "first") / "init"}
    output = run(SFT, settings)
    for folder in (output, tmp_path / "first"):
        forget_digests(folder)
    export(output / "checkpoint-2", "peft", tmp_path / "peft")
    run(SFT, settings, max_steps=4)
    assert "Resuming from" in capsys.readouterr().out

    rewrite(base, EMBEDDING, UNSAMPLED_ROWS, np.negative)
    assert status(SFT, settings, max_steps=6) == 2 and "another fingerprint" in capsys.readouterr().err
    rewrite(base, EMBEDDING, 0, np.negative)
    assert export_status(output / "checkpoint-2", "merged", tmp_path / "merged") == 2


def test_a_scripts_saves_have_the_digest_even_if_its_init_has_none(settings, base, tmp_path):
    output = run(INIT, settings)
    forget_digests(output)
    model = stock.with_lora(stock.load(base))
    loraga.save_adapter(model, loraga.apply_init(model, output / "init"), tmp_path / "ours")
    model.save_pretrained(str(tmp_path / "stock"))
    export(tmp_path / "stock", "peft", tmp_path / "before")
    rewrite(base, EMBEDDING, UNSAMPLED_ROWS, np.negative)
    assert [export_status(tmp_path / name, "peft", tmp_path / "after") for name in ("ours", "stock")] == [2, 2]


@pytest.mark.parametrize("tied", [False, True])
def test_the_digest_is_the_same_in_every_form_and_for_a_live_model(settings, data, tmp_path, tied):
    """The vocabulary is larger than a tile of the sum, in either orientation."""
    shape = {"vocab_size": 700, "num_hidden_layers": 1, "tie_word_embeddings": tied}
    source = tiny.write_model(tmp_path / "source", dtype=ml_dtypes.bfloat16, **shape)
    folders = [source, tiny.write_model(tmp_path / "shards", shards=3, **shape), tmp_path / "pickle"]
    model = stock.load(source)
    model.save_pretrained(str(tmp_path / "pickle"))
    tiny.write_tokenizer(tmp_path / "pickle")
    outputs = [run(INIT, settings, model_name_or_path=f, output_dir=tmp_path / f"on-{f.name}") for f in folders]
    outputs.append(run(INIT, settings, model_name_or_path=source, weight_quantize_algo="nf4"))

    config = type(model.config).from_pretrained(str(tmp_path / "pickle"), **FUSED)
    fused = type(model).from_pretrained(str(tmp_path / "pickle"), config=config)
    fused.config.name_or_path = None
    loraga.LoRAGATrainer(
        model=stock.with_lora(fused),
        args=stock.arguments(tmp_path / "script"),
        train_dataset=tiny.read_jsonl(data / "train.jsonl"),
        data_collator=stock.collate,
    ).initialize()
    assert len({manifest(output)["base"]["digest"] for output in [*outputs, tmp_path / "script"]}) == 1


def test_the_weights_are_read_once_and_a_damaged_cache_entry_is_replaced(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAGA_CACHE", str(tmp_path / "cache"))
    calls, compute = [], identity._compute
    monkeypatch.setattr(identity, "_compute", lambda *args: calls.append(args) or compute(*args))
    output = run(SFT, settings)
    export(output, "peft", tmp_path / "first")
    assert len(calls) == 1
    (entry,) = (tmp_path / "cache" / "digests").glob("*.json")
    entry.write_text("{")
    for name in ("second", "third"):
        export(output, "peft", tmp_path / name)
    assert len(calls) == 2


def test_the_converted_copy_follows_the_last_bit_of_one_weight(base):
    def loaded():
        return ours.load(base).state_dict()["llama.embed_tokens.weight"].numpy()

    loaded()
    rewrite(base, EMBEDDING, (1, 1), lambda value: np.nextafter(value, np.float32(9)))
    assert np.array_equal(loaded(), load_file(base / "model.safetensors")[EMBEDDING])


def test_an_init_of_any_method_has_the_whitening_that_is_stored_with_it(settings, tmp_path):
    folder = run(INIT, settings, lora_init="lora_one") / "init"
    assert loraga.Init.load(folder).whitening is None
    whitened = run(INIT, settings, lora_init="whitened", output_dir=tmp_path / "whitened") / "init"
    shutil.copy(whitened / "whitening.safetensors", folder)
    assert set(loraga.Init.load(folder).whitening) == set(load_file(folder / "whitening.safetensors"))
