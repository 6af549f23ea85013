"""From each module's gradient to its top singular directions. Only thin matrices are summed across processes."""

from dataclasses import dataclass

import numpy as np

from loraga import console
from loraga.adapter.request import InitRequest
from loraga.estimate.accumulate import ModuleGradient
from loraga.estimate.setup import Setup
from loraga.estimate.sizes import PROBES
from loraga.factors.methods import Directions
from loraga.factors.svd import top_singular_vectors


@dataclass(frozen=True)
class Findings:
    """What the manifest says about one module, under these keys."""

    shape: list[int]
    singular_values: list[float]
    squared_norm: float  # This estimates ‖G‖².
    halves_cosine: float | None  # This compares the gradients of the sample's two halves.
    completed_directions: int  # The gradient had too few directions, so this many are seeded ones.
    tokens: int


@dataclass(frozen=True)
class Spectrum:
    top: Directions
    findings: Findings


def find_spectra(setup: Setup, request: InitRequest, gradients: list[ModuleGradient]) -> dict[str, Spectrum]:
    """The spectra that this process answers for. Each module has exactly one such process.

    It empties `gradients`, so that each is freed as soon as it is solved.
    """
    spectra, layout = {}, setup.layout
    bar = console.progress("SVD", len(gradients), "module", hidden=setup.hide_progress)
    with setup.phases.measure("svd"), bar:
        while gradients:
            module = gradients.pop(0)
            spectrum = _spectrum(module, request)
            if layout.tp_rank == 0 and layout.has_first_copy(module.target.weight):
                spectra[module.target.name] = spectrum
            bar.update()
    return spectra


def _spectrum(module: ModuleGradient, request: InitRequest) -> Spectrum:
    gradient, needed = module.gradient, request.config.directions_needed(request.spec.lora_rank)
    probed = gradient.probe().numpy().astype(np.float64)
    solved = top_singular_vectors(gradient.operator(), needed, request.seed, module.target.name)
    top = Directions(solved.left.numpy(), solved.values.numpy(), solved.right.numpy())

    # The probes measure only what the known directions leave of G, where their error is small.
    rest = probed - top.left @ (top.left.T @ probed)
    first = module.first_half.numpy().astype(np.float64)
    norms = np.linalg.norm(first) * np.linalg.norm(probed - first)
    findings = Findings(
        shape=list(gradient.shape),
        singular_values=[float(f"{value:.7g}") for value in top.values],
        squared_norm=float(np.sum(top.values.astype(np.float64) ** 2) + np.sum(rest**2) / PROBES),
        halves_cosine=round(float(np.sum(first * (probed - first)) / norms), 4) if norms else None,
        completed_directions=max(0, needed - solved.found),
        tokens=module.tokens,
    )
    return Spectrum(top, findings)
