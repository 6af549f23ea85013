"""PEFT and Transformers read the exports, and give the logits of the trainer's own ranks."""

import itertools

import numpy as np
import pytest

from loraga.base.hub import locate
from tests.support import tiny
from tests.support.commands import SFT, export, on_ranks
from tests.support.rank_jobs import PROBE

pytestmark = pytest.mark.peers

CASES = list(itertools.product(["llama", "qwen2"], ["tied", "untied"], ["fused", "unfused"], ["rslora", "plain"]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    folder, jobs = tmp_path_factory.mktemp("exports"), []
    for case in CASES:
        family, tied, fused, scaling = case
        home = folder.joinpath(*case)
        model = tiny.write_model(home / "base", family, tie_word_embeddings=tied == "tied", shards=2)
        keys = {
            "fuse_attention_qkv": fused == "fused",
            "fuse_attention_ffn": fused == "fused",
            "rslora": scaling == "rslora",
        }
        keys |= {
            "pipeline_parallel_degree": 2,
            "tensor_parallel_degree": 2,
            "max_steps": 2,
            "learning_rate": 1e-2,
            "do_eval": False,
        }
        jobs.append((SFT, tiny.settings(model, data, home / "run") | keys))
    on_ranks(4, jobs, folder / "logs")
    return folder


def assert_exports_give_the_trainers_logits(peer, base, output, scratch, *dtype):
    expected = np.load(output / "logits.npy")
    assert np.abs(peer.logits(base, [PROBE]) - expected).max() > 1e-2
    with_peft = peer.logits(base, [PROBE], export(output / "adapter", "peft", scratch / "peft"))
    merged = peer.logits(export(output / "adapter", "merged", scratch / "merged", *dtype), [PROBE])
    for logits in (with_peft, merged):
        assert np.abs(logits - expected).max() < 1e-4 * max(1, np.abs(expected).max())


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_trained_at_pp2_tp2(trained, transformers5, tmp_path, case):
    home = trained.joinpath(*case)
    assert_exports_give_the_trainers_logits(transformers5, home / "base", home / "run", tmp_path)


def test_smollm2(transformers5, tmp_path):
    rows = tiny.write_jsonl(
        tmp_path / "rows.jsonl",
        [{"src": f"{n} doubled is", "tgt": f" {2 * n}, of course"} for n in range(16)],
    )
    keys = {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M",
        "dataset_name_or_path": rows,
        "output_dir": tmp_path / "run",
    }
    on_ranks(2, [(SFT, keys | {"pipeline_parallel_degree": 2, "max_steps": 2})], tmp_path / "logs")
    base = locate(keys["model_name_or_path"])
    assert_exports_give_the_trainers_logits(transformers5, base, tmp_path / "run", tmp_path, "--dtype", "float32")
