"""Text that the model writes unprompted, which stands for all the text that is not the task's.

The run's own decoder writes it, in the run's layout, so no process has to hold the whole model.
"""

import numpy as np
import paddle

from loraga import seeding
from loraga.compat.patching import overridden
from loraga.data.batches.rows import IGNORE, Row
from loraga.job.run import Run
from loraga.model.context import Context
from loraga.parallel.batches import MicroBatch
from loraga.rollout.cache import Cache

_OPENING_IDS = 2**15  # Vocabularies have their rarest and their unused tokens last.


def write_own_text(run: Run, count: int, length: int, purpose: str) -> list[Row]:
    """`count` rows in which the starting model has sampled `length` tokens. Call it on every rank.

    A row opens with a random token. After the start token alone, a chat model would write its system prompt each time.
    The run's seed has no part in the draws, so all runs that start from one model get the same text.
    """
    tokenizer, layout = run.plan.encoder.tokenizer, run.layout
    start = tokenizer.encode_start("") if tokenizer.digest else []
    ids = min(_OPENING_IDS, run.plan.model.architecture.vocab_size)
    # Sequence parallelism deals a pass's tokens evenly to the shards.
    generators = [seeding.generator(0, purpose, number) for number in range(count + -count % layout.tp_degree)]
    tokens = np.array([[*start, generator.integers(ids)] for generator in generators])
    given, numbers = tokens.shape[1], list(range(len(tokens)))

    cache = Cache(run.decoder.builder, given + length)
    with run.as_start():
        for position in range(given + length - 1):
            positions = np.full(len(tokens), position)
            cache.hold(dict.fromkeys(numbers, position + 1))
            paths = {number: np.array([number]) for number in numbers}
            context = cache.step(numbers, positions) if position else cache.prefill(positions, paths)
            following = _next_tokens(run, tokens[:, position], positions, context, generators)
            if position + 1 >= given:
                tokens = np.column_stack([tokens, following])
    return [Row.from_aligned(row, [IGNORE] * given + row[given:]) for row in tokens[:count].tolist()]


def _next_tokens(
    run: Run, ids: np.ndarray, positions: np.ndarray, context: Context, generators: list[np.random.Generator]
) -> list[int]:
    """Every replica runs the pass, since they may share their experts. All take the first one's tokens.

    A token is the largest of the logits plus Gumbel noise. Unlike a point on the cumulative distribution, that choice
    hardly ever turns on the rounding in which layouts differ.
    """
    chosen: list[list[int]] = []

    def choose(hidden: paddle.Tensor, batch: MicroBatch) -> None:
        if batch.inputs["position_ids"] is positions:  # Virtual stages add micro-batches of padding.
            logits = run.decoder.head.logits(hidden).numpy()
            waits = np.stack([generator.standard_exponential(logits.shape[1], np.float32) for generator in generators])
            chosen.append((logits - np.log(waits + 1e-30)).argmax(1).tolist())

    context.constants = None  # The form of latent attention that keeps constants can't be split over shards.
    batch = MicroBatch({"input_ids": np.ascontiguousarray(ids), "position_ids": positions}, np.full(len(ids), IGNORE))
    with overridden(run.decoder, given_context=context):
        run.passes.forward([batch], choose)
    return next(own[0] for own in run.layout.gather(chosen) if own)
