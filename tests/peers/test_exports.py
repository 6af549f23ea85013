"""PEFT and Transformers read the exports, and give the logits of the trainer's own ranks."""

import itertools

import numpy as np
import pytest

from loraga.base.hub import locate
from tests.support import rows, tiny
from tests.support.commands import SFT, export, on_ranks, run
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


@pytest.mark.parametrize("loader", ["transformers4", "transformers5"])
@pytest.mark.parametrize("form", ["jinja", "paddlenlp", "plain"])
def test_a_merged_model_is_prompted_as_in_training_and_stops_by_itself(request, settings, tmp_path, loader, form):
    model = tiny.write_model(tmp_path / "model", num_hidden_layers=2)
    tiny.write_tokenizer(model, rows.TOKENS, chat_template=rows.template("'Not this one. ' ~ m.content"))
    (tmp_path / "jinja").write_text(rows.template())
    (tmp_path / "paddlenlp.json").write_text('{"system": "\\n", "conversation": ["{{user}}>", "{{bot}}<done>\\n"]}')
    keys = {
        "jinja": {"chat_template": tmp_path / "jinja"},
        "paddlenlp": {"chat_template": tmp_path / "paddlenlp.json"},
        "plain": {"chat_template": "none", "prompt_template": 'Say "{src}"\n'},
    }[form]
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"src": "a", "tgt": "yes!"}, {"src": "b", "tgt": "no"}])
    keys |= {"max_steps": 60, "gradient_accumulation_steps": 1, "learning_rate": 2e-3, "lora_rank": 8}
    output = run(SFT, settings, model_name_or_path=model, dataset_name_or_path=path, **keys)
    merged, peer = export(output, "merged", tmp_path / "merged"), request.getfixturevalue(loader)
    assert peer.call("chat_answer", merged, "b") == ("no</s>" if form == "plain" else "no<done>")
    trained = rows.open_data(model, path, **{key: str(value) for key, value in keys.items() if "template" in key})
    ((prompt, _),) = rows.learned_turns(trained.train.rows_of(0)[0])
    assert peer.call("chat_prompts", merged, None, [(rows.chat("a")["messages"], None)]) == [prompt]
