"""What a stock Trainer and `save_pretrained` write after an init, read back by stock PaddleNLP alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import LlamaForCausalLM

import loraga
from tests.support import saving_script, stock, tiny
from tests.support.commands import ROOT, adapter_factors, export, export_status, launch, worst_error
from tests.support.user_script import InOrder

ROWS, PROBE = tiny.token_rows(16, seed=1), tiny.token_rows(2, seed=8)
RELEASED = ROOT / "tests" / "released" / "1"


def start(base, output, *, rows=ROWS, lora=None, config=None, **arguments):
    """A Trainer for a new model with its init, as a script that has just been started makes it."""
    model = stock.with_lora(stock.load(base), **lora or {})
    defaults = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "weight_decay": 0.5}
    args = stock.arguments(output, **defaults | arguments)
    common = {"model": model, "args": args, "train_dataset": rows, "data_collator": stock.collate}
    loraga.LoRAGATrainer(**common, loraga_config=loraga.LoRAGAConfig(init_samples=4, **config or {})).initialize()
    return InOrder(**common, eval_dataset=PROBE)


def train(base, output, resume=None, **settings):
    with paddle.utils.unique_name.guard():  # The optimizer's state is saved under generated names.
        trainer = start(base, output, **settings)
        trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.model.eval()
    return trainer


def untrained(base, output, lora):
    model = stock.with_lora(stock.load(base), **lora)
    return model, loraga.apply_init(model, output / "init")


def reloaded_logits(base, folder):
    model = LoRAModel.from_pretrained(base, str(folder))
    model.eval()
    return stock.logits(model, PROBE)


def factors(model):
    return {name: tensor.numpy() for name, tensor in model.get_trainable_state_dict().items()}


@pytest.mark.parametrize(
    ("unified", "lora", "config"),
    [
        (False, {}, {"keep_base": False}),
        (True, {"rslora": False}, {"keep_base": False}),
        (False, {"lora_dropout": 0.2, "rslora": False}, {}),
        (True, {"lora_dropout": 0.2}, {}),
        (True, {}, {"method": "lora_one"}),
    ],
)
def test_every_save_loads_and_exports_without_the_init_and_resumes_exactly(llama, tmp_path, unified, lora, config):
    output, settings = tmp_path / "run", {"unified_checkpoint": unified, "lora": lora, "config": config}
    trainer = train(llama, output, **settings)
    trained, live_config = stock.logits(trainer.model, PROBE), trainer.model.lora_config.to_dict()
    assert np.abs(trained - stock.logits(stock.load(llama), PROBE)).max() > 0.1
    loraga.save_adapter(*untrained(llama, output, lora), output / "model")  # The next save has to replace it.
    trainer.save_model(str(output / "model"))
    trainer.model.save_pretrained(str(output / "pretrained"))
    assert trainer.model.lora_config.to_dict() == live_config and live_config["r"] == 4

    resumed = train(llama, output, output / "checkpoint-2", save_strategy="no", **settings)
    assert worst_error(factors(resumed.model), factors(trainer.model)) == 0

    shutil.rmtree(output / "init")
    for name in ("checkpoint-4", "model", "pretrained"):
        np.testing.assert_allclose(reloaded_logits(stock.load(llama), output / name), trained, atol=1e-4, err_msg=name)
    merged = export(output / "model", "merged", tmp_path / "merged", "--base", llama)
    np.testing.assert_allclose(stock.logits(stock.load(merged), PROBE), trained, atol=1e-4)
    other = tiny.write_model(tmp_path / "other", seed=5)
    assert export_status(output / "model", "peft", tmp_path / "peft", "--base", other) == 2


@pytest.mark.parametrize("unified", [False, True])
def test_the_best_checkpoint_is_loaded_at_the_end(llama, tmp_path, unified):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    evaluation = {"evaluation_strategy": "steps", "eval_steps": 2, "label_names": ["labels"]}
    trainer = train(llama, tmp_path, rows=PROBE * 8, unified_checkpoint=unified, **best, **evaluation)
    assert Path(trainer.state.best_model_checkpoint).name == "checkpoint-2"  # The highest loss counts as the best.
    found = stock.logits(trainer.model, PROBE)
    np.testing.assert_allclose(found, reloaded_logits(stock.load(llama), tmp_path / "checkpoint-2"), atol=1e-4)
    assert np.abs(found - reloaded_logits(stock.load(llama), tmp_path / "checkpoint-4")).max() > 1e-2


@pytest.mark.parametrize("unified", [False, True])
def test_resuming_under_another_init_is_refused(llama, tmp_path, unified):
    common = {"unified_checkpoint": unified, "max_steps": 2}
    train(llama, tmp_path / "ga", **common)
    train(llama, tmp_path / "plain", config={"method": "standard"}, **common)
    for saved, settings, cause in [
        ("ga", {"rows": ROWS[:5]}, "started from another init"),
        ("ga", {"config": {"method": "lora_one"}}, "another lora_init or rank"),
        ("plain", {}, "did not start from this model's LoRA-GA init"),
    ]:
        trainer = start(llama, tmp_path / "elsewhere", overwrite_output_dir=True, **common, **settings)
        before = factors(trainer.model)
        with pytest.raises(loraga.InputError, match=cause):
            trainer.train(resume_from_checkpoint=str(tmp_path / saved / "checkpoint-2"))
        assert worst_error(factors(trainer.model), before) == 0
    with pytest.raises(loraga.InputError, match="can't be resumed without it"):
        start(llama, tmp_path / "ga", overwrite_output_dir=True, **common, rows=ROWS[:5])


@pytest.mark.parametrize("unified", [False, True])
def test_a_rank_r_checkpoint_resumes_exactly(llama, tmp_path, unified):
    whole = train(llama, tmp_path, unified_checkpoint=unified)
    at_step_2 = start(llama, tmp_path, unified_checkpoint=unified)
    at_step_2._load_from_checkpoint(str(tmp_path / "checkpoint-2"))
    # A model without an init saves its factors as they are.
    narrow = stock.with_lora(stock.load(llama))
    narrow.set_state_dict(factors(at_step_2.model))
    InOrder(narrow, args=at_step_2.args).save_model(str(tmp_path / "checkpoint-2"))
    assert json.loads((tmp_path / "checkpoint-2" / "lora_config.json").read_text())["r"] == 4

    resumed = train(llama, tmp_path, tmp_path / "checkpoint-2", unified_checkpoint=unified)
    assert worst_error(factors(resumed.model), factors(whole.model)) == 0
    expected = stock.logits(whole.model, PROBE)
    np.testing.assert_allclose(reloaded_logits(stock.load(llama), tmp_path / "checkpoint-4"), expected, atol=1e-4)


def test_the_releases_checkpoint_needs_its_init_until_it_is_saved_again(tmp_path, capsys):
    output, base = shutil.copytree(RELEASED / "runs" / "script", tmp_path / "run"), RELEASED / "models" / "llama"
    rows, expected = tiny.read_jsonl(RELEASED / "data" / "train.jsonl"), np.load(output / "results.npz")["logits"]
    model = stock.with_lora(stock.load(base), r=2)
    common = {"model": model, "args": stock.arguments(output), "train_dataset": rows, "data_collator": stock.collate}
    loraga.LoRAGATrainer(**common, loraga_config=loraga.LoRAGAConfig(init_samples=8)).initialize()
    InOrder(**common)._load_from_checkpoint(str(output / "checkpoint-2"))
    model.save_pretrained(str(tmp_path / "again"))
    loaded = LoRAModel.from_pretrained(stock.load(base), str(tmp_path / "again"))
    np.testing.assert_allclose(stock.logits(loaded, rows[:1])[:, :16], expected, atol=1e-4)

    with pytest.raises(loraga.InputError, match="checkpoint-2 beside it can't be resumed without it"):
        start(base, output, rows=rows[:9], lora={"r": 2}, overwrite_output_dir=True)
    stock.with_lora(stock.load(base), r=2).save_pretrained(str(output / "unrelated"))
    assert export_status(output / "unrelated", "peft", tmp_path / "peft", "--base", base) == 2
    assert "don't resemble" in capsys.readouterr().err
    moved = shutil.copytree(output / "checkpoint-2", tmp_path / "far" / "checkpoint-2")
    assert export_status(moved, "peft", tmp_path / "peft", "--base", base) == 2
    assert "mean nothing without the init" in capsys.readouterr().err
    export(moved, "peft", tmp_path / "peft", "--base", base, "--init", output / "init")


@pytest.mark.parametrize("keep_base", [False, True])
def test_frozen_factors_and_trained_weights_are_saved_right(llama, tmp_path, keep_base):
    settings = {"lora": {"trainable_modules": [".*q_proj.weight", ".*norm.weight"]}, "config": {"keep_base": keep_base}}
    trainer = start(llama, tmp_path, max_steps=2, **settings)
    for name, parameter in trainer.model.named_parameters():
        parameter.stop_gradient |= name.endswith("up_proj.lora_A")
    trainer.train()
    trained = stock.logits(trainer.model, PROBE)
    np.testing.assert_allclose(reloaded_logits(stock.load(llama), tmp_path / "checkpoint-2"), trained, atol=1e-4)
    restarted = start(llama, tmp_path, **settings)
    restarted._load_from_checkpoint(str(tmp_path / "checkpoint-2"))
    assert np.array_equal(stock.logits(restarted.model, PROBE), trained)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_factors_come_back_bit_for_bit(llama, tmp_path, dtype):
    start(llama, tmp_path)

    def model_of_16_bits():
        model = stock.with_lora(stock.load(llama))
        loraga.apply_init(model, tmp_path / "init", keep_base=True)
        return model.to(dtype=dtype)  # as a Trainer with mixed precision casts it

    model, restarted = model_of_16_bits(), model_of_16_bits()
    for factor in model.get_trainable_state_dict().values():
        factor.set_value((factor.astype("float32") * 1.1).astype(dtype))
    model.save_pretrained(str(tmp_path / "saved"))
    saved = paddle.load(str(tmp_path / "saved" / "lora_model_state.pdparams"), return_numpy=True)
    assert {(min(factor.shape), factor.itemsize) for factor in saved.values()} == {(8, 2)}
    restarted.set_state_dict(saved)
    assert all(np.array_equal(factor, factors(model)[name]) for name, factor in factors(restarted).items())


EVERY_SAVE = ["checkpoint-4", "model", "pretrained"]
OWN_FILES = ["model", "pretrained"]  # Stock PaddleNLP loads a fused layer into tensor shards only from these.
ON_RANKS = {
    "pp2": (2, {"pipeline_parallel_degree": 2}, [
        {"reloads": EVERY_SAVE},
        {"reloads": EVERY_SAVE, "unified_checkpoint": True, "dropout": 0.2},
    ]),
    "tp2": (2, {"tensor_parallel_degree": 2}, [
        {"reloads": EVERY_SAVE, "dropout": 0.2},
        {"reloads": OWN_FILES, "fused": True},
        {"reloads": ["pretrained"], "fused": True, "unified_checkpoint": True, "keep_base": True},
        {"reloads": EVERY_SAVE, "unified_checkpoint": True, "from_peers": True},
    ]),
    "pp2 tp2": (4, {"pipeline_parallel_degree": 2, "tensor_parallel_degree": 2}, [
        {"reloads": EVERY_SAVE},
        {"reloads": [], "fused": True, "dropout": 0.2},
        {"reloads": [], "fused": True, "unified_checkpoint": True},
    ]),
    "pp2 dp2": (4, {"pipeline_parallel_degree": 2}, [{"reloads": EVERY_SAVE, "per_device_train_batch_size": 1}]),
}  # fmt: skip


@pytest.mark.wide
@pytest.mark.parametrize("name", ON_RANKS)
def test_saves_on_real_ranks(llama, data, tmp_path, name):
    processes, layout, cases = ON_RANKS[name]
    native = str(tmp_path / "native")
    stock.load(llama).save_pretrained(native, safe_serialization=True)
    common = {"model": native, "data": str(data / "train.jsonl"), "layout": layout}
    jobs = [common | case | {"output": str(tmp_path / str(number))} for number, case in enumerate(cases)]
    code, log = launch(processes, saving_script.__file__, json.dumps(jobs), logs=tmp_path / "logs")
    assert code == 0, log[-6000:]

    for job in jobs:
        output, fused = Path(job["output"]), job.get("fused", False)
        shutil.rmtree(output / "init")

        def base(fused=fused):
            return LlamaForCausalLM.from_pretrained(native, fuse_attention_qkv=fused, fuse_attention_ffn=fused)

        assert worst_error(adapter_factors(output / "resumed"), adapter_factors(output / "adapter")) == 0, job
        trained = reloaded_logits(base(), output / "adapter")
        assert np.abs(trained - stock.logits(stock.load(llama), PROBE)).max() > 0.1
        for save in EVERY_SAVE:
            exported = export(output / save, "paddlenlp", output / f"{save}-out", "--base", native)
            is_for_its_shards = fused and save in job["reloads"]
            for folder in [exported] if is_for_its_shards else [exported, output / save]:
                model = base() if folder != exported or is_fused(exported) else stock.load(llama)
                np.testing.assert_allclose(reloaded_logits(model, folder), trained, atol=1e-4, err_msg=str(folder))


def is_fused(folder):
    return any("qkv_proj" in name for name in adapter_factors(folder))
