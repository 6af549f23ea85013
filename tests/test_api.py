"""`load_model`, `load_data` and `ask` with an unmodified Trainer, in one process and on real ranks."""

import json
import logging
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import Trainer
from paddlenlp.utils.log import logger
from safetensors.numpy import load_file

import loraga
from loraga import generate
from tests.support import api_script, families, ours, quantized, stock, tiny
from tests.support.commands import INIT, export, init_factors, launch, run, worst_error

ROWS = tiny.token_rows(5, seed=3)


def tensors(batch):
    return {key: paddle.to_tensor(value) for key, value in batch.items()}


def exported(folder, output):
    return load_file(export(folder, "peft", output) / "adapter_model.safetensors")


def test_padded_batches_give_stock_paddlenlps_loss_and_logits(llama):
    model, dense = loraga.load_model(llama), stock.load(llama)
    expected = float(stock.loss(dense, ROWS))
    right, left = stock.collate(ROWS), stock.collate(ROWS, left=True)
    unmasked = {key: right[key] for key in ("input_ids", "labels")}
    positions = {"position_ids": right["attention_mask"] * np.arange(right["labels"].shape[1]), "return_dict": False}
    assert float(model(**unmasked, **positions)[0]) == pytest.approx(expected, rel=1e-5)
    for batch in (right, left, unmasked):
        model.train()
        assert float(model(**tensors(batch))[0]) == pytest.approx(expected, rel=1e-5)
        model.eval()
        loss, found = model(**tensors(batch))
        assert float(loss) == pytest.approx(expected, rel=1e-5)
        is_real = batch.get("attention_mask", right["attention_mask"])
        np.testing.assert_allclose(found.numpy()[is_real], stock.logits(dense, ROWS), atol=1e-4)
    np.testing.assert_allclose(stock.logits(model, ROWS), stock.logits(dense, ROWS), atol=1e-4)

    changes = {
        "must be .rows, tokens": {"attention_mask": np.ones((5, 1, 3, 3))},
        "hides has a label": {"labels": right["input_ids"]},
        "outside the model's 264 tokens": {"input_ids": right["input_ids"] + 100},
        "position_ids must count": {"position_ids": np.zeros_like(right["labels"])},
    }
    for message, change in changes.items():
        with pytest.raises(loraga.InputError, match=message):
            model(**tensors(right | change))


def test_without_an_init_it_trains_and_saves_as_standard_lora(llama, tmp_path):
    model = loraga.load_model(llama, lora_rank=4, lora_dropout=0.1, target_modules=["q_proj", "down_proj"])
    args = stock.arguments(tmp_path, max_steps=3, learning_rate=1e-2)
    trainer = Trainer(model=model, args=args, train_dataset=ROWS, data_collator=stock.collate)
    trainer.train()
    trainer.save_model(str(tmp_path / "adapter"))
    model.eval()
    trained, untrained = stock.logits(model, ROWS), stock.logits(stock.load(llama), ROWS)
    assert np.abs(trained - untrained).max() > 1e-2
    loaded = LoRAModel.from_pretrained(stock.load(llama), str(tmp_path / "adapter"))
    loaded.eval()
    np.testing.assert_allclose(stock.logits(loaded, ROWS), trained, atol=1e-4)
    merged = export(tmp_path / "adapter", "merged", tmp_path / "merged")  # It finds its base by itself.
    np.testing.assert_allclose(stock.logits(stock.load(merged), ROWS), trained, atol=1e-4)
    model.disable_lora()
    np.testing.assert_allclose(stock.logits(model, ROWS), untrained, atol=1e-4)
    model.enable_lora()
    assert np.array_equal(stock.logits(model, ROWS), trained)


@pytest.mark.parametrize(("method", "algorithm"), [("lora_ga", quantized.NF4), ("whitened", None)])
def test_the_init_is_that_of_the_command(settings, llama, data, tmp_path, method, algorithm):
    keys = {"lora_rank": 4} | ({"weight_quantize_algo": algorithm} if algorithm else {})
    expected = run(INIT, settings | keys, lora_init=method, do_eval=False)
    model, config = loraga.load_model(llama, **keys), loraga.LoRAGAConfig(method=method, init_samples=13)
    before = stock.logits(model, ROWS)
    parts = loraga.load_data(tiny.read_jsonl(data / "train.jsonl"), model)
    init = loraga.LoRAGATrainer(model=model, args=stock.arguments(tmp_path), loraga_config=config, **parts).initialize()
    assert worst_error(dict(init.factors), init_factors(expected)) < 1e-3
    np.testing.assert_allclose(stock.logits(model, ROWS), before, atol=1e-4)
    loraga.apply_init(loraga.load_model(llama, **keys), expected / "init")


