"""A rollout engine in this process: the whole base model, and the two factors of each module's update."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import paddle
from paddle import nn

from loraga.adapter.token_rows import TokenRows
from loraga.errors import InputError, LoRAGAError, abbreviate
from loraga.model.build import add_token_rows, build_decoder, load_weights, set_frozen_adapter, share_weights
from loraga.model.builder import Options
from loraga.model.decoder import WholeDecoder
from loraga.model.fused_check import check_kernels, usable_kernels
from loraga.model.linear import MAIN
from loraga.parallel.layout import Layout
from loraga.parallel.placement import FACTORS
from loraga.rollout.decoding import Decoding
from loraga.rollout.interface import Completion, EngineModel, Request, Sampling, Updates
from loraga.spec.tensors import linear_modules
from loraga.tensor_file import FLOAT_DTYPES


class LocalEngine:
    """Until its first refit, it is the base model."""

    def __init__(self, held: EngineModel, twin: nn.Layer | None = None, offset: Collection[str] = ()) -> None:
        """The engine shares the memory of each weight that `twin` holds whole, except in the `offset` modules."""
        if held.dtype not in FLOAT_DTYPES:
            raise InputError(f"a quantized rollout engine ({held.dtype}) is not supported")
        verdicts = {}
        if held.dtype != "float32" and paddle.get_device() != "cpu":
            verdicts = check_kernels(held.base.architecture, held.dtype, held.dtype, attention=held.flash_attention)
        kernels = usable_kernels(verdicts, "generation")
        options = Options(held.dtype, held.fusion, kernels=kernels, quantized=held.base.schemes)
        model = build_decoder(held.base.architecture, Layout(), options)
        assert isinstance(model, WholeDecoder)
        self.model, self._dtype = model, getattr(paddle, held.dtype)
        model.eval()
        if twin is not None:
            share_weights(model, twin, except_in=offset)
        load_weights(model, held.base, hide_progress=True)
        self._shapes = linear_modules(held.base.architecture, held.fusion)

    def refit(self, updates: Updates, rows: TokenRows | None = None) -> None:
        unfit = [
            module
            for module, (left, right) in updates.items()
            if (left.shape[0], right.shape[1]) != self._shapes.get(module) or left.shape[1] != right.shape[0]
        ]
        if unfit:
            raise LoRAGAError(f"a refit brought factors that fit no module of the engine: {abbreviate(unfit)}")
        factors = {f"{module}.{FACTORS[side]}": pair[side] for module, pair in updates.items() for side in (0, 1)}
        # An update is never merged into the weight, where 16 bits would round most of it away.
        set_frozen_adapter(self.model, MAIN, factors, 1.0, self._dtype)
        self.model.token_ids, self.model.config.vocab_size = {}, self.model.builder.architecture.vocab_size
        for table in self.model.token_tables:
            table.adapters = {}
        if rows:
            add_token_rows(self.model, MAIN, rows.ids, rows.embedding, rows.head)

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        tick: Callable[[], Any] = lambda: None,
        on_token: Callable[[int], Any] = lambda token: None,
    ) -> list[Completion]:
        """`tick` is called for each request that ends, and `on_token` with each token as soon as it is chosen."""
        with paddle.no_grad():
            return Decoding(self.model, requests, sampling).run(tick, on_token)

    def close(self) -> None:
        """The weights go with the object."""
