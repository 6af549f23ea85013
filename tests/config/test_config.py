import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from loraga import InputError, LoRAGAConfig
from loraga.config import foreign_keys, paddlenlp_keys
from loraga.config.distill import DistillConfig
from loraga.config.dpo import DPOConfig
from loraga.config.loading import SCHEMAS, check_config, load_config
from loraga.config.rl import GRPOConfig, PPOConfig, RLConfig, RolloutConfig
from loraga.config.schema import RunConfig
from tests.support.commands import ROOT, flags

BASE = {"model_name_or_path": "m"}


def load(*argv):
    return load_config(list(map(str, argv)), RunConfig)


def test_defaults():
    config = check_config(BASE, RunConfig)
    assert (config.lora_init, config.lora_rank, config.alpha, config.scaling) == (
        "lora_ga",
        8,
        16,
        16 / 8**0.5,
    )


@pytest.mark.parametrize(
    ("keys", "optim", "beta1", "gamma"),
    [
        ({}, "whitened", 0.5, 4096),
        ({"learning_rate": "auto"}, "whitened", 0.5, 4096),
        ({"optim": "adamw", "loraga_stable_gamma": 16}, "adamw", 0.9, 16),
        ({"learning_rate": 1e-3}, "adamw", 0.9, 64),
        ({"learning_rate": 1e-3, "lora_init": "lora_one"}, "adamw", 0.9, 128),
        ({"learning_rate": 1e-3, "lora_init": "whitened", "adam_beta1": 0.7}, "whitened", 0.7, 64),
    ],
)
def test_the_optimizer_and_gamma_follow_the_rate(keys, optim, beta1, gamma):
    for schema in (RunConfig, PPOConfig):
        config = check_config(BASE | keys, schema)
        expected = 10**6 if (schema, gamma) == (RunConfig, 4096) else gamma  # SFT outgrows smaller factors.
        assert (config.optim, config.adam_beta1, config.loraga_config().stable_gamma) == (optim, beta1, expected)


def test_a_scripts_settings_are_checked_together():
    assert [LoRAGAConfig(method=method).stable_gamma for method in ("lora_ga", "lora_one")] == [64, 128]
    assert LoRAGAConfig(method="lora_one", stable_gamma=64, init_path=ROOT).stable_gamma == 64
    wrong = {"method": "pissa", "init_samples": None, "init_iters": True, "sketch_width": 0, "keep_base": "yes"}
    wrong |= {"stable_gamma": float("inf"), "gradient_offload": 1}
    with pytest.raises(InputError) as refusal:
        LoRAGAConfig(**wrong)
    assert all(f"{key} is {value!r}: it should be" in str(refusal.value) for key, value in wrong.items())
    assert "a valid boolean, or 'auto'" in str(refusal.value)


def test_the_config_needs_no_flag(tmp_path):
    for name in ("c.yaml", "c.json"):
        (tmp_path / name).write_text(json.dumps(BASE | {"target_modules": "q_proj"}))
    path = tmp_path / "c.yaml"
    expected = load("--config", path, "--seed", 1, "--dry_run")
    assert load(tmp_path / "c.json", "--seed", 1, "--dry_run") == load("--seed", 1, "--dry_run", path) == expected
    assert load("--dry_run", "--seed", 1, path) == expected
    assert load(path, "--run_name", "x.yaml", "--target_modules", "null").run_name == "x.yaml"
    assert load(path, "--target_modules", "null").target_modules == "all-linear"
    for words in ([path, path], [path, "--config", path]):
        with pytest.raises(InputError, match="takes one config"):
            load(*words)


def test_only_a_path_that_says_so_starts_at_its_configs_folder(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "a.yaml").write_text("dataset_name_or_path: ['${config_dir}/x', y]\nmodel_name_or_path: m")
    (tmp_path / "b.yaml").write_text("defaults: base/a.yaml\noutput_dir: ${config_dir}/out")
    config = load(tmp_path / "b.yaml")
    assert config.dataset_name_or_path == [str(tmp_path / "base" / "x"), "y"]
    assert config.output_dir == str(tmp_path / "out")


def test_text_becomes_what_its_key_takes():
    quoted = {"lora_rank": "4", "learning_rate": "1e-3", "data_parallel_degree": "-1", "run_name": "12"}
    config = check_config(BASE | quoted | {"reward": ["a", "b"], "reward_weights": ["1", "0.5"]}, GRPOConfig)
    assert [getattr(config, key) for key in (*quoted, "reward_weights")] == [4, 1e-3, None, "12", [1, 0.5]]
    words = "--model_name_or_path m --reward_weights -1e-3 --stop_tokens 7 --recompute 1 --report_to none"
    config = load_config([*words.split(), "--sharding", "true", "--prompt_template", "-{src}"], GRPOConfig)
    assert (config.reward_weights, config.stop_tokens, config.recompute, config.report_to) == ([-1e-3], ["7"], True, [])
    assert (config.sharding, config.prompt_template) == ("stage1", "-{src}")
    with pytest.raises(InputError, match="--run_name takes one value"):
        load("--run_name", "a", "b")


