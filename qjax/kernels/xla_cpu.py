"""The CPU lowering in plain XLA, for wherever generated kernels do not run.

XLA's integer convolution is a scalar loop, and its grouped one is little better. Its float32 matrix
products are fast on every CPU, and exact on integers while no partial sum passes 2**24.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.arrays import Array
from qjax.formats import reach_of
from qjax.kernels.planes import conv_by_bytes
from qjax.kernels.primitive import Kernel
from qjax.kernels.sources import Conv
from qjax.kernels.taps import add_all, conv_by_shifts, has_narrow_groups, shifted_products, slide

# Float32 represents every integer up to this magnitude.
_EXACT = 2**24


def lower(kernel: Kernel, *operands: jax.Array) -> list[jax.Array]:
    """Computes `kernel`. Integer results equal those of its portable definition."""
    kernel, operands = kernel.unpacked(operands)
    conv = kernel.source
    if not isinstance(conv, Conv):
        return kernel.define(*operands)
    # Narrower floats would be rounded after each tap.
    if has_narrow_groups(conv, operands[1]) and operands[3].dtype.itemsize >= 4:
        return kernel.define(*operands, evaluate=functools.partial(conv_by_shifts, conv))
    if conv.x_format is None or conv.kernel_format is None:
        return kernel.define(*operands)
    x_reach, reach = (min(reach_of(each), 128) for each in (conv.x_format, conv.kernel_format))
    multiply = functools.partial(_in_floats, x_reach, reach)
    return kernel.define(*operands, evaluate=functools.partial(conv_by_bytes, conv, multiply))


def _in_floats(x_reach: int, reach: int, conv: Conv, x: jax.Array, kernel: Array) -> jax.Array:
    """Convolves padded int8 arrays with `|x| <= x_reach` and `|kernel| <= reach`."""
    *taps, channels, features = kernel.shape
    if isinstance(kernel, np.ndarray):
        bound = np.abs(kernel, dtype=np.int32).reshape(-1, features).sum(0).max()
    else:
        bound = math.prod(taps) * channels * reach
    # Channels are summed in chunks short enough to be exact in float32.
    length = (
        channels if x_reach * bound <= _EXACT else _EXACT // (x_reach * reach * math.prod(taps))
    )
    if not length:
        return slide(shifted_products, conv, jnp.int32(x), jnp.int32(kernel))
    grouped = x.reshape(*x.shape[:-1], conv.groups, channels)

    def part(start: int) -> jax.Array:
        own = slice(start, start + length)
        inputs = jnp.float32(lax.collapse(grouped[..., own], -2))
        weights = jnp.float32(kernel[..., own, :])
        return jnp.int32(conv.convolve(inputs, weights, precision=lax.Precision.HIGHEST))

    return add_all(map(part, range(0, channels, length)))
