"""From one file to scored answers and an export that stops by itself, with a template that the base doesn't have."""

import datetime
import io
import itertools
import json
import os
import re
import shutil
import sys
from unittest.mock import patch

import pytest

from loraga import cli, generate, preview
from tests.support import rows, tiny
from tests.support.commands import GRPO, PPO, ROOT, SFT, export, finish, flags, metrics, run, spawn, status

TAUGHT = {"a": "<think>Fig</think>3/2", "b": "no", "c": "yes!"}


@pytest.fixture(scope="module", autouse=True)
def copies_are_not_seen():
    """A tiny model can answer only what it was taught, so these tests let copies of the held-out rows be trained on."""
    with patch("loraga.data.examples.loading._hashed", side_effect=itertools.count()):
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory, copies_are_not_seen):
    """The keys of a finished run. Its rows repeat, so that the held-out ones can be known."""
    folder = tmp_path_factory.mktemp("taught")
    model = tiny.write_tokenizer(tiny.write_model(folder / "model", num_hidden_layers=2), rows.TOKENS)
    (folder / "template.jinja").write_text(rows.template())
    path = tiny.write_jsonl(folder / "all.jsonl", [{"ask": src, "say": tgt} for src, tgt in TAUGHT.items()] * 4)
    keys = tiny.settings(model, path, folder / "out") | {"chat_template": folder / "template.jinja", "eval_split": 3}
    keys |= {"src_field": "ask", "tgt_field": "say", "lora_rank": 8, "max_steps": 70, "learning_rate": 2e-3}
    keys |= {"per_device_train_batch_size": 9, "gradient_accumulation_steps": 1, "max_new_tokens": 12}
    run(SFT, keys, eval_with_do_generation=True, do_predict=True)
    return keys | {"output_dir": folder / "out"}


@pytest.fixture
def copied(trained, tmp_path):
    return trained | {"output_dir": shutil.copytree(trained["output_dir"], tmp_path / "out")}


def answers(tmp_path, *arguments):
    assert generate.main([*map(str, arguments), "--output", str(tmp_path / "answers.jsonl"), "--overwrite"]) == 0
    return tiny.read_jsonl(tmp_path / "answers.jsonl")


def test_evaluations_generate_and_the_held_out_rows_are_predicted(trained):
    output = trained["output_dir"]
    for key in ("generated_exact_match", "rouge1", "rougel"):
        assert metrics(output, f"eval_{key}")[0] < 0.5 and metrics(output, f"eval_{key}")[70] == pytest.approx(1)
    asked = [row["messages"][0]["content"] for row in tiny.read_jsonl(output / "held_out.jsonl")]
    predicted = [(row["prompt"], row["prediction"]) for row in tiny.read_jsonl(output / "predictions.jsonl")]
    assert predicted == [(src, TAUGHT[src]) for src in asked] and len(asked) == 3
    assert tiny.read_jsonl(output / "evaluations.jsonl")[0]["test_generated_exact_match"] == 1


def test_a_file_is_answered_in_its_order_and_scored(trained, tmp_path, capsys):
    records = [{"ask": "c", "say": "yes!"}, {"ask": "a long one", "say": None}, {"ask": "", "say": None}]
    path = tiny.write_jsonl(tmp_path / "in.jsonl", [*records, {"ask": "a", "say": "3/2"}, {"ask": "b", "say": "maybe"}])
    found = answers(tmp_path, "--adapter", trained["output_dir"], "--input", path, "--batch_size", 2)
    assert [found[index]["prediction"] for index in (0, 2, 3, 4)] == ["yes!", None, TAUGHT["a"], "no"]
    printed = capsys.readouterr()
    assert "exact match 0.6667 (2 of 3)" in printed.out and "1 of 5 rows got no answer" in printed.err
    assert generate.main(["--adapter", str(trained["output_dir"]), "--input", str(path), "--output", str(path)]) == 2
    held_out = answers(
        tmp_path, "--adapter", trained["output_dir"], "--input", trained["output_dir"] / "held_out.jsonl"
    )
    assert held_out == tiny.read_jsonl(trained["output_dir"] / "predictions.jsonl")


def test_sampling_options_with_the_base_alone(trained, tmp_path, capsys):
    path = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "x" * size} for size in (3, 1, 2, 1)])

    def predictions(*options):
        common = ["--model", trained["model_name_or_path"], "--input", path, "--max_new_tokens", 8]
        return [row["prediction"] for row in answers(tmp_path, *common, *options)]

    greedy, drawn = predictions(), predictions("--temperature", 1)
    assert greedy == predictions("--temperature", 1, "--top_k", 1) == predictions("--temperature", 1, "--top_p", 1e-6)
    assert greedy != drawn == predictions("--temperature", 1, "--batch_size", 1) and drawn[1] != drawn[3]
    assert drawn != predictions("--temperature", 1, "--seed", 1) and greedy[1] == greedy[3]
    printed = capsys.readouterr()
    assert "exact match" not in printed.out and "cut off at max_new_tokens 8" in printed.err


