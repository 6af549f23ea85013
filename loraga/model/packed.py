"""One forward pass for every family and layout, over rows that lie end to end.

It calls the modules of PaddleNLP's model, so tensor shards and LoRA layers work as they always do. The
families' own forward passes need padded batches, compute logits for every token, and each pass masks
between stages in a way of their own.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp, ScatterOp

from loraga.compat.layers import frozen_pipeline_overrides
from loraga.data.encoder import Row
from loraga.data.examples import IGNORE
from loraga.data.packing import PADDING, balance, pack, rising_then_falling
from loraga.model.architecture import Architecture
from loraga.model.attention import Attend, PackedRows
from loraga.model.experts import mix
from loraga.model.fusion import QKV
from loraga.model.head import score_labels
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Batch, is_pipeline
from loraga.parallel.placement import is_expert_local


class PackedModel:
    """Takes over `model`'s forward pass: it maps [tokens] ids and positions to final hidden states."""

    def __init__(self, model: Any, architecture: Architecture, layout: Layout, *, flash: bool = False) -> None:
        self.model = model
        # Without a pipeline: a batch with more tokens recomputes just enough layers to need no more memory.
        self.activation_tokens: int | None = None
        self._architecture = architecture
        self._layout = layout
        self._flash = flash
        self._sequence_parallel = bool(model.config.sequence_parallel)
        self._recompute = bool(model.config.recompute)
        self._expert_owners = layout.dp_group if any(map(is_expert_local, model.parameters())) else None
        if is_pipeline(model):
            model.forward = self._run_stage
            model._prepare_pipeline_inputs_func = _stage_inputs
            vars(model).update(frozen_pipeline_overrides(model))
        else:
            model.forward = self._run_whole
        self._head = next((layer for layer in model.sublayers() if "LMHead" in type(layer).__name__), None)
        if self._head is not None:
            self._head.forward = partial(self._run_head, self._head)

    def batches(self, rows: Sequence[Row], count: int) -> list[Batch]:
        """This replica's `count` micro-batches, when all replicas share `rows`."""
        return self.batches_by_part([(rows, count)])[0]

    def batches_by_part(self, parts: Sequence[tuple[Sequence[Row], int]]) -> list[list[Batch]]:
        """`batches` for each (rows, count). In a pipeline all have one length, so that they can run as one."""
        layout, staged = self._layout, self._layout.stages > 1
        groups: list[Sequence[Row]] = []
        for rows, count in parts:
            own = balance(rows, count * layout.replicas)[layout.replica :: layout.replicas]
            groups += rising_then_falling(own) if staged else own
        packed = pack(groups, same_length=staged, multiple=layout.tp_degree if self._sequence_parallel else 1)
        batches = ({key: paddle.to_tensor(array) for key, array in batch.items()} for batch in packed)
        return [list(islice(batches, count)) for _, count in parts]

    def score(self, hidden: paddle.Tensor, labels: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The log-probability of each label, and whether it is the likeliest token. On the last stage."""
        assert self._head is not None
        labelled = np.flatnonzero(labels.numpy() != IGNORE)
        if not len(labelled):  # a zero that keeps the ranks' backward passes in step
            return hidden[:1, 0].astype("float32") * 0, paddle.zeros([1])
        index = paddle.to_tensor(labelled)
        return self._head(paddle.gather(hidden, index), paddle.gather(labels, index))

    def _run_head(self, head: Any, hidden: paddle.Tensor, labels: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        vocab_axis = 0 if self._architecture.tied else 1
        is_split = head.weight.shape[vocab_axis] != self._architecture.vocab_size
        return score_labels(hidden, labels, head.weight, vocab_axis, self._layout.tp_group if is_split else None)

    def _run_whole(self, input_ids: paddle.Tensor, position_ids: paddle.Tensor) -> paddle.Tensor:
        attentions = [self._rows(position_ids).attend] * self._architecture.layers
        return self.run_with(input_ids, attentions, padding=int((position_ids == PADDING).sum()))

    def run_with(self, input_ids: paddle.Tensor, attentions: Sequence[Attend], padding: int = 0) -> paddle.Tensor:
        """The forward pass of a model without stages, given each layer's attention."""
        body = getattr(self.model, self._architecture.family.model_type)
        x = self._embed(body, input_ids)
        # Replicas that exchange tokens must recompute the same layers, whatever their batches' sizes.
        budget = self.activation_tokens if self._expert_owners is None else None
        kept = len(body.layers) * (budget or len(input_ids)) // len(input_ids)
        for index, (layer, attend) in enumerate(zip(body.layers, attentions, strict=True)):
            x = self._decode(
                layer, x, attend, len(input_ids) - padding, again=self._recompute or index < len(body.layers) - kept
            )
        return self._finish(body, x)

    def _run_stage(self, inputs: tuple[paddle.Tensor, paddle.Tensor], chunk_id: int | None = None) -> Any:
        x, position_ids = inputs
        # Stages exchange tensors of one length, but compute only on the part that holds rows.
        shards = self._layout.tp_degree if self._sequence_parallel else 1
        real = int((position_ids != PADDING).sum())
        used = max(1, real)
        used += -used % shards
        x = x[: used * len(x) // len(position_ids)]
        rows = self._rows(position_ids[:used])
        self.model.update_run_function(chunk_id)
        for part in self.model.run_function:
            if part is self._head:
                return x
            if hasattr(part, "embed_tokens"):
                x = self._embed(part, x)
            elif hasattr(part, "self_attn"):
                x = self._decode(part, x, rows.attend, real, again=self._recompute)
            else:
                x = self._finish(part, x)
        if padding := (len(position_ids) - used) // shards:
            x = paddle.concat([x, paddle.zeros([padding, x.shape[1]], x.dtype)])
        return x, position_ids.clone()  # fleet frees what it has sent

    def _rows(self, position_ids: paddle.Tensor) -> PackedRows:
        return PackedRows(position_ids.numpy(), self._architecture, self._layout.tp_degree, self._flash)

    def _embed(self, owner: Any, input_ids: paddle.Tensor) -> paddle.Tensor:
        x = owner.embed_tokens(input_ids)
        if self._architecture.family.gemma:
            x = x * self._architecture.hidden_size**0.5
        return ScatterOp.apply(x) if self._sequence_parallel else x

    def _finish(self, owner: Any, x: paddle.Tensor) -> paddle.Tensor:
        x = owner.norm(x)
        return GatherOp.apply(x) if self._sequence_parallel else x

    def _decode(self, layer: Any, x: paddle.Tensor, attend: Attend, real: int, *, again: bool) -> paddle.Tensor:
        def block(x: paddle.Tensor) -> paddle.Tensor:
            attention = layer.self_attn
            x = x + attention.o_proj(attend(*self._qkv(attention, layer.input_layernorm(x))))
            return x + self._feed_forward(layer, layer.post_attention_layernorm(x), real)

        return recompute(block, x) if again and not x.stop_gradient else block(x)

    def _feed_forward(self, layer: Any, x: paddle.Tensor, real: int) -> paddle.Tensor:
        if (experts := self._architecture.experts) is None:
            return layer.mlp(x)
        block = getattr(layer, experts.block)
        return mix(block, x, real, experts.top_k, normalize=experts.normalize, owners=self._expert_owners)

    def _qkv(self, attention: Any, x: paddle.Tensor) -> list[paddle.Tensor]:
        if QKV not in attention._sub_layers:
            return [attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)]
        size = self._architecture.head_dim
        group = self._architecture.heads // self._architecture.kv_heads * size
        fused = getattr(attention, QKV)(x)
        parts = paddle.split(fused.reshape([len(fused), -1, group + 2 * size]), [group, size, size], axis=-1)
        return [part.reshape([len(fused), -1]) for part in parts]


def _stage_inputs(batch: Batch) -> tuple[Any, Any]:
    return (batch["input_ids"], batch["position_ids"]), batch["labels"]
