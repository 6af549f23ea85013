"""The init from start to end: collect the gradients, find their spectra, make the factors and store them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from loraga import console
from loraga.adapter.files import MANIFEST, REPORT, Init, write_init
from loraga.adapter.records import Findings, InitRecord, Manifest, MeasuredRate, Process
from loraga.adapter.request import InitRequest
from loraga.data.batches.rows import Sample
from loraga.errors import InputError, abbreviate
from loraga.estimate.accumulate import Collected, accumulate
from loraga.estimate.curvature import ModuleCurvature, Moment, SecondMoments, choose_paces, whitening_tensors
from loraga.estimate.gradients import ExactGradient, SketchedGradient, TestMatrices, ThinSums
from loraga.estimate.setup import Setup
from loraga.estimate.spectra import ModuleSums, Spectrum, find_spectra
from loraga.factors import methods
from loraga.objective import Objective
from loraga.parallel.assemble import assemble
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement, Target
from loraga.report.summary import render_report
from loraga.spec.names import expert_index
from loraga.storage import json_text, write_lines


def create_init(setup: Setup, request: InitRequest, objective: Objective, folder: Path) -> Init:
    """Make the init from the gradient of `objective`, and store it in `folder`. Call it on every rank."""
    request = replace(request, sample=objective.sample)
    collected, gradient_bytes = _collect(setup, request, objective)
    spectra = find_spectra(setup, request, collected)
    findings = _checked_findings(spectra, request, setup.layout)
    curvatures = {name: spectrum.curvature for name, spectrum in spectra.items() if spectrum.curvature}
    paces = choose_paces(curvatures, setup.layout)
    tensors: dict[str, np.ndarray] = {}
    for name, spectrum in spectra.items():
        tensors |= _tensors(name, spectrum, paces.get(name, 1.0), request)

    layout = setup.layout
    own = {"stage": layout.stage, "gradient_bytes": gradient_bytes, "phases": dict(setup.phases)}
    processes = [Process.model_validate(process) for process in layout.gather(own)]
    modules = {name: findings[name] for name in request.modules}
    manifest = Manifest(**request.record().stored(), loss=collected.loss, modules=modules, processes=processes)
    whole = assemble([(Placement(name, tensor.shape), tensor) for name, tensor in tensors.items()], layout, folder)
    with layout.all_or_raise():
        if layout.is_first:
            write_init(folder, whole, manifest, render_report(manifest))
    layout.sees(folder / MANIFEST)
    return Init.load(folder)


def _collect(setup: Setup, request: InitRequest, objective: Objective) -> tuple[Collected[ModuleSums], int]:
    """The one pass over the sample, and the bytes that this process holds of its sums."""
    config, matrices = request.config, TestMatrices(request.seed)
    whitens = config.method == "whitened" or request.measures_curvature

    def start(target: Target) -> ModuleSums:
        sums = ThinSums.of(target, setup)
        moments = SecondMoments(sums, matrices, other_inputs.get(target.name)) if whitens else None
        if config.estimator == "sketch":
            width = config.sketch_columns(target.layer.r)
            return ModuleSums(SketchedGradient(sums, matrices, setup.product_dtype, width=width), moments)
        return ModuleSums(ExactGradient(sums, matrices, setup.product_dtype, offload=config.gradient_offload), moments)

    with setup.phases.measure("estimate"):
        other_inputs = _inputs_on_other_text(setup, objective.sample, matrices) if whitens else {}
        found = accumulate(setup, objective, start, halfway=ModuleSums.note_first_half, separate=whitens)
    return found, matrices.byte_count + sum(sums.byte_count for _, sums in found.collectors)


def _second_moments(
    setup: Setup, objective: Objective, matrices: TestMatrices, other_inputs: dict[str, Moment]
) -> list[tuple[Target, SecondMoments]]:
    def start(target: Target) -> SecondMoments:
        return SecondMoments(ThinSums.of(target, setup), matrices, other_inputs.get(target.name))

    return accumulate(setup, objective, start, separate=True).collectors


def _inputs_on_other_text(setup: Setup, sample: Sample, matrices: TestMatrices) -> dict[str, Moment]:
    """Each target's, weighted to stand beside those on the task's `sample`.

    Call it before the task's pass, so that writing and reading that text take no memory beside the task's sums.
    """
    if setup.other_text is None:
        return {}
    objective = setup.other_text.objective()
    task_tokens, other_tokens = (sum(row.size for row in own.rows) for own in (sample, objective.sample))
    weight = setup.other_text.weight * task_tokens / other_tokens
    found = _second_moments(setup, objective, matrices, {})
    return {target.name: moments.weighted_inputs(weight) for target, moments in found}


def _checked_findings(spectra: dict[str, Spectrum], request: InitRequest, layout: Layout) -> dict[str, Findings]:
    """What the SVD has found in all modules of all processes. Each must have a gradient to start from."""
    own = {name: spectrum.findings for name, spectrum in spectra.items()}
    findings = {name: found for part in layout.gather(own, Findings) for name, found in part.items()}
    # An expert may go short of tokens, which the summary reports. Any other module should not.
    others = {name: found for name, found in findings.items() if expert_index(name) is None}
    if zero := [name for name, found in others.items() if not any(found.singular_values)]:
        raise InputError(f"the gradient of {abbreviate(zero)} is zero. Leave them out of target_modules.")
    # A narrow module is asked for every direction. It may lack one on any sample, as where a head's gate is saturated.
    needed = request.config.directions_needed(request.spec.lora_rank)
    short = [name for name, found in others.items() if found.completed_directions and min(found.shape) >= needed]
    if short:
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
        a, b, first_step = methods.whitened(top, spec.lora_rank)
        tensors[f"{name}.lora_B.first_step"] = np.float32(pace) * first_step
    else:
        a, b = methods.factors(top, spec.lora_rank, spec.scaling, request.config)
    return tensors | {f"{name}.lora_A": a, f"{name}.lora_B": b}


def measure_whitening(setup: Setup, objective: Objective, seed: int) -> dict[str, np.ndarray]:
    """The whitening of this process's modules, for a start that brings none. Call it on every rank."""
    matrices = TestMatrices(seed)
    found = _second_moments(setup, objective, matrices, _inputs_on_other_text(setup, objective.sample, matrices))
    curvatures: dict[str, ModuleCurvature] = {}
    for target, moments in found:
        curvatures |= dict(zip(target.modules, moments.curvature().by_module(), strict=True))
    paces = choose_paces(curvatures, setup.layout)
    return {
        key: tensor
        for name, curvature in curvatures.items()
        for key, tensor in whitening_tensors(name, curvature, paces[name]).items()
    }


def store_rate(folder: Path, rate: MeasuredRate, used: InitRecord | None) -> None:
    """Add an automatic rate to the manifest and the report in `folder`, unless the init was `used` at another γ."""
    manifest = Manifest.read(folder / MANIFEST)
    if used and used.settings == manifest.settings and manifest.learning_rate != rate:
        manifest = manifest.model_copy(update={"learning_rate": rate})
        write_lines(folder / REPORT, [render_report(manifest)])
        write_lines(folder / MANIFEST, [json_text(manifest.stored())])
