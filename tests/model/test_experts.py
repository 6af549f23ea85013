"""Mixtures of experts in one process. tests/peers compares them with Transformers."""

import json
import re

import numpy as np
import pytest
from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import Trainer
from safetensors.numpy import load_file, save_file

import loraga
from loraga.adapter.stock_repairs import repair_stock_routing
from tests.support import ours, stock, tiny
from tests.support.commands import INIT, SFT, adapter_factors, export, init_factors, manifest, run, status, worst_error

SHORT = {"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}  # three tokens are read


@pytest.fixture(params=["qwen2_moe", "mixtral"])
def moe(request, tmp_path, settings):
    settings["model_name_or_path"] = tiny.write_model(tmp_path / "model", request.param)
    return settings["model_name_or_path"]


@pytest.fixture
def few_tokens(settings, tmp_path):
    """Six (token, choice) pairs for 16 experts."""
    model = tiny.write_model(tmp_path / "model", "qwen2_moe", num_experts=16)
    return settings | {"model_name_or_path": model, "dataset_name_or_path": tiny.write_jsonl(tmp_path / "r", [SHORT])}


def tokens_by_expert(output):
    modules = manifest(output)["modules"]
    return {name: m["tokens"] for name, m in modules.items() if re.search(r"experts\.\d+\.(up_proj|w3)", name)}


def test_all_linear_takes_the_experts_and_leaves_the_routers(moe, settings):
    output = run(INIT, settings)
    modules = manifest(output)["modules"]
    assert len(modules) == 2 * (4 + 3 * (7 if "qwen2" in next(iter(modules)) else 4))
    assert not [name for name in modules if name.endswith("gate")]
    assert sum(tokens_by_expert(output).values()) == 2 * 2 * manifest(output)["sample"]["tokens"]


@pytest.mark.parametrize("estimator", ["exact", "sketch"])
@pytest.mark.parametrize("method", ["lora_ga", "lora_one"])
@pytest.mark.wide
def test_experts_short_of_tokens_are_completed_reported_and_trained(few_tokens, data, capsys, estimator, method):
    output = run(INIT, few_tokens, loraga_estimator=estimator, lora_init=method)
    tokens, factors, needed = tokens_by_expert(output), init_factors(output), 8 if method == "lora_ga" else 4
    assert sum(tokens.values()) == 12 and max(tokens.values()) > 0 == min(tokens.values())
    for name, count in tokens.items():
        assert manifest(output)["modules"][name]["completed_directions"] == needed - count
        a, b = factors[f"{name}.lora_A"], factors[f"{name}.lora_B"]
        for gram in (a.T @ a, b @ b.T) if method == "lora_ga" else ():
            np.testing.assert_allclose(gram, 40**0.5 / 64 * np.eye(4), atol=1e-6)
    assert re.search(r"experts +32 saw 0 to \d tokens each.*\n +seeded directions complete 32", capsys.readouterr().out)
    cells = re.findall(r'class="completed"[^>]*>(\d+)\*<', (output / "init" / "report.html").read_text())
    assert list(map(int, cells)) == list(tokens.values())

    keys = {"dataset_name_or_path": data, "loraga_init_path": output / "init", "output_dir": output / "trained"}
    trained = adapter_factors(run(SFT, few_tokens | keys, lora_init=method) / "adapter")
    assert all(np.abs(trained[f"{name}.lora_B"][:4] - factors[f"{name}.lora_B"]).max() > 1e-4 for name in tokens)


def test_a_shared_expert_without_a_gradient_is_an_error(few_tokens, capsys):
    file = few_tokens["model_name_or_path"] / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.shared_expert.down_proj.weight"] *= 0
    save_file(tensors, file)
    assert status(INIT, few_tokens) == 2
    assert "the gradient of qwen2_moe.layers.1.mlp.shared_expert.gate_proj" in capsys.readouterr().err


def test_a_script_gets_the_commands_init_and_trains_with_a_stock_trainer(moe, settings, data, tmp_path):
    rows = tiny.read_jsonl(data / "train.jsonl")
    model = stock.with_lora(stock.load(moe), target_modules=[r".*(_proj|\.w\d)"])
    parts = {"model": model, "train_dataset": rows, "data_collator": stock.collate}
    arguments = stock.arguments(tmp_path / "script", max_steps=2, learning_rate=1e-2)
    init = loraga.LoRAGATrainer(args=arguments, **parts).initialize()
    output = run(INIT, settings, loraga_init_samples=64)
    assert worst_error(init_factors(tmp_path / "script"), init_factors(output)) < 1e-3
    first_layer = [
        name for name in tokens_by_expert(output) if ".layers.0." in name
    ]  # where every token has a gradient
    assert all(tokens_by_expert(tmp_path / "script")[name] == tokens_by_expert(output)[name] for name in first_layer)

    Trainer(args=arguments, **parts).train()
    loraga.save_adapter(model, init, tmp_path / "adapter")
    model.eval()
    merged = export(tmp_path / "adapter", "merged", tmp_path / "merged", "--base", moe)
    np.testing.assert_allclose(ours.logits(ours.load(merged), rows[:2]), stock.logits(model, rows[:2]), atol=1e-4)
    loaded = LoRAModel.from_pretrained(stock.load(moe), str(tmp_path / "adapter"))
    repair_stock_routing(loaded)
    np.testing.assert_allclose(stock.logits(loaded, rows[:2]), stock.logits(model, rows[:2]), atol=1e-4)


def test_stock_paddlenlp_loads_the_exports_for_it(moe, settings, data, tmp_path):
    adapter, rows = run(SFT, settings) / "adapter", tiny.read_jsonl(data / "dev.jsonl")
    expected = ours.logits(ours.load(export(adapter, "merged", tmp_path / "merged")), rows)
    plain, offset = (str(export(adapter, kind, tmp_path / kind)) for kind in ("paddlenlp", "offset-base"))
    for base, folder in ((stock.load(moe), plain), (type(stock.load(moe)).from_pretrained(offset), offset)):
        model = LoRAModel.from_pretrained(base, folder)
        repair_stock_routing(model)
        np.testing.assert_allclose(stock.logits(model, rows), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "keys", "cause"),
    [
        ({"router_jitter_noise": 0.1}, {}, "router_jitter_noise = 0.1 is not supported"),
        ({"mlp_only_layers": [0]}, {}, "missing tensors: model.layers.0.mlp.down_proj"),
        ({"num_experts_per_tok": 7}, {}, "num_experts_per_tok = 7"),
        ({"moe_intermediate_size": None}, {}, "moe_intermediate_size must be"),
        ({}, {"use_expert_parallel": True, "data_parallel_degree": 4}, "must divide the model's 6 experts"),
        ({}, {"use_expert_parallel": True, "sharding_parallel_degree": 2}, "can't be combined with sharding"),
        ({"moe_intermediate_size": 41}, {"tensor_parallel_degree": 2}, "moe_intermediate_size 41"),
        ({}, {"target_modules": "mlp.gate"}, "matches nothing"),
        ({"model_type": "qwen2"}, {"use_expert_parallel": True}, "needs a mixture of experts"),
    ],
)
def test_what_is_refused(settings, tmp_path, capsys, config, keys, cause):
    path = tiny.write_model(tmp_path / "model", "qwen2_moe") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    assert status(INIT, settings | keys, model_name_or_path=path.parent) == 2 and cause in capsys.readouterr().err
