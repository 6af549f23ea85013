"""The formats of a quantized weight, and which weights of a model have which."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from loraga.errors import InputError
from loraga.spec.architecture import Architecture
from loraga.spec.names import expert_index, fused_parts, hugging_face_name
from loraga.spec.tensors import Table, linear_modules
from loraga.tensor_file import Shape


@dataclass(frozen=True)
class Scheme:
    """A weight's value is the level of its code, times the scale of its block.

    Blocks are consecutive entries of the whole, unfused weight as [out, in], so they are the same in every layout.
    """

    name: str
    levels: tuple[float, ...] | None  # These are the levels of the 4-bit codes. Without them, a code is an int8.
    block: int | None  # With None, a block is all the inputs of one output.
    scale_dtype: str = "float32"  # A uint8 scale e stands for 2^(e − 127).

    def group(self, inputs: int, held_inputs: int) -> int:
        """How many consecutive inputs are sure to share a scale, wherever rows end and shards cut.

        A block that is cut becomes several groups, each with a copy of its scale.
        """
        return math.gcd(self.block or inputs, inputs, held_inputs)

    def code_bytes(self, inputs: int) -> int:
        return -(-inputs // 2) if self.levels else inputs

    def row_bytes(self, inputs: int, held_inputs: int) -> int:
        """The size of the codes and scales of one output."""
        scales = held_inputs // self.group(inputs, held_inputs)
        return self.code_bytes(held_inputs) + scales * (4 if self.scale_dtype == "float32" else 1)

    def held_bytes(self, shape: Shape, held_shape: Shape) -> int:
        return held_shape[1] * self.row_bytes(shape[0], held_shape[0])


# The NormalFloat levels of QLoRA (arXiv 2305.14314) are quantiles of a normal distribution, with an exact zero.
_NORMAL_FLOATS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

NF4 = Scheme("nf4", _NORMAL_FLOATS, 64)
INT8 = Scheme("weight_only_int8", None, None)
MXFP4 = Scheme("mxfp4", (*_FP4_MAGNITUDES, *(-level for level in _FP4_MAGNITUDES)), 32, "uint8")
SCHEMES = {scheme.name: scheme for scheme in (NF4, INT8, MXFP4)}
STORED_NF4 = "bitsandbytes_nf4"

Schemes = Mapping[str, Scheme]  # The keys are the names of the quantized weights, unfused.


class Quantization(NamedTuple):
    """What an init or adapter records of its base. MXFP4 needs no record, since it has no float original."""

    is_stored_in_nf4: bool = False
    algorithm: str | None = None  # It quantized the float linear weights as they were loaded.

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        stored = STORED_NF4 if self.is_stored_in_nf4 else None
        return "+".join(filter(None, [stored, self.algorithm])) or "none"

    @classmethod
    def parse(cls, text: str) -> "Quantization":
        for is_stored, algorithm in product((False, True), (None, NF4.name, INT8.name)):
            if str(cls(is_stored, algorithm)) == text:
                return cls(is_stored, algorithm)
        raise InputError(f"the recorded quantization {text} is unknown to this release. Upgrade loraga.")


def stored_format(config: dict[str, Any]) -> str | None:
    """What a config.json says its weights are stored in. Only "mxfp4" and `STORED_NF4` can be read."""
    stated = config.get("quantization_config") or {}
    if not isinstance(stated, dict):
        return repr(stated)
    in_4_bits, in_8_bits = (stated.get(key) or stated.get(f"_{key}") for key in ("load_in_4bit", "load_in_8bit"))
    if in_4_bits or in_8_bits:
        return f"bitsandbytes_{stated.get('bnb_4bit_quant_type', 'fp4') if in_4_bits else 'int8'}"
    if stated.get("quant_method"):
        return str(stated["quant_method"])
    if algorithm := stated.get("weight_quantize_algo") or stated.get("quant_type"):
        return f"PaddleNLP's {algorithm}"
    return f"{stated['bits']} bits" if stated.get("bits") else None


def stated_schemes(architecture: Architecture) -> Schemes:
    """How config.json says the weights are stored. It serves where the files aren't at hand, as in a dry run."""
    stated = stored_format(architecture.config)
    if stated == MXFP4.name:
        return {name: MXFP4 for name in _linear_weights(architecture) if expert_index(name) is not None}
    if stated != STORED_NF4:
        return {}
    skipped = list(architecture.config["quantization_config"].get("llm_int8_skip_modules") or [])
    if not str(architecture.config.get("transformers_version", "4.")).startswith("4."):
        skipped.append("experts")  # Later versions stack the experts, which bitsandbytes then passes over.
    weights = _linear_weights(architecture)
    return {name: NF4 for name in weights if not any(f".{x}." in f".{hugging_face_name(name)}" for x in skipped)}


def choose_schemes(architecture: Architecture, stored: Schemes, algorithm: str | None) -> Schemes:
    """A weight keeps the scheme that it is `stored` in, and `algorithm` quantizes the other linear ones."""
    if algorithm == INT8.name and NF4 in stored.values():
        raise InputError(
            f"weight_quantize_algo is {algorithm}, but this model is stored in NF4. Remove it, or use the float model."
        )
    rest = SCHEMES[algorithm] if algorithm else None
    chosen = {name: stored.get(name, rest) for name in _linear_weights(architecture)}
    return {name: scheme for name, scheme in chosen.items() if scheme}


def _linear_weights(architecture: Architecture) -> list[str]:
    return [f"{module}.weight" for module in linear_modules(architecture)]


def table_schemes(architecture: Architecture, table: Table, schemes: Schemes) -> Schemes:
    """`schemes` under the names of a table that may be fused."""
    result = {}
    for name, entry in table.items() if schemes else ():
        parts = fused_parts(name, entry.shape[-1], architecture.heads, architecture.kv_heads) or [name]
        scheme, *others = {schemes.get(part) for part in parts}
        if others:
            raise InputError(
                f"only some parts of {name} are quantized. Set fuse_attention_qkv and fuse_attention_ffn to false."
            )
        if scheme:
            result[name] = scheme
    return result
