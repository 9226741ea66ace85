"""Layers with weights: a kernel, then optionally a batch norm, an activation and a quantizer."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.tree_util import Partial

from qjax import kernels, ops, steps, targets
from qjax.formats import BIPOLAR, INT32, Format
from qjax.layers import normalized, training
from qjax.layers.base import Layer, Run, detached, execute
from qjax.layers.folding import Affine, fold
from qjax.layers.normalized import Normalized, Rounding, Slope
from qjax.layers.quantizer import Activation, Quantizer
from qjax.layers.weights import Budget, quantize_kernel
from qjax.promotion import standard_promotion
from qjax.qarray import Grid, QArray, real_values

# Sums of this few products are quicker to compute again than to keep for the backward pass.
_SHORT_SUM = 64


class Linear(Layer):
    """What `Conv`, `ConvTranspose` and `Dense` share: `activation(norm(x * kernel + bias))`.

    Weights have one scale for each feature, which follows from their values. Once statistics are
    frozen, the norm is folded into those scales and the bias.

    Args:
        weights: The kernel's format, signed and of at most 16 bits.
        activations: The result's format. `None` gives the int32 sums, with a scale for each
            feature; `"finn"` allows that for a last layer or before a `MultiThreshold`.
        target: The runtime whose codes to give.
        activation: `"relu"`, `"relu6"` or real `(low, high)` limits.
        batch_norm: `True`, or an `nnx.BatchNorm` whose settings and state to use.
        use_bias: By default there is a bias unless there is a batch norm.
        estimator: The slope that the gradient gives the result's rounding, as a function of the
            value in steps, such as `ops.clipped` or `ops.swish_sign`. The default is
            `ops.approx_sign` for `BIPOLAR`, and otherwise 1 wherever the code is not clipped.
        accumulator_bits: Shrinks the weights until no input can overflow a signed accumulator of
            this width (A2Q).
        kernel_init: By default Flax's, with a tenth of the variance before a batch norm and in a
            dense layer that has no activation.
        bias_init, kernel_metadata, bias_metadata, rngs: As in `nnx.Conv`.

    Attributes:
        kernel: The float weights, in Flax's layout.
        bias: A parameter or `None`.
        norm: An `nnx.BatchNorm` or `None`. It is fixed if its mean is not an `nnx.BatchStat`.
        correction: What `qjax.calibrate` adds to each feature to make up for rounded weights.
        is_trained: 1 once the layer has run in training mode, else 0.

    Example:
        >>> options = dict(weights=qjax.TERNARY, activations=None, target="finn", rngs=nnx.Rngs(0))
        >>> layer = qjax.layers.Dense(3, 1, **options)
        >>> layer.kernel[...] = jnp.array([[0.5], [-0.5], [0.1]])
        >>> layer(qjax.QArray(jnp.int8([[7, 2, 9]]), qjax.Grid(1.0, 0, qjax.Int(8)))).codes.item()
        5
    """

    def __init__(
        self,
        kernel_shape: tuple[int, ...],
        *,
        weights: Format,
        activations: Format | None,
        target: str,
        activation: Activation = None,
        batch_norm: bool | nnx.BatchNorm = False,
        use_bias: bool | None = None,
        estimator: Slope | None = None,
        accumulator_bits: int | None = None,
        kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = jax.nn.initializers.zeros,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        runtime, features = targets.get(target), kernel_shape[-1]
        if not isinstance(weights, Format) or weights.bits > 16 or not weights.signed:
            raise TypeError(f"weights must be a signed format of at most 16 bits, got {weights!r}")
        runtime.require(weights, weights=True)
        if activations is None and (runtime.conv != "thresholds" or activation is not None):
            raise runtime.refusal(
                "a layer with activations=None" + bool(activation) * " and an activation"
            )
        super().__init__(
            target, None if activations is None else Quantizer(activations, target, activation)
        )
        self.weights, self.accumulator_bits = weights, accumulator_bits
        # At one bit, a slope that peaks at zero trains better than the clipped one.
        self.estimator = estimator or (ops.approx_sign if activations == BIPOLAR else None)

        # A batch norm cancels the kernel's scale, so a smaller init acts as a higher learning rate.
        # Logits start near zero for a like reason.
        variance = 0.1 if batch_norm or (len(kernel_shape) == 2 and activation is None) else 1.0
        kernel_init = kernel_init or nnx.initializers.variance_scaling(
            variance, "fan_in", "truncated_normal"
        )
        kernel = kernel_init(rngs.params(), kernel_shape, jnp.float32)
        self.kernel: Any = nnx.Param(kernel, **(kernel_metadata or {}))
        self.bias: Any = nnx.data(None)
        if use_bias or (use_bias is None and not batch_norm):
            bias = bias_init(rngs.params(), (features,), jnp.float32)
            self.bias = nnx.Param(bias, **(bias_metadata or {}))
        self.correction = nnx.BatchStat(jnp.zeros(features, jnp.float32))
        self.is_trained = nnx.BatchStat(jnp.zeros((), jnp.float32))
        if batch_norm is True:
            batch_norm = nnx.BatchNorm(features, momentum=0.9, rngs=rngs)
        self.norm: Any = nnx.data(batch_norm or None)
        if self.norm and self.norm.num_features != features:
            raise ValueError(
                f"batch_norm must have {features} features, got {self.norm.num_features}"
            )

    # A subclass gives its geometry.

    def step(self, x: QArray, kernel: QArray, bias: Any, out: Grid | None, **more: Any) -> Any:
        """The `steps.Linear` with this geometry."""
        options = self.geometry(x) | more
        # A traced zero point would double the bound on the sums.
        grid = Grid(kernel.scale, 0, kernel.format)
        return steps.Linear.build(self.target, x.grid, kernel.codes, grid, bias, out, **options)

    def geometry(self, x: Any) -> dict[str, Any]:
        """The options of `steps.Linear` for input `x`."""
        return {}

    def float_kernel(self, x: Any) -> jax.Array:
        return self.kernel[...].astype(jnp.float32)

    def padded(self, run: Run, x: QArray) -> QArray:
        """`x` with any padding that is not zeros."""
        return x

    def convolve(self, x: Any, kernel: jax.Array) -> jax.Array:
        """The float sums of floats, or of a padded `QArray`'s codes less their zero point."""
        values = Grid(1.0, x.zero_point, x.format).values(x.codes) if isinstance(x, QArray) else x
        return steps.Linear.of_floats(kernel, **self.geometry(x))(values)

    # The float layer.

    @standard_promotion
    def real(self, x: jax.Array) -> jax.Array:
        return Affine.of(self.bias, self.norm)(self.convolve(x, self.float_kernel(x)))

    def rounding_error(self, x: Any) -> jax.Array:
        """What rounding the weights adds to `real(x)`, for floats or a `QArray`."""
        x, affine = real_values("x", x), Affine.of(self.bias, self.norm)
        kernel = self.float_kernel(x) * affine.signs
        error = quantize_kernel(kernel, self.weights).dequantize() - kernel
        return self.convolve(x, error) * jnp.abs(affine.gain * affine.per_deviation)

    def correct(self, shift: Any) -> None:
        """Sets `correction`, unless training has already adapted the weights to their rounding."""
        self.correction[...] = jnp.where(self.is_trained[...] > 0, self.correction[...], shift)

    # The integer layer.

    def result_kind(self, x: QArray) -> tuple[Format, tuple[int, ...]]:
        return (self.output.format, ()) if self.output else (INT32, self.correction.shape)

    def exact(self, run: Run, x: QArray) -> QArray:
        x, affine = self.padded(run, x), self._corrected()
        return self._steps(run, x, self._rounded(x, affine), affine)

    def _corrected(self) -> Affine:
        affine = Affine.of(self.bias, self.norm)
        return affine._replace(offset=affine.offset + lax.stop_gradient(self.correction[...]))

    def _rounded(self, x: QArray, affine: Affine) -> QArray:
        if x.format.bits > 16 or jnp.size(x.scale) > 1:
            raise targets.UnsupportedError(
                f"{self.label} needs an input of at most 16 bits with one scale, got {x.format} "
                f"with scales of shape {jnp.shape(x.scale)}; give the layer before it activations"
            )
        # Only FINN is sure to have no zero point.
        zero_point = 0 if self.target == "finn" else x.format.min
        bits = self.accumulator_bits
        budget = None if bits is None else Budget(bits, x.format, zero_point)
        return quantize_kernel(self.float_kernel(x), self.weights, budget, affine.signs)

    def _steps(self, run: Run, x: QArray, kernel: QArray, affine: Affine) -> QArray:
        out = self.out_grid() if self.output else None
        kernel, unit, bias = fold(affine, x.grid, kernel, out)
        sums = Grid(unit, 0, INT32)
        if out is None:
            return run(self.step(x, kernel, bias, None), sums, x)
        limits = self.output.limits
        if targets.get(self.target).conv != "thresholds":
            return run(self.step(x, kernel, bias, out, activation=limits), out, x)
        threshold = steps.Threshold.build(unit, bias, out, _reach(x, kernel), activation=limits)
        return run(threshold, out, run(self.step(x, kernel, None, None), sums, x))

    # Training.

    def forward(self, x: QArray) -> QArray:
        carrier, x, affine = x.dequantize(), self.padded(execute, detached(x)), self._corrected()
        weights, kernel = self.float_kernel(x), self._rounded(x, affine)
        sums, kept = self._sums(x, kernel)
        unit = x.scale * kernel.scale
        fixed = (x, kernel.codes / x.scale, x.scale)
        tangent = kernels.quick_surrogate(
            self._product,
            self._product_rule,
            fixed,
            carrier,
            weights * (affine.signs / kernel.scale),
        )

        if not self.use_running_average:
            self.is_trained[...] = jnp.ones((), jnp.float32)
        if is_batch := self._uses_batch_statistics():
            center, affine = self._track(sums, unit)
        else:
            center = (affine.mean - affine.bias) * affine.signs / unit
            tangent -= center
        gain, offset = (jnp.broadcast_to(v, unit.shape) for v in (affine.gain, affine.offset))
        values = Normalized(sums, center, unit * affine.per_deviation, gain * affine.signs, offset)

        if self.output is None:
            rounding, grid = Rounding(steps.UNBOUNDED, INT32), Grid(jnp.float32(1), 0, INT32)
        else:
            if not self.use_running_average:
                self.output.follow(lax.stop_gradient(values).real, training.is_blank([x]))
            rounding = Rounding(self.output.limits, self.output.format, self.estimator)
            grid = self.output.learned_grid()
        if self.output and self.follows_batch(x):
            out = self.output.grid()
            result = QArray(normalized.round_codes(rounding, lax.stop_gradient(values), out), out)
        else:
            result = self._steps(execute, x, kernel, affine)
        real = normalized.surrogate(rounding, is_batch, tangent, values._replace(sums=kept), grid)
        return QArray.with_gradient(result.codes, result.grid, real)

    def follows_batch(self, *inputs: QArray) -> bool:
        return self._uses_batch_statistics() or super().follows_batch(*inputs)

    def _uses_batch_statistics(self) -> bool:
        has_statistics = self.norm is not None and isinstance(self.norm.mean, nnx.BatchStat)
        return has_statistics and not self.use_running_average

    def _product_rule(self, fixed: Any, carrier: jax.Array, weights: jax.Array) -> jax.Array:
        """The sums to first order, with the codes in place of a float copy of x."""
        x, kernel, _ = fixed
        return self.convolve(carrier, kernel) + self.convolve(x, weights)

    def _product(self, fixed: Any, carrier: jax.Array, weights: jax.Array) -> jax.Array:
        """The sums to every order."""
        dx, dw = (each - lax.stop_gradient(each) for each in (carrier, weights))
        return self._product_rule(fixed, carrier, weights) + self.convolve(dx / fixed[-1], dw)

    def _track(self, sums: jax.Array, unit: jax.Array) -> tuple[jax.Array, Affine]:
        """Moves the running statistics. Returns the sums' mean, and the norm with the batch's."""
        affine, norm = Affine.of(self.bias, self.norm), self.norm
        center, affine, new = normalized.track(
            sums, unit, affine, self.correction[...], norm.momentum
        )
        if sums.size:  # An empty batch has no statistics.
            for variable, value in zip((norm.mean, norm.var, self.correction), new, strict=True):
                variable[...] = value.astype(variable.dtype)
        return center, affine

    def _sums(self, x: QArray, kernel: QArray) -> tuple[jax.Array, Any]:
        """The sums, and what the backward pass keeps: them, or a pytree that recomputes them."""
        if (reach := _reach(x, kernel)) > INT32.max:
            return (self.convolve(x, kernel.codes.astype(jnp.float32)),) * 2
        narrowed = functools.partial(_narrowed, jnp.int16 if reach < 2**15 else jnp.int32)
        compute = Partial(narrowed, self.step(x, kernel, None, None), x.codes)
        sums = compute(0)
        return sums, compute if math.prod(kernel.shape[:-1]) <= _SHORT_SUM else sums


def _narrowed(dtype: Any, step: steps.Linear, codes: jax.Array, zero: Any) -> jax.Array:
    # The backward pass sees every leaf as traced, and a traced zero point would widen the kernel.
    step = dataclasses.replace(step, x_zero_point=step.x_zero_point + zero, kernel_zero_point=0)
    return step(codes, lambda sums: sums.astype(dtype))


def _reach(x: QArray, kernel: QArray) -> int:
    """A bound on the size of a sum."""
    return math.prod(kernel.shape[:-1]) * (x.format.max - x.format.min) * -kernel.format.min
