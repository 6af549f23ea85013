"""From each module's gradient to its top singular directions. Only thin matrices are summed across processes."""

from dataclasses import dataclass

import numpy as np
import paddle

from loraga import console, seeding
from loraga.adapter.request import InitRequest
from loraga.estimate.collect import Modules, ModuleSums
from loraga.estimate.curvature import Curvature
from loraga.estimate.setup import Setup
from loraga.estimate.sizes import PROBES
from loraga.factors.methods import Directions
from loraga.factors.svd import top_singular_vectors


@dataclass(frozen=True)
class Findings:
    """What the manifest says about one module, under these keys. For the whitened init, G is whitened."""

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
    curvature: Curvature | None  # If there is one, `top` belongs to the whitened gradient.


def find_spectra(setup: Setup, request: InitRequest, modules: Modules) -> dict[str, Spectrum]:
    """The spectra that this process answers for. Each module has exactly one such process.

    It empties `modules`, so that each is freed as soon as it is solved.
    """
    spectra, layout = {}, setup.layout
    bar = console.progress("SVD", len(modules), "module", hidden=setup.hide_progress)
    with setup.phases.measure("svd"), bar:
        while modules:
            target, sums, tokens = modules.pop(0)
            spectrum = _spectrum(target.name, sums, tokens, request)
            if layout.tp_rank == 0 and layout.has_first_copy(target.weight):
                spectra[target.name] = spectrum
            bar.update()
    return spectra


def _spectrum(name: str, sums: ModuleSums, tokens: int, request: InitRequest) -> Spectrum:
    assert sums.first_half is not None
    needed = request.config.directions_needed(request.spec.lora_rank)
    measured = probed = sums.gradient.probe().numpy().astype(np.float64)
    operator, curvature = sums.gradient.operator(), sums.moments.curvature() if sums.moments else None
    if curvature:
        operator = curvature.whiten(operator)
        probes = seeding.gaussian((operator.shape[1], PROBES), request.seed, "whitened probes")
        measured = operator.times(paddle.to_tensor(probes)).numpy().astype(np.float64)
    solved = top_singular_vectors(operator, needed, request.seed, name)
    top = Directions(solved.left.numpy(), solved.values.numpy(), solved.right.numpy())

    # The probes measure only what the known directions leave of G, where their error is small.
    rest = measured - top.left @ (top.left.T @ measured)
    first = sums.first_half.numpy().astype(np.float64)
    norms = np.linalg.norm(first) * np.linalg.norm(probed - first)
    findings = Findings(
        shape=list(operator.shape),
        singular_values=[float(f"{value:.7g}") for value in top.values],
        squared_norm=float(np.sum(top.values.astype(np.float64) ** 2) + np.sum(rest**2) / PROBES),
        halves_cosine=round(float(np.sum(first * (probed - first)) / norms), 4) if norms else None,
        completed_directions=max(0, needed - solved.found),
        tokens=tokens,
    )
    return Spectrum(top, findings, curvature)
