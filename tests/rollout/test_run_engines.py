"""Which of a run's weights its engine shares, and that it gives the policy's outputs either way."""

import numpy as np
import pytest

from loraga.job.run import local_engine, refit
from loraga.parallel.placement import base_tensors
from tests.support import ours, tiny
from tests.support.commands import GRPO, INIT, metrics, run
from trainer.loop import AdapterTrainer

ROW = tiny.token_rows(1, seed=3)


@pytest.mark.parametrize(
    ("stored", "keys", "is_offset"),
    [
        (None, {"loraga_keep_base": False}, True),
        (None, {"loraga_keep_base": True}, False),
        ("lora_ga", {"loraga_keep_base": False, "lora_init": "standard"}, True),
        ("lora_one", {"loraga_keep_base": False}, False),
    ],
)
def test_an_engine_shares_every_weight_that_is_not_offset(settings, tmp_path, monkeypatch, stored, keys, is_offset):
    """One engine is made before the init, for the rollouts, and another after training."""
    settings |= {"target_modules": ["v_proj"], "loraga_init_samples": 8}
    if stored:
        settings["loraga_init_path"] = run(INIT, settings, lora_init=stored, output_dir=tmp_path / "stored") / "init"
    runs, fit = [], AdapterTrainer.fit
    monkeypatch.setattr(AdapterTrainer, "fit", lambda self: (runs.append(self.run), fit(self)))
    output = run(GRPO, settings | tiny.ROLLOUTS | keys, max_steps=2, learning_rate=1e-2)
    assert max(metrics(output, "gen_kl_error").values()) < 1e-8

    engine = local_engine(runs[0])
    refit(runs[0], engine)
    np.testing.assert_allclose(ours.logits(engine.model, ROW), ours.logits(runs[0].decoder, ROW), atol=1e-4)
    addresses = {tensor.data_ptr() for _, tensor in base_tensors(runs[0].model)}
    own = [place.name for place, tensor in base_tensors(engine.model) if tensor.data_ptr() not in addresses]
    assert own == [f"llama.layers.{index}.self_attn.v_proj.weight" for index in range(4) if is_offset]
