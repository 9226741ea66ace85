"""Convolution, transposed convolution and dense layers."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from qjax import kernels, ops, targets
from qjax.arrays import as_array, as_integers, is_traced, namespace, on_host
from qjax.formats import Format
from qjax.ops.fixed_point import round_away
from qjax.qarray import Grid
from qjax.steps.base import Step, static
from qjax.steps.host import UNBOUNDED, Activation
from qjax.steps.rescale import Rescale
from qjax.targets import Target, are_bytes
from qjax.window import Padding, Sizes, Window, hashable

Kind = Literal["conv", "dense", "transposed"]


class Linear(Step):
    """`ops.conv`, `ops.dense` or `ops.conv_transpose` with a bias, then `output` if there is one.

    Attributes:
        kernel: Codes `(*window, channels / groups, features)`, or floats in a float step.
        bias: int32 in units of the input's scale times the kernel's, a `Wide` of them,
            floats in a float step, or `None`. In a 16-bit layer its type, or its absence,
            decides how runtimes round, so a file must keep it.
        output: How sums become codes; `None` leaves them as int32 or float32.
        kernel_scale: One scale or one for each feature; `None` if they were traced.

    Example:
        >>> grid = qjax.Grid(0.5, 0, qjax.Int(8))
        >>> dense = qjax.steps.Linear.build("litert", grid, np.int8([[3], [1]]), grid, None, grid)
        >>> dense(np.int8([[2, 4]])).tolist()
        [[5]]
    """

    kernel: Any
    bias: Any = None
    x_zero_point: Any = None
    kernel_zero_point: Any = None
    output: Rescale | None = None
    kind: Kind = static(default="conv")
    strides: Sizes = static(default=1)
    padding: Padding = static(default="SAME")
    kernel_dilation: Sizes = static(default=1)
    feature_group_count: int = static(default=1)
    x_format: Format | None = static(default=None)
    kernel_format: Format | None = static(default=None)
    kernel_scale: tuple[float, ...] | None = static(default=None)
    activation: Activation = static(default=UNBOUNDED)
    takes_epilogue = True

    @classmethod
    def build(
        cls,
        target: str | Target,
        x: Grid,
        kernel: Any,
        kernel_grid: Grid,
        bias: Any,
        out: Grid | None,
        *,
        activation: Activation = UNBOUNDED,
        transposed: bool = False,
        **geometry: Any,
    ) -> "Linear":
        """A layer from codes on `x` to codes on `out`, or to int32 sums if `out` is `None`.

        A kernel of two axes makes a dense layer. `bias` is `None`, integers, or real values, which
        `quantize_bias` rounds. `geometry` is `strides`, `padding`, `kernel_dilation` and
        `feature_group_count`, as `ops.conv` takes them.
        """
        target, layout = targets.get(target), _layout(kernel, transposed, geometry)
        target.require(x.format, *([out.format] if out else []))
        target.require(kernel_grid.format, weights=True)
        if np.size(x.scale) > 1:
            raise target.refusal("a layer whose input has a scale for each channel")
        output, is_wide = None, out is not None and not are_bytes(x.format, out.format)
        if out is not None:
            rule = _rounding(target, layout, is_wide, bias)
            precision = np.float32 if rule == "float32" else np.float64
            output = Rescale.build(
                target.for_formats(x.format, out.format),
                rule,
                lambda x, w, y: precision(x) * w / y,
                (x, kernel_grid, out),
                activation,
            )
        if bias is not None and not isinstance(bias, ops.Wide):
            if jnp.issubdtype(jnp.result_type(bias), jnp.floating):
                bias = quantize_bias(bias, x, kernel_grid, wide=is_wide)
            elif is_wide and not _is_int32(bias):
                bias = ops.Wide.of(bias)
            else:
                bias = as_integers("bias", bias)
        scale = kernel_grid.scale
        return cls(
            _known(kernel, kernel_grid.format.dtype),
            bias,
            _known(x.zero_point, np.int32),
            _known(kernel_grid.zero_point, np.int32),
            output,
            x_format=x.format,
            kernel_format=kernel_grid.format,
            kernel_scale=None if is_traced(scale) else tuple(np.float32(scale).ravel().tolist()),
            activation=activation,
            **layout,
        )

    @classmethod
    def of_floats(
        cls, kernel: Any, bias: Any = None, *, transposed: bool = False, **geometry: Any
    ) -> "Linear":
        """A float32 layer."""
        bias = None if bias is None else _known(bias, np.float32)
        return cls(_known(kernel, np.float32), bias, **_layout(kernel, transposed, geometry))

    def window(self, spatial: tuple[int, ...]) -> Window:
        """A convolution's geometry, resolved for an input of that spatial shape."""
        resolve = Window.transposed if self.kind == "transposed" else Window.over
        taps = self.kernel.shape[:-2]
        return resolve(spatial, taps, self.strides, self.padding, self.kernel_dilation)

    def __call__(self, x: Any, epilogue: kernels.Epilogue | None = None) -> jax.Array:
        def finish(sums: Any) -> jax.Array:
            result = self.output.apply(sums) if self.output else sums
            return kernels.then(epilogue, result)

        options: dict[str, Any] = {"bias": self.bias, "epilogue": finish}
        if self.x_format:
            options |= {name: getattr(self, name) for name in _INTEGER_OPTIONS}
            options["wide"] = self.output is not None and not are_bytes(
                self.x_format, self.output.format
            )
        if self.kind == "dense":
            return ops.dense(x, self.kernel, **options)
        options |= {name: getattr(self, name) for name in _GEOMETRY}
        if self.kind == "conv":
            return ops.conv(x, self.kernel, **options)
        return ops.conv_transpose(x, self.kernel, **options)


