"""Gathers the processes' factors and figures into the `init/` folder."""

from pathlib import Path

from loraga.adapter.files import MANIFEST, REPORT, Init, Tensors, write_init
from loraga.adapter.records import Findings, Manifest, MeasuredRate, Process
from loraga.adapter.request import InitRequest
from loraga.estimate.collect import Totals
from loraga.estimate.setup import Setup
from loraga.parallel.assemble import assemble
from loraga.parallel.placement import Placement
from loraga.report.page import render_report
from loraga.storage import json_text, write_lines


def store_init(
    setup: Setup, request: InitRequest, tensors: Tensors, findings: dict[str, Findings], totals: Totals, folder: Path
) -> Init:
    """`tensors` are whole, and belong to the modules that this process answers for."""
    layout = setup.layout
    own = {"stage": layout.stage, "gradient_bytes": totals.state_bytes, "phases": dict(setup.phases)}
    processes = [Process.model_validate(process) for process in layout.gather(own)]
    modules = {name: findings[name] for name in request.modules}
    manifest = Manifest(**request.record().stored(), loss=totals.loss, modules=modules, processes=processes)
    pieces = [(Placement(name, tensor.shape), tensor) for name, tensor in tensors.items()]
    whole = assemble(pieces, layout, folder)
    with layout.all_or_raise():
        if layout.is_first:
            write_init(folder, whole, manifest, render_report(manifest))
    layout.sees(folder / MANIFEST)
    return Init.load(folder)


def store_rate(folder: Path, rate: MeasuredRate) -> None:
    """Add an automatic learning rate to the manifest and the report of the init in `folder`."""
    manifest = Manifest.read(folder / MANIFEST)
    if manifest.learning_rate != rate:
        manifest = manifest.model_copy(update={"learning_rate": rate})
        write_lines(folder / REPORT, [render_report(manifest)])
        write_lines(folder / MANIFEST, [json_text(manifest.stored())])
