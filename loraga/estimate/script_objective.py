"""The objective of a user's script: the Trainer's data set and collator, and the loss that it would train on."""

import inspect
from functools import cached_property

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed import fleet
from paddlenlp.trainer import Trainer

from loraga.adapter.model import AdaptedModel
from loraga.compat.layers import full_precision
from loraga.data.batches.rows import IGNORE, Sample
from loraga.errors import InputError
from loraga.estimate.code import digest_of_callables
from loraga.estimate.setup import Batcher, PackedBatches
from loraga.estimate.stock_batches import StockBatches, label_count
from loraga.objective import Objective
from loraga.parallel.batches import MicroBatch
from loraga.parallel.layout import Layout
from loraga.parallel.passes import is_pipeline, model_output
from loraga.parallel.placement import is_expert_local, unwrap


def _is_stock(value: object, *endings: str) -> bool:
    """Whether its class is one of PaddleNLP's own, with a name that ends so."""
    return type(value).__module__.startswith("paddlenlp.") and type(value).__name__.endswith(endings)


class ScriptObjective(Objective):
    """Where the model or the Trainer has a loss of its own, that is taken to be a mean over a batch's labels.

    PaddleNLP's language models and token classifiers, and models that take no labels, get the cross-entropy of
    their logits. The stock token classifiers' own mean also counts padding, so it would depend on the batch size.
    """

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self._trainer, self._layout = trainer, layout
        model = self._model = unwrap(trainer.model)
        self._is_ours = isinstance(trainer.model, AdaptedModel)
        self._is_known_lm = self._is_ours or _is_stock(model, "ForCausalLM", "ForCausalLMPipe", "LMHeadModel")
        self._is_token_classifier = _is_stock(model, "ForTokenClassification")
        criterion = model._loss_fn[0] if is_pipeline(model) else getattr(model, "criterion", None)
        self._own_criterion = None if self._is_ours or _is_stock(criterion, "PretrainingCriterion") else criterion
        self._is_cross_entropy = (self._is_known_lm or self._is_token_classifier) and self._own_criterion is None
        self._trainer_has_loss = trainer.criterion is not None or type(trainer).compute_loss is not Trainer.compute_loss
        self._stage_loss = criterion if is_pipeline(model) and not self._is_cross_entropy else None

    def align_weights(self) -> None:
        """Give every copy of a weight the first one's values, as the stock Trainer will when it wraps the model.

        A task's head is drawn at random when the model loads, so each process may have another.
        """
        layout = self._layout
        for parameter in [] if self._is_known_lm else self._model.parameters():
            groups = [] if is_expert_local(parameter) else [layout.dp_group, layout.sharding_group]
            for group in groups if parameter.is_distributed else [layout.tp_group, *groups]:
                if group is not None and parameter._is_initialized():
                    dist.broadcast(parameter, group.ranks[0], group)

    def draw(self, size: int, seed: int) -> Sample:
        if self._trainer_has_loss and is_pipeline(self._model):
            remedy = "Remove it." if self._is_ours else "Give the loss to the model as its loss_fn."
            raise InputError(f"a pipeline never calls a criterion or compute_loss. {remedy}")
        is_seq2seq = getattr(self._model.config, "is_encoder_decoder", False)
        per_token = not self._has_own_loss or (self.data.has_token_labels() and not is_seq2seq)
        if self._is_ours and not self._has_own_loss:
            self._trainer.model.labelled_rows(self.data.first_batch)  # It raises for what the model can't take.
        self.sample = self.data.sample(size, seed, per_token=per_token)
        return self.sample

    def code_digest(self) -> str:
        """A digest of all that the user wrote on the way from a batch to its loss, which is alike in every layout."""
        trainer = self._trainer
        criteria = [criterion for criterion in (trainer.criterion, self._own_criterion) if criterion is not None]
        forward = [] if self._is_ours else [self._model.forward]
        return digest_of_callables([trainer.compute_loss, *forward, *criteria])

    @property
    def batcher(self) -> Batcher:
        """Our decoder takes the sample packed, as in the commands, unless the user's own loss needs their batches."""
        return PackedBatches(self._trainer.model) if self._is_ours and not self._has_own_loss else self.data

    def call(self, model: nn.Layer, batch: MicroBatch) -> paddle.Tensor:
        """The logits or, where the loss is not ours, that loss summed over the batch's labels."""
        if not self._has_own_loss:
            return model_output(model, batch)
        loss = self._trainer.compute_loss(self._trainer.model, batch.as_keywords())
        if isinstance(loss, paddle.Tensor) and loss.size == 1:
            return loss.astype("float32").reshape([]) * label_count(batch.as_keywords())
        if isinstance(loss, paddle.Tensor) and batch.labels is not None and loss.shape[:-1] == batch.labels.shape:
            return loss  # These are logits, from a model that takes labels and ignores them.
        raise InputError("the model returned no scalar loss. Put its labels in the batch, or pass a criterion.")

    def summed_loss(self, output: paddle.Tensor, batch: MicroBatch) -> paddle.Tensor:
        labels = batch.labels
        if self._stage_loss is not None:
            count = label_count({"labels": labels})
            if count:
                return self._stage_loss(output, labels).astype("float32") * count
            return paddle.utils.flatten(output)[0].astype("float32").sum() * 0  # This batch only fills the schedule.
        if output.ndim == 0:
            return output
        if self._is_ours:
            return -self._model.score(output, labels)[0].sum()
        with full_precision():
            logits, labels = output.astype("float32"), labels.astype("int64")[..., None]
            may_be_split = self._layout.tp_degree > 1 and not self._is_token_classifier
            if may_be_split and logits.shape[-1] != self._model.config.vocab_size:
                return fleet.meta_parallel.ParallelCrossEntropy(ignore_index=IGNORE)(logits, labels).sum()
            return F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum")

    @cached_property
    def _has_own_loss(self) -> bool:
        if is_pipeline(self._model):
            return self._stage_loss is not None
        if self._trainer_has_loss or self._is_cross_entropy:
            return self._trainer_has_loss
        parameters = inspect.signature(self._model.forward).parameters.values()
        takes_labels = any(p.name == "labels" or p.kind is p.VAR_KEYWORD for p in parameters)
        return takes_labels or "labels" not in self.data.first_batch

    @cached_property
    def data(self) -> StockBatches:
        trainer, dataset = self._trainer, self._trainer.train_dataset
        if hasattr(dataset, "remove_columns") and hasattr(dataset, "__len__"):  # It is from the `datasets` library.
            dataset = trainer._remove_unused_columns(dataset)
        return StockBatches(dataset, trainer.data_collator, trainer.args.per_device_train_batch_size, self._layout)
