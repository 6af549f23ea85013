"""The large matrix products of the estimate, in the dtype that an accelerator's matrix units take."""

import paddle

_FLOAT16_LENGTH = 2.0**7  # The product of two vectors of this length stays below float16's largest number.


def product(left: paddle.Tensor, right: paddle.Tensor, dtype: str, *, transpose_left: bool = False) -> paddle.Tensor:
    """The float32 product of two float32 matrices, which are rounded to `dtype` for it."""
    if dtype != "float16":
        return paddle.matmul(left.astype(dtype), right.astype(dtype), transpose_x=transpose_left).astype("float32")
    # Gradients are too small for float16 and their sums too large, so each vector is scaled to one length.
    left_scale, right_scale = _scales(left, 0 if transpose_left else 1), _scales(right, 0)
    scaled = paddle.matmul((left / left_scale).astype(dtype), (right / right_scale).astype(dtype), transpose_left)
    return scaled.astype("float32") * left_scale.reshape([-1, 1]) * right_scale


def _scales(matrix: paddle.Tensor, axis: int) -> paddle.Tensor:
    return ((matrix * matrix).sum(axis, keepdim=True).sqrt() / _FLOAT16_LENGTH).clip(min=1e-24)
