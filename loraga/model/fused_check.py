"""Compares each fused kernel with its plain form, on this device and at a model's own sizes.

Whether a kernel exists depends on the device, its generation, the dtype and the size of a head, so each is tried.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import paddle

from loraga import console, seeding
from loraga.compat.layers import dtype_name, full_precision
from loraga.model import fused
from loraga.model.attention import AttentionPlan, Heads
from loraga.model.fused import Kernel
from loraga.model.kernels import gated, rms_norm
from loraga.spec.architecture import Architecture
from loraga.spec.mixers import Attention
from loraga.spec.tensors import tensor_table

# Rounding to bfloat16 leaves about 0.5% in a result, and a wrong mask or pairing leaves tens of percent.
_TOLERANCE = 0.03
SHORT_ROWS, LONG_ROWS = (21, 1, 12), (700, 1, 420)  # From 1,024 tokens on, the attention kernel skips masked blocks.
_WINDOW = 9  # A model's own window would not show in so few tokens.
_FORKED_ROWS = (np.arange(7), np.arange(4, _WINDOW))  # Every trial also has two rows that share four tokens.

Compute = Callable[..., paddle.Tensor]  # It takes the kernels to use, and then the inputs.


@dataclass(frozen=True)
class Verdict:
    error: float | None = None  # This is the largest relative error of an output or a gradient, if the kernel ran.
    lack: str | None = None  # Otherwise, this says why it didn't.

    @property
    def is_usable(self) -> bool:
        return self.error is not None and self.error <= _TOLERANCE

    def __str__(self) -> str:
        return self.lack or f"it differs from the plain form by {self.error:.1e}"


def check_kernels(
    architecture: Architecture,
    dtype: str,
    weight_dtype: str,
    *,
    attention: bool = True,
    rows: Sequence[int] = SHORT_ROWS,
) -> dict[Kernel, Verdict]:
    """A verdict on each kernel whose work the model has. `dtype` is that of mixed precision.

    Without `attention`, that kernel and the rotary one are never called. `rows` are the lengths of the trial's rows.
    """
    verdicts: dict[Kernel, Verdict] = {}
    specs = list(filter(fused.fits_attention, architecture.attentions))
    if any(spec.score_cap for spec in specs):
        verdicts["attention"] = Verdict(lack="it can't cap this model's scores")
    if not all(map(fused.fits_rotary, specs)):
        verdicts["rotary"] = Verdict(lack="it can't turn only a part of each head")
    positions = np.concatenate([*(np.arange(length) for length in rows), *_FORKED_ROWS])
    for kernel, compute, widths in _cases(architecture, weight_dtype, positions):
        if kernel == "rotary" and not verdicts["attention"].is_usable:
            verdicts[kernel] = Verdict(lack="the plain attention turns its own queries and keys")
        elif kernel == "attention" and not attention:
            verdicts[kernel] = Verdict(lack="use_flash_attention is false")
        elif kernel not in verdicts or verdicts[kernel].is_usable:
            verdicts[kernel] = _compare(kernel, compute, [(len(positions), width) for width in widths], dtype)
    if not attention:
        return {kernel: verdict for kernel, verdict in verdicts.items() if kernel not in ("attention", "rotary")}
    return verdicts


def usable_kernels(verdicts: Mapping[Kernel, Verdict], user: str) -> frozenset[Kernel]:
    """Warns of each kernel that `user` has to do without."""
    for kernel, verdict in verdicts.items():
        if not verdict.is_usable:
            console.warn(f"{user} has the plain, slower form of Paddle's fused {kernel}, because {verdict}")
    return frozenset(kernel for kernel, verdict in verdicts.items() if verdict.is_usable)


def _cases(
    architecture: Architecture, weight_dtype: str, positions: np.ndarray
) -> Iterator[tuple[Kernel, Compute, list[int]]]:
    specs = list(filter(fused.fits_attention, architecture.attentions))
    for kernel in ("attention", "rotary"):
        for spec in specs:
            widths = [count * spec.head_dim for count in (spec.heads, spec.kv_heads, spec.kv_heads)]
            yield kernel, partial(_attend, replace(spec, window=spec.window and _WINDOW), positions), widths
    for width in {entry.shape[0] for entry in tensor_table(architecture).values() if entry.role == "norm"}:
        weight = (1 + 0.1 * _drawn((1, width))[0]).astype(weight_dtype)
        yield "norm", lambda kernels, x, weight=weight: rms_norm(x, weight, architecture.norm, kernels), [width]
    sizes = [mlp.size for layer in architecture.layers for mlp in layer.mlps if mlp.activation == "silu"]
    if sizes:
        yield "swiglu", lambda kernels, gate, up: gated(gate, up, "silu", kernels), [sizes[0]] * 2


def _attend(
    spec: Attention, positions: np.ndarray, kernels: frozenset[Kernel], *inputs: paddle.Tensor
) -> paddle.Tensor:
    q, k, v = inputs
    sinks = _drawn((1, spec.heads))[0] if spec.sinks else None
    return AttentionPlan(positions, spec, kernels, dtype_name(q)).mix(Heads(0, spec, q, k, v, sinks))


def _drawn(shape: tuple[int, int], number: int = 0) -> paddle.Tensor:
    return paddle.to_tensor(seeding.gaussian(shape, 0, "kernel check", number))


def _compare(kernel: Kernel, compute: Compute, shapes: list[tuple[int, int]], dtype: str) -> Verdict:
    def results(kernels: frozenset[Kernel], compute_dtype: str) -> list[np.ndarray]:
        inputs = [_drawn(shape, number).astype(dtype).astype(compute_dtype) for number, shape in enumerate(shapes)]
        for tensor in inputs:
            tensor.stop_gradient = False
        with paddle.enable_grad(), full_precision():
            output = compute(kernels, *inputs).astype("float32")
            (output * _drawn(shapes[0], len(shapes))).sum().backward()
        return [tensor.astype("float32").numpy() for tensor in (output, *(x.grad for x in inputs))]

    expected = results(frozenset(), "float32")
    try:
        found = results(frozenset([kernel, "attention"] if kernel == "rotary" else [kernel]), dtype)
    except Exception as error:  # Paddle reports a missing kernel in many ways.
        return Verdict(lack="it failed: " + re.sub(r"\s+", " ", str(error)).strip()[:200])
    errors = [np.linalg.norm(one - other) / np.linalg.norm(other) for one, other in zip(found, expected, strict=True)]
    return Verdict(float(np.max(errors)))
