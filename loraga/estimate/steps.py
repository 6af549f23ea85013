"""The init from start to end: sample → accumulate → spectra → choose → factors."""

from dataclasses import replace
from pathlib import Path

from loraga.adapter.files import Init
from loraga.adapter.request import InitRequest
from loraga.estimate.accumulate import accumulate
from loraga.estimate.choose import choose_directions
from loraga.estimate.objective import Objective
from loraga.estimate.record import store_init
from loraga.estimate.setup import Setup
from loraga.estimate.spectra import find_spectra
from loraga.factors import methods


def create_init(setup: Setup, request: InitRequest, objective: Objective, folder: Path) -> Init:
    """Make the init that `request` asks for, and store it in `folder`. Call it on every rank."""
    spec, config = request.spec, request.config
    if request.sample is None:  # The standard init needs no gradient, and follows from the seed alone.
        return Init(spec, methods.standard_factors(request.modules, spec.lora_rank, request.seed))

    request = replace(request, sample=objective.sample(request.sample))
    gradients, totals = accumulate(setup, request, objective)
    spectra = find_spectra(setup, request, gradients)
    choice = choose_directions(spectra, setup.layout)
    factors = {name: methods.factors(top, spec.lora_rank, spec.scaling, config) for name, top in choice.own.items()}
    return store_init(setup, request, factors, choice.findings, totals, folder)
