"""The init from start to end: collect the gradients, find their spectra, and make the factors."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from loraga import console
from loraga.adapter.files import Init
from loraga.adapter.records import Findings
from loraga.adapter.request import InitRequest
from loraga.errors import InputError, abbreviate
from loraga.estimate.accumulate import accumulate
from loraga.estimate.collect import collect
from loraga.estimate.curvature import SecondMoments, choose_paces, whitening_tensors
from loraga.estimate.gradients import TestMatrices, ThinSums
from loraga.estimate.record import store_init
from loraga.estimate.setup import Setup
from loraga.estimate.spectra import Spectrum, find_spectra
from loraga.factors import methods
from loraga.objective import Objective
from loraga.parallel.layout import Layout
from loraga.spec.names import expert_index


def create_init(setup: Setup, request: InitRequest, objective: Objective, folder: Path) -> Init:
    """Make the init from the gradient of `objective`, and store it in `folder`. Call it on every rank."""
    request = replace(request, sample=objective.sample)
    modules, totals = collect(setup, request, objective)
    spectra = find_spectra(setup, request, modules)
    findings = _checked_findings(spectra, setup.layout)
    curvatures = {name: spectrum.curvature for name, spectrum in spectra.items() if spectrum.curvature}
    paces = choose_paces(curvatures, setup.layout)
    tensors: dict[str, np.ndarray] = {}
    for name, spectrum in spectra.items():
        tensors |= _tensors(name, spectrum, paces.get(name, 1.0), request)
    return store_init(setup, request, tensors, findings, totals, folder)


def _checked_findings(spectra: dict[str, Spectrum], layout: Layout) -> dict[str, Findings]:
    """What the SVD has found in all modules of all processes. Each must have a gradient to start from."""
    own = {name: spectrum.findings for name, spectrum in spectra.items()}
    findings = {name: found for part in layout.gather(own, Findings) for name, found in part.items()}
    # An expert may go short of tokens, which the summary reports. Any other module should not.
    others = {name: found for name, found in findings.items() if expert_index(name) is None}
    if zero := [name for name, found in others.items() if not any(found.singular_values)]:
        raise InputError(f"the gradient of {abbreviate(zero)} is zero. Leave them out of target_modules.")
    if short := [name for name, found in others.items() if found.completed_directions]:
        console.warn(
            f"the sample gives too few gradient directions for {abbreviate(short)}, so seeded ones complete them. "
            "Raise loraga_init_samples."
        )
    return findings


def _tensors(name: str, spectrum: Spectrum, pace: float, request: InitRequest) -> dict[str, np.ndarray]:
    """What the init stores for one module."""
    spec, top, curvature = request.spec, spectrum.top, spectrum.curvature
    tensors = whitening_tensors(name, curvature, pace) if curvature else {}
    if curvature and spec.method == "whitened":
        sides = curvature.inputs.whitening, curvature.outputs.whitening
        a, b, first_step = methods.whitened(top, *sides, spec.lora_rank)
        tensors[f"{name}.lora_B.first_step"] = np.float32(pace) * first_step
    else:
        a, b = methods.factors(top, spec.lora_rank, spec.scaling, request.config)
    return tensors | {f"{name}.lora_A": a, f"{name}.lora_B": b}


def measure_whitening(setup: Setup, objective: Objective, seed: int) -> dict[str, np.ndarray]:
    """The whitening of this process's modules, for a start that brings none. Call it on every rank."""
    matrices = TestMatrices(seed)
    found = accumulate(
        setup, objective, lambda target: SecondMoments(ThinSums.of(target, setup), matrices), separate=True
    )
    curvatures = {target.name: moments.curvature() for target, moments, _ in found.modules}
    paces = choose_paces(curvatures, setup.layout)
    return {
        key: tensor
        for name, curvature in curvatures.items()
        for key, tensor in whitening_tensors(name, curvature, paces[name]).items()
    }
