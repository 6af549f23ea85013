"""The Python API with a stock Trainer, in one process and on real ranks."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAModel

from tests.support import stock, tiny, user_script
from tests.support.commands import (
    adapter_factors,
    export,
    init_factors,
    launch,
    launch_with_paddle,
    manifest,
    worst_error,
)

SCRIPT = Path(user_script.__file__)


@pytest.fixture(scope="module")
def job(llama, data, tmp_path_factory):
    native = tmp_path_factory.mktemp("native")
    stock.load(llama).save_pretrained(str(native), safe_serialization=True)
    return {"model": str(native), "data": str(data / "train.jsonl")}


def on_ranks(job, output, layout, start=launch, **options):
    settings = job | {"output": str(output), "layout": layout} | options
    processes = max(2, layout.get("pipeline_parallel_degree", 1) * layout.get("tensor_parallel_degree", 1))
    code, log = start(processes, SCRIPT, json.dumps(settings), logs=output.parent / "logs")
    assert code == 0, log[-6000:]
    return output


def assert_last_checkpoint_exports_as_the_adapter(job, output):
    exported = [
        export(output / name, "paddlenlp", output / f"{name}-out", "--base", job["model"])
        for name in ("checkpoint-4", "adapter")
    ]
    assert worst_error(*map(adapter_factors, exported)) == 0


def test_one_process_with_a_restart(job, llama, data, tmp_path):
    model = user_script.main(**job, output=tmp_path, layout={})
    rows = tiny.read_jsonl(data / "dev.jsonl")
    loaded = LoRAModel.from_pretrained(stock.load(llama), str(tmp_path / "adapter"))
    np.testing.assert_allclose(stock.logits(loaded, rows), stock.logits(model, rows), atol=1e-5)
    assert np.abs(stock.logits(model, rows) - stock.logits(stock.load(llama), rows)).max() > 1e-2

    with paddle.utils.unique_name.guard():  # a restarted script builds its layers anew
        user_script.main(**job, output=tmp_path / "first", layout={})
    with paddle.utils.unique_name.guard():
        user_script.main(**job, output=tmp_path / "first", layout={}, resume=str(tmp_path / "first" / "checkpoint-2"))
    assert worst_error(adapter_factors(tmp_path / "first" / "resumed"), adapter_factors(tmp_path / "adapter")) < 1e-5


@pytest.mark.wide
def test_two_stages_with_a_restart(job, tmp_path):
    user_script.main(**job, output=tmp_path / "one", layout={})
    output, layout = tmp_path / "two", {"pipeline_parallel_degree": 2}
    on_ranks(job, output, layout, launch_with_paddle, unified_checkpoint=True)
    written = (output / "init" / "manifest.json").stat().st_mtime_ns
    on_ranks(job, output, layout, unified_checkpoint=True, resume=str(output / "checkpoint-2"))
    assert (output / "init" / "manifest.json").stat().st_mtime_ns == written
    assert worst_error(init_factors(output), init_factors(tmp_path / "one")) < 1e-3
    assert worst_error(adapter_factors(output / "adapter"), adapter_factors(tmp_path / "one" / "adapter")) < 1e-3
    assert worst_error(adapter_factors(output / "resumed"), adapter_factors(output / "adapter")) < 1e-5
    assert_last_checkpoint_exports_as_the_adapter(job, output)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.wide
def test_fused_tensor_shards_with_split_logits(job, tmp_path, sequence_parallel):
    user_script.main(**job, output=tmp_path / "one", layout={}, fused=True)
    layout = {"tensor_parallel_degree": 2, "sequence_parallel": sequence_parallel}
    output = on_ranks(job, tmp_path / "two", layout, fused=True, unified_checkpoint=sequence_parallel)
    assert_last_checkpoint_exports_as_the_adapter(job, output)
    assert manifest(output)["base"] == manifest(tmp_path / "one")["base"]
    assert worst_error(init_factors(output), init_factors(tmp_path / "one")) < 1e-3
    assert worst_error(adapter_factors(output / "adapter"), adapter_factors(tmp_path / "one" / "adapter")) < 1e-3


@pytest.mark.wide
def test_a_checkpoint_in_one_file_for_each_rank(job, tmp_path):
    layout = {"pipeline_parallel_degree": 2, "tensor_parallel_degree": 2}
    output = on_ranks(job, tmp_path / "out", layout, fused=True)
    assert len(list((output / "checkpoint-4").glob("lora_model_state.*.pdparams"))) == 4
    assert_last_checkpoint_exports_as_the_adapter(job, output)


@pytest.mark.wide
def test_data_parallelism_without_fleet(job, tmp_path):
    user_script.main(**job, output=tmp_path / "one", layout={})
    output = on_ranks(job, tmp_path / "two", {"gradient_accumulation_steps": 1})
    assert worst_error(init_factors(output), init_factors(tmp_path / "one")) < 1e-3
    assert worst_error(adapter_factors(output / "adapter"), adapter_factors(tmp_path / "one" / "adapter")) < 1e-3


@pytest.mark.wide
def test_a_nan_on_one_rank_is_an_error_on_every_rank(job, tmp_path):
    output = on_ranks(job, tmp_path / "out", {}, fail=True)
    for process_rank in range(2):
        message, unchanged = json.loads((output / f"error-{process_rank}.json").read_text())
        assert "NaN or infinite in llama.layers.0.self_attn.q_proj" in message and unchanged
    assert not (output / "init").exists()
