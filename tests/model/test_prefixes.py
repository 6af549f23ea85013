"""Rows that share a prefix, against each row alone, dense autograd and stock PaddleNLP."""

import numpy as np
import paddle
import pytest

import loraga
from loraga.adapter.stock_repairs import repair_stock_routing
from loraga.data.batches.packing import NO_ROW, deal, pack
from loraga.data.batches.prefixes import NO_SHARING, Sharing, token_paths
from loraga.data.batches.rows import IGNORE, Row
from loraga.model import builder
from loraga.model.decoder import WholeDecoder
from tests.support import families, ours, prefixed, stock, tiny
from tests.support.commands import (
    GRPO,
    INIT,
    SFT,
    assert_same_run,
    init_factors,
    manifest,
    metrics,
    run,
    worst_error,
)

ROWS = prefixed.awkward_rows(14)
TOKENS = sum(len(row["input_ids"]) - 1 for row in ROWS)


@pytest.fixture
def settings(settings, tmp_path):
    """The sample, each step and each evaluation take all the rows."""
    (folder := tmp_path / "data").mkdir()
    for name in ("train", "dev"):
        tiny.write_jsonl(folder / f"{name}.jsonl", ROWS)
    sizes = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "loraga_init_samples": 64}
    return settings | sizes | {"dataset_name_or_path": folder, "max_steps": 2, "adam_epsilon": 1e-5}


@pytest.fixture
def passes(monkeypatch):
    """A list that gets the number of tokens in each forward pass."""
    sizes, forward = [], WholeDecoder.run
    monkeypatch.setattr(WholeDecoder, "run", lambda self, ids, rows: sizes.append(len(ids)) or forward(self, ids, rows))
    return sizes


def random_rows(rng, count):
    """There are only three tokens, so the rows overlap in every way."""
    rows = []
    for size in rng.integers(1, 9, count):
        labels = np.where(rng.random(size) < 0.2, rng.integers(1000, size=size), IGNORE)
        rows.append(Row(rng.choice([0, 1, 256], size), np.append(labels[:-1], rng.integers(1000))))
    return rows


@pytest.mark.parametrize("sharing", [NO_SHARING, Sharing(), Sharing(longest=5, rotary_changes=frozenset({3}))])
def test_packing_keeps_each_label_behind_its_own_tokens(sharing):
    rng = np.random.default_rng(0)
    for count in range(1, 60):
        rows, found = random_rows(rng, count), []
        groups = deal(rows, count % 4 + 1, sharing)
        assert len(groups) == count % 4 + 1
        for group, batch in zip(groups, pack(groups, sharing, same_length=True, multiple=4), strict=True):
            places = np.flatnonzero(batch["labels"] != IGNORE)
            assert np.array_equal(places, np.flatnonzero(batch["label_rows"] != NO_ROW))
            counts = np.bincount(batch["label_rows"][places])
            assert sorted(counts) == sorted(row.label_count for row in group)
            for place, path in zip(places, token_paths(np.maximum(batch["position_ids"], 0), places), strict=True):
                assert batch["position_ids"][path].tolist() == list(range(len(path)))
                found.append((batch["input_ids"][path].tolist(), batch["labels"][place]))
        expected = [
            (row.input_ids[: place + 1].tolist(), label)
            for row in rows
            for place, label in enumerate(row.labels)
            if label != IGNORE
        ]
        assert sorted(found) == sorted(expected)


def test_dealing_keeps_a_prompts_rows_together():
    rows = ours.as_rows([prefixed.row([prompt] * 30, [answer] * 5) for answer in range(4) for prompt in range(6)])
    groups = deal(rows, 3, Sharing())
    assert [Sharing().size(group) for group in groups] == [2 * (29 + 4 * 5)] * 3


@pytest.mark.parametrize(("model_type", "stem"), [("llama", 14), ("llama", 340), ("qwen2_moe", 14)])
def test_the_loss_and_gradients_are_stock_paddlenlps(tmp_path, model_type, stem):
    """Attention cuts the longer prompt into tiles."""
    folder = tiny.write_model(tmp_path, model_type, num_hidden_layers=2, max_position_embeddings=512)
    rows, dense = prefixed.awkward_rows(stem), stock.load(folder)
    repair_stock_routing(dense)
    found = prefixed.shared_pass(ours.load(folder), rows)
    assert found.tokens < 0.6 * sum(len(row["input_ids"]) - 1 for row in rows)
    assert found.loss == pytest.approx(float(stock.loss(dense, rows)), rel=1e-5)
    assert worst_error(found.gradients, stock.dense_gradients(dense, rows)) < 1e-4  # float32 sums in another order


@pytest.mark.parametrize(
    "name", ["mistral", "gemma2", "gemma3", "phi4-mini", "gpt-oss", "ernie-moe", "gemma4-text", "deepseek", "qwen3.5"]
)
def test_the_loss_and_gradients_are_those_of_each_row_alone(tmp_path, name):
    """These have windows, caps, sinks, experts, and a rotation that changes for rows of more than 20 tokens."""
    folder, rows = families.write(tmp_path, name), prefixed.awkward_rows(17)
    assert {20, 21} <= {len(row["input_ids"]) - 1 for row in rows}
    found = prefixed.shared_pass(ours.load(folder), rows)
    assert found.tokens < 0.6 * sum(len(row["input_ids"]) - 1 for row in rows)
    prefixed.assert_as_if_alone(found, ours.load(folder), rows)


