"""A Qwen3 from `load_model`, trained by an unmodified Trainer, against Transformers and PEFT."""

import numpy as np
import pytest
from paddlenlp.trainer import Trainer

import loraga
from loraga.base.checkpoint import Checkpoint
from tests.peers.test_families import create, energy
from tests.support import stock, tiny
from tests.support.commands import export

pytestmark = pytest.mark.peers


def test_the_init_has_transformers_gradient_and_the_save_exports_right(transformers5, tmp_path):
    base, rows = create(transformers5, tmp_path / "base", "qwen3"), tiny.token_rows(12, seed=1)
    model = loraga.load_model(base, lora_rank=4)
    args = stock.arguments(tmp_path / "out", max_steps=3, learning_rate=1e-3)
    common = {"model": model, "args": args, "train_dataset": rows, "data_collator": stock.collate}
    factors = loraga.LoRAGATrainer(**common).initialize().factors

    transformers5.call("save_gradients", base, rows, tmp_path / "gradients")
    gradients = Checkpoint(tmp_path / "gradients")
    assert len(model.targets) == 21
    for module in model.targets:
        gradient = gradients.read(f"{module}.weight").astype("float64")
        best = np.sum(np.linalg.svd(gradient, compute_uv=False)[:8] ** 2)
        captured = energy(factors[f"{module}.lora_A"], gradient) + energy(factors[f"{module}.lora_B"].T, gradient.T)
        assert captured / best == pytest.approx(1, abs=0.005), module

    trainer = Trainer(**common)
    trainer.train()
    trainer.save_model()
    trained = stock.logits(model, rows)
    assert np.abs(trained - transformers5.logits(base, rows)).max() > 1e-2
    merged, peft = (export(tmp_path / "out", kind, tmp_path / kind) for kind in ("merged", "peft"))
    np.testing.assert_allclose(transformers5.logits(merged, rows), trained, atol=1e-4)
    np.testing.assert_allclose(transformers5.logits(base, rows, peft), trained, atol=1e-4)
