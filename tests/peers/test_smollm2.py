"""A real model on real data."""

import pytest

from loraga.base.hub import locate
from tests.support import tiny
from tests.support.commands import SFT, child, finish, init_factors, metrics, run, worst_error

GSM8K = tiny.SHARED_DATA / "gsm8k"
MODEL = "HuggingFaceTB/SmolLM2-135M"
pytestmark = [pytest.mark.peers, pytest.mark.skipif(not GSM8K.exists(), reason=f"needs GSM8K in {GSM8K}")]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gsm8k")
    return {
        "model_name_or_path": MODEL,
        "dataset_name_or_path": GSM8K / "train.jsonl",
        "eval_dataset_name_or_path": tiny.write_jsonl(folder / "dev.jsonl", tiny.read_jsonl(GSM8K / "test.jsonl")[:4]),
        "src_field": "question",
        "tgt_field": "answer",
        "output_dir": folder / "one-process",
        "loraga_init_samples": 6,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "max_steps": 2,
        "learning_rate": 5e-5,
    }


@pytest.fixture(scope="module")
def expected(settings):
    return run(SFT, settings)


@pytest.mark.parametrize(
    "layout",
    [{"pipeline_parallel_degree": 2}, {"tensor_parallel_degree": 3}],
    ids=str,
)
def test_layouts_start_at_transformers_loss_and_give_the_one_process_result(
    settings, expected, transformers5, tmp_path, layout
):
    code, log = finish(child(SFT, settings | layout, output_dir=tmp_path))
    assert code == 0, log
    pairs = [(row["question"], row["answer"]) for row in tiny.read_jsonl(settings["eval_dataset_name_or_path"])]
    losses = metrics(tmp_path, "eval_loss")
    assert losses[0] == pytest.approx(transformers5.call("text_loss", locate(MODEL), pairs), rel=1e-4)
    assert losses[2] < losses[0]
    assert worst_error(init_factors(tmp_path), init_factors(expected)) < 1e-3
    for key in ("loss", "grad_norm", "eval_loss"):
        assert metrics(tmp_path, key) == pytest.approx(metrics(expected, key), rel=1e-3)
