"""The one step of the init that sees every module, on whichever process it lies."""

from dataclasses import dataclass

from loraga import console
from loraga.errors import InputError, abbreviate
from loraga.estimate.curvature import choose_paces
from loraga.estimate.spectra import Findings, Spectrum
from loraga.parallel.layout import Layout
from loraga.spec.names import expert_index


@dataclass(frozen=True)
class Choice:
    findings: dict[str, Findings]  # These cover all modules.
    paces: dict[str, float]  # These are the whitened optimizer's relative step sizes, where curvature was measured.


def choose(spectra: dict[str, Spectrum], layout: Layout) -> Choice:
    """Every module takes its top directions, unless one of them has no gradient to start from."""
    own = {name: spectrum.findings for name, spectrum in spectra.items()}
    findings = {name: found for part in layout.gather(own, Findings) for name, found in part.items()}
    # An expert may go short of tokens, which the summary reports. Any other module should not.
    others = {name: found for name, found in findings.items() if expert_index(name) is None}
    if zero := [name for name, found in others.items() if not any(found.singular_values)]:
        raise InputError(f"the gradient of {abbreviate(zero)} is zero. Leave them out of target_modules.")
    if short := [name for name, found in others.items() if found.completed_directions]:
        console.warn(
            f"the sample gives too few gradient directions for {abbreviate(short)}, so seeded ones complete them. "
            "Raise loraga_init_samples."
        )
    curvatures = {name: spectrum.curvature for name, spectrum in spectra.items() if spectrum.curvature}
    return Choice(findings, choose_paces(curvatures, layout))
