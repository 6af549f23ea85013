"""Decodes with the KV cache of PaddleNLP's own forward pass."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import paddle


def generate_tokens(
    model: Any,
    prompt: Sequence[int],
    limit: int,
    stop_ids: Collection[int],
    temperature: float,
    rng: np.random.Generator,
) -> Iterator[int]:
    """Up to `limit` tokens after `prompt`, without the one that stops them. Temperature 0 is greedy."""
    model.eval()
    fresh, cache, length = list(prompt), None, len(prompt)
    for _ in range(limit):
        with paddle.no_grad():
            output = model(
                input_ids=paddle.to_tensor([fresh]),
                position_ids=paddle.arange(length - len(fresh), length)[None],
                attention_mask=paddle.ones([1, length], "int64"),
                past_key_values=cache,
                use_cache=True,
                return_dict=True,
            )
        logits = output.logits[0, -1].astype("float32").numpy()
        token = int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
        if token in stop_ids:
            return
        yield token
        fresh, cache, length = [token], output.past_key_values, length + 1
