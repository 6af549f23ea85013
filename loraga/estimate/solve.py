"""From one module's gradient to its factors and what the manifest says about it."""

from typing import Any

import numpy as np
import paddle

from loraga.adapter.request import InitRequest
from loraga.estimate.gradients import Gradient
from loraga.estimate.sizes import PROBES
from loraga.factors import methods
from loraga.factors.svd import top_singular_vectors


def solve_module(
    name: str, gradient: Gradient, first_half: paddle.Tensor, request: InitRequest
) -> tuple[methods.Factors, dict[str, Any]]:
    """`first_half` is `gradient.probe()` as it stood after half of the sample."""
    spec, config = request.spec, request.config
    needed = config.directions_needed(spec.lora_rank)
    probed = gradient.probe().numpy().astype(np.float64)
    top = top_singular_vectors(gradient.operator(), needed, request.seed, name)
    left, values, right = top.left.numpy(), top.values.numpy(), top.right.numpy()
    if config.method == "lora_ga":
        factors = methods.lora_ga(left, right, spec.lora_rank, spec.scaling, config)
    else:
        assert config.stable_gamma is not None
        factors = methods.lora_one(left, values, right, spec.lora_rank, config.stable_gamma)

    # Probes measure only what the known directions leave, where their error is small.
    rest = probed - left @ (left.T @ probed)
    first = first_half.numpy().astype(np.float64)
    norms = np.linalg.norm(first) * np.linalg.norm(probed - first)
    return factors, {
        "shape": list(gradient.shape),
        "singular_values": [float(f"{value:.7g}") for value in values],
        "squared_norm": float(np.sum(values.astype(np.float64) ** 2) + np.sum(rest**2) / PROBES),
        "halves_cosine": round(float(np.sum(first * (probed - first)) / norms), 4) if norms else None,
        "completed_directions": max(0, needed - top.found),
    }
