"""Every layout, on real ranks, against one process. Those in WIDE are left to `make test-wide`.

The rows start alike. The ranks compute a shared prefix once, and the one process computes it for each row.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from loraga.base.checkpoint import Checkpoint
from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.data.batches.packing import deal
from loraga.data.batches.prefixes import NO_SHARING, Sharing
from loraga.job.memory import stage_memory
from loraga.job.model_plan import ModelPlan
from loraga.launch.degrees import Degrees
from loraga.spec.names import hugging_face_name, is_transposed
from tests.support import families, mishaps, ours, prefixed, quantized, tiny
from tests.support.commands import (
    DISTILL,
    DPO,
    GRPO,
    PPO,
    SFT,
    adapter_factors,
    assert_same_run,
    export,
    init_factors,
    manifest,
    metrics,
    on_ranks,
    run,
    worst_error,
)
from tests.support.rank_jobs import PROBE

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
RL = tiny.ROLLOUTS | {"max_steps": 3, "loraga_init_samples": 32, "learning_rate": 1e-4}
CRITIC = {"critic_lora_rank": 2, "critic_target_modules": ["q_proj", "down_proj"]}
SPREAD = {"use_expert_parallel": True}
IDLE = {"loraga_init_samples": 1, "seed": 3, "max_steps": 3}  # a short row, so experts go short of tokens
MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True, "num_hidden_layers": 12},  # so that layers 1 and 11 both occur
    "odd": {"num_hidden_layers": 5, "vocab_size": tiny.VOCAB + 1},  # uneven stages, and a whole vocabulary
    "tied-pair": {"tie_word_embeddings": True, "num_hidden_layers": 2},
    "qwen2": {"model_type": "qwen2"},
    "gemma": {"model_type": "gemma"},
    "mistral": {"model_type": "mistral", "sliding_window": 12},
    "qwen2-moe": {"model_type": "qwen2_moe"},
    "deep-moe": {"model_type": "qwen2_moe", "num_hidden_layers": 6, "num_experts": 3},
    "mixtral": {"model_type": "mixtral"},
    "one-kv-head": {"model_type": "qwen2", "num_key_value_heads": 1, "num_hidden_layers": 2},
    "odd-shards": {"intermediate_size": 86, "num_hidden_layers": 2},  # The second shard starts within a byte.
    "narrow": {"num_attention_heads": 8, "intermediate_size": 10, "num_hidden_layers": 2},  # k has 8 outputs a shard.
    # On three shards, the second one's two query heads belong to different KV heads.
    "six-heads": {"num_attention_heads": 6, "head_dim": 16, "intermediate_size": 96, "num_hidden_layers": 2},
}
WHITENED = {"lora_init": "whitened", "learning_rate": "auto"}
KEEP = {"keep_other_text": 0.5}
MIXED = {"dataset_weights": [2, 1], "eval_split": 0.2}
DISTILLING = {"max_new_tokens": 4, "num_generations": 2, "loraga_init_samples": 32, "learning_rate": 1e-4}
NEW_TOKENS = {"new_special_tokens": [f"<{number}>" for number in range(8)]}  # The last two grow the vocabulary.
NF4 = {"weight_quantize_algo": quantized.NF4}
SEQUENCE, SHORT = {"sequence_parallel": True}, {"max_steps": 2}
EVERY_FAMILY = families.FAMILIES | families.RECENT
# name: (model, settings that change the result, settings that must not)
CASES = {
    "plain": ("llama", {}, {}),
    "tied": ("tied", {}, {}),
    "odd": ("odd", {}, {}),
    "qwen2": ("qwen2", {}, {}),
    "gemma": ("gemma", {}, {}),
    "mistral": ("mistral", {}, {}),
    "fused": ("llama", FUSED, {}),
    "qwen2-fused": ("qwen2", FUSED, {}),
    "sequence": ("llama", {}, {"sequence_parallel": True}),
    "gemma-sequence": ("gemma", {}, {"sequence_parallel": True}),
    "qwen2-fused-sequence": ("qwen2", FUSED, {"sequence_parallel": True, "recompute": True}),
    "recompute": ("llama", {}, {"recompute": True}),
    "kept": ("llama", {}, {"loraga_keep_base": True}),
    "kept-sequence": ("llama", {}, {"loraga_keep_base": True, "sequence_parallel": True}),
    "top-only": ("llama", {"target_modules": ["layers.3.mlp.up_proj"]}, {}),
    "bottom-only": ("llama", {"target_modules": ["layers.0.self_attn.[vo]_proj"]}, {}),
    "sketch": ("llama", {"loraga_estimator": "sketch", "loraga_sketch_width": 24}, {}),
    "tied-sketch": ("tied", {"loraga_estimator": "sketch", "loraga_sketch_width": 24}, {}),
    "lora-one": ("llama", {"lora_init": "lora_one"}, {}),
    "standard": ("llama", {"lora_init": "standard", "save_steps": 2}, {}),
    "one-row": ("llama", {"loraga_init_samples": 1}, {"loraga_gradient_offload": True}),
    "moe": ("qwen2-moe", {}, {}),
    "deep-moe": ("deep-moe", {"target_modules": "up_proj"}, {}),
    "mixtral": ("mixtral", {}, {}),
    "idle-moe": ("qwen2-moe", IDLE, {}),
    "spread": ("qwen2-moe", {}, SPREAD),
    "spread-mixtral": ("mixtral", {"loraga_estimator": "sketch"}, SPREAD | {"recompute": True}),
    "spread-idle": ("qwen2-moe", IDLE, SPREAD),
    "spread-one": ("qwen2-moe", {"target_modules": "layers.0.mlp.experts.5.up_proj"}, SPREAD),
    "spread-ppo": ("qwen2-moe", RL | CRITIC, SPREAD),
    "grpo": ("llama", RL, {}),
    "ppo": ("llama", RL | CRITIC, {}),
    "ppo-sequence": ("llama", RL | CRITIC, {"sequence_parallel": True}),
    "tied-ppo": ("tied", RL | CRITIC, {}),
    "one-kv-head": ("one-kv-head", {}, {}),
    "one-kv-head-sequence": ("one-kv-head", {}, SEQUENCE),
    "one-kv-head-fused": ("one-kv-head", FUSED | {"loraga_estimator": "sketch"}, {}),
    "one-kv-head-fused-sequence": ("one-kv-head", FUSED | {"loraga_estimator": "sketch"}, SEQUENCE),
    "six-heads": ("six-heads", {}, {}),
    "moe-sequence": ("family-ernie-moe", SHORT, SEQUENCE),
    "sinks-sequence": ("family-gpt-oss", SHORT, SEQUENCE | {"recompute": True}),
    "spread-sequence": ("family-gpt-oss", SHORT, SEQUENCE | SPREAD),
    "capped-grpo": ("family-gemma2", RL, {}),
    "mixed": ("one-kv-head", MIXED | {"zero_padding": True, "max_length": 64}, {}),
    "mixed-ppo": ("one-kv-head", MIXED | RL | CRITIC, {}),
    "whitened": ("llama", WHITENED, {}),
    "whitened-sequence": ("one-kv-head", WHITENED | KEEP | FUSED | {"loraga_estimator": "sketch"}, SEQUENCE),
    "retry": ("one-kv-head", {"learning_rate": "auto"}, {}),  # These are the defaults, with two planted NaNs.
    "whitened-step": ("one-kv-head", {"optim": "whitened", "learning_rate": 3e-3}, {}),
    "spread-whitened": ("qwen2-moe", WHITENED | KEEP, SPREAD),
    # Rows of 176 end within blocks, and each shard's 32 or 88 inputs cut them.
    "nf4": ("llama", NF4, {}),
    "nf4-sequence": ("qwen2", NF4 | FUSED | WHITENED | KEEP, SEQUENCE | {"recompute": True}),
    "nf4-ppo": ("one-kv-head", NF4 | RL | CRITIC, SEQUENCE),
    "nf4-odd": ("odd-shards", NF4 | {"loraga_estimator": "sketch", "target_modules": ["k_proj", "down_proj"]}, {}),
    "deep-nf4": ("deep-moe", NF4 | SHORT | {"target_modules": "o_proj"}, {}),
    "int8-grpo": ("llama", RL | {"weight_quantize_algo": quantized.INT8}, {}),
    "spread-nf4": ("qwen2-moe", NF4, SPREAD),
    "mxfp4": ("family-mxfp4", SHORT, SEQUENCE),
    # Blocks of 24 x 48 end within both axes, and the shards cut them along both.
    "fp8": ("fp8", SHORT | FUSED, {"recompute": True}),
    "spread-fp8": ("family-fp8", SHORT, SPREAD),
    "spread-mxfp4-grpo": ("family-mxfp4", RL, SPREAD),
    "whitened-ppo": ("llama", RL | CRITIC | WHITENED, {}),
    "dpo": ("one-kv-head", {"learning_rate": "auto", "sft_loss_ratio": 0.2}, {}),
    "dpo-orpo": ("one-kv-head", NF4 | {"loss_type": "orpo", "loraga_init_samples": 1}, SEQUENCE),
    "dpo-onward": ("tied-pair", {"reference_policy": "start"}, {}),  # It goes on from the result of "tokens".
    "distill": ("one-kv-head", DISTILLING | {"teacher_quantize_algo": quantized.NF4}, {}),
    "tokens": ("tied-pair", NEW_TOKENS, {}),
    "tokens-sequence": ("one-kv-head", NEW_TOKENS | {"learning_rate": "auto"}, SEQUENCE),
    "narrow": ("narrow", {"lora_rank": 12, "learning_rate": "auto"}, {}),
    "narrow-ppo": ("narrow", RL | WHITENED | {"lora_rank": 12, "critic_lora_rank": 20}, SEQUENCE),
}
CASES |= {f"family-{name}": (f"family-{name}", SHORT, {}) for name in families.FAMILIES}
CASES |= {f"family-{name}": (f"family-{name}", SHORT | NF4, {"recompute": True}) for name in families.RECENT}
SPLIT_TOKENS = ["qwen3.5", "gemma4", "gemma4-moe", "gemma4-unified", "deepseek", "olmo3"]
CASES |= {f"sequence-{name}": (f"family-{name}", SHORT, SEQUENCE) for name in SPLIT_TOKENS}
CASES |= {f"spread-family-{name}": (*CASES[f"family-{name}"][:2], SPREAD) for name in families.mixtures(EVERY_FAMILY)}
CASES["deep-shared-kv"] = ("family-deep-gemma4", SHORT, {})
AFTER_SFT = ["dpo", "distill", "tokens", "dpo-onward"]
# These measure their drift, as each layout's first case does. Their models have a chat template.
DRIFTING = ["dpo-onward", "six-heads", "deep-shared-kv", "sequence-qwen3.5", "sequence-deepseek", "spread-sequence"]
MIXES = ["mixed", "mixed-ppo"]
METHODS = ["plain", "kept", "sketch", "lora-one", "standard", "top-only", "recompute"]
COMMON = [*METHODS, "qwen2", "gemma"]  # Families differ in how they are split, which data replicas don't do.
PP, TP, DP = "pipeline_parallel_degree", "tensor_parallel_degree", "data_parallel_degree"
LAYOUTS = {
    "pp2": ({PP: 2}, [*COMMON, "tied", "odd", "bottom-only", "qwen2-fused", "grpo", "ppo", "moe", "idle-moe"]),
    "pp4": ({PP: 4}, ["plain", "odd", "top-only"]),
    "pp3-virtual2": (
        {PP: 3, "virtual_pp_degree": 2},
        ["tied", "tied-sketch", "tied-ppo", "deep-moe", "deep-nf4", "deep-shared-kv"],
    ),
    "tp2": (
        {TP: 2},
        [
            *COMMON,
            "tied",
            "odd",
            "mistral",
            "fused",
            "sequence",
            "kept-sequence",
            "gemma-sequence",
            "qwen2-fused-sequence",
            "grpo",
            "ppo",
            "ppo-sequence",
            "idle-moe",
            "mixtral",
            "one-kv-head",
            "one-kv-head-fused-sequence",
            "sinks-sequence",
            "whitened-sequence",
            "whitened-step",
            "narrow",
            "narrow-ppo",
        ],
    ),
    "dp2": ({DP: 2}, [*METHODS, "one-row", "grpo", "ppo", "idle-moe", "mixtral", "whitened", "nf4", "retry", "dpo"]),
    "experts2": (
        {DP: 2} | SPREAD,
        [
            *("spread-whitened", "spread", "spread-mixtral", "spread-idle", "spread-one", "spread-ppo"),
            *("spread-nf4", "spread-mxfp4-grpo", "spread-fp8"),
        ],
    ),
    "sharding2": (
        {"sharding": "stage1", "sharding_parallel_degree": 2},
        ["whitened", *METHODS, "whitened-ppo", "idle-moe", "nf4", "retry"],
    ),
    "pp2-tp2": (
        {PP: 2, TP: 2},
        ["whitened", "tied", "fused", "kept-sequence", "ppo", "nf4-sequence", "fp8", *AFTER_SFT],
    ),
    "pp2-dp2": ({PP: 2, DP: 2}, ["plain", "top-only", "sketch", "one-row", "idle-moe", "spread", *MIXES]),
    "pp2-sharding2": (
        {PP: 2, "sharding": "stage1", "sharding_parallel_degree": 2},
        ["plain", "top-only", "tokens", "distill"],
    ),
    "tp2-dp2": ({TP: 2, DP: 2}, ["plain", "sketch", "spread-idle", "spread-sequence", "dpo-orpo", "tokens-sequence"]),
    "tp3": ({TP: 3}, ["six-heads"]),
    "tp4": ({TP: 4}, ["plain", "sequence-deepseek"]),  # The drift's six chats don't fill four shards evenly.
    "families-pp2-tp2": (
        {PP: 2, TP: 2},
        ["nf4-odd", "nf4-ppo", "int8-grpo", "mxfp4", "nf4", "sketch", "lora-one", "retry"]
        + ["gemma", "qwen2-fused-sequence"]
        + ["one-kv-head-sequence", "one-kv-head-fused", "moe-sequence", "capped-grpo"]
        + [f"family-{name}" for name in EVERY_FAMILY]
        + [f"sequence-{name}" for name in SPLIT_TOKENS],
    ),
    "families-experts2": (
        {DP: 2} | SPREAD,
        ["spread", *(f"spread-family-{name}" for name in families.mixtures(EVERY_FAMILY))],
    ),
}
WIDE = set(LAYOUTS) - {"pp2-tp2"}


def row(layout, *values):
    return pytest.param(layout, *values, marks=[pytest.mark.wide] * (layout in WIDE))


def every_case(wanted=lambda case: True):
    rows = [row(layout, case) for layout in LAYOUTS for case in LAYOUTS[layout][1] if wanted(case)]
    return pytest.mark.parametrize(("layout", "case"), rows)


def degrees(layout):
    keys = (PP, "virtual_pp_degree", TP, DP, "sharding_parallel_degree")
    return Degrees(*(LAYOUTS[layout][0].get(key, 1) for key in keys))


def is_long(layout, case):
    """A layout's first case takes six steps of four micro-batches, into a second epoch, and is resumed halfway.

    The others take the first epoch's three steps, of which the last is short.
    """
    return case in (LAYOUTS[layout][1][0], "retry")


def layout_keys(layout, case):
    """Two micro-batches on a replica are enough to accumulate, and to take two stages through their whole schedule."""
    split = degrees(layout)
    micro_batches = 4 if is_long(layout, case) or split.pp > 2 or split.replicas > 1 else 2
    sizes = {"per_device_train_batch_size": 8 // micro_batches}
    sizes["gradient_accumulation_steps"] = micro_batches // split.replicas
    return LAYOUTS[layout][0] | sizes | CASES[case][2]


def command(case):
    commands = {"dpo": DPO, "distill": DISTILL, "grpo": GRPO, "ppo": PPO}
    return next((module for word, module in commands.items() if word in case), SFT)


class Runs:
    """Each layout is launched once, on first use, with all of its cases."""

    def __init__(self, folder, data):
        self.folder, self.data = folder, data
        self.models = {name: tiny.write_model(folder / name, **options) for name, options in MODELS.items()}
        self.models |= {f"family-{name}": families.write(folder / f"family-{name}", name) for name in EVERY_FAMILY}
        self.models["family-mxfp4"] = quantized.pack_experts_at_random(families.write(folder / "mxfp4", "gpt-oss"))
        for name, floats in (("fp8", "llama"), ("family-fp8", "family-qwen3-moe")):
            self.models[name], _ = quantized.write_as_fp8(self.models[floats], folder / name)
        deep = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
        self.models["family-deep-gemma4"] = families.write(folder / "deep", "gemma4", **deep, num_kv_shared_layers=3)
        for case in DRIFTING:
            tiny.write_tokenizer(self.models[CASES[case][0]], chat_template=tiny.TEMPLATE)
        self.launched = {}
        (folder / "pairs").mkdir()
        tiny.write_jsonl(folder / "pairs" / "train.jsonl", tiny.pair_rows(17, seed=1))  # The third step has one pair.
        tiny.write_jsonl(folder / "pairs" / "dev.jsonl", tiny.pair_rows(5, seed=2))
        (folder / "grown").mkdir()
        for name in ("train.jsonl", "dev.jsonl"):
            rows = tiny.read_jsonl(data / name)
            grown = [{key: [264 + n % 2 if 0 < n < 40 else n for n in row[key]] for key in row} for row in rows]
            tiny.write_jsonl(folder / "grown" / name, grown)

    def settings(self, layout, case, output):
        model, decisive, _ = CASES[case]
        # Adam's first step is g / (|g| + ε), so it multiplies the rounding of a gradient near zero by up to 1 / ε.
        # That rounding is about 1e-9 here and differs between processors. At ε = 1e-8 it can be a tenth of a step.
        common = {"adam_epsilon": 1e-5, "save_steps": 3}
        common |= {"max_steps": 6} if is_long(layout, case) else {"max_steps": 3, "evaluation_strategy": "no"}
        common["eval_drift"] = is_long(layout, case) or CASES[case][:2] in [CASES[name][:2] for name in DRIFTING]
        if command(case) == DPO:
            common["dataset_name_or_path"] = str(self.folder / "pairs")
        if case == "dpo-onward":
            common["init_adapter_path"] = str(self.reference(layout, "tokens"))
        if case == "distill":
            common["teacher_model_name_or_path"] = str(self.models["odd-shards"])
        if "tokens" in case:
            common["dataset_name_or_path"] = str(self.folder / "grown")
        if case in MIXES:
            common["dataset_name_or_path"] = [str(self.data / name) for name in ("train.jsonl", "dev.jsonl")]
        return tiny.settings(self.models[model], self.data, output) | tiny.TWO_PASSES | common | decisive

    def reference(self, layout, case):
        twin = next(name for name, other in CASES.items() if other[:2] == CASES[case][:2])
        output = self.folder / "one-process" / ("long" if is_long(layout, case) else "short") / twin
        with patch("loraga.model.builder.exact_sharing", return_value=NO_SHARING), mishaps.planned_for(output):
            return output if output.exists() else run(command(case), self.settings(layout, case, output))

    def result(self, layout, name):
        if layout not in self.launched:
            self.launched[layout] = False
            cases = LAYOUTS[layout][1]
            resumed = cut_back_to_step_3(self.reference(layout, cases[0]), self.folder / layout / "resumed")
            outputs = [*((case, self.folder / layout / case) for case in cases), (cases[0], resumed)]
            jobs = [(command(c), self.settings(layout, c, output) | layout_keys(layout, c)) for c, output in outputs]
            on_ranks(degrees(layout).processes, jobs, self.folder / layout / "logs")
            self.launched[layout] = True
        assert self.launched[layout], "the launch failed in an earlier test"
        return self.folder / layout / name


def halves_cosines(output):
    return {name: module["halves_cosine"] for name, module in manifest(output)["modules"].items()}


def cut_back_to_step_3(finished, copy):
    shutil.copytree(finished, copy, ignore=shutil.ignore_patterns("adapter", "checkpoint-6"))
    return copy


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    data = tmp_path_factory.mktemp("prefixed")
    tiny.write_jsonl(data / "train.jsonl", prefixed.token_rows(21, seed=1))
    tiny.write_jsonl(data / "dev.jsonl", prefixed.token_rows(5, seed=2))
    return Runs(tmp_path_factory.mktemp("layouts"), data)


def test_the_micro_batches_of_these_runs_hold_shared_prefixes(runs):
    """In every layout, a step's eight rows are dealt into four micro-batches, or into two."""
    rows = ours.as_rows(tiny.read_jsonl(runs.data / "train.jsonl"))
    for start in range(len(rows) - 7):
        step = rows[start : start + 8]
        assert sum(map(Sharing().size, deal(step, 4, Sharing()))) < NO_SHARING.size(step)


