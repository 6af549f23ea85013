"""Quantized models by the definitions, a block at a time, written without any of the package's code."""

import json
import re
import shutil
from statistics import NormalDist

import numpy as np
from safetensors.numpy import load_file, save_file

NF4, INT8 = "nf4", "weight_only_int8"
LINEAR = re.compile(r".*\.(\w+_proj|w[123])\.weight")


def normal_floats():
    """QLoRA's construction: eight quantiles above zero and seven below, scaled to end at 1."""
    above, below = ([NormalDist().inv_cdf(p) for p in np.linspace(0.9677083, 0.5, n + 1)[:-1]] for n in (8, 7))
    return np.sort([*above, 0, *np.negative(below)]) / above[0]


def nf4_codes(weight):
    """The codes and scales of a flattened [out, in]."""
    blocks, levels = np.split(weight.ravel().astype("float64"), range(64, weight.size, 64)), normal_floats()
    scales = np.array([np.abs(block).max() for block in blocks])
    codes = [np.abs(block[:, None] - scale * levels).argmin(1) for block, scale in zip(blocks, scales, strict=True)]
    return np.concatenate(codes), scales


def dequantized(weight, algorithm):
    if algorithm == INT8:
        scales = np.abs(weight).max(1, keepdims=True) / np.float32(127)
        return np.rint(weight / scales) * scales
    codes, scales = nf4_codes(weight)
    return (normal_floats()[codes] * np.repeat(scales, 64)[: weight.size]).reshape(weight.shape).astype("float32")


def _rewritten(base, folder, convert):
    shutil.copytree(base, folder)
    tensors = {}
    for name, tensor in load_file(base / "model.safetensors").items():
        tensors |= convert(name, tensor) or {name: tensor}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_dequantized(base, folder, algorithm):
    """A float model that computes the function of the quantized `base`."""
    return _rewritten(base, folder, lambda name, w: LINEAR.fullmatch(name) and {name: dequantized(w, algorithm)})


def write_as_bitsandbytes(base, folder, skipped=(), **changes):
    def convert(name, weight):
        if not LINEAR.fullmatch(name) or name.split(".")[-2] in skipped:
            return None
        codes, scales = nf4_codes(weight)
        codes = np.append(codes, [0] * (len(codes) % 2)).astype("uint8")
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": weight.shape} | changes
        return {
            name: (16 * codes[::2] + codes[1::2])[:, None],
            f"{name}.absmax": scales.astype("float32"),
            f"{name}.quant_map": normal_floats().astype("float32"),
            f"{name}.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), "uint8"),
        }

    _rewritten(base, folder, convert)
    stated = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = stated | {"llm_int8_skip_modules": list(skipped)}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def pack_experts_at_random(folder):
    """Gives the checkpoint the published form, with values large enough to reach the activation's limit."""
    rng, tensors = np.random.default_rng(0), load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), "uint8")
        largest = 126 if name.endswith("gate_up_proj") else 120
        tensors[f"{name}_scales"] = rng.integers(largest - 3, largest, (experts, outputs, inputs // 32), "uint8")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
