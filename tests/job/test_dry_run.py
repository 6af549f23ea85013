import gc
import json
import re
import shutil

import paddle
import pytest

from loraga.base.random_model import write_random_model, write_random_rows
from loraga.config.dpo import DPOConfig
from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.job import dry_run as dry_run_module
from loraga.job.memory import choose_estimator, init_peak, stage_memory, training_peak
from loraga.job.model_plan import ModelPlan
from tests.support import stock, tiny
from tests.support.commands import INIT, ROOT, SFT, flags, manifest, run, status
from tools.bench import allocated

PUBLISHED = tiny.SHARED_DATA / "model_configs"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published configs")
RECIPES = {
    "qwen3.5-27b": "Qwen3.5-27B",
    "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B",
    "gemma4-e2b": "gemma-4-E2B",
    "gemma4-26b-a4b": "gemma-4-26B-A4B",
}


@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe"])
@pytest.mark.parametrize("estimator", ["exact", "sketch"])
def test_predicts_what_a_run_holds(settings, tmp_path, estimator, model_type):
    model = tiny.write_model(tmp_path / "model", model_type)
    settings["model_name_or_path"] = str(model)
    if estimator == "sketch":
        settings |= {"optim": "whitened", "keep_other_text": 0.25}
    (stage,) = stage_memory(ModelPlan.make(check_config(settings, RunConfig), "cpu"))
    assert stage.weights == sum(weight.nbytes for weight in stock.weights(stock.load(model)).values())
    (process,) = manifest(run(INIT, settings, loraga_estimator=estimator))["processes"]
    assert process["gradient_bytes"] == getattr(stage, estimator)


def test_needs_only_the_models_config_and_starts_nothing(llama, tmp_path, capsys):
    shutil.copy(llama / "config.json", tmp_path)
    keys = {
        "model_name_or_path": tmp_path,
        "pipeline_parallel_degree": 2,
        "tensor_parallel_degree": 2,
        "output_dir": tmp_path / "out",
    }
    assert (
        status(INIT, keys, dry_run=True, bf16=True, fp16_opt_level="O2", target_modules="layers.[23].mlp.up_proj") == 0
    )
    output = capsys.readouterr().out
    assert "stage 0: layers 0-1, 0 modules" in output and "stage 1: layers 2-3, 2 modules (up_proj)" in output
    assert "weights in bfloat16" in output and not (tmp_path / "out").exists()


def test_the_pass_over_other_text_raises_the_peak_only_of_short_rows(settings):
    def activations(max_length, weight):
        keys = {"optim": "whitened", "keep_other_text": weight, "max_length": max_length, "recompute": True}
        plan = ModelPlan.make(check_config(settings | keys, RunConfig), "cpu")
        return init_peak(plan, *stage_memory(plan), 0, "exact")["activations"]

    assert activations(2048, 0.25) == activations(2048, 0) and activations(128, 0.25) > activations(128, 0)


def test_a_pair_counts_as_two_rows(settings):
    def activations(schema, rows):
        plan = ModelPlan.make(check_config(settings | {"per_device_train_batch_size": rows}, schema), "cpu")
        return training_peak(plan, *stage_memory(plan), 0)["activations"]

    assert activations(DPOConfig, 2) == activations(RunConfig, 4) > activations(RunConfig, 2)


def test_long_rows_leave_the_exact_gradient_no_room(settings):
    def plan(max_length):
        keys = {"max_length": max_length, "loraga_sketch_width": 8}
        return ModelPlan.make(check_config(settings | keys, RunConfig), "cpu")

    (stage,) = stage_memory(plan(64))
    memory = 2 * sum(init_peak(plan(64), stage, 0, "exact").values())
    assert [choose_estimator(plan(length), memory) for length in (64, 4096)] == ["exact", "sketch"]


def test_on_cpu_the_heaps_gaps_count_against_a_long_row(settings, monkeypatch):
    keys = {"max_length": 8192, "per_device_train_batch_size": 1, "device": "cpu"}
    config = check_config(settings | keys, RunConfig)
    plan = ModelPlan.make(config, "cpu")
    tensors = sum(training_peak(plan, *stage_memory(plan), 0).values())
    monkeypatch.setattr(dry_run_module, "process_memory", lambda *unused: 1.3 * tensors)
    assert "To shrink the activations: set recompute: true, or lower max_length" in dry_run_module.describe_plan(config)
    monkeypatch.setattr(dry_run_module, "process_memory", lambda *unused: 2 * tensors)
    assert "It fits" in dry_run_module.describe_plan(config)