@every_case()
def test_gives_the_one_process_result(runs, layout, case):
    output, expected = runs.result(layout, case), runs.reference(layout, case)
    if case not in ("standard", "dpo-onward"):
        assert worst_error(init_factors(output), init_factors(expected)) < 1e-3
        tokens = [
            {n: m["tokens"] for n, m in manifest(folder)["modules"].items() if ".experts." in n}
            for folder in (output, expected)
        ]
        assert tokens[0] == tokens[1]
        assert halves_cosines(output) == pytest.approx(halves_cosines(expected), abs=1e-3)
        rates = [manifest(folder).get("learning_rate", {}).get("trial_rate", 0) for folder in (output, expected)]
        assert rates[0] == pytest.approx(rates[1], rel=0.01)  # It is stored with three digits.
    assert_same_run(output, expected)

    ranks = [json.loads(path.read_text()) for path in sorted(output.glob("held-*.json"))]
    assert len(ranks) == degrees(layout).processes
    for name in {name for held in ranks for name in held if ".lora_" in name}:
        copies = [held[name] for held in ranks if name in held]
        assert len({copy["digest"] for copy in copies}) == (degrees(layout).tp if copies[0]["split"] else 1), name
        holders = 1 if "spread" in case and ".experts." in name else degrees(layout).replicas
        assert len(copies) == holders * degrees(layout).tp, name


