"""One list of layers in two containers: one for a whole model, and one for a stage of a pipeline.

Both map a micro-batch's [tokens] ids and positions to final hidden states, from which `score` computes
only the logits that labels need. Given `label_rows` too, only the states of tokens with a label are meaningful.
They take arrays on the host or tensors. Arrays are quicker, since the host plans the pass from the positions.
There are two containers because fleet's `PipelineLayer` can't be built in one process.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from paddle.distributed.fleet.utils import recompute
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.conversion_utils import split_or_merge_func
from paddlenlp.transformers.model_utils import PipelinePretrainedModel

from loraga.compat.layers import is_mixed_precision, needing_gradient
from loraga.data.batches.packing import NO_ROW, PADDING, count_real
from loraga.data.batches.rows import IGNORE
from loraga.model.builder import Builder
from loraga.model.carried import EMBEDDED, TOKENS, Carried, Message
from loraga.model.context import Context, packed_rows
from loraga.model.head import Head, Pair
from loraga.model.layers import Block, Embedding
from loraga.model.linear import MAIN
from loraga.model.norms import FinalNorm
from loraga.model.token_rows import TokenTable
from loraga.model.upload import upload
from loraga.spec.architecture import PerLayerInput
from loraga.spec.entries import Entry
from loraga.spec.names import HEAD
from loraga.spec.tensors import stage_layers

Array: TypeAlias = np.ndarray | paddle.Tensor


class Decoder(PretrainedModel):
    """What the two containers share."""

    config_class = PretrainedConfig
    builder: Builder
    token_ids: dict[str, tuple[int, ...]]  # For each adapter, the tokens that have rows in it. Every stage knows them.
    given_context: Context | None = None  # While this is set, a pass goes on with sequences that are being decoded.

    @property
    def token_tables(self) -> list[TokenTable]:
        """The embedding and the head, as far as this stage has them. The layers' own embeddings stay the base's."""
        return [layer for name, layer in self.named_sublayers() if _is_outer_table(name, layer)]

    @property
    def head(self) -> Head:
        """The output head, which only the last stage has."""
        raise NotImplementedError

    def score(self, hidden: paddle.Tensor, labels: Array, temperature: float = 1.0) -> Pair:
        """The log-probability of each label, and whether it is the likeliest token. Call it on the last stage."""
        labels = np.asarray(labels)
        labelled = np.flatnonzero(labels != IGNORE)
        if not len(labelled):  # A zero that depends on `hidden` keeps the ranks' backward passes in step.
            if self.head.own_rows:  # The replicas then all have a gradient for these rows too.
                return self.head(hidden[:1], paddle.zeros([1], "int64"))[0] * 0, paddle.zeros([1])
            return hidden[:1, 0].astype("float32") * 0, paddle.zeros([1])
        index, targets = upload(labelled, labels[labelled])
        return self.head(paddle.gather(hidden, index), targets, temperature)

    def _context(self, table: np.ndarray) -> Context:
        if self.given_context and table[1, 0] != PADDING:
            return self.given_context
        wanted = np.flatnonzero(table[2] != NO_ROW) if len(table) > 2 else None
        return packed_rows(table[1], self.builder.options, wanted)

    def _autocast(self) -> AbstractContextManager[object]:
        """The model's own mixed precision, for a caller that has not turned it on."""
        options = self.builder.options
        if options.amp_dtype is None or is_mixed_precision():
            return nullcontext()
        return paddle.amp.auto_cast(level="O1" if options.dtype == "float32" else "O2", dtype=options.amp_dtype)

    def init_weights(self) -> None:
        """Weights always come from a checkpoint, so PaddleNLP is kept from drawing random ones."""

    def _obtain_parameters_buffers(
        self, destination: dict[str, paddle.Tensor] | None = None, include_sublayers: bool = True, prefix: str = ""
    ) -> dict[str, paddle.Tensor]:
        """What fleet copies and broadcasts when it wraps a model. Every rank has read the base weights itself."""
        destination = {} if destination is None else destination
        destination.update((prefix + name, factor) for name, factor in self.named_parameters() if ".lora_" in name)
        return destination

    def _get_tensor_parallel_mappings(self, config: PretrainedConfig, is_split: bool = True) -> dict[str, Callable]:
        """PaddleNLP's split or merge action for each tensor that the table splits."""
        degree, table = config.tensor_parallel_degree, self.builder.table
        action = split_or_merge_func(is_split, degree, config.tensor_parallel_rank)
        return {
            name: partial(
                partial(_by_parts, action, entry, degree, is_split) if entry.parts else action,
                is_column=entry.axis == len(entry.shape) - 1,
            )
            for name, entry in ({HEAD: table[self.builder.architecture.embedding]} | table).items()
            if entry.axis is not None
        }