def measured_peaks(settings, tmp_path):
    gc.collect()
    before = paddle.base.core.host_memory_stat_current_value("Allocated", 0)
    assert allocated.main(flags(settings)) == 0
    (peaks,) = json.loads((tmp_path / "out" / allocated.PEAKS).read_text())["processes"]
    return {phase: peaks[phase] - before for phase in ("init", "training")}


@pytest.mark.parametrize(("model_type", "recompute"), [("llama", True), ("qwen2_moe", False)])
def test_the_totals_are_near_the_allocators_peaks(settings, tmp_path, model_type, recompute):
    settings |= {
        "model_name_or_path": str(tiny.write_model(tmp_path / "model", model_type)),
        "dataset_name_or_path": str(write_random_rows(tmp_path / "rows.jsonl", 2, 250, tiny.VOCAB)),
        **{"max_length": 250, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1},
        **{"max_steps": 2, "recompute": recompute, "save_strategy": "no"},
    }
    peaks = measured_peaks(settings, tmp_path)
    plan = ModelPlan.make(check_config(settings, RunConfig), "cpu")
    (stage,) = stage_memory(plan)
    # The estimate leaves out small tensors and rounds up short-lived ones, so it aims only at a quarter.
    assert sum(init_peak(plan, stage, 0, "exact").values()) == pytest.approx(peaks["init"], rel=0.25)
    assert sum(training_peak(plan, stage, 0).values()) == pytest.approx(peaks["training"], rel=0.25)


@pytest.mark.parametrize("width", [512, 128])
def test_other_text_is_read_before_the_gradient_takes_its_memory(settings, tmp_path, width):
    """In the wide model the gradient makes the peak, and in the narrow one the pass over other text does."""
    settings |= {
        "model_name_or_path": str(write_random_model(tmp_path / "model", width, 3 * width, layers=2)),
        "dataset_name_or_path": str(write_random_rows(tmp_path / "rows.jsonl", 2, 16)),
        **{"max_length": 16, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "max_steps": 1},
        **{"optim": "whitened", "keep_other_text": 0.25, "save_strategy": "no"},
    }
    plan = ModelPlan.make(check_config(settings, RunConfig), "cpu")
    (stage,) = stage_memory(plan)
    estimated = sum(init_peak(plan, stage, 0, "exact").values()) - stage.weights
    assert measured_peaks(settings, tmp_path)["init"] - stage.weights == pytest.approx(estimated, rel=0.2)


def dry_run(capsys, model, **keys):
    """What it prints for 80 GB devices, and the gigabytes of its totals."""
    assert status(SFT, {"model_name_or_path": PUBLISHED / model, "dry_run": True, "bf16": True}, **keys) == 0
    output = capsys.readouterr().out
    return output, [float(total) for total in re.findall(r"(?:init|training) +([\d.]+) GB = ", output)]


@needs_published
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipes_fit_80_gb_with_their_activations(capsys, recipe):
    path = ROOT / "configs" / f"{recipe}.yaml"
    assert f"/{RECIPES[recipe]}" in path.read_text()
    output, totals = dry_run(capsys, RECIPES[recipe], config=path, device="npu")  # No host's own memory counts then.
    assert len(totals) == 2 * output.count("process(es)") and max(totals) < 72 and " GB activations" in output
    assert "It fits a device of 80.00 GB" in output


@needs_published
def test_names_the_keys_that_make_a_plan_fit(capsys):
    keys = {"device": "npu", "pipeline_parallel_degree": 2, "gradient_accumulation_steps": 4}
    output, (_, first, _, last) = dry_run(capsys, "Qwen3-8B", **keys)
    assert "on stage 0, training needs" in output and "the init needs" not in output
    assert "To shrink the activations: set recompute: true, or lower per_device_train_batch_size" in output
    assert "To shrink the weights" not in output
    alone = dry_run(capsys, "Qwen3-8B", **keys | {"gradient_accumulation_steps": 1})[1]
    assert first > 1.7 * alone[1] and last == alone[3]  # Only the first stage has two micro-batches in flight.
    assert "It fits" in dry_run(capsys, "Qwen3-8B", **keys, recompute=True)[0]

    keys = {"device": "npu", "recompute": True, "per_device_train_batch_size": 1}
    output, _ = dry_run(capsys, "Qwen3.5-27B", **keys, loraga_estimator="exact")
    assert "the init needs" in output and "To shrink the gradient state: set loraga_estimator: sketch" in output
    assert "It fits" in dry_run(capsys, "Qwen3.5-27B", **keys)[0]  # By default, the run takes the sketch itself.
