"""Text that the model writes itself, which stands for all the text that is not the task's.

The run's own decoder writes it, in the run's layout, so no process has to hold the whole model.
"""

import copy

import numpy as np
import paddle

from loraga import seeding
from loraga.compat.patching import overridden
from loraga.data.batches.packing import pack_prompts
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
    tokenizer = run.plan.encoder.tokenizer
    start = tokenizer.encode_start("") if tokenizer.digest else []
    ids = min(_OPENING_IDS, run.plan.model.architecture.vocab_size)
    generators = [seeding.generator(0, purpose, number) for number in range(count)]
    prompts = [[*start, int(generator.integers(ids))] for generator in generators]
    return list(map(_row, prompts, _sample(run, prompts, length, generators)))


def write_own_answers(run: Run, prompts: list[list[int]], length: int) -> list[Row]:
    """For each prompt, a row with at most `length` tokens of the starting model's answer. Call it on every rank."""
    generators = [seeding.generator(0, "answers", number) for number in range(len(prompts))]
    rows = []
    for prompt, answer in zip(prompts, _sample(run, prompts, length, generators), strict=True):
        last = next((place for place, token in enumerate(answer) if token in run.plan.stop_ids), length)
        rows.append(_row(prompt, answer[: last + 1]))
    return rows


def _row(prompt: list[int], answer: list[int]) -> Row:
    return Row.from_aligned(prompt + answer, [IGNORE] * len(prompt) + answer)


def _sample(run: Run, prompts: list[list[int]], length: int, generators: list[np.random.Generator]) -> list[list[int]]:
    """One pass reads all prompts, and each later one reads the newest token of every row."""
    count, shards = len(prompts), run.decoder.builder.token_shards
    # Sequence parallelism deals a pass's tokens evenly to the shards, so copies of a row fill the passes up.
    prompts = prompts + prompts[:1] * (-count % shards)
    generators = generators + [copy.deepcopy(generators[0]) for _ in prompts[count:]]
    numbers, sizes = list(range(len(prompts))), np.array([len(prompt) for prompt in prompts])

    cache = Cache(run.decoder.builder, int(sizes.max()) + length)
    cache.hold(dict(enumerate(sizes.tolist())))
    ids, positions, paths = pack_prompts(prompts, run.packer.sharing, multiple=shards)
    context = cache.prefill(positions, dict(enumerate(paths)))
    with run.as_start():
        columns = [_next_tokens(run, ids, positions, context, [path[-1] for path in paths], generators)]
        for written in range(1, length):
            cache.hold(dict(enumerate((sizes + written).tolist())))
            positions = sizes + written - 1
            context = cache.step(numbers, positions)
            columns.append(_next_tokens(run, np.array(columns[-1]), positions, context, numbers, generators))
    return np.column_stack(columns)[:count].tolist()


def _next_tokens(
    run: Run,
    ids: np.ndarray,
    positions: np.ndarray,
    context: Context,
    lasts: list[int],
    generators: list[np.random.Generator],
) -> list[int]:
    """What follows the tokens `lasts` of a pass. All replicas run it, since they may share their experts.

    A token is the largest of the logits plus Gumbel noise. Unlike a point on the cumulative distribution, that choice
    hardly ever turns on the rounding in which layouts differ. All replicas take the first one's tokens.
    """
    chosen: list[list[int]] = []

    def choose(hidden: paddle.Tensor, batch: MicroBatch) -> None:
        if batch.inputs["position_ids"] is positions:  # Virtual stages add micro-batches of padding.
            logits = run.decoder.head.logits(paddle.gather(hidden, paddle.to_tensor(lasts))).numpy()
            waits = np.stack([generator.standard_exponential(logits.shape[1], np.float32) for generator in generators])
            chosen.append((logits - np.log(waits + 1e-30)).argmax(1).tolist())

    context.constants = None  # The form of latent attention that keeps constants can't be split over shards.
    batch = MicroBatch({"input_ids": ids, "position_ids": positions}, np.full(len(ids), IGNORE))
    with overridden(run.decoder, given_context=context):
        run.passes.forward([batch], choose)
    return next(own[0] for own in run.layout.gather(chosen) if own)
