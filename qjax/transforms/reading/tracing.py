"""Tracing an NNX module, a Linen module or a pure function, in evaluation and in training."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen, nnx

from qjax.transforms.reading.examples import FIRST_BATCH, find_batch
from qjax.transforms.reading.values import Value, flatten

# The arguments and attributes by which models take their mode, and the value that means training.
_MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "is_train": True,
    "deterministic": False,
    "use_running_average": False,
    "inference": False,
}

Variables = dict[str, nnx.Variable]
# (arrays by path, key, training, inputs) -> (outputs, arrays by path afterwards)
Run = Callable[[dict[str, Any], jax.Array, bool, tuple[Any, ...]], tuple[Any, dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Trace:
    """What a model computes in one mode.

    Attributes:
        structure: The pytree that the outputs form.
        updates: The new value of each leaf that the call changes, by path.
    """

    inputs: list[Value]
    outputs: list[Value]
    structure: Any
    updates: dict[str, Value]


def trace(
    model: Any, params: Any, arguments: tuple[Any, ...]
) -> tuple[Variables, Trace, Trace, Trace]:
    """A model's state by path, and its traces: evaluation, training, and another batch size."""
    if isinstance(model, linen.Module) and model.scope is not None and params is None:
        model, params = model.unbind()
    if not callable(model):
        raise TypeError(f"model must be a Flax module or a function, got {type(model).__name__}")
    if isinstance(model, nnx.Module) != (params is None):
        raise TypeError(
            "params must hold the variables of a Linen module or the first argument of a "
            "function, and be left out for an NNX module"
        )
    if isinstance(model, nnx.Module):
        variables, run = _nnx(model)
    else:
        variables, run = (_linen if isinstance(model, linen.Module) else _function)(model, params)

    arrays = {path: variable.get_value() for path, variable in variables.items()}
    leaves = {path: Value.leaf(path, array) for path, array in arrays.items()}
    key = jax.eval_shape(jax.random.key, 0)

    @functools.cache
    def sources(batch: int) -> tuple[Any, list[Value]]:
        """The arguments' types at a batch size, and the values that both modes start from."""
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), arguments
        )
        return types, [Value.input(x, batch) for x in jax.tree.leaves(types)]

    def in_mode(training: bool, batch: int) -> Trace:
        types, inputs = sources(batch)
        with noting_batch(batch):
            jaxpr, (outputs, after) = jax.make_jaxpr(
                lambda arrays, key, inputs: run(arrays, key, training, inputs), return_shape=True
            )(arrays, key, types)
        structure: Any = jax.tree.structure((outputs, after))
        values = jax.tree.leaves((leaves, Value("key", (), key.dtype), inputs))
        outputs, after = structure.unflatten(flatten(jaxpr, values, batch=batch))
        updates = {path: new for path, new in after.items() if new is not leaves.get(path, new)}
        return Trace(inputs, *jax.tree.flatten(outputs), updates)

    first = in_mode(False, FIRST_BATCH)
    batch = find_batch(first.outputs)
    return variables, in_mode(False, batch), in_mode(True, batch), first


@contextlib.contextmanager
def noting_batch(batch: int) -> Iterator[None]:
    """Says why a model was called with that batch size, if it fails."""
    try:
        yield
    except Exception as error:
        error.add_note(
            f"qjax traced the model with a batch of {batch}: the model must work under "
            f"jax.jit, and example must have the batch, of any size, as its first axis."
        )
        raise


def _nnx(model: nnx.Module) -> tuple[Variables, Run]:
    graph, state = nnx.split(model)

    def run(arrays: Any, key: jax.Array, training: bool, inputs: Any) -> Any:
        copy = nnx.merge(graph, _filled(state, arrays))
        for _, module in nnx.iter_modules(copy):
            for name, value in _modes(training, vars(module)).items():
                setattr(module, name, value)
        copy.train() if training else copy.eval()
        outputs = copy(*inputs, **_options(copy.__call__, inputs, training, nnx.Rngs(key)))
        return outputs, _by_path(nnx.state(copy))

    owners = dict(nnx.to_flat_state(state))
    kinds = {"/".join(map(str, path)): each for path, each in owners.items()}
    variables = {
        path: kind if isinstance(kind := kinds.get(path), nnx.Variable) else nnx.Variable(array)
        for path, array in _by_path(state).items()
    }
    return variables, run


def _linen(model: linen.Module, params: Any) -> tuple[Variables, Run]:
    collections = linen.unbox(params if "params" in params else {"params": params})

    def run(arrays: Any, key: jax.Array, training: bool, inputs: Any) -> Any:
        outputs, after = model.clone(**_modes(training, vars(model))).apply(
            {name: _filled(tree, arrays) for name, tree in collections.items()},
            *inputs,
            **_options(model.__call__, inputs, training, key),
            rngs={"params": key, "dropout": key},
            mutable=linen.DenyList("params"),
        )
        return outputs, {path: x for tree in after.values() for path, x in _by_path(tree).items()}

    return {
        path: nnx.Param(array) if name == "params" else nnx.Variable(array)
        for name, tree in collections.items()
        for path, array in _by_path(tree).items()
    }, run


def _function(function: Callable[..., Any], params: Any) -> tuple[Variables, Run]:
    def run(arrays: Any, key: jax.Array, training: bool, inputs: Any) -> Any:
        arguments = (_filled(params, arrays), *inputs)
        return function(*arguments, **_options(function, arguments, training, key)), {}

    return {path: nnx.Param(array) for path, array in _by_path(params).items()}, run


def _modes(training: bool, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The setting for each attribute that is a flag for the mode."""
    flags = (name for name in _MODES if isinstance(attributes.get(name, ...), bool | None))
    return {name: _MODES[name] == training for name in flags}


def _options(function: Any, arguments: Any, training: bool, source: Any) -> dict[str, Any]:
    """The keyword arguments that give a model its mode and its randomness, if it takes them."""
    signature = inspect.signature(function)
    bound = signature.bind_partial(*arguments).arguments
    free = {name: None for name in signature.parameters if name not in bound}
    key = source() if isinstance(source, nnx.Rngs) else source
    random = {"rngs": source, "rng": key, "key": key}
    return _modes(training, free) | {name: random[name] for name in random if name in free}


def _path(keys: Any) -> str:
    # A Variable's array is its attribute `value`, which is no part of the path.
    named = keys[:-1] if keys[-1:] == (jax.tree_util.GetAttrKey("value"),) else keys
    return jax.tree_util.keystr(named, simple=True, separator="/")


def _by_path(tree: Any) -> dict[str, Any]:
    found = jax.tree.leaves_with_path(tree)
    return {_path(keys): leaf for keys, leaf in found if hasattr(leaf, "dtype")}


def _filled(tree: Any, arrays: dict[str, Any]) -> Any:
    return jax.tree.map_with_path(lambda keys, leaf: arrays.get(_path(keys), leaf), tree)
