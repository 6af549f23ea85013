"""From each module's gradient to its top singular directions. Only thin matrices are summed across processes."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle

from loraga import console, seeding
from loraga.adapter.records import Findings
from loraga.adapter.request import InitRequest
from loraga.estimate.accumulate import Collected
from loraga.estimate.curvature import Curvature, ModuleCurvature, SecondMoments
from loraga.estimate.gradients import Gradient, Holders
from loraga.estimate.setup import Setup
from loraga.estimate.sizes import BATCH_ENTRIES, BATCH_MODULES, PROBES, experts_solved_at_once
from loraga.factors.svd import Directions, Operator, Solver, solve_together, top_singular_vectors
from loraga.model.tiles import Tiles
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement, Target


@dataclass
class ModuleSums:
    """What the init collects about one target's modules in its pass over the sample."""

    gradient: Gradient
    moments: SecondMoments | None  # The whitened init and the whitened optimizer need them.
    first_half: paddle.Tensor | None = None  # This is `gradient.probe()` as it stood after half of the sample.

    def add(self, x: paddle.Tensor, dy: paddle.Tensor, tiles: Tiles) -> None:
        self.gradient.add(x, dy, tiles)
        if self.moments:
            self.moments.add(x, dy, tiles)

    def is_finite(self) -> bool:
        return self.gradient.is_finite() and (self.moments is None or self.moments.is_finite())

    def note_first_half(self) -> None:
        self.first_half = self.gradient.probe()

    def part(self, start: int, stop: int) -> "ModuleSums":
        assert self.first_half is not None
        moments = self.moments.part(start, stop) if self.moments else None
        return ModuleSums(self.gradient.part(start, stop), moments, self.first_half._slice(start, stop))

    @property
    def byte_count(self) -> int:
        kept = [self.first_half, *self.gradient.state, *(self.moments.state if self.moments else [])]
        return 4 * sum(int(tensor.size) for tensor in kept if tensor is not None)


class _Stack(NamedTuple):
    """Modules that one solver takes at once."""

    names: list[str]
    weight: Placement
    sums: ModuleSums

    @property
    def entries(self) -> int:
        return len(self.names) * math.prod(self.weight.shape)


@dataclass(frozen=True)
class Spectrum:
    top: Directions  # For the whitened init, these are the whitened gradient's, taken back to the weight's own space.
    findings: Findings
    curvature: ModuleCurvature | None


def find_spectra(setup: Setup, request: InitRequest, collected: Collected[ModuleSums]) -> dict[str, Spectrum]:
    """The spectra that this process answers for. Each module has exactly one such process.

    It empties `collected`, so that each target's sums are freed soon after they are solved.
    """
    spectra: dict[str, Spectrum] = {}
    layout, stacks = setup.layout, _stacks(collected.collectors)
    collected.collectors.clear()
    bar = console.progress("SVD", sum(len(stack.names) for stack in stacks), "module", hidden=setup.hide_progress)
    with setup.phases.measure("svd"), bar:
        while stacks:
            batch = _next_batch(stacks, layout)
            for stack, solved in zip(batch, _solve(batch, request, layout, collected.tokens), strict=True):
                if layout.tp_rank == 0 and layout.has_first_copy(stack.weight):
                    spectra.update(zip(stack.names, solved, strict=True))
                bar.update(len(solved))
    return spectra


def _stacks(collectors: list[tuple[Target, ModuleSums]]) -> list[_Stack]:
    """What the replicas share comes first, so that they all cut it into the same batches."""
    stacks = []
    for target, sums in sorted(collectors, key=lambda pair: pair[0].weight.expert_local):
        names, step = target.modules, experts_solved_at_once(math.prod(target.weight.shape), paddle.get_device())
        for start in range(0, len(names), step):
            stop = min(start + step, len(names))
            stacks.append(_Stack(names[start:stop], target.weight, sums.part(start, stop)))
    return stacks


def _next_batch(stacks: list[_Stack], layout: Layout) -> list[_Stack]:
    """Stacks that are solved together share their all-reduces, whose cost is mostly their number."""
    batch = [stacks.pop(0)]
    while stacks and layout.tp_degree * layout.replicas > 1 and len(batch) < BATCH_MODULES:
        if sum(stack.entries for stack in (*batch, stacks[0])) > BATCH_ENTRIES * layout.tp_degree:
            break
        batch.append(stacks.pop(0))
    return batch


def _solve(batch: list[_Stack], request: InitRequest, layout: Layout, tokens: dict[str, int]) -> list[list[Spectrum]]:
    solvers: dict[Holders, dict[int, Solver[list[Spectrum]]]] = {}
    for index, (names, _, sums) in enumerate(batch):
        assert sums.first_half is not None
        probed, first_half = (x.numpy().astype(np.float64) for x in (sums.gradient.probe(), sums.first_half))
        operator, holders = sums.gradient.operator()
        curvature = sums.moments.curvature() if sums.moments else None
        cosines = list(map(_cosine, first_half, probed - first_half))
        solver = _spectra(names, operator, probed, curvature, cosines, tokens, request)
        solvers.setdefault(holders, {})[index] = solver
    solved: dict[int, list[Spectrum]] = {}
    for holders, alike in solvers.items():
        total = partial(layout.sum_each_over_stage, shards=holders.shards, replicas=holders.replicas)
        solved.update(zip(alike, solve_together(list(alike.values()), total), strict=True))
    return [solved[index] for index in range(len(batch))]


def _cosine(first: np.ndarray, second: np.ndarray) -> float | None:
    norms = np.linalg.norm(first) * np.linalg.norm(second)
    return round(float(np.sum(first * second) / norms), 4) if norms else None


def _spectra(
    names: list[str],
    operator: Operator,
    probed: np.ndarray,
    curvature: Curvature | None,
    halves_cosines: list[float | None],
    tokens: dict[str, int],
    request: InitRequest,
) -> Solver[list[Spectrum]]:
    """`probed` is each G times the probes."""
    needed = min(request.config.directions_needed(request.spec.lora_rank), *operator.shape)
    # Whitening is linear, so each process may apply it to its own term.
    whitened = curvature.whiten(operator) if curvature and request.config.method == "whitened" else None
    if whitened:
        probes = seeding.gaussian((operator.shape[1], PROBES), request.seed, "whitened probes")
        probed = (yield whitened.times(paddle.to_tensor(probes))).numpy().astype(np.float64)
    tops = yield from top_singular_vectors(whitened or operator, needed, request.seed, names)

    findings = []
    for name, top, measured, halves_cosine in zip(names, tops, probed, halves_cosines, strict=True):
        # The probes measure only what the known directions leave of G, where their error is small.
        rest = measured - top.left @ (top.left.T @ measured)
        found = Findings(
            shape=list(operator.shape),
            singular_values=[float(f"{value:.7g}") for value in top.values],
            squared_norm=float(np.sum(top.values.astype(np.float64) ** 2) + np.sum(rest**2) / PROBES),
            halves_cosine=halves_cosine,
            completed_directions=max(0, needed - int(np.count_nonzero(top.values))),
            tokens=tokens[name],
        )
        findings.append(found)
    curvatures = curvature.by_module() if curvature else [None] * len(names)
    return list(map(Spectrum, whitened.unwhitened(tops) if whitened else tops, findings, curvatures))
