"""What an init found: the figures that follow from its manifest, and the few lines that a command prints."""

from statistics import median
from typing import NamedTuple

from loraga.adapter.files import REPORT, Init
from loraga.adapter.records import Manifest, MeasuredRate
from loraga.console import byte_size
from loraga.errors import abbreviate
from loraga.spec.names import expert_index, layer_index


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
    lines = [
        f"Init in {init.path}, with its {REPORT}",
        f"  sample    {len(sample.rows)} rows, {sample.tokens} tokens, loss {manifest.loss:.4f}",
        f"  noise     {sample_advice(list(halves_cosines(manifest).values()), len(sample.rows))}",
        f"  captured  {median(shares):.0%} of the {gradient_name(manifest)}'s energy in the median module "
        f"({min(shares):.0%} to {max(shares):.0%})",
        *_describe_experts(manifest),
        f"  time      {', '.join(f'{name} {value:.1f} s' for name, value in seconds.items())}",
        f"  memory    {', '.join(map(byte_size, peaks.values()))} at the peak{', by stage' * (len(peaks) > 1)}",
    ]
    return "\n".join(lines)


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
    return f"optim: {optim} and loraga_stable_gamma: {gamma:g}" if gamma else f"optim: {optim}"


def rate_reason(rate: MeasuredRate) -> str:
    """Why `learning_rate: auto` chose what it did."""
    factors = [
        f"{rate.batch_factor:.2f} for {rate.rows} rows a step",
        f"{rate.length_factor:.2f} for {rate.steps} steps",
    ]
    if rate.policy_factor != 1:
        factors.append(f"{rate.policy_factor:.2f} for learning from rollouts")
    if rate.init_factor != 1:
        factors.append(f"{rate.init_factor:.2f} for lora_one")
    return (
        f"At {rate.trial_rate:.2g}, a trial {rate.optim} step would change the final hidden states by "
        f"{rate.change:.0%}, which suits that optimizer. That rate is multiplied by {', and by '.join(factors)}."
    )
