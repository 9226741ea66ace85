"""One JAX primitive, a convolution or pool with a fused elementwise epilogue, and its lowerings."""

from qjax.kernels import batching, eager, lowering  # noqa: F401  They register its rules.
from qjax.kernels.adjoint import quick_surrogate
from qjax.kernels.fusion import Epilogue, channel_sums, elementwise, fuse, pointwise, then
from qjax.kernels.gradients import float_conv
from qjax.kernels.lanes import (
    count_reached,
    divide,
    multiply,
    multiply_q31,
    pack,
    row_max,
    row_sum,
    signs,
    take,
)
from qjax.kernels.memo import derived
from qjax.kernels.primitive import portable
from qjax.kernels.sequence import by_example
from qjax.kernels.sources import Constant, Conv, Pool
from qjax.kernels.transposed import conv_by_phases

__all__ = [
    "Constant",
    "Conv",
    "Epilogue",
    "Pool",
    "by_example",
    "channel_sums",
    "conv_by_phases",
    "count_reached",
    "derived",
    "divide",
    "elementwise",
    "float_conv",
    "fuse",
    "multiply",
    "multiply_q31",
    "pack",
    "pointwise",
    "portable",
    "quick_surrogate",
    "row_max",
    "row_sum",
    "signs",
    "take",
    "then",
]
