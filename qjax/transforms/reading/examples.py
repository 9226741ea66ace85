"""Finds a model's batch axis, and checks that no example affects another.

A model is traced at a batch size that is a prime and divides none of its other sizes, so the
batch axis shows through every reshape and transpose. A trace at another size tells which sizes
and constants depend on the batch.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from qjax import layers
from qjax.layers.recording import layer_p
from qjax.transforms.reading.values import ELEMENTWISE, RESHAPES, Program, Value, ancestors, flatten

# Next to the usual marker, so that the two differ modulo any number.
FIRST_BATCH = 4100

# These treat every axis alike, or lose the batch axis if they work along it.
_SAFE = ELEMENTWISE | RESHAPES
_SAFE |= {"transpose", "tile", "slice", "dynamic_slice", "concatenate", "split", "stack", "unstack"}
_SAFE |= {"dot_general", "shift_left", "shift_right_arithmetic", "population_count", "clz", "mulhi"}
_SAFE |= {"nextafter", "reduce_precision", "real", "imag", "complex", "conj", "igamma", "igammac"}
_SAFE |= {"bessel_i0e", "bessel_i1e", "polygamma", "zeta", "optimization_barrier"}
# These work on each position, or along the last axis only.
_ROW_LAYERS = (
    *(layers.Quantize, layers.Dense, layers.Table, layers.Softmax, layers.MultiThreshold),
    *(layers.Add, layers.Subtract, layers.Mul, layers.TopLabels),
)


def find_batch(results: Sequence[Value]) -> int:
    """The batch size that marks the batch axis, given the model's results at `FIRST_BATCH`."""
    sizes = _sizes(results) - {0}
    primes = (n for n in itertools.count(4099) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def require_separate(results: Sequence[Value], twins: Sequence[Value]) -> list[int | None]:
    """Refuses a model that mixes examples or uses the batch size, given both of its traces.

    Returns how many consecutive positions of each result's batch axis one example has, if that
    is known.
    """
    runs = _run_lengths(results)
    _require_alike(results, twins)
    return [runs[each] for each in results]


def _run_lengths(results: Sequence[Value]) -> dict[Value, int | None]:
    runs: dict[Value, int | None] = {}
    for value in ancestors(results, inputs_of=_data_inputs):
        runs[value] = _run_length(value, runs)
        for body in _bodies(value):
            _run_lengths(body)
    return runs


def _require_alike(results: Sequence[Value], twins: Sequence[Value]) -> None:
    seen, pending = set(), [(results, twins)]
    while pending:
        ours, theirs = pending.pop()
        if len(ours) != len(theirs) or not all(map(_is_alike, ours, theirs)):
            raise ValueError(
                "model uses the size of the batch, as x * len(x) does; each example's result "
                "must be the same in any batch"
            )
        for value, twin in zip(ours, theirs, strict=True):
            if (value, twin) not in seen:
                seen.add((value, twin))
                pending.append((_data_inputs(value), _data_inputs(twin)))
                pending += zip(_bodies(value), _bodies(twin), strict=False)


def _mixing(value: Value) -> ValueError:
    return ValueError(
        f"in evaluation mode, model mixes the examples of a batch: {value.op} mixes examples or "
        f"tells them apart; example must have the batch as its first axis, and each batch norm "
        f"must use its running statistics"
    )


def _sizes(results: Sequence[Value]) -> set[int]:
    found = set[int]()
    for value in ancestors(results):
        leaves = jax.tree.leaves(dict(value.params))
        found.update(value.shape, (each for each in leaves if isinstance(each, int)))
        found.update(*map(_sizes, _bodies(value)))
    return found


def _bodies(value: Value) -> Iterator[list[Value]]:
    """The results of a loop's body, or of each branch."""
    if value.op in ("scan", "while", "cond"):
        for body in jax.tree.leaves(dict(value.params)):
            if hasattr(body, "in_avals"):
                arguments = [Value.input(each, value.batch) for each in body.in_avals]
                yield flatten(body, arguments, gradients=False, batch=value.batch)


def _is_alike(value: Value, twin: Value) -> bool:
    """Whether two traces differ in nothing but the size of the batch axis."""

    def scales(a: int, b: int) -> bool:
        return a == b or a * twin.batch == b * value.batch

    def matches(a: Any, b: Any) -> bool:
        if isinstance(a, tuple | list):
            return len(a) == len(b) and all(map(matches, a, b))
        if isinstance(a, int | np.integer) and value.op not in ELEMENTWISE:
            return scales(int(a), int(b))
        return not isinstance(a, int | float | str) or repr(a) == repr(b)

    if (value.op, len(value.inputs)) != (twin.op, len(twin.inputs)):
        return False
    if len(value.shape) != len(twin.shape) or not all(map(scales, value.shape, twin.shape)):
        return False
    if isinstance(array := value.params.get("array"), np.ndarray):
        first = tuple(slice(1 if n in value.batch_axes else None) for n in range(array.ndim))
        return np.array_equal(array[first], twin.params["array"][first], equal_nan=True)
    return all(matches(param, twin.params[name]) for name, param in value.params.items())


def _data_inputs(value: Value) -> Sequence[Value]:
    """The inputs, without the index of each example that `x[arange(len(x)), labels]` uses."""
    if value.op != "gather" or len(axes := value.inputs[0].batch_axes) != 1:
        return value.inputs
    (x, indices), indexed = value.inputs, value.params["dimension_numbers"].start_index_map
    columns = list(indices.inputs) if indices.op == "concatenate" else [indices]
    if axes[0] not in indexed or len(columns) != len(indexed):
        return value.inputs
    column = columns.pop(indexed.index(axes[0]))
    if not column.is_constant or column.batch_axes != [0] or value.batch_axes != [0]:
        return value.inputs
    rows = Program([], column).evaluate(batch=value.batch).reshape(column.shape[0], -1)
    is_own = len(rows) == x.shape[axes[0]] and np.all(np.arange(len(rows)) == rows.T)
    return [x, *columns] if is_own else value.inputs


def _run_length(value: Value, runs: dict[Value, int | None]) -> int | None:
    """Checks one operation. Along the batch axis, example `i // run % batch` has position `i`."""
    axes, inputs = value.batch_axes, [x for x in _data_inputs(value) if x.batch_axes]
    if value.is_uniform or not (axes or inputs):
        return None
    if len(axes) > 1 or (axes and _tells_examples_apart(value)):
        raise _mixing(value)
    if any(x.batch_axes[0] in _working_axes(value, x) for x in inputs):
        raise _mixing(value)
    if not axes:
        # A layer also gives its scale, and a loop may also give a counter.
        if value.op not in (layer_p.name, "scan", "while", "cond", "optimization_barrier"):
            raise _mixing(value)
        return None
    size, known = value.shape[axes[0]], {runs[x] for x in inputs} - {None}
    run = next(iter(known), 1 if size == value.batch else None)
    if known and run and value.is_reshape:
        before, after = (math.prod(x.shape[x.batch_axes[0] + 1 :]) for x in (inputs[0], value))
        if run * before % after:
            raise _mixing(value)
        run = run * before // after
    start = value.params["start_indices"][axes[0]] if value.op == "slice" else 0
    if len(known) > 1 or (run and math.gcd(size, start) % (run * value.batch)):
        raise _mixing(value)
    return run


def _tells_examples_apart(value: Value) -> bool:
    """Whether something that no input decides varies along the batch axis."""
    (axis,) = value.batch_axes
    if isinstance(array := value.params.get("array"), np.ndarray):
        return not np.all(array == array.take([0], axis))
    return value.op == "random_bits" or (value.op == "iota" and value.params["dimension"] == axis)


def _working_axes(value: Value, x: Value) -> Sequence[int]:
    """The axes of an input along which an operation moves or combines elements."""
    op, params, every = value.op, value.params, range(len(x.shape))
    is_first, numbers = x is value.inputs[0], params.get("dimension_numbers", ())
    if op == "reshape" and params.get("dimensions"):
        return every
    if op == "slice":
        return [n for n, stride in enumerate(params["strides"] or ()) if stride > 1]
    if op in _SAFE or op in ("while", "cond"):
        return ()
    if op == "scan":
        # A loop over the examples must carry nothing from one to the next.
        is_over_batch = params["length"] % value.batch == 0
        return every if is_over_batch and params["num_carry"] else ()
    if op == "pad":
        return [n for n, widths in enumerate(params["padding_config"]) if any(widths)]
    if op.startswith("reduce_window"):
        names = ("window_dimensions", "window_strides", "base_dilation", "padding")
        return [n for n in every if [params[name][n] for name in names] != [1, 1, 1, (0, 0)]]
    if op == "conv_general_dilated":
        return numbers.lhs_spec[1:] if is_first else every
    if op == "gather":
        is_own = _data_inputs(value) is not value.inputs
        parts = (n for n in numbers.start_index_map if params["slice_sizes"][n] < x.shape[n])
        return list(parts) if is_first and not is_own else ()
    if op.startswith("scatter"):
        return numbers.scatter_dims_to_operand_dims if is_first else ()
    if op == "dynamic_update_slice":
        return [n for n in every if value.shape[n] != value.inputs[1].shape[n]]
    if op == "fft":
        return every[-len(params["fft_lengths"]) :]
    if op == "top_k":
        return [params.get("axis", every[-1])]
    for name in ("axis", "axes", "dimension", "dimensions"):
        if name in params:
            return np.ravel(params[name]).tolist()
    if op == layer_p.name:
        layer, _ = jax.tree.unflatten(params["structure"], value.inputs)
        return every[1:][-1:] if isinstance(layer, _ROW_LAYERS) else every[1:]
    if (kernel := params.get("kernel")) and kernel.source is None:
        return every[-1:] if kernel.program.per_row or kernel.program.packs else ()
    if op.startswith("qjax"):
        return every[1:]
    # Nothing is known of a callback. What is left is linear algebra, on the last two axes.
    return every if "callback" in op else every[-2:]