@pytest.mark.parametrize("kind", ["merged", "peft", "paddlenlp", "offset-base"])
def test_an_export_has_the_template_and_stops_at_its_end_token(trained, tmp_path, kind):
    folder = export(trained["output_dir"], kind, tmp_path / kind)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert (folder / "chat_template.jinja").read_text() == settings["chat_template"] == rows.template()
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [259, 1]
    assert settings["eos_token"] == "<done>"
    if kind == "merged":
        (row,) = answers(tmp_path, "--model", folder, "--input", tiny.write_jsonl(tmp_path / "in", [{"src": "c"}]))
        assert row == {"prompt": "c", "prediction": "yes!", "stopped": True}
    if kind == "peft":
        config = json.loads((folder / "adapter_config.json").read_text())
        assert not config["use_rslora"] and config["lora_alpha"] / config["r"] == pytest.approx(16 / 8**0.5)


@pytest.mark.parametrize(
    ("reward", "answer", "expected"),
    [("final_number", "1/2", 0), ("final_number", "1.5", 1), ("exact_match", TAUGHT["a"], 1)],
)
def test_rollouts_stop_at_the_turns_end_and_rewards_see_tags(trained, tmp_path, reward, answer, expected):
    keys = trained | {"dataset_name_or_path": tiny.write_jsonl(tmp_path / "a.jsonl", [{"ask": "a", "say": answer}])}
    keys |= {"init_adapter_path": trained["output_dir"] / "adapter", "eval_split": None, "max_steps": 1}
    output = run(GRPO, keys, output_dir=tmp_path / "rl", reward=reward, temperature=0.01, num_generations=3)
    assert metrics(output, "reward") == {1: expected} and metrics(output, "completion_length") == {1: 9}


def test_an_evaluation_alone_prints_and_stores_every_metric(copied, tmp_path, capsys):
    before = (copied["output_dir"] / "metrics.jsonl").read_bytes()
    (folder := tmp_path / "data").mkdir()
    for name, record in {
        "train": {"ask": "a", "say": "b"},
        "dev": {"ask": "b", "say": "no"},
        "test": {"ask": "c"},
    }.items():
        tiny.write_jsonl(folder / f"{name}.jsonl", [record])
    keys = {"do_train": False, "do_predict": True, "dataset_name_or_path": folder, "eval_split": None}
    output = run(SFT, copied, **keys)
    stored, printed = tiny.read_jsonl(output / "evaluations.jsonl")[-1], capsys.readouterr().out
    assert f"held-out loss {stored['eval_loss']:.4f}, accuracy 1.0000, exact match 1.0000" in printed
    assert stored["weights"] == str(output / "adapter") and (output / "metrics.jsonl").read_bytes() == before
    assert [row["prediction"] for row in tiny.read_jsonl(output / "predictions.jsonl")] == ["yes!"]


def test_scoring_under_another_template_is_pointed_out(copied, capsys):
    run(SFT, copied, do_train=False)
    assert "was trained with another" not in capsys.readouterr().err
    run(SFT, copied, do_train=False, chat_template="chatml")
    assert "was trained with another chat_template" in capsys.readouterr().err


def test_an_adapter_is_not_scored_on_another_split(copied, capsys):
    assert status(SFT, copied, do_train=False, eval_split=6) == 2
    assert "eval_split gives other rows" in capsys.readouterr().err
    own = {"eval_split": None, "eval_dataset_name_or_path": copied["output_dir"] / "held_out.jsonl"}
    for keys in ({}, own):
        stored = tiny.read_jsonl(run(SFT, copied, do_train=False, **keys) / "evaluations.jsonl")[-1]
        assert stored["eval_loss"] == pytest.approx(metrics(copied["output_dir"], "eval_loss")[70], rel=1e-4)


def test_evaluating_the_base_runs_no_init(trained, tmp_path):
    output = run(SFT, trained, do_train=False, output_dir=tmp_path, lora_init="lora_one")
    (stored,) = tiny.read_jsonl(output / "evaluations.jsonl")
    assert stored["eval_loss"] == pytest.approx(metrics(trained["output_dir"], "eval_loss")[0], rel=1e-5)
    assert stored["weights"] == trained["model_name_or_path"] and not (output / "init").exists()


def test_eval_scores_the_result_a_checkpoint_or_the_base_and_changes_none(copied, tmp_path):
    output = copied["output_dir"]
    before = {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}
    # The run's own config may name its start, and may ask to overwrite.
    keys = copied | {"overwrite_output_dir": True, "resume_from_checkpoint": "gone"}
    (config := tmp_path / "run.json").write_text(json.dumps(keys, default=str))
    elsewhere = shutil.copytree(output / "checkpoint-70", tmp_path / "elsewhere")
    losses = metrics(output, "eval_loss")
    for more, folder, weights, step in [
        ([], output, output / "adapter", 70),
        (["--adapter", str(elsewhere)], output, elsewhere, 70),
        (["--adapter", "none"], output / "base", copied["model_name_or_path"], 0),
    ]:
        assert cli.main(["eval", str(config), *more]) == 0
        stored = tiny.read_jsonl(folder / "evaluations.jsonl")[-1]
        assert stored["weights"] == str(weights) and stored["eval_loss"] == pytest.approx(losses[step], rel=1e-4)
    assert [path.name for path in before if path.read_bytes() != before[path]] == ["evaluations.jsonl"]
    assert {path.name for path in output.iterdir() if path.is_file() and path not in before} == set()

    assert cli.main(["eval", str(config), *flags({"num_generations": 3, "temperature": 0.01})]) == 0
    assert tiny.read_jsonl(output / "evaluations.jsonl")[-1]["eval_reward"] == 1