@every_case(lambda case: case == "retry")
def test_every_rank_went_back_twice(runs, layout, case):
    training = json.loads((runs.result(layout, case) / "adapter" / "loraga.json").read_text())["training"]
    assert training["learning_rate"] == training["auto_rate"]["value"] / 4


@pytest.mark.parametrize(("case", "step"), [("standard", 2), ("plain", 3)])
@pytest.mark.wide
def test_the_comparison_catches_one_shard_of_one_factor_that_stopped_training(runs, case, step, tmp_path):
    output, name = shutil.copytree(runs.result("tp2", case), tmp_path / "copy"), "llama.layers.3.mlp.gate_proj.lora_B"
    factors = adapter_factors(output / "adapter")
    factors[name][:, 88:] = adapter_factors(output / f"checkpoint-{step}")[name][:, 88:]
    save_file(factors, output / "adapter" / "peft_model-00001-of-00001.safetensors")
    with pytest.raises(AssertionError):
        assert_same_run(output, runs.reference("tp2", case))


@every_case(lambda case: command(case) == SFT and case not in ("standard", "one-row"))
def test_the_dry_run_predicts_what_each_rank_holds(runs, layout, case):
    output = runs.result(layout, case)
    settings = runs.settings(layout, case, output) | layout_keys(layout, case)
    config = check_config(settings, RunConfig)
    stages = stage_memory(ModelPlan.make(config, "cpu"))
    ranks = [json.loads(path.read_text()) for path in sorted(output.glob("weights-*.json"))]
    for process, held in zip(manifest(output)["processes"], ranks, strict=True):
        assert held["bytes"] == stages[process["stage"]].weights
        if held["replica"] == 0:  # Another replica's experts may have other targets.
            assert process["gradient_bytes"] == getattr(stages[process["stage"]], config.loraga_config().estimator)


