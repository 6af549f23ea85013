"""Makes PaddleNLP's mixture-of-experts models run in a user's script."""

from functools import partial
from typing import Any

import paddle

from loraga.model.experts import expert_blocks, mix


def repair_stock_routing(model: Any) -> None:
    """Give a stock model's own forward pass the commands' routing. PaddleNLP's raises on Paddle 3.3."""

    def forward(block: Any, x: paddle.Tensor) -> tuple[paddle.Tensor, None]:
        rows, normalize = x.reshape([-1, x.shape[-1]]), getattr(block, "norm_topk_prob", True)
        return mix(block, rows, len(rows), block.top_k, normalize=normalize).reshape(x.shape), None

    for block in expert_blocks(model):
        if type(block).__name__ in ("Qwen2MoeSparseMoEBlock", "MixtralSparseMoeBlock"):
            block.forward = partial(forward, block)
