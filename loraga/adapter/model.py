"""Our decoder with its main adapter, in the form that PaddleNLP's `Trainer` takes.

A `Trainer` brings padded batches of [rows, tokens]. They are packed here, so that padding costs nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle.distributed import fleet
from paddlenlp.peft import LoRAConfig, LoRAModel

from loraga import console
from loraga.adapter.files import target_patterns
from loraga.adapter.layers import adapted_layers, applied_init
from loraga.adapter.records import Spec
from loraga.adapter.stock_repairs import repair_factor_splits
from loraga.adapter.stock_saves import repair_stock_saves
from loraga.base.checkpoint import Checkpoint
from loraga.config.schema import RunConfig
from loraga.data.batches.packing import pack
from loraga.data.batches.prefixes import NO_SHARING
from loraga.data.batches.rows import IGNORE, Row
from loraga.errors import InputError
from loraga.model.build import add_adapter
from loraga.model.decoder import Decoder
from loraga.model.linear import MAIN
from loraga.tensor_file import Shape

Padded = Mapping[str, Any]
_BATCH_KEYS = ("input_ids", "labels", "attention_mask", "position_ids")


class AdaptedModel(LoRAModel):
    """A `Trainer` saves and loads only the adapter of a `LoRAModel`, so this is one. It replaces no layer."""

    model: Decoder
    _has_warned = False

    def __init__(
        self, decoder: Decoder, base: Checkpoint, spec: Spec, targets: dict[str, Shape], keys: RunConfig
    ) -> None:
        """`spec` identifies `base` in what is saved. The factors start as zeros."""
        lora_config = LoRAConfig(
            r=keys.lora_rank,
            lora_alpha=keys.alpha,
            rslora=keys.rslora,
            lora_dropout=keys.lora_dropout,
            lora_plus_scale=keys.lora_plus_scale,
            dtype="float32",
            tensor_parallel_degree=decoder.config.tensor_parallel_degree,
            base_model_name_or_path=spec.base_name,
        )
        super().__init__(decoder, lora_config)  # It has no targets yet, so this only freezes the base.
        del self.forward  # LoRAModel has put the decoder's in the place of ours.
        lora_config.target_modules = target_patterns(list(targets), decoder.config.num_hidden_layers)
        self.base, self.spec, self.targets, self.run_config = base, spec, targets, keys
        self.prompting: dict[str, Any] | None = None  # A save records it, if prompts are not written the base's way.
        self.init_keys: dict[str, Any] = {}  # These fields of a `LoRAGAConfig` were given to `load_model`.
        # Each row draws its own dropout mask, so under dropout no two rows compute the same.
        self.sharing = NO_SHARING if keys.lora_dropout else decoder.builder.sharing
        sizes = dict.fromkeys(targets, (keys.lora_rank, keys.scaling))
        add_adapter(decoder, MAIN, sizes, dropout=keys.lora_dropout, lora_plus_scale=keys.lora_plus_scale)
        for layer in decoder.sublayers():
            layer._cast_to_low_precision = False  # A Trainer's O2 would cast the factors and routers to 16 bits.
        if self.is_pipelinemodel:
            decoder._loss_fn = [self._loss_of_last_stage]
        repair_factor_splits(self)
        repair_stock_saves(self)

    def forward(
        self,
        input_ids: paddle.Tensor,
        labels: paddle.Tensor | None = None,
        attention_mask: paddle.Tensor | None = None,
        position_ids: paddle.Tensor | None = None,
        return_dict: bool = False,
    ) -> tuple[paddle.Tensor, ...]:
        """`(logits,)` without labels. With them, it is `(loss,)` in training and `(loss, logits)` in evaluation.

        `labels[i, j]` is the token after `input_ids[i, j]`, or −100. The loss is the mean over the others.
        """
        if return_dict:
            raise InputError("the model returns a tuple. Leave return_dict out.")
        if self.is_pipelinemodel:
            raise InputError("a pipeline stage can't be called alone. Use a Trainer, or loraga.ask().")
        batch = dict(zip(_BATCH_KEYS, (input_ids, labels, attention_mask, position_ids), strict=True))
        if labels is not None and self.training:
            (packed,) = self._packed([self.labelled_rows(batch)])
            hidden = self.model(packed["input_ids"], packed["position_ids"], packed["label_rows"])
            return (self._mean_loss(hidden, packed["labels"]),)

        ids, labels, is_real = self._arrays(batch)
        hidden = self.model(ids[is_real], is_real.cumsum(1)[is_real] - 1)
        places = np.maximum(is_real.cumsum() - 1, 0)  # Padding takes the state of some real token.
        logits = self.model.head.logits(paddle.gather(hidden, paddle.to_tensor(places))).reshape([*ids.shape, -1])
        if batch["labels"] is None:
            return (logits,)
        return self._mean_loss(hidden, labels[is_real]), logits

    def labelled_rows(self, batch: Padded) -> list[Row]:
        """The rows that have a label, without their padding."""
        padded = zip(*self._arrays(batch), strict=True)
        rows = (Row.from_shifted(ids[is_real], labels[is_real]) for ids, labels, is_real in padded)
        return [row for row in rows if row.size]

    def _arrays(self, batch: Padded) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The checked ids and labels, and which tokens are no padding."""
        given = {key: np.array(value) for key, value in batch.items() if value is not None}
        ids = given["input_ids"]
        for key, value in given.items():
            if key not in _BATCH_KEYS:
                raise InputError(f"the model takes no {key}. Leave it out of the batch.")
            if value.ndim != 2 or value.shape != ids.shape:
                raise InputError(f"{key} is {list(value.shape)}, but all of a batch must be [rows, tokens]")
        is_real = given.get("attention_mask", np.ones_like(ids)).astype(bool)
        labels = given.get("labels", np.full(ids.shape, IGNORE))
        if (labels[~is_real] != IGNORE).any():
            raise InputError(f"a token that attention_mask hides has a label. Give padding the label {IGNORE}.")
        if "position_ids" in given:
            # Without a mask, what follows a row's last label or its last position above 0 may be padding.
            marks = labels != IGNORE if "labels" in given else given["position_ids"] > 0
            matters = is_real & (marks[:, ::-1].cumsum(1)[:, ::-1] > 0)
            if (given["position_ids"] != is_real.cumsum(1) - 1)[matters].any():
                raise InputError("position_ids must count each row's tokens from 0. The model packs rows by itself.")
        tokens, vocab_size = np.append(ids[is_real], labels[labels != IGNORE]), self.model.config.vocab_size
        if ((tokens < 0) | (tokens >= vocab_size)).any():
            raise InputError(f"the batch has a token or a label outside the model's {vocab_size} tokens")
        return ids.astype(np.int64), labels.astype(np.int64), is_real

    def _packed(self, groups: Sequence[Sequence[Row]]) -> list[dict[str, np.ndarray]]:
        awaits_init = self.init_keys and self.init_keys.get("method") != "standard" and applied_init(self) is None
        if awaits_init and self.model.training and not self._has_warned:
            self._has_warned = True
            console.warn("the adapter still has the standard start. LoRAGATrainer(...).initialize() gives it its init.")
        return pack(groups, self.sharing, same_length=True, multiple=1)

    def _mean_loss(self, hidden: paddle.Tensor, labels: np.ndarray | paddle.Tensor) -> paddle.Tensor:
        return -self.model.score(hidden, labels.flatten())[0].mean()

    def _prepare_pipeline_inputs_func(self, batches: Padded | list[Padded]) -> list[Any]:
        """What the first and the last stage take of a step's micro-batches, or of one batch to evaluate."""
        if isinstance(batches, list):
            groups, weights = [self.labelled_rows(batch) for batch in batches], np.ones(len(batches))
        else:  # Fleet averages over a fixed number of micro-batches. The weights make that a mean over the labels.
            rows = self.labelled_rows(batches)
            count = fleet.fleet._user_defined_strategy.pipeline_configs["accumulate_steps"]
            groups = [rows[start::count] for start in range(count)]
            weights = np.array([sum(row.label_count for row in group) for group in groups])
            weights = weights * count / max(weights.sum(), 1)
        inputs, labels = zip(*map(self.model._prepare_pipeline_inputs_func, self._packed(groups)), strict=True)
        # A Trainer pads what it gathers from the replicas along the second axis.
        last_stage = [one.unsqueeze(0) for one in labels], [paddle.full([1], weight) for weight in weights]
        return [tuple(map(list, zip(*inputs, strict=True))), last_stage]

    def _loss_of_last_stage(self, hidden: paddle.Tensor, labels: Any) -> paddle.Tensor:
        labels, weight = labels if isinstance(labels, tuple) else (labels, paddle.ones([1]))
        return self._mean_loss(hidden, labels) * weight[0]

    def _get_tensor_parallel_convert_actions(
        self, loaded_keys: Any, is_split: bool = True, **unused: Any
    ) -> dict[str, Callable]:
        return self._get_tensor_parallel_mappings(self.model.config, is_split)

    def disable_lora(self) -> None:
        for layer in adapted_layers(self):
            layer.disable_lora = True

    def enable_lora(self) -> None:
        for layer in adapted_layers(self):
            layer.disable_lora = False

    def merge(self) -> NoReturn:
        raise InputError("this model never merges in place. Use loraga.merged_weights(model), or export the adapter.")
