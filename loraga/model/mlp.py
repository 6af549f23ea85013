"""The gated MLP of a dense layer, of a routed expert or of a shared one."""

import paddle
from paddle import nn

from loraga.model.builder import Builder
from loraga.model.kernels import gated
from loraga.spec.architecture import MLP
from loraga.spec.names import GATE_UP


class GatedMLP(nn.Layer):
    def __init__(self, builder: Builder, name: str, spec: MLP, *, split_tokens: bool = False) -> None:
        super().__init__()
        self._activation, self._kernels = spec.activation, builder.options.kernels
        self._names = (GATE_UP, spec.names[2]) if builder.options.fusion.ffn else spec.names
        for part in self._names:
            self.add_sublayer(part, builder.linear(f"{name}.{part}", split_tokens=split_tokens))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        # The layers are looked up at each call, because LoRAModel replaces them.
        *first, down = (getattr(self, part) for part in self._names)
        gate, up = (layer(x) for layer in first) if len(first) == 2 else paddle.split(first[0](x), 2, axis=-1)
        return down(gated(gate, up, self._activation, self._kernels))
