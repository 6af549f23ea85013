"""What an init found: the few lines that a command prints, and `init/report.html`. Both follow from its manifest."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import jinja2

from loraga.adapter.files import REPORT, Init
from loraga.adapter.records import Manifest, MeasuredRate
from loraga.console import byte_size
from loraga.errors import abbreviate
from loraga.spec.names import expert_index, layer_index

_DECADES = 3  # A spectrum's axis spans this many powers of ten.
_MOST_LINES = 256  # A chart of spectra has at most so many. A large mixture has tens of thousands of modules of a kind.
_MOST_IMPORTANT = 4.0  # A module with this many times the mean module's energy is drawn darkest.


def describe_init(init: Init) -> str:
    manifest = init.record
    assert isinstance(manifest, Manifest)
    sample, shares = manifest.sample, captured_shares(manifest).values() or [0.0]
    seconds: dict[str, float] = {}
    peaks: dict[int, int] = {}
    for process in manifest.processes:
        for name, phase in process.phases.items():
            seconds[name] = max(seconds.get(name, 0.0), phase.seconds)
            peaks[process.stage] = max(peaks.get(process.stage, 0), phase.peak_bytes)
    narrow = _narrow_modules(manifest)
    lines = [
        f"Init in {init.path}, with its {REPORT}",
        f"  sample    {len(sample.rows)} rows, {sample.tokens} tokens, loss {manifest.loss:.4f}",
        f"  noise     {sample_advice(list(halves_cosines(manifest).values()), len(sample.rows))}",
        f"  captured  {median(shares):.0%} of the {gradient_name(manifest)}'s energy in the median module "
        f"({min(shares):.0%} to {max(shares):.0%})",
        *([f"  narrow    {narrow}"] if narrow else []),
        *_describe_experts(manifest),
        f"  time      {', '.join(f'{name} {value:.1f} s' for name, value in seconds.items())}",
        f"  memory    {', '.join(map(byte_size, peaks.values()))} at the peak{', by stage' * (len(peaks) > 1)}",
    ]
    return "\n".join(lines)


def describe_narrow(shapes: Mapping[str, Sequence[int]], lora_rank: int, directions: int) -> str:
    """A clause on the modules that are too narrow for `lora_rank`, or for the `directions` that the init takes.

    It is empty if there are none.
    """
    wanted = max(lora_rank, directions)
    sizes = {name: min(shape) for name, shape in shapes.items() if min(shape) < wanted}
    if not sizes:
        return ""
    kinds = ", ".join(dict.fromkeys(_place(name)[1] for name in sizes))
    least, most = min(sizes.values()), max(sizes.values())
    return (
        f"{len(sizes)} module(s) ({kinds}) have only {_span(least, most)} of the {wanted} directions wanted, so they "
        f"take all that they have and train at rank {_span(min(least, lora_rank), min(most, lora_rank))}"
    )


def _span(least: int, most: int) -> str:
    return str(least) if least == most else f"{least} to {most}"


def _narrow_modules(manifest: Manifest) -> str:
    shapes = {name: module.shape for name, module in manifest.modules.items()}
    return describe_narrow(shapes, manifest.settings.lora_rank, directions_used(manifest))


def gradient_name(manifest: Manifest) -> str:
    return "whitened gradient" if manifest.settings.lora_init == "whitened" else "gradient"


def directions_used(manifest: Manifest, lora_rank: int | None = None) -> int:
    """How many singular directions the method takes at `lora_rank`, which is the init's own by default."""
    per_rank = 2 if manifest.settings.lora_init == "lora_ga" else 1
    return per_rank * (lora_rank or manifest.settings.lora_rank)


def captured_energies(manifest: Manifest, lora_rank: int | None = None) -> dict[str, float]:
    """Each module's sum of squared singular values in those directions."""
    count = directions_used(manifest, lora_rank)
    return {name: sum(v**2 for v in module.singular_values[:count]) for name, module in manifest.modules.items()}


def captured_shares(manifest: Manifest, lora_rank: int | None = None) -> dict[str, float]:
    """The same, as a share of each module's whole energy. An expert that no token reached has none."""
    energies, modules = captured_energies(manifest, lora_rank), manifest.modules
    return {name: energies[name] / module.squared_norm for name, module in modules.items() if module.squared_norm}


def halves_cosines(manifest: Manifest) -> dict[str, float]:
    return {name: module.halves_cosine for name, module in manifest.modules.items() if module.halves_cosine is not None}


def sample_advice(cosines: list[float], rows: int) -> str:
    """If two halves have cosine c, their sum has about √(2c / (1 + c)) with the gradient of all the data.

    That is the Spearman-Brown formula, for rows that are independent.
    """
    if not cosines:
        return "the sample has no two halves with a gradient to compare"
    cosine = median(cosines)
    opening = f"the halves' gradients have cosine {cosine:.2f} in the median module"
    if cosine < 0.05:
        return f"{opening}: mostly noise, so raise loraga_init_samples several times over"
    enough = round(rows / 2 * (1 - cosine) / cosine * 0.81 / 0.19)  # This many give a cosine of 0.9 = √0.81.
    if enough <= rows:
        return f"{opening}: enough rows"
    return f"{opening}: about {enough} rows would give a stable gradient"