_INTEGER_OPTIONS = ("x_zero_point", "kernel_zero_point", "x_format", "kernel_format")
_GEOMETRY = ("strides", "padding", "kernel_dilation", "feature_group_count")


def quantize_bias(bias: Any, x: Grid, kernel_grid: Grid, *, wide: bool = False) -> Any:
    """Rounds a real bias to units of the two scales' product: int32, or a `Wide` if `wide`.

    It saturates at half the type's range, which leaves the other half to the sum.
    """

    def to_units(bias: Any, x_scale: Any, kernel_scale: Any) -> Any:
        unit = np.float64(np.float32(x_scale)) * np.float32(kernel_scale)
        limit = 2 ** (46 if wide else 30)
        units = np.clip(round_away(np.nan_to_num(bias / unit)), -limit, limit)
        return ops.Wide.of(units.astype(np.int64)) if wide else units.astype(np.int32)

    return on_host(to_units, as_array("bias", bias), x.scale, kernel_grid.scale)


def _rounding(target: Target, layout: dict[str, Any], is_wide: bool, bias: Any) -> str:
    """The rule that scales the sums. In a 16-bit layer, the bias's type picks the kernel."""
    is_dense = layout["kind"] == "dense"
    rule = target.dense if is_dense else target.conv
    if rule == "thresholds":
        raise target.refusal("scaled sums; pass out=None and follow the layer with a Threshold")
    if not is_wide or rule == "float64":
        return rule
    is_stock = rule == "float32"
    if is_stock and is_dense:
        return "double_ceil" if bias is None or _is_int32(bias) else "float64"
    if not _is_int32(bias):
        return "short"
    if layout["kind"] == "transposed" or layout.get("feature_group_count", 1) > 1:
        raise target.refusal("a grouped or transposed 16-bit convolution with an int32 bias")
    return "double_ceil" if is_stock else "double"


def _is_int32(bias: Any) -> bool:
    return getattr(bias, "dtype", None) == np.int32


def _known(value: Any, dtype: Any) -> Any:
    """Keeps known values in NumPy, where a kernel can prepare them while it is traced."""
    return namespace(value).asarray(value, dtype)


def _layout(kernel: Any, transposed: bool, geometry: dict[str, Any]) -> dict[str, Any]:
    kind = "dense" if kernel.ndim == 2 else "transposed" if transposed else "conv"
    return {"kind": kind} | {name: hashable(value) for name, value in geometry.items()}
