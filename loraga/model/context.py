"""What a layer's mixer needs to know of the forward pass that it is in.

A mixer hands its inputs to `Context.mix`. Which tokens then see which is up to a plan, and each kind of mixer has its
own: here for rows that are read whole, and in `rollout.stores` for sequences that are decoded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle

from loraga.data.batches.packing import count_real
from loraga.model.attention import AttentionPlan, Heads
from loraga.model.builder import Options
from loraga.model.delta_rule import DeltaInputs, DeltaPlan
from loraga.model.upload import upload
from loraga.spec.mixers import Attention, DeltaNet

Spec = Attention | DeltaNet
Mix = Callable[[Any], paddle.Tensor]  # It takes the inputs of one kind of mixer.


class Picked(NamedTuple):
    """The tokens with which the last layer goes on."""

    real: int
    tokens: paddle.Tensor  # After the `real` ones comes padding, up to a multiple of the shards that split tokens.
    sources: paddle.Tensor  # For each token of the pass, this is its place in `tokens`, or else 0.


class Context:
    """One forward pass. It calls `plan` once for each spec, and all layers with that spec share the result."""

    def __init__(
        self,
        plan: Callable[[Spec], Mix],
        real: int,
        wanted: np.ndarray | None = None,
        constants: dict[int, Any] | None = None,
    ) -> None:
        self.real = real  # The tokens from here on are padding.
        self._wanted = wanted  # Only the final states of these tokens are used. None stands for all.
        self.picked: Picked | None = None
        # In generation the weights stay as they are, so a layer can keep what it derives from them under its number.
        self.constants = constants
        self._plan = plan
        self._plans: dict[Spec, Mix] = {}

    def begin(self, input_ids: np.ndarray, token_shards: int) -> paddle.Tensor:
        """Returns the ids on the device. The same copy brings what `picked` needs."""
        if self._wanted is None:
            return paddle.to_tensor(input_ids)
        count, sources = len(self._wanted), np.zeros(len(input_ids), np.int64)
        sources[self._wanted] = np.arange(count)
        padding = -count % token_shards if count else token_shards
        ids, *indices = upload(input_ids, np.pad(self._wanted, (0, padding)), sources)
        self.picked = Picked(count, *indices)
        return ids

    def mix(self, inputs: Heads | DeltaInputs) -> paddle.Tensor:
        """The heads' outputs, [tokens, heads * value_dim]."""
        if inputs.spec not in self._plans:
            self._plans[inputs.spec] = self._plan(inputs.spec)
        return self._plans[inputs.spec](inputs)


def packed_rows(positions: np.ndarray, options: Options, wanted: np.ndarray | None) -> Context:
    """The pass over one micro-batch. Its positions say which tokens form a row, as `data.prefixes` describes."""

    def plan(spec: Spec) -> Mix:
        if isinstance(spec, DeltaNet):
            return DeltaPlan(positions, spec, options.kernels).mix
        return AttentionPlan(positions, spec, options.kernels, options.product_dtype).mix

    return Context(plan, count_real(positions), wanted)
