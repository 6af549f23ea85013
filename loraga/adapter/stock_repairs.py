"""Mends what is wrong in the stock PaddleNLP model of a user's script."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import PretrainedConfig
from paddlenlp.transformers.mixtral.modeling import MixtralSparseMoeBlock
from paddlenlp.transformers.qwen2_moe.modeling import Qwen2MoeSparseMoEBlock

from loraga.compat.layers import full_precision
from loraga.model.routing import Runner, mix, route
from loraga.model.tiles import Tiles
from loraga.parallel.placement import FACTORS, find_targets, split_action
from loraga.spec.feed_forward import Routing


def repair_stock_routing(model: nn.Layer) -> None:
    """Give a stock mixture of experts the commands' routing. PaddleNLP's own raises on Paddle 3.3."""
    for layer in model.sublayers():
        if isinstance(layer, Qwen2MoeSparseMoEBlock | MixtralSparseMoeBlock):
            layer.forward = partial(_routed, layer)


def _routed(block: nn.Layer, x: paddle.Tensor) -> tuple[paddle.Tensor, None]:
    rows, is_qwen = x.reshape([-1, x.shape[-1]]), isinstance(block, Qwen2MoeSparseMoEBlock)
    with full_precision():
        logits = rows.astype("float32") @ block.gate.weight.astype("float32")
        routes = route(logits, Routing(block.top_k, normalize=block.norm_topk_prob if is_qwen else True))

    def run(tiled: paddle.Tensor, tiles: Tiles) -> paddle.Tensor:
        return paddle.concat([block.experts[expert](tiled[own]) for expert, own in tiles.runs()])

    mixed = mix(rows, len(rows), routes, Runner(run, math.inf))  # Each expert has products of its own.
    if is_qwen:
        mixed = mixed + F.sigmoid(block.shared_expert_gate(rows)) * block.shared_expert(rows)
    return mixed.reshape(x.shape), None


def repair_factor_splits(lora_model: LoRAModel) -> None:
    """Make `LoRAModel` split and merge each factor as it does the base weight.

    By itself it cuts B into consecutive blocks, while of a fused layer each rank holds a block of each part.
    """

    def mappings(config: PretrainedConfig, is_split: bool = True) -> dict[str, Callable | None]:
        of_base = lora_model.model._get_tensor_parallel_mappings(config, is_split=is_split)
        actions: dict[str, Callable | None] = {}
        for target in find_targets(lora_model):
            if target.weight.axis is not None:
                factor = target.factor(FACTORS[target.weight.axis])
                action = split_action(of_base, target.weight.names[0])
                actions |= dict.fromkeys(factor.names, action)
                if factor.members and action:  # The optimizer's state of a stack is saved under the stack's name.
                    actions[factor.name] = partial(_on_each_member, action, is_split, **action.keywords)
        return actions

    lora_model._get_tensor_parallel_mappings = mappings


def _on_each_member(action: Callable, is_split: bool, x: Any, **keywords: Any) -> np.ndarray | paddle.Tensor:
    """`x` is a whole stack to split, which may be a view of a file, or the shards' tensors to join on the host."""
    if is_split:
        return np.stack([action(member, **keywords) for member in np.asarray(x[:])])
    members = zip(*(shard.numpy() for shard in x), strict=True)
    return paddle.to_tensor(np.stack([action(list(shards), **keywords) for shards in members]), place="cpu")
