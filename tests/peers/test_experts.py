"""Mixtures of experts against Transformers: gradients, routing and exports."""

import numpy as np
import pytest

from tests.support import ours, tiny
from tests.support.commands import INIT, SFT, export, init_factors, manifest, on_ranks, run
from tests.support.rank_jobs import PROBE

pytestmark = pytest.mark.peers
FAMILIES = ["qwen2_moe", "mixtral"]
SOME = r"layers.0.self_attn.v_proj|experts.[13].(up_proj|w3)"


def energy(vectors, gradient):
    return np.sum((np.linalg.qr(vectors)[0].T @ gradient) ** 2)


@pytest.mark.parametrize("estimator", ["exact", "sketch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_factors_capture_transformers_gradients(transformers4, settings, data, tmp_path, family, estimator):
    model = tiny.write_model(tmp_path / "model", family)
    output = run(INIT, settings, model_name_or_path=model, loraga_init_samples=64, loraga_estimator=estimator)
    tokens = transformers4.call("gradients", model, tiny.read_jsonl(data / "train.jsonl"), tmp_path / "gradients.npz")
    gradients, factors = np.load(tmp_path / "gradients.npz"), init_factors(output)
    for name, module in manifest(output)["modules"].items():
        theirs = name.replace(family, "model", 1)
        gradient = gradients[theirs].T
        squares = np.linalg.svd(gradient, compute_uv=False) ** 2
        assert energy(factors[f"{name}.lora_A"], gradient) > 0.995 * squares[:4].sum(), name
        assert energy(factors[f"{name}.lora_B"].T, gradient.T) == pytest.approx(squares[4:8].sum(), rel=0.005), name
        assert module["tokens"] == tokens[theirs], name


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    folder, jobs = tmp_path_factory.mktemp("experts"), []
    for family in FAMILIES:
        model = tiny.write_model(folder / family / "base", family, shards=2)
        for name, targets in (("all", "all-linear"), ("some", SOME)):
            keys = {"data_parallel_degree": 2, "use_expert_parallel": True, "learning_rate": 1e-2, "max_steps": 2}
            jobs.append((SFT, tiny.settings(model, data, folder / family / name) | keys | {"target_modules": targets}))
    on_ranks(2, jobs, folder / "logs")
    return folder


@pytest.mark.parametrize("loader", ["transformers4", "transformers5"])
@pytest.mark.parametrize("targets", ["all", "some"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_exports_give_the_logits_of_expert_parallel_ranks(request, trained, tmp_path, family, targets, loader):
    peer, base, output = request.getfixturevalue(loader), trained / family / "base", trained / family / targets
    expected = np.load(output / "logits.npy")
    assert np.abs(ours.logits(ours.load(base), [PROBE]) - expected).max() > 1e-2
    merged, peft = (export(output / "adapter", kind, tmp_path / kind) for kind in ("merged", "peft"))
    np.testing.assert_allclose(peer.logits(merged, [PROBE]), expected, atol=1e-4)
    np.testing.assert_allclose(peer.logits(base, [PROBE], peft), expected, atol=1e-4)
