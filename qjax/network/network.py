"""`Network`: the public interface of a frozen model, and its input checks."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from qjax import kernels
from qjax.arrays import Array, as_array, is_integer, is_traced, on_host, require_codes
from qjax.formats import Format
from qjax.network.execution import execute
from qjax.network.graph import Node, Tensor
from qjax.network.signature import Signature
from qjax.network.surrogate import with_derivatives
from qjax.steps.base import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A frozen network: a pytree of integer arrays that runs at any batch size.

    `qjax.freeze` and `qjax.load` make one. It compiles itself on the first call of each shape, and
    works under `jax.jit`, `jax.vmap` and `jax.export`. Closing over it is faster than passing it to
    a jitted function, because its weights are then packed once. Its derivatives are those of its
    steps without their rounding.

    Attributes:
        nodes: In topological order.
        inputs: The tensors that `__call__` takes; a quantizer is a node like any other.
        outputs: The names of the tensors that `__call__` returns.
        target: The name of the runtime whose codes it gives.
        signature: The pytrees of the model that was frozen; `None` for a loaded file.

    Example:
        >>> model = qjax.layers.Quantize(target="litert", range=(0, 255))
        >>> net = qjax.freeze(model, jnp.zeros((1, 2)))
        >>> net(jnp.array([[7.3, 300.0]])).tolist(), net.integer_inputs[0].zero_point
        ([[7.0, 255.0]], -128)
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...] = static()
    outputs: tuple[str, ...] = static()
    target: str = static()
    signature: Signature | None = static(default=None)

    def __call__(self, *values: Any) -> Any:
        """Real values in and out: in the model's pytrees, or for a file one array or a tuple."""
        return self._on_values(*self._leaves(values))

    def run_integer(self, *codes: Any) -> Any:
        """Codes in and out: those of `integer_inputs` and `integer_outputs`.

        An output may have a scale for each feature, as a last `"finn"` layer's sums do. Codes of
        different features then compare only after scaling, so take labels from `__call__`.

        Under `jit`, codes of a wider dtype are checked on the host as they arrive, and those of the
        same width but the other signedness are refused.
        """
        return self._on_codes(*self._leaves(codes, integer=True))

    def intermediates(self, *values: Any, integer: bool = False) -> dict[str, jax.Array]:
        """Every node's result by name, from real values or, if `integer`, from input codes."""
        return dict(self._intermediates[integer](*self._leaves(values, integer)))

    def __repr__(self) -> str:
        shapes = ", ".join(str(tensor.shape[1:]) for tensor in self.inputs)
        return f"Network({len(self.nodes)} nodes, input {shapes}, target={self.target!r})"

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor by name."""
        return {each.name: each for each in (*self.inputs, *(node.output for node in self.nodes))}

    @functools.cached_property
    def integer_inputs(self) -> tuple[Tensor, ...]:
        """For each input, the first quantized tensor downstream of it, or else the input."""

        def follow(tensor: Tensor) -> Tensor:
            readers = [node for node in self.nodes if tensor.name in node.inputs]
            if tensor.format is not None or len(readers) != 1 or len(readers[0].inputs) != 1:
                return tensor
            return follow(readers[0].output)

        return tuple(
            found if (found := follow(tensor)).format else tensor for tensor in self.inputs
        )

    @functools.cached_property
    def integer_outputs(self) -> tuple[Tensor, ...]:
        """For each output, the last quantized tensor upstream of it, or else the output."""
        makers = {node.output.name: node for node in self.nodes}

        def follow(name: str) -> Tensor:
            if self.tensors[name].format or name not in makers or len(makers[name].inputs) != 1:
                return self.tensors[name]
            return follow(makers[name].inputs[0])

        return tuple(
            found if (found := follow(name)).format else self.tensors[name] for name in self.outputs
        )

    def _leaves(self, arguments: tuple[Any, ...], integer: bool = False) -> Sequence[Any]:
        if self.signature is None:
            return arguments
        if integer:
            return self.signature.leaves(arguments)
        return self.signature.real_leaves(arguments, self.inputs)

    @property
    def _collector(self) -> Callable[[Sequence[jax.Array]], Any]:
        if self.signature is None:
            return _one_or_tuple
        return functools.partial(jax.tree.unflatten, self.signature.results)

    @functools.cached_property
    def _on_values(self) -> Callable[..., Any]:
        return _compile(self.nodes, self.inputs, self.outputs, self._collector)

    @functools.cached_property
    def _on_codes(self) -> Callable[..., Any]:
        names = [tensor.name for tensor in self.integer_outputs]
        return _compile(self.nodes, self.integer_inputs, names, self._collector)

    @functools.cached_property
    def _intermediates(self) -> list[Callable[..., Any]]:
        def from_inputs(inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
            known, names = {tensor.name for tensor in inputs}, []
            for node in self.nodes:
                if node.output.name not in known and known.issuperset(node.inputs):
                    known.add(node.output.name)
                    names.append(node.output.name)
            return _compile(
                self.nodes,
                inputs,
                names,
                lambda results: collections.OrderedDict(zip(names, results, strict=True)),
            )

        return [from_inputs(self.inputs), from_inputs(self.integer_inputs)]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cached properties, since jitted closures cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def _one_or_tuple(results: Sequence[jax.Array]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _compile(
    nodes: Sequence[Node],
    inputs: Sequence[Tensor],
    names: Sequence[str],
    collect: Callable[..., Any],
) -> Callable[..., Any]:
    fixed = jax.tree.map(lambda x: lax.stop_gradient(x) if is_traced(x) else x, nodes)

    @kernels.by_example
    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        feeds = {tensor.name: array for tensor, array in zip(inputs, arrays, strict=True)}
        return execute(fixed, feeds, names)

    @jax.jit
    def network(*values: jax.Array) -> Any:
        arrays = _checked(inputs, values)
        results = run(*lax.stop_gradient(arrays))
        return collect(with_derivatives(results, nodes, inputs, arrays, names))

    # Where the dtype proves the values valid, checks run only when a new shape is traced.
    trusted_dtypes = [each.dtype if each.fills_dtype else object for each in inputs]

    def call(*values: Any) -> Any:
        if [getattr(value, "dtype", None) for value in values] != trusted_dtypes:
            values = tuple(_checked(inputs, values))
        return network(*values)

    return call


def _checked(inputs: Sequence[Tensor], values: Sequence[Any]) -> list[Any]:
    if len(values) != len(inputs):
        raise TypeError(f"the network takes {len(inputs)} input(s), got {len(values)}")
    arrays = []
    for tensor, value in zip(inputs, values, strict=True):
        name = f"input {tensor.name!r}"
        array = as_array(name, value)
        if array.shape[1:] != tensor.shape[1:] or array.ndim != len(tensor.shape):
            expected = ", ".join(["batch", *map(str, tensor.shape[1:])])
            raise ValueError(f"{name} must have shape ({expected}), got {array.shape}")
        if array.dtype != tensor.dtype and (tensor.format is not None) != is_integer(array):
            kind = f"{tensor.format} codes" if tensor.format else "real values"
            raise TypeError(
                f"{name} must hold {kind}, got dtype {array.dtype}; the network takes floats, "
                f"and its run_integer method takes codes"
            )
        if tensor.format and not (tensor.fills_dtype and array.dtype == tensor.dtype):
            require_codes(name, array, tensor.format)
            if is_traced(array) and not np.can_cast(array.dtype, tensor.dtype):
                array = _narrowed(name, array, tensor.format)
        arrays.append(array if array.dtype == tensor.dtype else array.astype(tensor.dtype))
    return arrays


def _narrowed(name: str, codes: Array, format: Format) -> Array:
    """Casts traced codes to the format's dtype after a range check, since a cast could wrap."""
    if codes.dtype.itemsize <= format.dtype.itemsize:
        raise ValueError(
            f"{name} must lie in [{format.min}, {format.max}], got traced {codes.dtype}, whose "
            f"values may not; convert them to {format.dtype} codes"
        )

    def narrow(known: np.ndarray) -> np.ndarray:
        require_codes(name, known, format)
        return known.astype(format.dtype)

    return on_host(narrow, codes)