@pytest.mark.parametrize(
    ("key", "likely"),
    {
        "lora_alpah": "lora_alpha",
        "Max_Step": "max_steps",
        "rank": "lora_rank",
        "eval_batch_size": "per_device_eval_batch_size",
        "system": None,
        "min_steps": None,
        "top_p": None,
    }.items(),
)
def test_an_unknown_key_gets_only_a_likely_suggestion(key, likely):
    with pytest.raises(InputError, match=f"unknown key {key}") as refusal:
        check_config(BASE | {key: 1}, RunConfig)
    assert re.findall(r"nearest known key is (\w+)", str(refusal.value)) == ([likely] if likely else [])


def test_inheritance_and_overrides(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "root.json").write_text(json.dumps(BASE | {"seed": 1, "lora_rank": 2, "max_steps": 3}))
    (tmp_path / "base" / "middle.yaml").write_text("defaults: root.json\nlora_rank: 4\nloraga_init_iters: 2\n")
    (tmp_path / "top.yaml").write_text("defaults: base/middle.yaml\nlearning_rate: 3e-4\nsave_strategy: no\n")
    flags = [
        "--max_steps",
        9,
        "--rslora=False",
        "--recompute",
        "--output_dir",
        "007",
        "--loraga_init_samples",
        5,
    ]
    config = load(
        "--config",
        tmp_path / "top.yaml",
        *flags,
        "--target_modules",
        "q_proj",
        "v_proj",
        "--prompt_template",
        "{src}: no",
    )
    assert (config.seed, config.lora_rank, config.max_steps, config.learning_rate) == (1, 4, 9, 3e-4)
    assert (config.rslora, config.recompute, config.output_dir, config.save_strategy) == (
        False,
        True,
        "007",
        "no",
    )
    assert (config.target_modules, config.prompt_template) == (["q_proj", "v_proj"], "{src}: no")
    assert config.loraga_config().sample_size(4, 2) == 5
    assert load("--config", tmp_path / "top.yaml", "--max_steps", "null").max_steps == -1
    assert load("--config", tmp_path / "top.yaml").loraga_config().sample_size(4, 2) == 16


@pytest.mark.parametrize(
    ("keys", "method", "scaling"),
    [
        ({"lora": True}, "lora_ga", 2),
        ({"lora": True, "rslora": True, "loraga": True}, "lora_ga", 4 / 8**0.5),
        (
            {"lora": True, "loraga": False, "lora_alpha": 8, "pissa": False, "tensor_parallel_degree": -1},
            "standard",
            1,
        ),
    ],
)
def test_a_paddlenlp_config_keeps_its_meaning(keys, method, scaling):
    config = check_config(BASE | keys, RunConfig)
    assert (config.lora_init, config.scaling) == (method, scaling)


def test_no_key_is_both_ours_and_foreign():
    assert not paddlenlp_keys.KNOWN & set(RunConfig.model_fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora_rank: 4\nlora_rank: 8", "lora_rank is set twice"),
        ("lora_rank: 4\n  seed: 1", "line 2"),
        ("- a\n- b", "must hold keys"),
        ("defaults: c.yaml", "circle"),
        ("defaults: gone.yaml", "gone.yaml"),
        ("training:\n  seed: 1", "training is nested"),
        ("a: " + "[" * 5000, "nested over 8"),
        ("lora_rank: 4.5", "lora_rank is 4.5"),
        ("lora_rank: true", "lora_rank is True"),
        ("learning_rate: .nan", "learning_rate"),
        ("lora: false", "full fine-tuning"),
        ("neftune: true", "neftune: True is not supported"),
        ("loraga: false\nlora_init: lora_ga", "contradicts"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load("--config", tmp_path / "c.yaml", "--model_name_or_path", "m")


SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)
KEYS = sorted({*RunConfig.model_fields, *paddlenlp_keys.KNOWN, "defaults", "misspelt"})
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.floats()
    | st.sampled_from(["", "auto", "no", "steps", "stage1", "1e-3", "{src}"])
)


