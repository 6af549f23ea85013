"""The few lines that say what an init found."""

from statistics import median
from typing import Any

from loraga.adapter.files import Init
from loraga.console import byte_size


def captured_share(module: dict[str, Any], directions: int) -> float:
    """The share of a module's gradient energy in its top `directions`."""
    return sum(value**2 for value in module["singular_values"][:directions]) / (module["squared_norm"] or 1)


def describe_init(init: Init) -> str:
    manifest, spec = init.manifest, init.spec
    sample, modules, processes = manifest["sample"], manifest["modules"].values(), manifest["processes"]
    directions = spec.lora_rank * (2 if spec.method == "lora_ga" else 1)
    shares = [captured_share(module, directions) for module in modules]
    seconds = {
        phase: max(p["phases"][phase]["seconds"] for p in processes) for phase in processes[0]["phases"]
    }
    peaks: dict[int, int] = {}
    for process in processes:
        peaks[process["stage"]] = max(peaks.get(process["stage"], 0), process["phases"]["svd"]["peak_bytes"])
    return "\n".join(
        [
            f"Init in {init.path}",
            f"  sample    {len(sample['rows'])} rows, {sample['tokens']} tokens, loss {manifest['loss']:.4f}",
            f"  captured  {median(shares):.0%} of the gradient's energy in the median module "
            f"({min(shares):.0%} to {max(shares):.0%})",
            f"  time      {', '.join(f'{phase} {value:.1f} s' for phase, value in seconds.items())}",
            f"  memory    {', '.join(map(byte_size, peaks.values()))} at the peak{', by stage' * (len(peaks) > 1)}",
        ]
    )
