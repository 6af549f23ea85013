"""Gives the teacher's log-probability of each token that the student has sampled."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import paddle

from loraga.adapter.live import add_frozen_adapter
from loraga.data.batches.rows import IGNORE, Row, Sample
from loraga.data.dataset import Dataset
from loraga.data.tokens.stored import Prompt
from loraga.errors import LoRAGAError
from loraga.export.update import unfused
from loraga.job.loading import load_decoder
from loraga.job.run import holds_engine
from loraga.model.linear import MAIN
from loraga.objective import measure_labels
from loraga.parallel.batches import MicroBatch, Packer
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Passes
from trainer.distillation.plan import DistillPlan

# The student's embedding may have more rows of padding than the teacher's. Such an id gets this log-probability.
_PADDING_LOG_PROB = -30.0


class Scorer:
    """Call its methods on every rank. They all get all scores."""

    def __init__(self, plan: DistillPlan, layout: Layout) -> None:
        self._plan = plan
        self._teacher = (_LoadedTeacher if plan.teacher_model else _ServedTeacher)(plan, layout)

    def log_probs(self, data: Dataset, prompts: Sequence[Prompt], rollouts: Sequence[Row]) -> np.ndarray:
        """One value for each label of `rollouts`, with the rows end to end. They answer these `prompts` of `data`."""
        plan = self._plan
        sampled = [row.labels[row.labels != IGNORE] for row in rollouts]
        tokens = np.concatenate(sampled)
        if plan.swapped_ends:
            students, teachers = plan.swapped_ends
            tokens = np.select([tokens == students, tokens == teachers], [teachers, students], tokens)
        is_padding = tokens >= plan.teacher.vocab_size
        completions = np.split(np.where(is_padding, 0, tokens), np.cumsum([len(own) for own in sampled])[:-1])

        rows = []
        for prompt, completion in zip(prompts, completions, strict=True):
            start = plan.teachers_prompt(data, prompt)
            rows.append(Row.from_aligned([*start, *completion], [IGNORE] * len(start) + list(completion)))
        log_probs = np.where(is_padding, _PADDING_LOG_PROB, self._teacher.log_probs(rows))
        if not np.isfinite(log_probs).all():
            raise LoRAGAError("the teacher's scores are not finite. Check its weights, and use bf16 rather than fp16.")
        return log_probs


class _LoadedTeacher:
    """A second decoder on the student's processes. Each holds its stage and its shard of both."""

    def __init__(self, plan: DistillPlan, layout: Layout) -> None:
        assert plan.teacher_model is not None
        self._config, self._layout = plan.config, layout
        self._decoder = decoder = load_decoder(plan.teacher_model, plan.teachers_weights, layout)
        for parameter in decoder.parameters():
            parameter.stop_gradient = True
        if plan.teacher.adapter:
            add_frozen_adapter(decoder, unfused(plan.teacher.adapter, plan.teachers_weights), MAIN)
        self._packer = Packer(layout, decoder.builder.token_shards, decoder.builder.sharing)
        self._passes = Passes(decoder, layout, nullcontext)  # The decoder turns on its own mixed precision.

    def log_probs(self, rows: list[Row]) -> np.ndarray:
        def score(hidden: paddle.Tensor, batch: MicroBatch) -> paddle.Tensor:
            return self._decoder.score(hidden, batch.labels, self._config.temperature)[0]

        count = -(-len(rows) // (self._config.per_device_train_batch_size * self._layout.replicas))
        sample = Sample(list(range(len(rows))), rows)
        return measure_labels(self._passes, sample, self._packer.batches(rows, count), score)


class _ServedTeacher:
    """A vLLM server. The first process of each data replica asks it about a share of the rows."""

    def __init__(self, plan: DistillPlan, layout: Layout) -> None:
        self._at_once, self._layout = plan.config.rollout_batch_size, layout
        with layout.all_or_raise():
            self._client = plan.connect_to_teacher() if holds_engine(layout) else None

    def log_probs(self, rows: list[Row]) -> np.ndarray:
        layout, scored = self._layout, []
        with layout.all_or_raise():
            if self._client:
                own = range(layout.replica, len(rows), layout.replicas)
                sequences = [[*rows[index].input_ids.tolist(), int(rows[index].labels[-1])] for index in own]
                for index, values in zip(own, self._client.score(sequences, self._at_once), strict=True):
                    scored.append((index, values[-rows[index].label_count :]))
        by_row = dict(pair for part in layout.gather(scored) for pair in part)
        return np.concatenate([by_row[index] for index in range(len(rows))])
