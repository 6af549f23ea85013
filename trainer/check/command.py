"""Three short runs on random tokens: a small model in the layout and in one process, and then the user's model."""

import math
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from loraga import console
from loraga.adapter.files import Init
from loraga.base.random_model import write_random_model, write_random_rows
from loraga.compat.distributed import LAUNCHER_VARIABLES
from loraga.compat.imports import child_command
from loraga.config.loading import load_training_keys
from loraga.config.schema import RunConfig
from loraga.errors import InputError, JobFailedError, LoRAGAError
from loraga.launch.degrees import Degrees, is_rank
from loraga.launch.exits import config_command
from loraga.storage import read_json, remove_folder, write_json
from trainer.check import timed
from trainer.metrics import read_metrics

_STEPS, _SMALL_LENGTH = 3, 24
# Sums in another order differ by about 1e-6 in float32, and singular vectors amplify that up to 100-fold.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 3e-2
_ARITHMETIC = """
    device bf16 fp16 fp16_opt_level amp_custom_black_list amp_custom_white_list use_flash_attention recompute
    lora_init loraga_estimator loraga_gradient_offload loraga_keep_base weight_quantize_algo verbose disable_tqdm
""".split()  # noqa: SIM905
_LAYOUT = """
    pipeline_parallel_degree virtual_pp_degree tensor_parallel_degree sequence_parallel data_parallel_degree
    use_expert_parallel sharding sharding_parallel_degree hybrid_parallel_topo_order peer_timeout
""".split()  # noqa: SIM905
_SIZES = """
    model_name_or_path tokenizer_name_or_path revision fuse_attention_qkv fuse_attention_ffn target_modules lora_rank
    lora_dropout loraga_sketch_width max_length per_device_train_batch_size gradient_accumulation_steps
""".split()  # noqa: SIM905
_NO_MODEL = "none"


def main(argv: Sequence[str] | None = None) -> int:
    return config_command("trainer.check.command", argv, _check)


def _check(argv: list[str]) -> None:
    config = load_training_keys(argv, {"model_name_or_path": _NO_MODEL})
    if is_rank() and not config.output_dir:
        raise InputError("output_dir is required under Paddle's launcher, as a folder that all ranks share")
    with tempfile.TemporaryDirectory(prefix="loraga-check-") as name:
        scratch = Path(name)
        results = Path(str(config.output_dir)).expanduser() / ".check" if is_rank() else scratch / "results"
        try:
            _run_all(config, scratch, results)
        finally:
            if console.process_rank() == 0:
                remove_folder(results)


def _run_all(config: RunConfig, scratch: Path, results: Path) -> None:
    degrees = Degrees.from_config(config)
    layout = config.model_dump(include=set(_LAYOUT), exclude_unset=True)
    common = config.model_dump(include=set(_ARITHMETIC), exclude_unset=True)
    common["optim"] = config.optim  # The rates below would otherwise change it.
    common.update(max_steps=_STEPS, save_strategy="no", overwrite_output_dir=True, do_eval=False)
    if config.fp16:
        common["scale_loss"] = 256.0  # At the default scale, the few steps could all overflow.
    small = common | _small_job(degrees, scratch)

    console.say("--- A small random model")
    measured = _train(small | layout, results / "layout", scratch, in_this_rank=is_rank())
    tokens = 4 * degrees.replicas * _SMALL_LENGTH
    if config.model_name_or_path != _NO_MODEL:
        console.say("--- Your model, on rows of max_length")
        rows = config.per_device_train_batch_size * config.gradient_accumulation_steps * degrees.replicas
        data = write_random_rows(scratch / "long.jsonl", rows, config.max_length, vocab=256)  # Any model has these ids.
        keys = common | config.model_dump(include={*_LAYOUT, *_SIZES}, exclude_unset=True)
        keys.update(dataset_name_or_path=str(data), chat_template="none", learning_rate=1e-6)
        keys["loraga_init_samples"] = min(rows, 2 * degrees.replicas)
        measured = _train(keys, results / "model", scratch, in_this_rank=is_rank())
        tokens = rows * config.max_length
    if console.process_rank() != 0:
        return

    lines, problems = _describe(read_json(measured), tokens)
    if degrees.processes > 1:
        console.say("--- The small model in one process")
        small["gradient_accumulation_steps"] *= degrees.replicas
        is_mixed = read_json(_train(small, results / "alone", scratch, in_this_rank=False))["kernels"] != {}
        errors = _differences(results / "layout", results / "alone", is_mixed)
        tolerance = _TOLERANCE_IN_16_BITS if is_mixed else _TOLERANCE
        listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        lines.append(f"  layout     {degrees} differs from one process in {listed}; the limit is {tolerance:g}")
        if not all(error <= tolerance for error in errors.values()):
            problems.append(f"{degrees} doesn't give the result of one process")
    console.say("\n".join(["--- Results", *lines]))
    if problems:
        raise LoRAGAError(f"the check failed: {'; '.join(problems)}")


