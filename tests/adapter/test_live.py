"""The two base modes, the merged-weight stream and the reference context, on a stock model."""

import json

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAModel
from safetensors.numpy import load_file

import loraga
from tests.support import stock, tiny
from tests.support.commands import INIT, SFT, adapter_factors, assert_same_run, run, worst_error

ROWS = tiny.token_rows(3, seed=8)


def start(settings, base, keep_base="auto", **lora):
    model = stock.with_lora(stock.load(base), **lora)
    keys = {"model_name_or_path": base, "rslora": lora.get("rslora", True)}
    return model, loraga.apply_init(model, run(INIT, settings, **keys), keep_base=keep_base)


def train(model, steps):
    adam = paddle.optimizer.AdamW(1e-2, parameters=[p for p in model.parameters() if not p.stop_gradient])
    for _ in range(steps):
        stock.loss(model, ROWS).backward()
        adam.step()
        adam.clear_grad()


def base_weights(model):
    return {name: weight.tobytes() for name, weight in stock.weights(model).items() if "lora_" not in name}


def test_both_modes_train_alike(settings, tmp_path):
    kept = run(SFT, settings, loraga_keep_base=True, output_dir=tmp_path / "kept")
    assert_same_run(kept, run(SFT, settings, loraga_keep_base=False), 1e-4)


def test_a_kept_base_is_never_written_and_step_0_is_exact_under_dropout(settings, llama):
    model, _ = start(settings, llama, lora_dropout=0.5)
    model.train()
    assert np.array_equal(stock.logits(model, ROWS), stock.logits(stock.load(llama), ROWS))
    train(model, 2)
    assert base_weights(model.model) == base_weights(stock.load(llama))
    assert not np.array_equal(stock.logits(model, ROWS), stock.logits(model, ROWS))  # dropout is on


@pytest.mark.parametrize("keep_base", [False, True])
def test_switching_the_adapter_off_gives_the_original_model(settings, llama, keep_base):
    model, _ = start(settings, llama, keep_base)
    train(model, 5)
    trained, original = stock.logits(model, ROWS), stock.logits(stock.load(llama), ROWS)
    assert np.abs(trained - original).max() > 0.1
    with pytest.raises(ZeroDivisionError), loraga.adapter_disabled(model):
        np.testing.assert_allclose(stock.logits(model, ROWS), original, atol=0 if keep_base else 1e-5)
        raise ZeroDivisionError
    assert np.array_equal(stock.logits(model, ROWS), trained)

    model.disable_lora()  # PaddleNLP's own switches work too
    np.testing.assert_allclose(stock.logits(model, ROWS), original, atol=1e-5)
    model.enable_lora()
    for switch in (model.merge, model.unmerge):
        switch()
        np.testing.assert_allclose(stock.logits(model, ROWS), trained, atol=1e-5)


@pytest.mark.parametrize("keep_base", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_the_stream_refits_a_model_of_zeros_with_the_policy_of_its_time(settings, tmp_path, keep_base, tied):
    base = tiny.write_model(tmp_path / "base", "qwen2", tie_word_embeddings=tied)
    model, _ = start(settings, base, keep_base)
    train(model, 2)
    policy, collected = stock.logits(model, ROWS), dict(loraga.merged_weights(model))
    train(model, 1)
    assert not {t.data_ptr() for t in collected.values()} & {p.data_ptr() for p in model.parameters()}

    engine = stock.load(base)
    assert set(collected) == set(engine.state_dict()) and "lm_head.weight" in collected
    for parameter in engine.parameters():
        parameter.set_value(paddle.zeros_like(parameter))
    engine.set_state_dict(collected)
    np.testing.assert_allclose(stock.logits(engine, ROWS), policy, atol=1e-5)
    assert np.abs(stock.logits(model, ROWS) - policy).max() > 1e-2


@pytest.mark.parametrize("keep_base", [False, True])
@pytest.mark.wide
def test_a_thousand_merges_and_a_consumer_that_raises_leave_the_base_alone(settings, tmp_path, keep_base):
    model, _ = start(settings, tiny.write_model(tmp_path / "base", num_hidden_layers=1), keep_base)
    train(model, 1)
    before = base_weights(model.model)
    for _ in range(1000):
        for _, tensor in loraga.merged_weights(model):
            tensor.zero_()
    with pytest.raises(ZeroDivisionError):
        for name, _ in loraga.merged_weights(model):
            assert paddle.is_grad_enabled()
            if "mlp" in name:
                raise ZeroDivisionError
    assert base_weights(model.model) == before


@pytest.mark.parametrize("stored_in_bf16", [False, True])
def test_a_bf16_stream_is_the_original_checkpoint_at_step_0(settings, tmp_path, stored_in_bf16):
    base = tiny.write_model(tmp_path / "base", dtype=ml_dtypes.bfloat16)
    model = stock.with_lora(stock.load(base))
    if stored_in_bf16:  # then `auto` keeps the base
        model.to(dtype="bfloat16")
    loraga.apply_init(model, run(INIT, settings, model_name_or_path=base), keep_base="auto" if stored_in_bf16 else True)
    streamed = {
        name: t.numpy().tobytes() for name, t in loraga.merged_weights(model, naming="huggingface", dtype="bfloat16")
    }
    assert streamed == {name: tensor.tobytes() for name, tensor in load_file(base / "model.safetensors").items()}


@pytest.mark.parametrize("rslora", [False, True])
def test_saving_twice_agrees_and_leaves_the_live_model_alone(settings, llama, tmp_path, rslora):
    model, init = start(settings, llama, rslora=rslora)
    train(model, 2)
    config, logits = json.dumps(model.lora_config.to_dict()), stock.logits(model, ROWS)
    for name in "ab":
        loraga.save_adapter(model, init, tmp_path / name)
    assert worst_error(adapter_factors(tmp_path / "a"), adapter_factors(tmp_path / "b")) == 0
    assert json.dumps(model.lora_config.to_dict()) == config and np.array_equal(stock.logits(model, ROWS), logits)

    train(model, 1)
    with pytest.raises(loraga.InputError, match="overwrite=True"):
        loraga.save_adapter(model, init, tmp_path / "a")
    with pytest.raises(loraga.InputError, match="not an adapter"):
        loraga.save_adapter(model, init, tmp_path, overwrite=True)
    loraga.save_adapter(model, init, tmp_path / "a", overwrite=True)
    loaded = LoRAModel.from_pretrained(stock.load(llama), str(tmp_path / "a"))
    np.testing.assert_allclose(stock.logits(loaded, ROWS), stock.logits(model, ROWS), atol=1e-5)


def test_applying_an_init_on_an_accelerator_keeps_the_base(settings, llama, monkeypatch):
    output, model = run(INIT, settings), stock.with_lora(stock.load(llama))
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    loraga.apply_init(model, output)
    assert base_weights(model.model) == base_weights(stock.load(llama))
