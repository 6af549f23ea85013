"""The few lines that say what an init found."""

from statistics import median

from loraga.adapter.files import Init
from loraga.console import byte_size
from loraga.report.findings import captured_shares, sample_advice
from loraga.report.page import REPORT


def describe_init(init: Init) -> str:
    sample, processes = init.manifest["sample"], init.manifest["processes"]
    shares = captured_shares(init.manifest).values()
    seconds = {phase: max(p["phases"][phase]["seconds"] for p in processes) for phase in processes[0]["phases"]}
    peaks: dict[int, int] = {}
    for process in processes:
        peaks[process["stage"]] = max(peaks.get(process["stage"], 0), process["phases"]["svd"]["peak_bytes"])
    return "\n".join(
        [
            f"Init in {init.path}, with its {REPORT}",
            f"  sample    {len(sample['rows'])} rows, {sample['tokens']} tokens, loss {init.manifest['loss']:.4f}",
            f"  noise     {sample_advice(init.manifest)}",
            f"  captured  {median(shares):.0%} of the gradient's energy in the median module "
            f"({min(shares):.0%} to {max(shares):.0%})",
            f"  time      {', '.join(f'{phase} {value:.1f} s' for phase, value in seconds.items())}",
            f"  memory    {', '.join(map(byte_size, peaks.values()))} at the peak{', by stage' * (len(peaks) > 1)}",
        ]
    )