def _small_job(degrees: Degrees, scratch: Path) -> dict[str, Any]:
    """A Llama, or for expert parallelism a Mixtral, that the layout divides."""
    width, chunks = 128 * math.lcm(2, degrees.tp), degrees.pp * degrees.virtual
    experts = {"model_type": "mixtral", "num_local_experts": 2 * degrees.dp, "num_experts_per_tok": 2 * degrees.dp}
    family = experts | {"num_key_value_heads": width // 128} if degrees.spread_experts else {}
    model = write_random_model(scratch / "small", width, 2 * width, layers=max(2, chunks), shards=1, **family)
    data = write_random_rows(scratch / "short.jsonl", 4 * _STEPS * degrees.replicas, _SMALL_LENGTH)
    step = {"learning_rate": 1e-4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    return {"model_name_or_path": str(model), "dataset_name_or_path": str(data), **step}


def _train(keys: dict[str, Any], output_dir: Path, scratch: Path, *, in_this_rank: bool) -> Path:
    """Do one run, and return the file of its measurements."""
    write_json(scratch / "config.json", keys | {"output_dir": str(output_dir)})
    argv = ["--config", str(scratch / "config.json")]
    if in_this_rank:
        status = timed.main(argv)
    else:
        environment = {key: value for key, value in os.environ.items() if not key.startswith(LAUNCHER_VARIABLES)}
        command = child_command(f"from {timed.__name__} import main; sys.exit(main())")
        status = subprocess.run([*command, *argv], env=environment).returncode
    if status:
        raise JobFailedError(status if status > 0 else 1, "the check failed, because that run did")
    return output_dir / timed.MEASURED


def _describe(measured: dict[str, Any], tokens: int) -> tuple[list[str], list[str]]:
    """The lines of the report, and the problems found. It is no problem if the device lacks a kernel."""
    peaks = ", ".join(map(console.byte_size, measured["peak_bytes"]))
    lines = [
        f"  speed      {tokens / measured['step_seconds']:,.0f} tokens per second, in steps of {tokens:,} tokens",
        f"  memory     {peaks} at the peak of each process, with the init",
    ]
    kernels = measured["kernels"]
    for kernel, verdict in kernels.items():
        lines.append(f"  {kernel:<10} {'fused' if verdict['is_usable'] else 'plain'}: {verdict['text']}")
    if not kernels:
        lines.append("  kernels    plain: the fused ones are for bf16 or fp16 on an accelerator")
    wrong = [kernel for kernel, verdict in kernels.items() if verdict["error"] is not None and not verdict["is_usable"]]
    return lines, [f"the fused {kernel} gives wrong results" for kernel in wrong]


def _differences(found: Path, expected: Path, is_mixed: bool) -> dict[str, float]:
    """The largest relative differences between two runs.

    In 16 bits, rounding turns the singular vectors, so only the singular values are compared.
    """
    pairs: dict[str, list[tuple[Any, Any]]] = {}
    if (expected / "init").exists():
        one, other = Init.load(found), Init.load(expected)
        if is_mixed:
            values = ([module["singular_values"] for module in x.manifest["modules"].values()] for x in (one, other))
            pairs["the singular values"] = list(zip(*values, strict=True))
        else:
            pairs["the init"] = [(one.factors[name], factor) for name, factor in other.factors.items()]
    lines = list(zip(*(read_metrics(folder / "metrics.jsonl") for folder in (found, expected)), strict=True))
    for name, key in (("the loss", "loss"), ("the gradient's norm", "grad_norm")):
        pairs[name] = [(first[key] or math.nan, second[key] or math.nan) for first, second in lines]
    return {name: float(np.max([_relative_error(*pair) for pair in own])) for name, own in pairs.items()}


def _relative_error(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.subtract(found, expected)) / (np.linalg.norm(expected) or 1))
