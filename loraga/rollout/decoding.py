"""Decodes a list of requests with a whole decoder. A request that ends makes way for those that wait."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from loraga.data.batches.packing import pack_prompts
from loraga.errors import LoRAGAError
from loraga.model.decoder import WholeDecoder
from loraga.rollout.cache import Cache
from loraga.rollout.interface import Completion, Request, Sampling


class Decoding:
    """A sequence's number is its request's place in the list."""

    def __init__(self, model: WholeDecoder, requests: Sequence[Request], sampling: Sampling) -> None:
        self._model, self._requests, self._sampling = model, requests, sampling
        self._sharing = model.builder.sharing
        longest = max((len(request.prompt) for request in requests), default=0)
        self._cache = Cache(model.builder, longest + sampling.max_new_tokens - 1)
        self._completions = [Completion([], []) for _ in requests]
        self._generators = [np.random.default_rng(request.seed) for request in requests]

    def run(self, tick: Callable[[], Any], on_token: Callable[[int], Any]) -> list[Completion]:
        """`tick` is called for each request that ends."""
        sampling, waiting = self._sampling, self._groups()
        running: list[int] = []
        while waiting or running:
            # Past one of these lengths, all of a sequence is rotated differently, so it is read again.
            stepping = [number for number in running if self._length(number) - 1 not in self._sharing.rotary_changes]
            reading = sorted(set(running).difference(stepping))
            while waiting and len(stepping) + len(reading) + len(waiting[0]) <= sampling.batch_size:
                reading += waiting.popleft()
            self._cache.hold({number: self._length(number) for number in stepping + reading})
            hidden = [run(numbers) for run, numbers in ((self._step, stepping), (self._prefill, reading)) if numbers]

            running = []
            for number, token, log_prob in self._choose(stepping + reading, paddle.concat(hidden)):
                completion = self._completions[number]
                completion.tokens.append(token)
                completion.log_probs.append(log_prob)
                on_token(token)
                if token in sampling.stop_ids or len(completion.tokens) == sampling.max_new_tokens:
                    tick()
                else:
                    running.append(number)
        return self._completions

    def _groups(self) -> deque[list[int]]:
        """Requests with the same prompt start together, as far as a batch holds them, so that it is read once."""
        by_prompt: dict[tuple[int, ...], list[int]] = {}
        for number, request in enumerate(self._requests):
            by_prompt.setdefault(request.prompt, []).append(number)
        size = self._sampling.batch_size
        return deque(group[i : i + size] for group in by_prompt.values() for i in range(0, len(group), size))

    def _length(self, number: int) -> int:
        return len(self._requests[number].prompt) + len(self._completions[number].tokens)

    def _prefill(self, numbers: list[int]) -> paddle.Tensor:
        """Read these sequences from their start, and return the final state of each. They share what they can."""
        texts = [(*self._requests[number].prompt, *self._completions[number].tokens) for number in numbers]
        ids, positions, paths = pack_prompts(texts, self._sharing)
        hidden = self._model.run(ids, self._cache.prefill(positions, dict(zip(numbers, paths, strict=True))))
        return paddle.gather(hidden, paddle.to_tensor([path[-1] for path in paths]))

    def _step(self, numbers: list[int]) -> paddle.Tensor:
        """Read the newest token of these sequences, and return its final state."""
        tokens = np.array([self._completions[number].tokens[-1] for number in numbers])
        positions = np.array([self._length(number) - 1 for number in numbers])
        return self._model.run(tokens, self._cache.step(numbers, positions))

    def _choose(self, numbers: list[int], hidden: paddle.Tensor) -> list[tuple[int, int, float]]:
        """Each sequence with its next token and that token's log-probability.

        The token is the one on which the sequence's own uniform draw falls in the cumulative distribution.
        """
        sampling, logits = self._sampling, self._model.head.logits(hidden)
        if not math.isfinite(logits.sum()):  # On CPU, the softmax of such logits is uniform, which would hide them.
            raise LoRAGAError("the rollout engine's logits are NaN or infinite. Lower learning_rate.")
        probs = F.softmax(logits / sampling.temperature if sampling.temperature else logits)
        if sampling.temperature:
            draws = np.array([[self._generators[number].random()] for number in numbers])
            cumulative = _likeliest(probs, sampling.top_k, sampling.top_p).astype("float64").cumsum(-1)
            points = paddle.to_tensor(draws) * cumulative[:, -1:]
            tokens = paddle.searchsorted(cumulative, points, right=True).clip(max=probs.shape[1] - 1)
        else:
            tokens = probs.argmax(-1, keepdim=True)
        log_probs = paddle.take_along_axis(probs, tokens, 1).log().numpy().ravel()
        return list(zip(numbers, tokens.numpy().ravel().tolist(), log_probs.tolist(), strict=True))


def _likeliest(probs: paddle.Tensor, top_k: int, top_p: float) -> paddle.Tensor:
    """`probs` [rows, vocabulary] with zeros outside the `top_k` likeliest, and outside the share `top_p` of those."""
    if not top_k and top_p == 1:
        return probs
    ranked = paddle.topk(probs, min(top_k or probs.shape[1], probs.shape[1]))[0]
    is_kept = ranked.cumsum(-1) - ranked < top_p * ranked.sum(-1, keepdim=True)
    least = paddle.where(is_kept, ranked, paddle.ones_like(ranked)).min(-1, keepdim=True)
    return probs * (probs >= least).astype(probs.dtype)
