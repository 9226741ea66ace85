"""Exact sums of integer products: zero points, overflow checks and 64-bit results."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from qjax import kernels
from qjax.arrays import Array, as_integers, is_traced, namespace, require_codes, require_within
from qjax.formats import INT8, Format, Int, format_of, reach_of
from qjax.ops.wide import Wide
from qjax.targets import UnsupportedError
from qjax.window import Window

_BYTE = Int(8, signed=False)


class Coding(NamedTuple):
    """The zero points and formats that a caller gives for a convolution's integer operands."""

    x_zero_point: Any
    kernel_zero_point: Any
    x_format: Format | None
    kernel_format: Format | None

    @property
    def is_default(self) -> bool:
        zero_points = (self.x_zero_point, self.kernel_zero_point)
        has_formats = self.x_format or self.kernel_format
        return not has_formats and all(isinstance(each, int) and each == 0 for each in zero_points)


@dataclasses.dataclass(frozen=True)
class IntegerOperands:
    """The operands of an integer convolution, with the kernel's zero point already removed."""

    x: Array
    kernel: Array
    x_zero_point: Array
    x_format: Format
    kernel_format: Format
    bias: Any
    wide: bool

    @classmethod
    def checked(
        cls, x: Array, kernel: Array, coding: Coding, bias: Any, wide: bool
    ) -> "IntegerOperands":
        *window, features = kernel.shape
        x, x_zero_point, x_format, x_reach = _operand(
            "x", x, coding.x_zero_point, coding.x_format, 1
        )
        kernel, kernel_zero_point, kernel_format, kernel_reach = _operand(
            "kernel", kernel, coding.kernel_zero_point, coding.kernel_format, features
        )
        if is_traced(kernel_zero_point) or kernel_zero_point.any():
            kernel_format = Int(max(kernel_reach, 1).bit_length() + 1)
            kernel = _centred(kernel, kernel_zero_point, kernel_format.dtype)

        taps = math.prod(window)
        if taps * kernel_reach * (min(x_reach, 255) if wide else x_reach) >= 2**31:
            remedy = "split the channels" if wide else "pass wide=True for 64-bit sums"
            raise UnsupportedError(
                f"a sum of {taps} products of {x_format} and {kernel_format} could overflow int32; "
                f"{remedy}, or give a narrower x_format or kernel_format"
            )
        if bias is not None:
            bias = Wide.of(bias) if wide else as_integers("bias", bias)
            if bias.shape not in ((), (1,), (features,)):
                raise ValueError(f"bias must have shape ({features},), got {bias.shape}")
        return cls(x, kernel, x_zero_point.reshape(()), x_format, kernel_format, bias, wide)

    def sums(
        self, groups: int, epilogue: kernels.Epilogue | None, kernel: Array, window: Window
    ) -> Any:
        """Convolves `x` with `kernel`, which is the whole of `self.kernel` or some of its taps."""
        constant = kernels.Constant.if_compiling(kernel)

        def accumulate(x: Array, zero_point: Array, format: Format, bias: Any, finish: Any) -> Any:
            conv = kernels.Conv(window, groups, format, self.kernel_format, constant)
            return kernels.fuse(conv, (x, kernel, zero_point, bias), finish)

        zeros = np.zeros(kernel.shape[-1], np.int32)
        if not self.wide:
            xp = namespace(self.bias)
            bias = zeros if self.bias is None else zeros + xp.asarray(self.bias, np.int32)
            return accumulate(self.x, self.x_zero_point, self.x_format, bias, epilogue)

        def finish(total: Wide) -> Any:
            total = total if self.bias is None else total + self.bias
            return kernels.then(epilogue, total)

        if self.x.dtype.itemsize == 1:
            return accumulate(
                self.x, self.x_zero_point, self.x_format, zeros, lambda s: finish(Wide.of(s))
            )
        # 16-bit inputs are convolved as a high and a low byte, each of whose sums fits int32.
        x, zero_point = jnp.asarray(self.x), self.x_zero_point
        top = INT8 if x.dtype == np.int16 else _BYTE
        high = accumulate((x >> 8).astype(top.dtype), zero_point >> 8, top, zeros, None)
        return accumulate(
            x.astype(np.uint8),
            zero_point & 255,
            _BYTE,
            zeros,
            lambda low: finish(Wide.of(high, 8) + low),
        )


def _centred(kernel: Array, zero_point: Array, dtype: np.dtype) -> Array:
    def subtract() -> Array:
        return (namespace(kernel, zero_point).asarray(kernel, np.int32) - zero_point).astype(dtype)

    if is_traced(zero_point):
        return subtract()
    return kernels.derived(kernel, (zero_point.tobytes(), dtype), subtract)


def _operand(
    name: str, codes: Array, zero_point: Any, format: Format | None, zero_points: int
) -> tuple[Array, Array, Format, int]:
    """Checks one operand. Returns its codes, zero point, format and `max |code - zero_point|`."""
    if format is None:
        format = format_of(codes.dtype) if codes.dtype.itemsize <= 2 else _narrowest(name, codes)
    elif not isinstance(format, Format) or format.bits > 16:
        raise TypeError(f"{name}_format must be a format of at most 16 bits, got {format!r}")
    else:
        require_codes(f"{name}, whose {name}_format is {format},", codes, format)
    if codes.dtype != format.dtype:
        codes = namespace(codes).asarray(codes).astype(format.dtype)

    zero_point = as_integers(f"{name}_zero_point", zero_point)
    if zero_point.shape not in ((), (1,), (zero_points,)):
        expected = "a scalar" if zero_points == 1 else f"a scalar or {zero_points} values"
        raise ValueError(f"{name}_zero_point must be {expected}, got shape {zero_point.shape}")
    require_within(f"{name}_zero_point", zero_point, format.min, format.max)
    zero_point = namespace(zero_point).asarray(zero_point, np.int32)
    if is_traced(zero_point):
        return codes, zero_point, format, format.max - format.min
    return codes, zero_point, format, reach_of(format, zero_point)


def _narrowest(name: str, codes: Array) -> Format:
    """The format for concrete integers whose dtype is too wide to bound their sums."""
    if is_traced(codes):
        raise TypeError(
            f"{name} must have an 8- or 16-bit dtype when it is traced, got {codes.dtype}; "
            f"cast it or give {name}_format"
        )
    low, high = np.min(np.asarray(codes), initial=0), np.max(np.asarray(codes), initial=0)
    for format in (INT8, _BYTE, Int(16), Int(16, signed=False)):
        if format.min <= low and high <= format.max:
            return format
    raise ValueError(f"{name} must fit in 16 bits, but it runs from {low} to {high}")
