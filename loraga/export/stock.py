"""Reads the LoRA folders that stock PaddleNLP saves, in any of its layouts."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from loraga.adapter.files import (
    ADAPTER_INDEX,
    LORA_CONFIG,
    LORA_WEIGHTS,
    Adapter,
    Init,
    Spec,
    check_factors,
    module_shapes,
)
from loraga.adapter.request import misfits
from loraga.base.pdparams import read_pdparams
from loraga.errors import InputError, raise_problems
from loraga.spec.names import GATE_UP, is_split_by_rows
from loraga.storage import read_json
from loraga.tensor_file import TensorFiles

_RELATED = 0.2  # A started from A₀ if their cosine is at least this. Unrelated factors have about 0.
_VARIANTS = ("pissa", "use_mora", "lora_use_mixer", "do_qat")


def read_stock_adapter(folder: Path, named_init: Path | None) -> Adapter:
    """A stock save of a run from our init, or an adapter of PaddleNLP's own LoRA-GA."""
    config = read_json(folder / LORA_CONFIG)
    problems = [f"{key} is not supported" for key in _VARIANTS if config.get(key)]
    problems += [f"it has no {key}" for key in ("r", "lora_alpha") if not isinstance(config.get(key), int | float)]
    raise_problems(problems, str(folder / LORA_CONFIG))
    scale = (config["r"], float(config["lora_alpha"]), bool(config.get("rslora")))
    spec = Spec(config.get("base_model_name_or_path"), None, "lora_ga", *scale)
    degree = max(config.get("tensor_parallel_degree") or 1, 1)
    stored = _read_factors(folder, degree)
    factors = {name: tensor.astype(np.float32) for name, tensor in stored.items()}

    if "format_version" in config:  # The save holds its record, and any start that it has to cancel.
        return Adapter.from_plain(Spec.read(folder / LORA_CONFIG)[0], factors, folder, {})
    if config.get("loraga"):  # PaddleNLP saves [A, A₀] and [B; −B₀], but leaves the config's `r` as it was.
        if (folder / ADAPTER_INDEX).exists():
            for name in [name for name in factors if name.endswith(f"{GATE_UP}.lora_B")]:
                factors[name] = _join(name, np.split(factors[name], degree, axis=1))  # it was joined as if unfused
        return Adapter.from_plain(spec, factors, folder, {})

    nearby = [path for path in (folder / "init", folder.resolve().parent / "init") if path.is_dir()]
    init_path = named_init or next(iter(nearby), None)
    if init_path is None:
        raise InputError(
            f"{folder} holds rank-r factors from a stock Trainer, which mean nothing without the init that they "
            "started from, and there is no init/ beside it. Name that with --init."
        )
    init = Init.load(init_path)
    check_factors(factors, spec.lora_rank, folder)
    spec = replace(spec, base_fingerprint=init.spec.base_fingerprint)
    raise_problems(misfits(init, spec, module_shapes(factors)), f"{folder} did not start from {init.path}")
    if named_init is None and _likeness(factors, init) < _RELATED:
        raise InputError(
            f"the factors in {folder} don't resemble those in {init.path}, so they probably started elsewhere. "
            "If they did start there, name it with --init."
        )
    if init.spec.method != "lora_ga":
        return Adapter(init.spec, factors, None)
    # Factors of 16 bits started from the rounded init, and that is what their layers cancelled.
    return Adapter(init.spec, factors, {n: init.factors[n].astype(stored[n].dtype).astype(np.float32) for n in factors})


def _likeness(factors: dict[str, np.ndarray], init: Init) -> float:
    pairs = [(factor, init.factors[name]) for name, factor in factors.items() if name.endswith("lora_A")]
    return float(np.median([np.vdot(a, a0) / (np.linalg.norm(a) * np.linalg.norm(a0) or 1) for a, a0 in pairs]))


def _read_factors(folder: Path, degree: int) -> dict[str, np.ndarray]:
    if (folder / ADAPTER_INDEX).exists():
        return dict(TensorFiles.from_index(folder / ADAPTER_INDEX).verified())
    if degree == 1 and (folder / LORA_WEIGHTS).exists():  # Any files of single ranks are for resuming.
        return dict(read_pdparams(folder / LORA_WEIGHTS))
    files = sorted(folder.glob("lora_model_state*.pdparams"))
    if not files:
        raise InputError(f"{folder} has a {LORA_CONFIG} but no LoRA weights")
    shards: dict[str, dict[int, np.ndarray]] = {}
    for file in files:
        tp_rank = re.search(r"tp(\d+)", file.name)
        for name, tensor in read_pdparams(file).items():
            shards.setdefault(name, {})[int(tp_rank[1]) if tp_rank else 0] = tensor
    if not any("tp" in file.name for file in files):
        return {name: parts[0] for name, parts in shards.items()}
    if any(sorted(parts) != list(range(degree)) for parts in shards.values()):
        raise InputError(f"{folder} lacks a file of one of its {degree} tensor shards")
    return {name: _join(name, [parts[index] for index in range(degree)]) for name, parts in shards.items()}


def _join(name: str, parts: list[np.ndarray]) -> np.ndarray:
    """A whole factor from those of the tensor shards."""
    module, _, which = name.rpartition(".")
    if is_split_by_rows(module) != (which == "lora_A"):
        return parts[0]  # every shard has a copy
    if module.endswith(GATE_UP):  # each shard holds its part of gate, then its part of up
        parts = [half for halves in zip(*(np.split(part, 2, axis=1) for part in parts), strict=True) for half in halves]
    return np.concatenate(parts, axis=int(which == "lora_B"))