class WholeDecoder(Decoder):
    # If this is set, a batch with more tokens recomputes just enough layers to need no more memory.
    activation_tokens: int | None = None

    def __init__(self, builder: Builder) -> None:
        super().__init__(_config(builder))
        self.builder, self.token_ids = builder, {}
        embedding, *blocks, norm, head = (cls(builder, name) for cls, name in _parts(builder))
        body = self.add_sublayer(builder.architecture.prefix, nn.Layer())
        body.embed_tokens, body.layers, body.norm = embedding, nn.LayerList(blocks), norm
        self.lm_head = head
        if builder.architecture.tied:
            head.weight = embedding.weight

    @property
    def head(self) -> Head:
        return self.lm_head

    def forward(self, input_ids: Array, position_ids: Array, label_rows: Array | None = None) -> paddle.Tensor:
        table = _token_table(input_ids, position_ids, label_rows)
        return self.run(table[0], self._context(table))

    def run(self, input_ids: np.ndarray, context: Context) -> paddle.Tensor:
        """The forward pass, with `context` deciding what each token attends to."""
        body, options = getattr(self, self.builder.architecture.prefix), self.builder.options
        recomputed = len(body.layers) if options.recompute else 0
        # Replicas that exchange tokens must recompute the same layers, whatever their batches' sizes.
        if self.activation_tokens and not options.spread_experts:
            kept = len(body.layers) * self.activation_tokens // len(input_ids)
            recomputed = max(recomputed, len(body.layers) - kept)
        ids = context.begin(input_ids, self.builder.token_shards)
        with self._autocast():
            x = body.embed_tokens(ids)
            carried = {TOKENS: ids, EMBEDDED: x}
            for index, block in enumerate(body.layers):
                x = _run_block(block, x, context, carried, recomputed=index < recomputed)
            return body.norm(x)


