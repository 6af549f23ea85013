"""How PaddleNLP lays out q, k and v, or gate and up, in one fused layer."""

from typing import NamedTuple

import numpy as np

QKV = "qkv_proj"
GATE_UP = "gate_up_fused_proj"
PARTS = {QKV: ("q_proj", "k_proj", "v_proj"), GATE_UP: ("gate_proj", "up_proj")}


class Fusion(NamedTuple):
    """Which projections are one layer, and so share one adapter."""

    qkv: bool = False
    ffn: bool = False


UNFUSED, FUSED = Fusion(), Fusion(qkv=True, ffn=True)


def fused_parts(name: str, width: int, heads: int, kv_heads: int) -> dict[str, np.ndarray]:
    """The unfused tensors inside `name`, each with its columns. Empty if `name` is not fused.

    `name` is a tensor such as `….qkv_proj.weight` or `….qkv_proj.lora_B`, with `width` columns. Each KV
    head's group of q heads is followed by its k and its v. Gate and up are the two halves.
    """
    columns = np.arange(width)
    if f".{QKV}." in name:
        fused = QKV
        head_dim = width // (heads + 2 * kv_heads)
        pieces = np.split(columns.reshape(kv_heads, -1), [-2 * head_dim, -head_dim], axis=1)
    elif f".{GATE_UP}." in name:
        fused = GATE_UP
        pieces = np.split(columns, 2)
    else:
        return {}
    return {name.replace(fused, part): piece.ravel() for part, piece in zip(PARTS[fused], pieces, strict=True)}


def other_forms(module: str) -> list[str]:
    """The parts of a fused module, or the fused module that holds an unfused one."""
    parent, _, kind = module.rpartition(".")
    kinds = PARTS.get(kind) or [fused for fused, parts in PARTS.items() if kind in parts]
    return [f"{parent}.{other}" for other in kinds]