@SEEDED
@given(st.dictionaries(st.sampled_from(KEYS), scalars | st.lists(scalars, max_size=2), max_size=3), st.booleans())
def test_any_values_load_or_are_refused_but_never_crash(tmp_path_factory, values, as_flags):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump(BASE if as_flags else BASE | values))
    try:
        config = load("--config", path, *(flags(values) if as_flags else []))
    except InputError as error:
        assert "defaults" in values or any(
            key in str(error) for key in [*values, "loraga_gradient_offload", "sharding_parallel_degree"]
        )
    else:
        assert config.scaling > 0 and config.loraga_config().init_samples > 0


valid = {
    "seed": st.integers(0, 2**31 - 1),
    "learning_rate": st.floats(1e-9, 1),
    "rslora": st.booleans(),
    "output_dir": st.text(st.characters(exclude_categories=["Cs", "Cc", "Zl", "Zp", "Cn"]), min_size=1).filter(
        lambda text: not text.startswith("--") and text not in ("null", "None")
    ),
    "target_modules": st.lists(st.sampled_from(["q_proj", r"layers\.[0-3].*", "no"]), min_size=1),
}


@SEEDED
@given(
    st.fixed_dictionaries({}, optional=valid),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_json_yaml_and_flags_agree_however_they_are_saved(tmp_path_factory, values, encoding, newline):
    expected = check_config(BASE | values, RunConfig)
    assert load(*flags(BASE | values)) == expected
    for name, text in (
        ("same.json", json.dumps(BASE | values, indent=1)),
        ("same.yaml", yaml.safe_dump(BASE | values, default_style='"')),
    ):
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(text.replace("\n", newline).encode(encoding))
        assert load("--config", path) == expected


@pytest.mark.parametrize(
    ("page", "schemas", "parent"),
    [
        ("configuration.md", [RunConfig], None),
        ("rl.md", [PPOConfig, RLConfig], RunConfig),
        ("preferences.md", [DPOConfig], RunConfig),
        ("distillation.md", [DistillConfig], RolloutConfig),
    ],
)
def test_the_docs_list_every_key_with_its_default(page, schemas, parent):
    """A page lists what differs from the `parent`, whose keys another page has."""
    every = {key: field for schema in schemas for key, field in schema.model_fields.items()}
    inherited = parent.model_fields if parent else {}
    fields = {key: field for key, field in every.items() if repr(field) != repr(inherited.get(key))}
    section = (ROOT / "docs" / page).read_text().split("\n## Keys\n")[1].split("\n## ")[0]
    rows = dict(re.findall(r"^\| `(\w+)` \| ?(.*?) ?\|", section, re.MULTILINE))
    assert set(rows) == set(fields)
    for key, field in fields.items():
        default = "" if field.is_required() or field.default in (None, []) else json.dumps(field.default).strip('"')
        assert rows[key].strip("`") == default, key


@pytest.mark.parametrize(
    ("theirs", "ours"),
    {
        "cutoff_len": "max_length",
        "lora_target": "target_modules",
        "gradient_checkpointing": "recompute",
        "val_size": "eval_split",
        "tensor_model_parallel_size": "tensor_parallel_degree",
        "pipeline_model_parallel_size": "pipeline_parallel_degree",
        "train_dataset_path": "dataset_name_or_path",
        "eval_dataset_path": "eval_dataset_name_or_path",
        "max_seq_len": "max_length",
    }.items(),
)
def test_another_tools_key_is_answered_with_ours(theirs, ours):
    with pytest.raises(InputError, match=f"{theirs} is a key of another tool. Here it is called {ours}"):
        load_config(["--model_name_or_path", "m", f"--{theirs}", "1"], RunConfig)


def test_the_advice_for_other_tools_names_keys_that_exist():
    ours = {key for schema in SCHEMAS.values() for key in schema.model_fields}
    assert set(foreign_keys._OURS) <= ours
    assert set(foreign_keys.ADVICE) & {*ours, *paddlenlp_keys.KNOWN} == {"beta"}  # It is DPO's, and TRL's for GRPO.


@pytest.mark.parametrize("last_line", ["*a11 : 1", "lora_rank: *a11", "<<: *a11"])
def test_yaml_that_expands_without_end_is_refused(tmp_path, last_line):
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(11))
    (tmp_path / "a.yaml").write_text(f"a0: &a0 [x]\n{aliases}{last_line}\n")
    with pytest.raises(InputError, match="flat keys"):
        load_config(["--config", str(tmp_path / "a.yaml")], RunConfig)


def test_a_flag_takes_several_files():
    for words in (["a b.csv", "c*"], ['["a b.csv", "c*"]']):
        config = load_config(["--model_name_or_path", "m", "--dataset_name_or_path", *words], RunConfig)
        assert config.dataset_name_or_path == ["a b.csv", "c*"]
