"""Gathers the processes' factors and figures into the `init/` folder."""

from dataclasses import asdict
from pathlib import Path

from loraga.adapter.files import Init, write_init
from loraga.adapter.request import InitRequest
from loraga.estimate.accumulate import Totals
from loraga.estimate.setup import Setup
from loraga.estimate.spectra import Findings
from loraga.factors.methods import Factors
from loraga.parallel.assemble import assemble
from loraga.parallel.placement import FACTORS, Placement
from loraga.report.page import REPORT, render_report


def store_init(
    setup: Setup,
    request: InitRequest,
    factors: dict[str, Factors],
    findings: dict[str, Findings],
    totals: Totals,
    folder: Path,
) -> Init:
    """`factors` are the whole factors of the modules that this process answers for."""
    layout = setup.layout
    process = {"stage": layout.stage, "gradient_bytes": totals.state_bytes, "phases": dict(setup.phases)}
    manifest = request.manifest() | {
        **request.shown,
        "loss": totals.loss,
        "modules": {name: asdict(findings[name]) for name in request.modules},
        "processes": layout.gather(process),
    }
    pieces = [
        (Placement(f"{name}.{which}", factor.shape), factor)
        for name, pair in factors.items()
        for which, factor in zip(FACTORS, pair, strict=True)
    ]
    whole = assemble(pieces, layout, folder)
    with layout.all_or_raise():
        if layout.is_first:
            write_init(folder, whole, manifest, {REPORT: render_report(manifest)})
    return Init.load(folder)
