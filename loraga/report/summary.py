"""The few lines that say what an init found."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from loraga.adapter.files import Init
from loraga.console import byte_size
from loraga.errors import abbreviate
from loraga.report.findings import captured_shares, experts, gradient_name, rate_reason, sample_advice
from loraga.report.page import REPORT


def describe_init(init: Init) -> str:
    sample, processes = init.manifest["sample"], init.manifest["processes"]
    shares = captured_shares(init.manifest).values() or [0.0]
    seconds = {phase: max(p["phases"][phase]["seconds"] for p in processes) for phase in processes[0]["phases"]}
    peaks: dict[int, int] = {}
    for process in processes:
        peaks[process["stage"]] = max(peaks.get(process["stage"], 0), process["phases"]["svd"]["peak_bytes"])
    return "\n".join(
        [
            f"Init in {init.path}, with its {REPORT}",
            f"  sample    {len(sample['rows'])} rows, {sample['tokens']} tokens, loss {init.manifest['loss']:.4f}",
            f"  noise     {sample_advice(init.manifest)}",
            f"  captured  {median(shares):.0%} of the {gradient_name(init.manifest)}'s energy in the median module "
            f"({min(shares):.0%} to {max(shares):.0%})",
            *_describe_experts(init),
            f"  time      {', '.join(f'{phase} {value:.1f} s' for phase, value in seconds.items())}",
            f"  memory    {', '.join(map(byte_size, peaks.values()))} at the peak{', by stage' * (len(peaks) > 1)}",
        ]
    )


def describe_rate(rate: Mapping[str, Any], init: Init) -> str:
    keys = keys_of_rate(rate["optim"], init)
    return f"learning_rate: auto chose {rate['value']:g}. It goes with {keys}. {rate_reason(rate)}"


def keys_of_rate(optim: str, init: Init | None) -> str:
    """A rate that is given as a number has other defaults, so a measured one means the same only with these keys."""
    gamma = init.manifest.get("settings", {}).get("loraga_stable_gamma") if init else None
    return f"optim: {optim} and loraga_stable_gamma: {gamma:g}" if gamma else f"optim: {optim}"


def _describe_experts(init: Init) -> list[str]:
    found = experts(init.manifest)
    if not found:
        return []
    tokens = [expert.tokens for expert in found.values()]
    lines = [
        f"  experts   {len(found)} saw {min(tokens)} to {max(tokens)} tokens each, {median(tokens):g} in the median"
    ]
    if short := [f"{layer}.{number} ({e.tokens} tokens)" for (layer, number), e in found.items() if e.completed]:
        lines.append(f"            seeded directions complete {len(short)}, by layer and number: {abbreviate(short)}")
    return lines
