"""The init command against dense autograd and an exact SVD."""

import numpy as np
import pytest

from tests.support import stock, tiny
from tests.support.commands import INIT, init_factors, manifest, run, worst_error

R = 4


@pytest.fixture(scope="module")
def rows(data):
    return tiny.read_jsonl(data / "train.jsonl")


@pytest.fixture(scope="module")
def gradients(llama, rows):
    return stock.dense_gradients(stock.load(llama), rows)


@pytest.fixture
def settings(settings):
    return settings | {"loraga_init_samples": 64}  # all 21 rows


def pairs(output, gradients):
    factors = init_factors(output)
    assert len(factors) == 2 * len(gradients) == 56
    return [(g, factors[f"{name}.lora_A"], factors[f"{name}.lora_B"]) for name, g in gradients.items()]


def captured(gradient, a, b):
    return np.sum((np.linalg.qr(a)[0].T @ gradient) ** 2), np.sum((gradient @ np.linalg.qr(b.T)[0]) ** 2)


@pytest.mark.parametrize(
    ("direction", "for_a", "for_b"),
    [
        ("ArB2r", [0, 1, 2, 3], [4, 5, 6, 7]),
        ("A2rBr", [4, 5, 6, 7], [0, 1, 2, 3]),
        ("ArBr", [1, 3, 5, 7], [0, 2, 4, 6]),
    ],
)
def test_each_factor_captures_what_the_exact_vectors_do(settings, gradients, direction, for_a, for_b):
    for gradient, a, b in pairs(run(INIT, settings, loraga_direction=direction), gradients):
        energies = np.linalg.svd(gradient, compute_uv=False) ** 2
        # From above too: taking stronger directions than the definition's would be wrong.
        np.testing.assert_allclose(captured(gradient, a, b), [energies[for_a].sum(), energies[for_b].sum()], rtol=5e-3)


@pytest.mark.parametrize("scale", ["stable", "unit", "gd"])
def test_scales(settings, gradients, scale):
    for gradient, a, b in pairs(run(INIT, settings, loraga_scale=scale), gradients):
        squared = {"stable": gradient.shape[1] ** 0.5 / 64, "unit": 1, "gd": (R**0.5 / (2 * R)) ** 2}[scale]
        for gram in (a.T @ a, b @ b.T):
            np.testing.assert_allclose(gram, squared * np.eye(R), atol=1e-5)


def test_lora_one_is_a_descent_step_along_the_best_rank_r_approximation(settings, gradients):
    for gradient, a, b in pairs(run(INIT, settings, lora_init="lora_one"), gradients):
        u, s, vt = np.linalg.svd(gradient)
        expected = -(u[:, :R] * s[:R]) @ vt[:R] / s[0] / 128
        assert np.linalg.norm(a @ b - expected) < 1e-2 * np.linalg.norm(expected)
        np.testing.assert_allclose(np.linalg.norm(a, axis=0), np.linalg.norm(b, axis=1), rtol=1e-4)


@pytest.mark.parametrize(("width", "share"), [(None, 0.999), (40, 0.9)])
def test_the_sketch_keeps_the_energy_of_both_factors(settings, gradients, width, share):
    """The default width spans these small layers. At 40, their flat spectra lose a little."""
    for gradient, a, b in pairs(run(INIT, settings, loraga_estimator="sketch", loraga_sketch_width=width), gradients):
        assert sum(captured(gradient, a, b)) > share * np.sum(np.linalg.svd(gradient, compute_uv=False)[: 2 * R] ** 2)


def test_the_manifest_describes_the_gradient(settings, gradients, llama, rows):
    found = manifest(run(INIT, settings))
    assert found["format_version"] == 1 and sorted(found["sample"]["rows"]) == list(range(21))
    assert found["loss"] == pytest.approx(float(stock.loss(stock.load(llama), rows)), rel=1e-5)
    for name, gradient in gradients.items():
        module = found["modules"][name]
        np.testing.assert_allclose(module["singular_values"][:8], np.linalg.svd(gradient)[1][:8], rtol=1e-3)
        assert module["squared_norm"] == pytest.approx(np.sum(gradient**2), rel=0.05)  # from 16 probes


def test_the_halves_agree_only_if_their_rows_do(settings, rows, tmp_path):
    same = tiny.write_jsonl(tmp_path / "same.jsonl", rows[:1] * 8)
    cosines = [
        [module["halves_cosine"] for module in manifest(run(INIT, settings, **keys))["modules"].values()]
        for keys in ({"dataset_name_or_path": same, "output_dir": tmp_path / "same"}, {})
    ]
    assert min(cosines[0]) > 0.999 and max(cosines[1]) < 0.6


def test_the_same_settings_give_the_same_bytes(settings, tmp_path):
    first, second = (run(INIT, settings, output_dir=tmp_path / name) / "init" / "init.safetensors" for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_batch_size_and_padded_rows_make_no_difference(settings, rows, tmp_path):
    padded = [{"input_ids": row["input_ids"] + [0] * 7, "labels": row["labels"] + [-100] * 7} for row in rows]
    keys = {
        "dataset_name_or_path": tiny.write_jsonl(tmp_path / "padded.jsonl", padded),
        "per_device_train_batch_size": 5,
    }
    other = run(INIT, settings, output_dir=tmp_path / "padded", **keys)
    assert worst_error(init_factors(other), init_factors(run(INIT, settings))) < 1e-3


def test_a_gradient_of_low_rank_is_completed_with_a_warning(settings, tmp_path, capsys):
    file = tiny.write_jsonl(tmp_path / "short.jsonl", [{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}])
    output = run(INIT, settings, dataset_name_or_path=file, loraga_scale="unit")
    assert "Raise loraga_init_samples" in capsys.readouterr().err
    assert manifest(output)["modules"]["llama.layers.3.mlp.down_proj"]["completed_directions"] == 6  # two labels
    for name, factor in init_factors(output).items():
        np.testing.assert_allclose(factor.T @ factor if name.endswith("A") else factor @ factor.T, np.eye(R), atol=1e-4)
