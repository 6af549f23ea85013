"""What float16 training needs beyond Paddle's loss scaler."""

import paddle
from paddle.amp import GradScaler
from paddle.optimizer import Optimizer

from loraga.errors import LoRAGAError
from loraga.parallel.layout import Layout


def agree_on_overflows(scaler: GradScaler, layout: Layout) -> None:
    """Make all ranks skip a step if any has overflowed. Without fleet, each would look only at its own experts."""
    unscale = scaler._unscale

    def unscale_and_agree(optimizer: Optimizer) -> None:
        unscale(optimizer)
        (overflows,) = layout.sum_over_world([float(bool(scaler._found_inf))])
        scaler._found_inf = paddle.to_tensor([overflows > 0])

    scaler._unscale = unscale_and_agree


def checked_loss_scale(scaler: GradScaler) -> float:
    """Each overflow halves the scale. If even a scale of 1 overflows, every further step would be skipped too."""
    if (scale := float(scaler._scale)) < 1:
        raise LoRAGAError("float16 overflows even without loss scaling. Use bf16, or lower learning_rate.")
    return scale