class StageDecoder(Decoder, PipelinePretrainedModel, PipelineLayer):
    """The weights are frozen, so the last stage simply holds its own copy of a tied head."""

    def __init__(self, builder: Builder) -> None:
        self.config, self.builder, self.token_ids = _config(builder), builder, {}
        for cls, name in _parts(builder):
            self.add_sequential_layer(LayerDesc(cls, builder, name), name)
        virtual = builder.options.virtual_stages
        # Item 0 is the embedding. For virtual stages, fleet accepts only its own even split.
        starts = [0, *(1 + layers[0] for layers in stage_layers(builder.architecture, builder.layout.stages)[1:])]
        PipelineLayer.__init__(
            self,
            layers=self.get_sequential_layers(),
            topology=fleet.get_hybrid_communicate_group().topology(),
            seg_method=f"layer:{Block.__name__}" if virtual > 1 else starts,
            num_virtual_pipeline_stages=virtual,
        )
        split_tokens = builder.options.sequence_parallel
        self._message = Message(builder.architecture, builder.layout.tp_degree, split_tokens=split_tokens)

    @property
    def head(self) -> Head:
        chunks = self.get_model_chunks()
        return (chunks[-1].get_run_function() if chunks else self.run_function)[-1]

    @paddle.no_grad()
    def allreduce_shared_weight_gradients(self) -> None:
        """Sum the gradients of the two copies of an adapter's tied rows. Fleet calls this after a step's passes."""
        architecture, ids = self.builder.architecture, self.token_ids.get(MAIN)
        if not architecture.tied or not ids:
            return
        own = [table.lora_rows._grad_ivar() for table in self.token_tables]
        total = own[0] if own else paddle.zeros([len(ids), architecture.hidden_size], "float32")
        dist.all_reduce(total, group=self.builder.layout.pp_group)

    def forward(self, inputs: Pair | paddle.Tensor, chunk_id: int | None = None) -> Pair | paddle.Tensor:
        """Maps ids or activations, with their `_token_table`, to the next stage's input or to final states."""
        if isinstance(inputs, paddle.Tensor):  # A Trainer that has not trained evaluates on bare [rows, tokens] ids.
            ids, positions = inputs.flatten(), np.tile(np.arange(inputs.shape[1]), len(inputs))
            inputs = ids, paddle.to_tensor(_token_table(ids, positions, None))
        (x, sent), options = inputs, self.builder.options
        # Stages exchange tensors of one length, but compute only on the part that holds rows.
        shards, table = self.builder.token_shards, sent.numpy()
        positions = table[1]
        used = max(1, count_real(positions))
        used += -used % shards
        x, context = x[: used * len(x) // len(positions)], self._context(table[:, :used])
        self.update_run_function(chunk_id)
        if any(isinstance(part, Block) and part.is_last for part in self.run_function):
            context.begin(table[0, :used], shards)
        carried: Carried = {}
        if not isinstance(self.run_function[0], Embedding):
            x, carried = self._message.unpack(x)
        if any(TOKENS in part.reads for part in self.run_function if isinstance(part, Block)):
            carried[TOKENS] = sent[0, :used]
        with self._autocast():
            for part in self.run_function:
                if isinstance(part, Head):
                    return needing_gradient(x)  # The schedule calls backward also on a stage with nothing to train.
                if isinstance(part, Block):
                    x = _run_block(part, x, context, carried, recomputed=options.recompute)
                elif isinstance(part, Embedding):
                    x = carried[EMBEDDED] = part(x)
                else:
                    x = part(x)
        x = self._message.pack(x, carried)
        padding = (len(positions) - used) // shards
        if padding:
            x = paddle.concat([x, paddle.zeros([padding, x.shape[1]], x.dtype)])
        return needing_gradient(x), sent.clone()  # Fleet frees what it has sent.

    @staticmethod
    def _prepare_pipeline_inputs_func(batch: dict[str, Array]) -> tuple[Pair, paddle.Tensor]:
        """PaddleNLP's name for what the first stage and the last stage each take from a batch."""
        table = _token_table(batch["input_ids"], batch["position_ids"], batch.get("label_rows"))
        ids, sent, labels = upload(table[0], table, np.asarray(batch["labels"]))
        return (ids, sent), labels


def _is_outer_table(name: str, layer: nn.Layer) -> bool:
    return isinstance(layer, TokenTable) and PerLayerInput.name not in name


def _token_table(ids: Array, positions: Array, label_rows: Array | None) -> np.ndarray:
    """All in one array of [2 or 3, tokens], which takes one message to the next stage."""
    return np.stack([np.asarray(row, np.int64) for row in (ids, positions, label_rows) if row is not None])


def _by_parts(action: Callable, entry: Entry, degree: int, is_split: bool, x: Any, *, is_column: bool) -> Any:
    """Wraps an `action` that cuts or joins consecutive blocks, so that a shard has its share of each part."""
    parts = np.split(np.arange(sum(entry.parts)), np.cumsum(entry.parts)[:-1])
    by_shard = np.hstack([part.reshape(degree, -1) for part in parts]).ravel()
    if is_split:  # `x` may be a view of a file, which only slices can read.
        return action(np.asarray(x[:]).take(by_shard, -1 if is_column else 0), is_column=is_column)
    joined, order = action(x, is_column=is_column), np.argsort(by_shard)
    return joined[..., order] if is_column else joined[order]


def _parts(builder: Builder) -> list[tuple[type[nn.Layer], str]]:
    """The class and the single-model name of each layer, in order."""
    prefix, count = builder.architecture.prefix, len(builder.architecture.layers)
    blocks = [(Block, f"{prefix}.layers.{index}") for index in range(count)]
    return [(Embedding, f"{prefix}.embed_tokens"), *blocks, (FinalNorm, f"{prefix}.norm"), (Head, "lm_head")]


def _run_block(
    block: Block, x: paddle.Tensor, context: Context, carried: Carried, *, recomputed: bool
) -> paddle.Tensor:
    if not recomputed or x.stop_gradient:
        return block(x, context, carried)

    # Gradients pass only through the tensors that a recomputed function takes and returns.
    def run(x: paddle.Tensor, *read: paddle.Tensor) -> paddle.Tensor | tuple[paddle.Tensor, ...]:
        own = dict(zip(block.reads, read, strict=True))
        y = block(x, context, own)
        return (y, *(own[name] for name in block.writes)) if block.writes else y

    outputs = recompute(run, x, *(carried[name] for name in block.reads))
    if not block.writes:
        return outputs
    carried.update(zip(block.writes, outputs[1:], strict=True))
    return outputs[0]


def _config(builder: Builder) -> PretrainedConfig:
    """What `LoRAModel`, `Trainer` and the code that also serves stock models read from a model's config."""
    architecture, layout, config = builder.architecture, builder.layout, PretrainedConfig()
    config.update(
        {
            "vocab_size": architecture.vocab_size,
            "hidden_size": architecture.hidden_size,
            "num_hidden_layers": len(architecture.layers),
            "num_attention_heads": architecture.heads,
            "num_key_value_heads": architecture.kv_heads,
            "tie_word_embeddings": architecture.tied,
            "dtype": builder.options.dtype,
            "sequence_parallel": builder.options.sequence_parallel,
            "pipeline_parallel_degree": layout.stages,
            "tensor_parallel_degree": layout.tp_degree,
            "tensor_parallel_rank": layout.tp_rank,
        }
    )
    return config