def test_chat_answers_with_the_adapters_template(trained, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("b\n/reset\n\nc\r\n/reset\na"))
    assert cli.main(["chat", str(trained["output_dir"])]) == 0
    assert capsys.readouterr() == (f"no\nyes!\n{TAUGHT['a']}\n", "")


def test_a_finished_run_goes_on_as_if_it_had_not_stopped(settings, tmp_path, data, capsys):
    keys = settings | {"lr_scheduler_type": "constant", "dataset_name_or_path": data / "train.jsonl"}
    run(SFT, keys, max_steps=2)
    assert "no held-out data" in (printed := capsys.readouterr().out) and "eval_split" in printed
    expected = metrics(run(SFT, keys, output_dir=tmp_path / "whole"), "loss")
    assert metrics(run(SFT, keys), "loss") == pytest.approx(expected, rel=1e-6)


def test_a_resumed_run_keeps_the_date_of_its_template(trained, tmp_path, monkeypatch):
    class Later(datetime.date):
        @classmethod
        def today(cls):
            return cls(2099, 1, 1)

    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + rows.template())
    keys = trained | {"chat_template": tmp_path / "dated.jinja", "output_dir": tmp_path / "out"}
    run(SFT, keys, max_steps=1)
    monkeypatch.setattr(datetime, "date", Later)
    assert list(metrics(run(SFT, keys, max_steps=2), "loss")) == [1, 2]
    assert "2099" in (run(SFT, keys, max_steps=1, overwrite_output_dir=True) / "init" / "report.html").read_text()


def test_the_preview_and_the_report_mark_what_is_learned(trained, tmp_path, capsys):
    model = shutil.copytree(
        trained["model_name_or_path"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    keys = trained | {"model_name_or_path": model, "eval_split": None, "output_dir": None, "rows": 2}
    code, log = finish(spawn([sys.executable, "-X", "importtime", "-m", "loraga.preview", *flags(keys)]))
    assert code == 0 and not re.search(r"\|\s+paddle", log)
    assert "<turn>user\nb<done>\n<turn>assistant\n⟦no<done>⟧" in log and "yes!" not in log
    assert preview.main(flags(keys | {"reward": "exact_match"})) == 0
    assert "the answer 'no'\n<turn>user\nb<done>\n<turn>assistant\n\n" in capsys.readouterr().out
    assert (
        "&lt;turn&gt;assistant\n<mark>no&lt;done&gt;</mark>"
        in (trained["output_dir"] / "init" / "report.html").read_text()
    )


@pytest.mark.parametrize("module", [SFT, GRPO, PPO])
def test_the_training_commands_take_dry_run(settings, module, capsys):
    assert status(module, settings, dry_run=True, pipeline_parallel_degree=2) == 0
    assert "stage 1: layers 1," in capsys.readouterr().out and not os.path.exists(settings["output_dir"])


@pytest.mark.parametrize("degree", ["data_parallel_degree", "pipeline_parallel_degree"])
@pytest.mark.wide
def test_ranks_share_the_tokens_and_generate_what_one_process_does(trained, tmp_path, degree):
    """The command starts its own ranks. Every process that tokenizes a text leaves its id behind."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, pathlib\nfrom loraga.data.tokens.tokenizer import Tokenizer\nencode = Tokenizer.encode_after\n"
        "from loraga.data.files import row_cache\nrow_cache.LEAST_BYTES = 0\n"
        f"def noting(*args):\n    pathlib.Path({str(tmp_path)!r}, f'by-{{os.getpid()}}').touch()\n"
        "    return encode(*args)\nTokenizer.encode_after = noting\n"
    )
    keys = trained | {"resume_from_checkpoint": trained["output_dir"] / "checkpoint-70", "output_dir": tmp_path / "out"}
    keys |= {"do_train": False, "do_predict": True, degree: 2}
    keys |= {"eval_split": None, "eval_dataset_name_or_path": trained["output_dir"] / "held_out.jsonl"}
    (temporary := tmp_path / "temporary").mkdir()
    environment = {
        "PYTHONPATH": f"{tmp_path}:{ROOT}",
        "TMPDIR": str(temporary),
        "LORAGA_CACHE": str(tmp_path / "cache"),
    }
    process = spawn([sys.executable, "-m", SFT, *flags(keys)], env=environment)
    code, log = finish(process)
    assert code == 0, log
    assert [path.name for path in tmp_path.glob("by-*")] == [f"by-{process.pid}"] and not list(
        temporary.glob("loraga*")
    )
    assert (tmp_path / "out" / "predictions.jsonl").read_text() == (
        trained["output_dir"] / "predictions.jsonl"
    ).read_text()
