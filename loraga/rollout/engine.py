"""A rollout engine in this process: the whole decoder, run with a KV cache."""

from collections.abc import Sequence

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from loraga.base.checkpoint import Checkpoint
from loraga.errors import InputError, LoRAGAError, abbreviate
from loraga.model.build import build_decoder, load_quantized
from loraga.model.builder import Options
from loraga.model.quantized import QuantizedLinear
from loraga.parallel.layout import Layout
from loraga.parallel.placement import FACTORS, quantized_layers
from loraga.rollout.cache import KVCache
from loraga.rollout.interface import Completion, EngineModel, Request, Sampling, WeightStream
from loraga.spec.names import HEAD
from loraga.tensor_file import FLOAT_DTYPES


class LocalEngine:
    """It has no float weights until its first refit."""

    def __init__(self, held: EngineModel, twin: nn.Layer | None = None) -> None:
        """The engine shares the memory of each quantized weight that `twin` holds whole."""
        if held.dtype not in FLOAT_DTYPES:
            raise InputError(f"a quantized rollout engine ({held.dtype}) is not supported")
        self._architecture = held.architecture
        options = Options(held.dtype, held.fusion, quantized=held.base.schemes if held.base else {})
        self.model = build_decoder(held.architecture, Layout(), options)
        self.model.eval()
        self._quantized = _load_quantized(self.model, held.base, twin) if held.base else {}
        # A row that grows past one of these lengths is rotated differently from its start, so it is read again.
        self._rotary_changes = {layer.attention.rotary.long_after for layer in held.architecture.layers}
        self._is_fitted = False

    def refit(self, weights: WeightStream) -> None:
        """The new tensors wait beside the old ones until all have arrived."""
        parameters = self.model.state_dict()
        arrived: dict[str, paddle.Tensor | None] = {}
        updates: dict[str, dict[str, paddle.Tensor]] = {}
        for name, tensor in weights:
            module, _, kind = name.rpartition(".")
            if module in self._quantized and kind in FACTORS:
                if updates.setdefault(module, {}).setdefault(kind, tensor) is not tensor:
                    raise LoRAGAError(f"a refit brought {name} twice")
                continue
            if name not in parameters or name in arrived:
                raise LoRAGAError(
                    f"a refit brought {name}{' twice' if name in arrived else ', which the engine lacks'}"
                )
            own = parameters[name]
            if (tensor.shape, tensor.dtype) != (own.shape, own.dtype):
                raise LoRAGAError(
                    f"a refit brought {name} as {tensor.dtype} {tensor.shape}, but it is {own.dtype} {own.shape}"
                )
            arrived[name] = None if name == HEAD and self._architecture.tied else tensor.contiguous()
        if missing := [name for name in parameters if name not in arrived]:
            raise LoRAGAError(f"a refit lacked {abbreviate(missing)}")
        if unfit := [module for module, factors in updates.items() if not self._quantized[module].fits(factors)]:
            raise LoRAGAError(f"a refit brought no fitting pair of factors for {abbreviate(unfit)}")
        for name, tensor in arrived.items():
            if tensor is not None:
                tensor._share_underline_tensor_to(parameters[name])
        for module, layer in self._quantized.items():
            layer.set_update(updates.get(module))
        self._is_fitted = True

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        if not self._is_fitted:
            raise LoRAGAError("the rollout engine has no weights yet: refit it first")
        starts = range(0, len(requests), sampling.batch_size)
        with paddle.no_grad():
            return [done for i in starts for done in self._decode(requests[i : i + sampling.batch_size], sampling)]

    def close(self) -> None:
        """The weights go with the object."""

    def _prefill(self, prompts: Sequence[tuple[int, ...]]) -> tuple[KVCache, paddle.Tensor]:
        """The cache, and each prompt's last hidden state. Equal prompts share their forward pass."""
        numbers: dict[tuple[int, ...], int] = {}
        owners = [numbers.setdefault(prompt, len(numbers)) for prompt in prompts]
        lengths = [len(prompt) for prompt in numbers]
        cache = KVCache(lengths, owners)
        hidden = self.model.run(paddle.to_tensor(np.concatenate(list(numbers))), cache.prefill())
        return cache, paddle.gather(hidden, paddle.to_tensor(np.cumsum(lengths)[owners] - 1))

    def _decode(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        cache, hidden = self._prefill([request.prompt for request in requests])
        completions = [Completion([], []) for _ in requests]
        generators = [np.random.default_rng(request.seed) for request in requests]
        running = np.arange(len(requests))
        for length in range(1, sampling.max_new_tokens + 1):
            draws = np.array([generators[index].random() for index in running])
            tokens, log_probs = self._choose(hidden, draws, sampling)
            for index, token, log_prob in zip(running, tokens.tolist(), log_probs.tolist(), strict=True):
                completions[index].tokens.append(token)
                completions[index].log_probs.append(log_prob)
            kept = np.flatnonzero(~np.isin(tokens, list(sampling.stop_ids)))
            if not len(kept) or length == sampling.max_new_tokens:
                break
            running = running[kept]
            if any(len(requests[index].prompt) + length - 1 in self._rotary_changes for index in running):
                cache, hidden = self._prefill([(*requests[i].prompt, *completions[i].tokens) for i in running])
            else:
                hidden = self.model.run(paddle.to_tensor(tokens[kept]), cache.advance(kept))
        return completions

    def _choose(self, hidden: paddle.Tensor, draws: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
        """Each row's token, where its uniform draw falls in the cumulative distribution, and its log-probability."""
        probs = F.softmax(self.model.head.logits(hidden) / (sampling.temperature or 1))
        if sampling.temperature:
            cumulative = _likeliest(probs, sampling.top_k, sampling.top_p).astype("float64").cumsum(-1)
            points = paddle.to_tensor(draws[:, None]) * cumulative[:, -1:]
            tokens = paddle.searchsorted(cumulative, points, right=True).clip(max=probs.shape[1] - 1)
        else:
            tokens = probs.argmax(-1, keepdim=True)
        log_probs = paddle.take_along_axis(probs, tokens, 1).log().numpy().ravel()
        if not np.isfinite(log_probs).all():
            raise LoRAGAError("the rollout engine's logits are NaN or infinite. Lower learning_rate.")
        return tokens.numpy().ravel(), log_probs


def _load_quantized(model: nn.Layer, source: Checkpoint, twin: nn.Layer | None) -> dict[str, QuantizedLinear]:
    """Fill the quantized layers, and return them by name."""
    whole = {place.name: layer for place, layer in (quantized_layers(twin) if twin else []) if place.axis is None}
    layers = quantized_layers(model)
    for placement, layer in layers:
        if placement.name in whole:
            layer.quantized_weight = whole[placement.name].quantized_weight
        else:
            load_quantized(layer, placement, source)
    return {placement.name.removesuffix(".weight"): layer for placement, layer in layers}


def _likeliest(probs: paddle.Tensor, top_k: int, top_p: float) -> paddle.Tensor:
    """`probs` [rows, vocabulary] with zeros outside the `top_k` likeliest, and outside the share `top_p` of those."""
    if not top_k and top_p == 1:
        return probs
    ranked = paddle.topk(probs, min(top_k or probs.shape[1], probs.shape[1]))[0]
    is_kept = ranked.cumsum(-1) - ranked < top_p * ranked.sum(-1, keepdim=True)
    least = paddle.where(is_kept, ranked, paddle.ones_like(ranked)).min(-1, keepdim=True)
    return probs * (probs >= least).astype(probs.dtype)
