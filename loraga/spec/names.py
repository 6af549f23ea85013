"""The names of tensors and modules: what one says about its tensor, what a fused one holds, and which are targets."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from loraga.errors import raise_problems
from loraga.tensor_file import Shape

HEAD = "lm_head.weight"
QKV = "qkv_proj"
GATE_UP = "gate_up_fused_proj"
PARTS = {QKV: ("q_proj", "k_proj", "v_proj"), GATE_UP: ("gate_proj", "up_proj")}
_LAYER, _EXPERT = re.compile(r"\.(\d+)\."), re.compile(r"\.experts\.(\d+)\.")


class Fusion(NamedTuple):
    """Which projections are one layer, and so share one adapter."""

    qkv: bool = False
    ffn: bool = False


UNFUSED, FUSED = Fusion(), Fusion(qkv=True, ffn=True)


def hugging_face_name(name: str) -> str:
    return name if name == HEAD else "model." + name.split(".", 1)[1]


def is_transposed(name: str, shape: Shape) -> bool:
    """Whether Transformers stores the tensor the other way round."""
    return len(shape) == 2 and name.endswith(".weight") and not name.endswith("embed_tokens.weight")


def layer_index(name: str) -> int | None:
    index = _LAYER.search(name)
    return int(index[1]) if index else None


def expert_index(name: str) -> int | None:
    """Which routed expert it belongs to, if any."""
    index = _EXPERT.search(name)
    return int(index[1]) if index else None


def has_routed_expert(names: Iterable[str]) -> bool:
    return any(expert_index(name) is not None for name in names)


def of_expert(stack: str, number: int) -> str:
    """The name of one expert's part of a stack, such as `….experts.3.up_proj` for `….experts.up_proj`."""
    return stack.replace(".experts.", f".experts.{number}.")


def is_split_by_rows(module: str) -> bool:
    """Whether tensor parallelism splits the module's inputs, for code that has no live model to ask."""
    return module.endswith(("o_proj", "down_proj", ".w2"))


def fused_parts(name: str, width: int, heads: int, kv_heads: int) -> dict[str, np.ndarray]:
    """The unfused tensors inside `name`, each with its columns. Empty if `name` is not fused.

    `name` is a tensor such as `….qkv_proj.weight` or `….qkv_proj.lora_B`, with `width` columns. Each KV
    head's group of q heads is followed by its k and its v. Gate and up are the two halves.
    """
    if f".{QKV}." in name:
        fused = QKV
        head_dim = width // (heads + 2 * kv_heads)
        pieces = np.split(np.arange(width).reshape(kv_heads, -1), [-2 * head_dim, -head_dim], axis=1)
    elif f".{GATE_UP}." in name:
        fused = GATE_UP
        pieces = np.split(np.arange(width), 2)
    else:
        return {}
    return {name.replace(fused, part): piece.ravel() for part, piece in zip(PARTS[fused], pieces, strict=True)}


def other_forms(module: str) -> list[str]:
    """The parts of a fused module, or the fused module that holds an unfused one."""
    parent, _, kind = module.rpartition(".")
    kinds = PARTS.get(kind) or [fused for fused, parts in PARTS.items() if kind in parts]
    return [f"{parent}.{other}" for other in kinds]


def match_targets(
    modules: dict[str, Shape], patterns: str | Sequence[str], key: str = "target_modules"
) -> dict[str, Shape]:
    """The `modules` that `target_modules` selects.

    A pattern is a regular expression that matches a whole single-model name, or its end from a dot on.
    So `q_proj`, `layers.0.mlp.up_proj` and `.*_proj` all work, as do Hugging Face's names.
    """
    spellings = {}
    for name in modules:
        theirs = hugging_face_name(name)
        wrapped = theirs.replace("model.", "model.language_model.", 1)  # This is its name in a multimodal model.
        spellings[name] = (name, theirs, theirs.replace(GATE_UP, "gate_up_proj"), wrapped)
    chosen: set[str] = set()
    problems = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            expression = re.compile(".*" if pattern == "all-linear" else rf"(?:.*\.)?(?:{pattern})")
        except re.error as error:
            problems.append(f"{key}: {pattern!r} is not a valid pattern ({error.msg})")
            continue
        found = {name for name in modules if any(map(expression.fullmatch, spellings[name]))}
        if not found:
            kinds = ", ".join(dict.fromkeys(name.rsplit(".", 1)[1] for name in modules))
            problems.append(
                f"{key}: {pattern!r} matches nothing. This model has {kinds}, with names such as {next(iter(modules))}."
            )
        chosen |= found
    raise_problems(problems)
    return {name: shape for name, shape in modules.items() if name in chosen}
