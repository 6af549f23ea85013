"""The init from start to end: sample → collect → spectra → choose → factors."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from loraga.adapter.files import Init
from loraga.adapter.request import InitRequest
from loraga.data.batches.rows import Sample
from loraga.estimate.accumulate import accumulate
from loraga.estimate.choose import choose
from loraga.estimate.collect import collect
from loraga.estimate.curvature import SecondMoments, choose_paces, whitening_tensors
from loraga.estimate.gradients import TestMatrices, ThinSums
from loraga.estimate.objective import Objective
from loraga.estimate.record import store_init
from loraga.estimate.setup import Setup
from loraga.estimate.spectra import Spectrum, find_spectra
from loraga.factors import methods


def create_init(setup: Setup, request: InitRequest, objective: Objective, folder: Path) -> Init:
    """Make the init that `request` asks for, and store it in `folder`. Call it on every rank."""
    spec = request.spec
    if request.sample is None:  # The standard init needs no gradient, and follows from the seed alone.
        return Init(spec, methods.standard_factors(request.modules, spec.lora_rank, request.seed))

    request = replace(request, sample=objective.sample(request.sample))
    modules, totals = collect(setup, request, objective)
    spectra = find_spectra(setup, request, modules)
    choice = choose(spectra, setup.layout)
    tensors: dict[str, np.ndarray] = {}
    for name, spectrum in spectra.items():
        tensors |= _tensors(name, spectrum, choice.paces.get(name, 1.0), request)
    return store_init(setup, request, tensors, choice.findings, totals, folder)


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


def measure_whitening(setup: Setup, sample: Sample, objective: Objective, seed: int) -> dict[str, np.ndarray]:
    """The whitening of this process's modules, for a start that brings none. Call it on every rank."""
    matrices = TestMatrices(seed)
    found = accumulate(
        setup, sample, objective, lambda target: SecondMoments(ThinSums.of(target, setup), matrices), separate=True
    )
    curvatures = {target.name: moments.curvature() for target, moments, _ in found.modules}
    paces = choose_paces(curvatures, setup.layout)
    return {
        key: tensor
        for name, curvature in curvatures.items()
        for key, tensor in whitening_tensors(name, curvature, paces[name]).items()
    }
