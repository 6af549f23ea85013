"""Figures that follow from a manifest."""

from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

from loraga.spec.names import expert_index, layer_index

Manifest = Mapping[str, Any]


def directions_per_rank(manifest: Manifest) -> int:
    return 2 if manifest["settings"]["lora_init"] == "lora_ga" else 1


def gradient_name(manifest: Manifest) -> str:
    return "whitened gradient" if manifest["settings"]["lora_init"] == "whitened" else "gradient"


def captured_energies(manifest: Manifest, lora_rank: int | None = None) -> dict[str, float]:
    """Each module's energy in the directions that the method takes at `lora_rank`."""
    directions = directions_per_rank(manifest) * (lora_rank or manifest["settings"]["lora_rank"])
    return {name: sum(v**2 for v in m["singular_values"][:directions]) for name, m in manifest["modules"].items()}


def captured_shares(manifest: Manifest, lora_rank: int | None = None) -> dict[str, float]:
    """The same, as a share of each module's whole energy."""
    modules = manifest["modules"]
    return {
        name: energy / modules[name]["squared_norm"]
        for name, energy in captured_energies(manifest, lora_rank).items()
        if modules[name]["squared_norm"]  # an expert that no token reached has nothing to capture
    }


class Expert(NamedTuple):
    tokens: int
    completed: bool  # whether seeded directions fill up any of its modules


def experts(manifest: Manifest) -> dict[tuple[int, int], Expert]:
    """The routed experts that have an adapter, by layer and number."""
    found: dict[tuple[int, int], Expert] = {}
    for name, module in manifest["modules"].items():
        if (number := expert_index(name)) is not None:
            place = (layer_index(name) or 0, number)
            completed = module["completed_directions"] > 0 or (place in found and found[place].completed)
            found[place] = Expert(module["tokens"], completed)
    return found


def halves_cosines(manifest: Manifest) -> dict[str, float]:
    return {name: m["halves_cosine"] for name, m in manifest["modules"].items() if m["halves_cosine"] is not None}


def rate_reason(rate: Mapping[str, Any]) -> str:
    """Why `learning_rate: auto` chose what it did."""
    factors = [f"{rate['batch_factor']:.2f} for {rate['rows']} rows a step"]
    factors += [f"{rate['length_factor']:.2f} for {rate['steps']} steps"]
    factors += [f"{rate['policy_factor']:.2f} for learning from rollouts"] * (rate["policy_factor"] != 1)
    if rate.get("init_factor", 1) != 1:
        factors.append(f"{rate['init_factor']:.2f} for lora_one")
    return (
        f"At {rate['trial_rate']:.2g}, a trial {rate['optim']} step would change the final hidden states by "
        f"{rate['change']:.0%}, which suits that optimizer. That rate is multiplied by {', and by '.join(factors)}."
    )


def sample_advice(manifest: Manifest) -> str:
    """If two halves have cosine c, their sum has about √(2c / (1 + c)) with the gradient of all the data.

    That is the Spearman-Brown formula, for rows that are independent.
    """
    cosines, rows = list(halves_cosines(manifest).values()), len(manifest["sample"]["rows"])
    if not cosines:
        return "the sample has no two halves with a gradient to compare"
    cosine = median(cosines)
    opening = f"the halves' gradients have cosine {cosine:.2f} in the median module"
    if cosine < 0.05:
        return f"{opening}: mostly noise, so raise loraga_init_samples several times over"
    enough = round(rows / 2 * (1 - cosine) / cosine * 0.81 / 0.19)  # This many give a cosine of 0.9 = √0.81.
    return (
        f"{opening}: enough rows" if enough <= rows else f"{opening}: about {enough} rows would give a stable gradient"
    )