@pytest.mark.parametrize("layout", [row(layout) for layout in LAYOUTS])
def test_resumes_from_and_into_one_process(runs, layout, tmp_path):
    case = LAYOUTS[layout][1][0]
    expected = runs.reference(layout, case)
    back = cut_back_to_step_3(runs.result(layout, case), tmp_path / "back")
    run(SFT, runs.settings(layout, case, back), loraga_keep_base=True)  # the other base mode, too
    for output, source in ((runs.result(layout, "resumed"), expected), (back, runs.result(layout, case))):
        assert_same_run(output, expected)
        assert [line["step"] for line in tiny.read_jsonl(output / "metrics.jsonl")] == list(range(7))
        written = [Path(folder, "init", "manifest.json").stat().st_mtime_ns for folder in (output, source)]
        assert written[0] == written[1], "the init was run again"


@pytest.mark.parametrize(
    ("layout", "case", "stages"),
    [
        ("pp2-tp2", "tied", [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]),
        row("pp4", "odd", [[0, 1], [2], [3], [4]]),
        row("pp2", "odd", [[0, 1, 2], [3, 4]]),
        row("pp3-virtual2", "tied", [[0, 1, 6, 7], [2, 3, 8, 9], [4, 5, 10, 11]]),
    ],
)
def test_a_rank_holds_only_its_stage_and_shard(runs, layout, case, stages):
    output, split = runs.result(layout, case), degrees(layout)
    processes = json.loads((output / "init" / "manifest.json").read_text())["processes"]
    whole_gradient = 4 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 176)  # bytes in one layer
    for process_rank, process in enumerate(processes):
        held = json.loads((output / f"held-{process_rank}.json").read_text())
        own = stages[process["stage"]]
        assert sorted({int(name.split(".")[2]) for name in held if ".layers." in name}) == own
        assert all(held[f"llama.layers.{i}.mlp.up_proj.weight"]["shape"] == [64, 176 // split.tp] for i in own)
        probes = 4 * 16 * (64 + 64 + 32 + 176 + len(own) * (6 * 64 + 176))
        assert 0 <= process["gradient_bytes"] - len(own) * whole_gradient // split.tp <= probes


@every_case()
def test_the_ranks_stream_their_policy_and_can_switch_it_off(runs, layout, case, tmp_path):
    output, base = runs.result(layout, case), runs.models[CASES[case][0]]
    merged = export(output / "adapter", "merged", tmp_path / "merged", "--dtype", "float32")
    expected, streamed = load_file(merged / "model.safetensors"), load_file(output / "stream.safetensors")
    if CASES[case][0].startswith("family-"):  # The stream has a tensor for each module, however the files join them.
        checkpoint = Checkpoint(merged)
        tensors = {name: checkpoint.read(name) for name in checkpoint.table}
        expected = {hugging_face_name(n): t.T if is_transposed(n, t.shape) else t for n, t in tensors.items()}
    expected.setdefault("lm_head.weight", expected["model.embed_tokens.weight"])
    assert worst_error(streamed, expected) < 1e-6
    algorithm = CASES[case][1].get("weight_quantize_algo")
    if algorithm and not CASES[case][0].startswith("family-"):  # This reference knows only Llama's names.
        base, algorithm = quantized.write_dequantized(base, tmp_path / "dequantized", algorithm), None
    for decoder, file in ((ours.load(merged), "logits.npy"), (ours.load(base, algorithm), "reference-logits.npy")):
        np.testing.assert_allclose(np.load(output / file), ours.logits(decoder, [PROBE]), atol=1e-4)


@every_case(lambda case: command(case) in (GRPO, PPO, DISTILL))
def test_each_replicas_engine_gives_the_policys_logits(runs, layout, case):
    output = runs.result(layout, case)
    policy = np.load(output / "logits.npy")
    assert np.abs(policy - np.load(output / "reference-logits.npy")).max() > 1e-2
    for replica in range(degrees(layout).replicas):
        np.testing.assert_allclose(np.load(output / f"engine-logits-{replica}.npy"), policy, atol=1e-4)
    assert max(metrics(output, "gen_kl_error").values()) < 1e-5
    if command(case) == PPO:
        file = "checkpoint-2/optimizer_state.safetensors"
        assert worst_error(load_file(output / file), load_file(runs.reference(layout, case) / file)) < 2e-3
