"""`init/report.html`: one file, with no scripts and nothing to fetch."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import mean, median
from typing import Any

import jinja2

from loraga.adapter.records import Manifest
from loraga.console import byte_size
from loraga.report import summary
from loraga.spec.names import expert_index, layer_index

_DECADES = 3  # A spectrum's axis spans this many powers of ten.
_MOST_IMPORTANT = 4.0  # A module with this many times the mean module's energy is drawn darkest.


def render_report(manifest: Manifest) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"bytes": byte_size, "percent": "{:.1%}".format}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    shares, energies = summary.captured_shares(manifest), summary.captured_energies(manifest)
    cosines, total_energy = summary.halves_cosines(manifest), sum(energies.values()) or 1.0
    importance = {name: energy * len(energies) / total_energy for name, energy in energies.items()}
    return template.render(
        manifest=manifest,
        median_share=median(shares.values() or [0.0]),
        advice=summary.sample_advice(list(cosines.values()), len(manifest.sample.rows)),
        gradient=summary.gradient_name(manifest),
        rate_reason=manifest.learning_rate and summary.rate_reason(manifest.learning_rate),
        kinds=_kinds(manifest, energies),
        importance=_heat_map(importance, _MOST_IMPORTANT),
        shares=_heat_map(shares, 1.0),
        cosines=_heat_map(cosines, 1.0),
        spectra=_spectra(manifest),
        decades=_DECADES,
        directions=summary.directions_used(manifest),
        ranks=_other_ranks(manifest, total_energy),
        experts=summary.experts(manifest),
        completed=[name for name, module in manifest.modules.items() if module.completed_directions],
    )


def _other_ranks(manifest: Manifest, total_energy: float) -> list[dict[str, Any]]:
    """What the init would capture at a few ranks around its own."""
    own, rows = manifest.settings.lora_rank, []
    size = sum(sum(module.shape) for module in manifest.modules.values())
    for rank in sorted({max(1, own // 4), max(1, own // 2), own, 3 * own // 2, 2 * own}):
        shares = summary.captured_shares(manifest, rank).values() or [0.0]
        relative = sum(summary.captured_energies(manifest, rank).values()) / total_energy
        rows.append({"rank": rank, "median": median(shares), "worst": min(shares), "relative": relative, "size": size})
    return rows


def _place(name: str) -> tuple[int, str]:
    """A module's layer and kind."""
    kind = name.rpartition(".")[2]
    if expert_index(name) is not None:
        kind = f"experts' {kind}"
    elif ".shared_expert" in name:
        kind = f"shared {kind}"
    return layer_index(name) or 0, kind


def _kinds(manifest: Manifest, energies: dict[str, float]) -> list[tuple[str, float, float]]:
    """Each kind of module with its share of the captured energy and of the parameters, the most energy first."""
    energy: dict[str, float] = defaultdict(float)
    size: dict[str, int] = defaultdict(int)
    for name, module in manifest.modules.items():
        _, kind = _place(name)
        energy[kind] += energies[name]
        size[kind] += sum(module.shape)
    kinds = sorted(energy, key=lambda kind: -energy[kind])
    return [(kind, energy[kind] / (sum(energy.values()) or 1), size[kind] / sum(size.values())) for kind in kinds]


def _heat_map(values: dict[str, float], darkest: float) -> dict[str, Any]:
    """A row for each layer and a column for each kind. The colours run from 0 to `darkest` in every report."""
    groups: dict[tuple[int, str], list[float]] = {}
    for name, value in values.items():
        groups.setdefault(_place(name), []).append(value)
    cells = {place: (mean(group), min(max(mean(group) / darkest, 0), 1)) for place, group in groups.items()}
    layers = sorted({layer for layer, _ in cells})
    # A deep model's layers are cut into up to three blocks that stand side by side.
    block_count = min(3, math.ceil(len(layers) / 10) or 1)
    height = math.ceil(len(layers) / block_count) or 1
    blocks = [layers[start : start + height] for start in range(0, len(layers), height)]
    kinds = list(dict.fromkeys(kind for _, kind in cells))
    return {"cells": cells, "kinds": kinds, "blocks": blocks, "darkest": darkest}


def _spectra(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """For each kind of module, a line for each layer in the unit square."""
    last_layer = max(_place(name)[0] for name in manifest.modules) or 1
    count = max(len(module.singular_values) for module in manifest.modules.values())
    charts: dict[str, dict[str, Any]] = {}
    for name, module in manifest.modules.items():
        layer, kind = _place(name)
        values = module.singular_values
        drops = [-math.log10(max(value / (values[0] or 1), 10**-_DECADES)) / _DECADES for value in values]
        points = " ".join(f"{index / (count - 1 or 1):.3f},{drop:.3f}" for index, drop in enumerate(drops))
        charts.setdefault(kind, {"count": count, "lines": []})["lines"].append((name, layer / last_layer, points))
    return charts