class Expert(NamedTuple):
    tokens: int
    completed: bool  # This is true if seeded directions fill up any of its modules.


def experts(manifest: Manifest) -> dict[tuple[int, int], Expert]:
    """The routed experts that have an adapter, by layer and number."""
    found: dict[tuple[int, int], Expert] = {}
    for name, module in manifest.modules.items():
        number = expert_index(name)
        if number is not None:
            place = (layer_index(name) or 0, number)
            completed = module.completed_directions > 0 or (place in found and found[place].completed)
            found[place] = Expert(module.tokens, completed)
    return found


def _describe_experts(manifest: Manifest) -> list[str]:
    found = experts(manifest)
    if not found:
        return []
    tokens = [expert.tokens for expert in found.values()]
    lines = [
        f"  experts   {len(found)} saw {min(tokens)} to {max(tokens)} tokens each, {median(tokens):g} in the median"
    ]
    if short := [f"{layer}.{number} ({e.tokens} tokens)" for (layer, number), e in found.items() if e.completed]:
        lines.append(f"            seeded directions complete {len(short)}, by layer and number: {abbreviate(short)}")
    return lines


def describe_rate(rate: MeasuredRate, init: Init) -> str:
    return (
        f"learning_rate: auto chose {rate.value:g}. It goes with {keys_of_rate(rate.optim, init)}. {rate_reason(rate)}"
    )


def keys_of_rate(optim: str, init: Init | None) -> str:
    """A rate that is given as a number has other defaults, so a measured one means the same only with these keys."""
    gamma = init.record.settings.loraga_stable_gamma if init and init.record else None
    return f"optim: {optim} and loraga_stable_gamma: {gamma:.10g}" if gamma else f"optim: {optim}"


def rate_reason(rate: MeasuredRate) -> str:
    """Why `learning_rate: auto` chose what it did."""
    factors = [
        f"{rate.batch_factor:.2f} for {rate.rows} rows a step",
        f"{rate.length_factor:.2f} for {rate.steps} steps",
    ]
    if rate.policy_factor != 1:
        factors.append(f"{rate.policy_factor:.2f} for learning from rollouts or preferences")
    if rate.init_factor != 1:
        factors.append(f"{rate.init_factor:.2f} for factors that will grow")
    if rate.prompt_factor != 1:
        factors.append(f"{rate.prompt_factor:.2f} for the instructions that most rows start with")
    return (
        f"At {rate.trial_rate:.2g}, a trial {rate.optim} step would change the final hidden states by "
        f"{rate.change:.0%}, which suits that optimizer. That rate is multiplied by {', and by '.join(factors)}."
    )


# The page


def render_report(manifest: Manifest) -> str:
    """One HTML file, with no scripts and nothing to fetch."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"bytes": byte_size, "percent": "{:.1%}".format}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    shares, energies = captured_shares(manifest), captured_energies(manifest)
    cosines, total_energy = halves_cosines(manifest), sum(energies.values()) or 1.0
    importance = {name: energy * len(energies) / total_energy for name, energy in energies.items()}
    return template.render(
        manifest=manifest,
        median_share=median(shares.values() or [0.0]),
        advice=sample_advice(list(cosines.values()), len(manifest.sample.rows)),
        gradient=gradient_name(manifest),
        rate_reason=manifest.learning_rate and rate_reason(manifest.learning_rate),
        kinds=_kinds(manifest, energies),
        importance=_heat_map(importance, _MOST_IMPORTANT),
        shares=_heat_map(shares, 1.0),
        cosines=_heat_map(cosines, 1.0),
        spectra=_spectra(manifest),
        decades=_DECADES,
        directions=directions_used(manifest),
        ranks=_other_ranks(manifest, total_energy),
        experts=experts(manifest),
        narrow=_narrow_modules(manifest),
        completed=[name for name, module in manifest.modules.items() if module.completed_directions],
    )


def _other_ranks(manifest: Manifest, total_energy: float) -> list[dict[str, Any]]:
    """What the init would capture at a few ranks around its own."""
    own, rows = manifest.settings.lora_rank, []
    size = sum(sum(module.shape) for module in manifest.modules.values())
    for rank in sorted({max(1, own // 4), max(1, own // 2), own, 3 * own // 2, 2 * own}):
        shares = captured_shares(manifest, rank).values() or [0.0]
        relative = sum(captured_energies(manifest, rank).values()) / total_energy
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
    by_kind: dict[str, list[str]] = defaultdict(list)
    for name in manifest.modules:
        by_kind[_place(name)[1]].append(name)
    charts = {}
    for kind, names in by_kind.items():
        lines = []
        for name in names[:: math.ceil(len(names) / _MOST_LINES)]:
            values = manifest.modules[name].singular_values
            drops = [-math.log10(max(value / (values[0] or 1), 10**-_DECADES)) / _DECADES for value in values]
            points = " ".join(f"{index / (count - 1 or 1):.3f},{drop:.3f}" for index, drop in enumerate(drops))
            lines.append((name, _place(name)[0] / last_layer, points))
        charts[kind] = {"count": count, "lines": lines, "modules": len(names)}
    return charts
