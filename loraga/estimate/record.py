"""Gathers the processes' factors and figures into the `init/` folder."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from loraga.adapter.files import MANIFEST, Init, Tensors, write_init
from loraga.adapter.request import InitRequest
from loraga.estimate.collect import Totals
from loraga.estimate.setup import Setup
from loraga.estimate.spectra import Findings
from loraga.parallel.assemble import assemble
from loraga.parallel.placement import Placement
from loraga.report.page import REPORT, render_report
from loraga.storage import json_text, read_json, write_lines


def store_init(
    setup: Setup,
    request: InitRequest,
    tensors: Tensors,
    findings: dict[str, Findings],
    totals: Totals,
    folder: Path,
) -> Init:
    """`tensors` are whole, and belong to the modules that this process answers for."""
    layout = setup.layout
    process = {"stage": layout.stage, "gradient_bytes": totals.state_bytes, "phases": dict(setup.phases)}
    manifest = request.manifest() | {
        **request.shown,
        "loss": totals.loss,
        "modules": {name: asdict(findings[name]) for name in request.modules},
        "processes": layout.gather(process),
    }
    pieces = [(Placement(name, tensor.shape), tensor) for name, tensor in tensors.items()]
    whole = assemble(pieces, layout, folder)
    with layout.all_or_raise():
        if layout.is_first:
            write_init(folder, whole, manifest, {REPORT: render_report(manifest)})
    layout.sees(folder / MANIFEST)
    return Init.load(folder)


def store_rate(init: Init, rate: dict[str, Any]) -> None:
    """Add the record of an automatic learning rate to a stored init's manifest and report."""
    assert init.path is not None
    if init.manifest.get("learning_rate") != rate:
        manifest = read_json(init.path / MANIFEST) | {"learning_rate": rate}
        write_lines(init.path / REPORT, [render_report(manifest)])
        write_lines(init.path / MANIFEST, [json_text(manifest)])
