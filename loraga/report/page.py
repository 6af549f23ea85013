"""`init/report.html`: one file, with no scripts and nothing to fetch."""

import math
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from statistics import mean, median
from typing import Any

import jinja2

from loraga.console import byte_size
from loraga.report import findings
from loraga.report.findings import Manifest
from loraga.spec.names import expert_index, layer_index

REPORT = "report.html"
_DECADES = 3  # on a spectrum's axis
_MOST_IMPORTANT = 4.0  # A module with this many times the mean module's energy is drawn darkest.


def render_report(manifest: Manifest) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"bytes": byte_size, "percent": "{:.1%}".format}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    lora_rank = manifest["settings"]["lora_rank"]
    shares = findings.captured_shares(manifest)
    energies = findings.captured_energies(manifest)
    total, ranks = sum(energies.values()) or 1.0, []
    for rank in sorted({max(1, lora_rank // 4), max(1, lora_rank // 2), lora_rank, 3 * lora_rank // 2, 2 * lora_rank}):
        at_rank = findings.captured_shares(manifest, rank).values() or [0.0]
        parameters = rank * sum(sum(module["shape"]) for module in manifest["modules"].values())
        entry = {"rank": rank, "median": median(at_rank), "worst": min(at_rank), "parameters": parameters}
        ranks.append(entry | {"relative": sum(findings.captured_energies(manifest, rank).values()) / total})
    return template.render(
        manifest=manifest,
        median_share=median(shares.values() or [0.0]),
        advice=findings.sample_advice(manifest),
        gradient=findings.gradient_name(manifest),
        rate_reason=findings.rate_reason(manifest["learning_rate"]) if "learning_rate" in manifest else None,
        kinds=_kinds(manifest, energies),
        importance=_heat_map({name: x * len(energies) / total for name, x in energies.items()}, _MOST_IMPORTANT),
        shares=_heat_map(shares, 1.0),
        cosines=_heat_map(findings.halves_cosines(manifest), 1.0),
        spectra=_spectra(manifest),
        decades=_DECADES,
        directions=lora_rank * findings.directions_per_rank(manifest),
        ranks=ranks,
        experts=findings.experts(manifest),
        completed=[name for name, module in manifest["modules"].items() if module["completed_directions"]],
    )


def _place(name: str) -> tuple[int, str]:
    """A module's layer and kind."""
    owner = "experts' " if expert_index(name) is not None else "shared " if ".shared_expert" in name else ""
    return layer_index(name) or 0, owner + name.rsplit(".", 1)[-1]


def _kinds(manifest: Manifest, energies: dict[str, float]) -> list[dict[str, Any]]:
    """Each kind of module with its share of the captured energy and of the parameters, the most energy first."""
    sizes = {name: sum(module["shape"]) for name, module in manifest["modules"].items()}
    names: dict[str, list[str]] = {}
    for name in energies:
        names.setdefault(_place(name)[1], []).append(name)

    def share(values: Mapping[str, float], kind: str) -> float:
        return sum(values[name] for name in names[kind]) / (sum(values.values()) or 1)

    kinds = [{"kind": kind, "energy": share(energies, kind), "parameters": share(sizes, kind)} for kind in names]
    return sorted(kinds, key=itemgetter("energy"), reverse=True)


def _heat_map(values: dict[str, float], darkest: float) -> dict[str, Any]:
    """A row for each layer and a column for each kind. The colours run from 0 to `darkest` in every report."""
    groups: dict[tuple[int, str], list[float]] = {}
    for name, value in values.items():
        groups.setdefault(_place(name), []).append(value)
    cells = {place: (mean(group), min(max(mean(group) / darkest, 0), 1)) for place, group in groups.items()}
    layers = sorted({layer for layer, _ in cells})
    height = math.ceil(len(layers) / min(3, math.ceil(len(layers) / 10) or 1)) or 1
    blocks = [layers[start : start + height] for start in range(0, len(layers), height)]  # side by side
    kinds = list(dict.fromkeys(kind for _, kind in cells))
    return {"cells": cells, "kinds": kinds, "blocks": blocks, "darkest": darkest}


def _spectra(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """For each kind of module, a line for each layer in the unit square."""
    last_layer = max(_place(name)[0] for name in manifest["modules"]) or 1
    count = max(len(module["singular_values"]) for module in manifest["modules"].values())
    charts: dict[str, dict[str, Any]] = {}
    for name, module in manifest["modules"].items():
        layer, kind = _place(name)
        values = module["singular_values"]
        drops = [-math.log10(max(value / (values[0] or 1), 10**-_DECADES)) / _DECADES for value in values]
        points = " ".join(f"{index / (count - 1 or 1):.3f},{drop:.3f}" for index, drop in enumerate(drops))
        charts.setdefault(kind, {"count": count, "lines": []})["lines"].append((name, layer / last_layer, points))
    return charts
