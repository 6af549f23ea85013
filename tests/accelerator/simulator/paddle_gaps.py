"""Makes Paddle behave on a device without kernels as it does on a GPU."""

import ctypes
import math
import os
from importlib import import_module

import paddle
from paddle.distributed import parallel
from paddle.distributed.fleet.utils import hybrid_parallel_util

from tests.accelerator.simulator import fused_kernels, meter


def install():
    # Paddle keeps a list of the vendors that have bfloat16.
    amp = import_module("paddle.amp.auto_cast")
    amp._is_custom_device_bfloat16_supported = lambda: os.environ.get("SIMULATOR_LACKS") != "bfloat16"
    for name, stand_in in fused_kernels.operators().items():
        setattr(paddle._C_ops, name, meter.as_one_operator(stand_in))
    paddle.base.framework.get_flags = fused_kernels.with_flash_flags(paddle.base.framework.get_flags)
    paddle.get_flags = paddle.base.framework.get_flags
    paddle._C_ops.c_identity = lambda tensor, *unused: tensor.clone()  # Its CPU kernel only raises.

    # An operation that falls back to the CPU returns new memory, even if it should work in place. Sharding keeps
    # gradients and parameters as views of larger buffers, which would miss the result.
    for name in ("zero_", "scale_", "subtract_"):
        setattr(paddle.Tensor, name, in_place(getattr(paddle.Tensor, name)))
    paddle._C_ops.adamw_ = in_place(paddle._C_ops.adamw_)
    paddle._legacy_C_ops.check_finite_and_unscale = check_finite_and_unscale

    # These two use a legacy operator, which would leave its results on the host.
    hybrid_parallel_util._split_tensors = split_into_parts
    sync = hybrid_parallel_util.sync_params_buffers
    unfused = lambda *args, **options: sync(*args, **options | {"fuse_params": False})  # noqa: E731
    hybrid_parallel_util.sync_params_buffers = parallel.sync_params_buffers = unfused


def in_place(operation):
    def operate(tensor, *args, **options):
        if not tensor._is_initialized():
            return operation(tensor, *args, **options)
        memory = paddle.Tensor()
        tensor._share_buffer_to(memory)
        address, result = tensor.data_ptr(), operation(tensor, *args, **options)
        if tensor.data_ptr() != address:
            ctypes.memmove(address, tensor.data_ptr(), math.prod(tensor.shape) * tensor.element_size())
            memory._share_buffer_to(tensor)
        return result

    return operate


@paddle.no_grad()
def check_finite_and_unscale(gradients, scale, results, found_inf):
    paddle.assign(paddle.to_tensor([not all(bool(gradient.isfinite().all()) for gradient in gradients)]), found_inf)
    for gradient in gradients:
        gradient.scale_(1 / float(scale))


def split_into_parts(groups):
    for joined, parts, shapes in groups:
        for piece, part, shape in zip(joined.split([math.prod(shape) for shape in shapes]), parts, shapes, strict=True):
            paddle.assign(piece.reshape(shape), part)