def test_the_smaller_init_of_a_short_command_serves_a_script(settings, llama, tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in np.random.default_rng(0).integers(3, 50, (70, 60)).tolist()]
    del settings["loraga_init_samples"]
    output = run(INIT, settings, dataset_name_or_path=tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    model = loraga.load_model(llama, lora_rank=4)
    init = loraga.LoRAGATrainer(model=model, args=stock.arguments(output), **loraga.load_data(rows, model)).initialize()
    assert len(init.manifest["sample"]["rows"]) == 16


def test_the_inits_keys_reach_the_trainer_and_a_save_keeps_the_template(llama, tmp_path, capsys):
    model = loraga.load_model(llama, lora_init="lora_one", loraga_init_samples=3, prompt_template="Q: {src}")
    common = {"args": stock.arguments(tmp_path), "train_dataset": ROWS, "data_collator": stock.collate}
    model(**stock.collate(ROWS))
    assert "still has the standard start" in capsys.readouterr().err
    with pytest.raises(loraga.InputError, match="different values for method"):
        loraga.LoRAGATrainer(model=model, **common, loraga_config=loraga.LoRAGAConfig(init_samples=3))
    init = loraga.LoRAGATrainer(model=model, **common).initialize()
    assert init.manifest["settings"]["lora_init"] == "lora_one" and len(init.manifest["sample"]["rows"]) == 3
    loraga.save_adapter(model, init, tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter" / "loraga.json").read_text())["prompting"]["prompt_template"] == "Q: {src}"


def test_a_criterion_decides_the_init(llama, tmp_path):
    def criterion(outputs, labels):
        return -paddle.nn.functional.cross_entropy(outputs[0], labels, reduction="sum") / float((labels >= 0).sum())

    losses = []
    for name, options in {"plain": {}, "own": {"criterion": criterion}}.items():
        common = {"args": stock.arguments(tmp_path / name), "train_dataset": ROWS, "data_collator": stock.collate}
        init = loraga.LoRAGATrainer(model=loraga.load_model(llama), **common, **options).initialize()
        losses.append(json.loads((init.path / "manifest.json").read_text())["loss"])
    expected = float(stock.loss(stock.load(llama), ROWS))
    assert losses == pytest.approx([expected, -expected], rel=1e-5)


def test_it_learns_answers_under_its_own_template_and_the_save_keeps_that(llama, tmp_path, capsys):
    model = loraga.load_model(llama, prompt_template="Q: {src}\nA:")
    parts = loraga.load_data([{"question": "sky", "answer": "blue"}, {"question": "grass", "answer": "green"}], model)
    args = stock.arguments(tmp_path, max_steps=40, learning_rate=5e-3)
    trainer = Trainer(model=model, args=args, **parts)
    trainer.train()
    trainer.save_model()
    assert loraga.ask(model, "sky") == "blue" and model.training
    assert loraga.ask(model, ["sky", {"messages": [{"role": "user", "content": "grass"}]}]) == ["blue", "green"]
    assert loraga.ask(model, {"thing": "grass", "colour": "green"}, src_field="thing") == "green"
    with loraga.adapter_disabled(model):
        assert loraga.ask(model, "sky", max_new_tokens=5) != "blue"
    capsys.readouterr()
    assert generate.main(["--adapter", str(tmp_path), "--prompt", "grass"]) == 0
    assert capsys.readouterr().out.strip() == "green"


def test_only_paddlenlps_own_chatter_is_dropped(llama, tmp_path, monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logger.logger, "handlers", [handler])
    monkeypatch.setattr(logging.root.manager, "disable", logging.NOTSET)  # A command in this process has raised it.
    logger.logger.setLevel(logging.DEBUG)
    args = stock.arguments(tmp_path, max_steps=1, logging_steps=1)
    lines.clear()
    Trainer(model=loraga.load_model(llama), args=args, train_dataset=ROWS, data_collator=stock.collate).train()
    logger.info("mine")
    assert [line.split(":")[0] for line in lines] == ["loss", "train_runtime", "mine"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_rnk": 4}, "unknown key lora_rnk.*lora_rank"),
        ({"lora_rank": 0}, "lora_rank is 0"),
        ({"learning_rate": 1e-3}, "takes no learning_rate.*TrainingArguments"),
        ({"max_length": 64}, "Give it to load_data"),
        ({"tensor_parallel_degree": 2}, "fleet runs with 1"),
        ({"target_modules": "nothing"}, "matches nothing"),
    ],
)
def test_a_key_that_would_not_take_effect_is_refused(llama, keys, message):
    with pytest.raises(loraga.InputError, match=message):
        loraga.load_model(llama, **keys)


FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
PP, TP = {"pipeline_parallel_degree": 2}, {"tensor_parallel_degree": 2}
ONE_MICRO_BATCH = {"gradient_accumulation_steps": 1}  # Two replicas then take the rows of one process's step.
UNIFIED = {"keys": FUSED, "unified_checkpoint": True}
DELTA_NET = {"family": "qwen3.5", "keys": {"fuse_attention_ffn": True}}  # Its in_proj_qkv is split part by part.


@pytest.mark.parametrize(
    ("family", "processes", "layout", "cases"),
    [
        pytest.param("qwen3", 4, PP | TP, [{}, UNIFIED | {"family": "qwen3-moe"}], id="pp2 tp2"),
        pytest.param(
            "llama-one-kv-head",
            2,
            TP,
            [{"keys": FUSED}, DELTA_NET, {"family": "gpt-oss"}],
            id="tp2",
            marks=pytest.mark.wide,
        ),
        pytest.param("qwen3-moe", 4, PP | ONE_MICRO_BATCH, [{}], id="pp2 dp2", marks=pytest.mark.wide),
        pytest.param("qwen3-moe", 2, ONE_MICRO_BATCH, [{}], id="dp2", marks=pytest.mark.wide),
    ],
)
def test_real_ranks_give_the_results_of_one_process(data, tmp_path, family, processes, layout, cases):
    cases = {f"case-{number}": {"keys": {}} | case for number, case in enumerate(cases)}
    for name, case in cases.items():
        case["base"] = str(families.write(tmp_path / f"{name}-base", case.pop("family", family)))
    common = {"data": str(data / "train.jsonl")}
    jobs = [common | case | {"output": str(tmp_path / name), "layout": layout} for name, case in cases.items()]
    code, log = launch(processes, Path(api_script.__file__), json.dumps(jobs), logs=tmp_path / "logs")
    assert code == 0, log[-6000:]
    assert "too early: make the TrainingArguments before load_model()" in log

    for name, case in cases.items():
        one, many = tmp_path / f"{name}-alone", tmp_path / name
        model = api_script.main(**common, **case, output=one, layout={})
        assert worst_error(init_factors(many), init_factors(one)) < 1e-3
        adapter = exported(one / "adapter", one / "a")
        of_ranks = exported(many / "adapter", many / "a")
        assert worst_error(of_ranks, adapter) < 1e-3
        for output, whole_run in ((one, adapter), (many, of_ranks)):
            assert worst_error(exported(output / "resumed", output / "r"), whole_run) < 1e-5

        expected = json.loads((one / "found-0.json").read_text())
        for process_rank in range(processes):
            found = json.loads((many / f"found-{process_rank}.json").read_text())
            assert found["answers"] == expected["answers"]
            # A Trainer averages the means of the replicas' batches and, before training, those of a pipeline's too.
            tolerance = 0.02 if ONE_MICRO_BATCH.items() <= layout.items() else 1e-4
            assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=tolerance)
            assert found["without_training"] == pytest.approx(expected["eval_loss"], rel=0.02)

        trained = stock.logits(model, ROWS)
        assert np.abs(trained - ours.logits(ours.load(Path(case["base"])), ROWS)).max() > 1e-2
        merged = export(many / "adapter", "merged", many / "merged")
        np.testing.assert_allclose(ours.logits(ours.load(merged), ROWS), trained, atol=1e-3)