def test_the_last_layer_goes_on_with_the_labelled_tokens_alone(llama):
    decoder, seen = ours.load(llama), {}
    for name, layer in decoder.named_sublayers():
        if name.endswith("_proj"):
            layer.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: len(inputs[0])}))
    tokens, labels = prefixed.shared_pass(decoder, ROWS).tokens, sum(row.label_count for row in ours.as_rows(ROWS))
    last = [f"llama.layers.3.{part}_proj" for part in ("self_attn.o", "mlp.gate", "mlp.up", "mlp.down")]
    assert labels < tokens and seen == dict.fromkeys(seen, tokens) | dict.fromkeys(last, labels)


def test_the_init_and_training_follow_stock_paddlenlp_on_fewer_tokens(settings, llama, passes):
    output = run(INIT, settings)
    assert sum(passes) < 0.7 * TOKENS
    factors, modules = init_factors(output), manifest(output)["modules"]
    for name, gradient in stock.dense_gradients(stock.load(llama), ROWS).items():
        values = np.linalg.svd(gradient, compute_uv=False)[:8]
        np.testing.assert_allclose(modules[name]["singular_values"][:8], values, rtol=1e-3)
        a, b = (np.linalg.qr(x)[0] for x in (factors[f"{name}.lora_A"], factors[f"{name}.lora_B"].T))
        assert np.sum((a.T @ gradient) ** 2) + np.sum((gradient @ b) ** 2) == pytest.approx(values @ values, rel=5e-3)
        assert modules[name]["tokens"] == TOKENS

    passes.clear()
    run(SFT, settings, max_grad_norm=0, lr_scheduler_type="constant")
    assert sum(passes) < 0.7 * TOKENS * (3 + len(metrics(output, "eval_loss")))  # two steps and a last check
    model = stock.with_lora(stock.load(llama))
    loraga.apply_init(model, output)
    trained = [p for p in model.parameters() if not p.stop_gradient]
    adam = paddle.optimizer.AdamW(1e-3, epsilon=1e-5, parameters=trained, weight_decay=0.0)
    for step in (1, 2):
        loss = stock.loss(model, ROWS)
        loss.backward()
        expected = [float(loss), float(sum((p.grad**2).sum() for p in trained)) ** 0.5]
        assert [metrics(output, key)[step] for key in ("loss", "grad_norm")] == pytest.approx(expected, rel=1e-4)
        adam.step()
        adam.clear_grad()
    assert metrics(output, "eval_loss")[2] == pytest.approx(float(stock.loss(model, ROWS)), rel=1e-5)


def test_exact_match_tells_apart_the_rows_behind_one_prompt(settings, llama, tmp_path):
    dense, prompts = stock.load(llama), [[5, 6, 7, 8, last] for last in range(10, 14)]
    likeliest = [int(stock.logits(dense, [{"input_ids": prompt}])[-1].argmax()) for prompt in prompts]
    answers = [*likeliest[:3], (likeliest[3] + 1) % tiny.VOCAB]
    rows = [prefixed.row(prompt, [answer]) for prompt, answer in zip(prompts, answers, strict=True)]
    tiny.write_jsonl(settings["dataset_name_or_path"] / "dev.jsonl", rows)
    assert metrics(run(SFT, settings, lora_init="standard", max_steps=1), "eval_exact_match")[0] == 0.75


def test_nothing_is_shared_in_training_with_dropout(settings, passes):
    output = run(SFT, settings, lora_init="standard", lora_dropout=0.1)
    assert sum(passes) == TOKENS * (3 + len(metrics(output, "eval_loss")))  # two steps and a last check


def test_nothing_is_shared_while_the_curvature_is_measured(settings, passes, tmp_path):
    """It is not linear in a token's gradient, so a shared token would change it."""
    run(INIT, settings, lora_init="whitened", learning_rate=1e-3)
    assert sum(passes) == TOKENS
    passes.clear()
    run(SFT, settings, lora_init="standard", optim="whitened", output_dir=tmp_path / "step")
    assert passes[0] == TOKENS > sum(passes[-2:])


def test_each_expert_counts_the_tokens_of_every_row(settings, tmp_path):
    output = run(INIT, settings, model_name_or_path=tiny.write_model(tmp_path / "moe", "mixtral"))
    counts = [module["tokens"] for name, module in manifest(output)["modules"].items() if name.endswith(".w3")]
    assert sum(counts) == 2 * 2 * TOKENS  # Each token goes to two experts in each of two layers.


def test_grpo_gives_the_unshared_run_on_fewer_tokens(settings, passes, tmp_path, monkeypatch):
    settings |= tiny.ROLLOUTS | {"learning_rate": 1e-4, "per_device_train_batch_size": 4, "loraga_init_samples": 16}
    output, shared = run(GRPO, settings), sum(passes)
    passes.clear()
    monkeypatch.setattr(builder, "exact_sharing", lambda *_: NO_SHARING)
    assert_same_run(output, run(GRPO, settings, output_dir=tmp_path / "unshared"))
    assert shared < 0.75 * sum(passes)
