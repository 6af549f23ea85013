"""A global batch of scored rollouts, the same on every process."""

from collections.abc import Callable, Sequence

import numpy as np
import paddle

from loraga.data.batches.rows import IGNORE, Row
from loraga.model.decoder import Decoder
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Batch, Passes
from loraga.rollout.interface import Completion


class Experience:
    """Per-token arrays hold the completions' tokens end to end.

    A row's labels are positions in those arrays, not token ids. So a loss finds everything about its
    tokens, wherever packing and the pipeline schedule have put them.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        completions: Sequence[Completion],
        scores: Sequence[Sequence[float]],
        temperature: float,
        weights: Sequence[float] = (1.0,),
    ) -> None:
        self.scores = np.array(scores, np.float64).reshape(len(completions), -1)  # [rollouts, rewards]
        self.rewards = self.scores @ np.array(weights)
        self.lengths = [len(completion.tokens) for completion in completions]
        self.tokens = np.concatenate([completion.tokens for completion in completions])
        self.engine_log_probs = np.concatenate([completion.log_probs for completion in completions])
        self._temperature = temperature
        self.rows = [
            Row(
                np.array([*prompt, *completion.tokens[:-1]], np.int32),
                np.array([IGNORE] * (len(prompt) - 1) + list(range(end - len(completion.tokens), end)), np.int32),
            )
            for prompt, completion, end in zip(prompts, completions, np.cumsum(self.lengths), strict=True)
        ]

    def __len__(self) -> int:
        return len(self.tokens)

    def log_probs(self, decoder: Decoder, hidden: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        """Of a micro-batch's sampled tokens, at the sampling temperature."""
        return decoder.score(hidden, paddle.to_tensor(self.tokens_at(labels.numpy())), self._temperature)[0]

    def importance(self, log_probs: paddle.Tensor, places: np.ndarray, cap: float) -> paddle.Tensor:
        """The trainer's probability of each token over the engine's, up to `cap`. It gets no gradient."""
        return (log_probs.detach() - take(self.engine_log_probs, places)).exp().clip(max=cap)

    def tokens_at(self, places: np.ndarray) -> np.ndarray:
        """A row's labels as token ids."""
        return np.where(places == IGNORE, IGNORE, self.tokens[np.maximum(places, 0)])


def token_places(labels: paddle.Tensor) -> np.ndarray:
    places = labels.numpy()
    return places[places != IGNORE]


def take(array: np.ndarray, places: np.ndarray) -> paddle.Tensor:
    """`array` at `places`. A micro-batch without tokens gets a zero, as it does from `Decoder.score`."""
    return paddle.to_tensor(array[places] if len(places) else [0.0], "float32")


class TokenValues:
    """A value for each token, which the last stages of the replicas fill in between them."""

    def __init__(self, count: int, layout: Layout) -> None:
        self._own = np.zeros(count)
        self._layout = layout

    def note(self, labels: paddle.Tensor, values: paddle.Tensor) -> paddle.Tensor:
        places = token_places(labels)
        if self._layout.tp_rank == 0:
            self._own[places] = values.numpy()[: len(places)]
        return values

    def whole(self) -> np.ndarray:
        """Call it on every rank."""
        return np.array(self._layout.sum_over_world(self._own.tolist()))

    def measured(
        self, passes: Passes, batches: list[Batch], measure: Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor]
    ) -> np.ndarray:
        """`whole`, after a forward pass that notes `measure(hidden, labels)`."""
        passes.run(batches, lambda hidden, labels: self.note(labels, measure(hidden, labels)).sum(), backward=False)
        return self.whole()
