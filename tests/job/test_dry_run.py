import shutil

import pytest

from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.job.memory import stage_memory
from loraga.job.model_plan import ModelPlan
from tests.support import stock, tiny
from tests.support.commands import INIT, manifest, run, status


@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe"])
@pytest.mark.parametrize("estimator", ["exact", "sketch"])
def test_predicts_what_a_run_holds(settings, tmp_path, estimator, model_type):
    model = tiny.write_model(tmp_path / "model", model_type)
    settings["model_name_or_path"] = str(model)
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
