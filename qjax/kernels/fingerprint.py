"""A cache key for a Python function, so that an eager op can reuse its trace.

A function's identity will not do: a lambda is new on each call, and the variables and NumPy arrays
that it reads may change between calls. The key holds its code and the value of all that it reads.
"""

import builtins
import dataclasses
import dis
import functools
import sys
import types
from collections.abc import Hashable, Iterator

import jax
import numpy as np

from qjax.arrays import is_traced

# Comparing a larger array, and keeping it alive, would cost more than a trace.
LARGEST_ARRAY_BYTES = 2**17
_DEEPEST = 24
_SCALARS = (type(None), type(...), bool, int, float, complex, str)
_PURE_BUILTINS = (
    *(abs, all, any, bool, dict, enumerate, float, int, isinstance, len, list, map, max, min),
    *(pow, range, reversed, round, slice, sum, tuple, zip, np.array, np.asarray),
)


class _OpaqueError(Exception):
    """A value may hold state that its key would miss."""


@dataclasses.dataclass(frozen=True)
class _ByIdentity:
    """Compares by identity. It keeps the object alive, so that its `id` cannot be reused."""

    id: int
    value: object = dataclasses.field(compare=False)


def fingerprint(function: object) -> Hashable | None:
    """Equal only for functions that trace to the same jaxpr; `None` if that cannot be proved."""
    try:
        return _key(function, 0)
    except _OpaqueError:
        return None


def _key(value: object, depth: int) -> Hashable:
    def keys(*parts: object) -> Hashable:
        return type(value), *[_key(part, depth + 1) for part in parts]

    if type(value) in _SCALARS:
        return repr(value)  # Unlike `==`, this tells 1 from 1.0 and 0.0 from -0.0.
    if depth > _DEEPEST:
        raise _OpaqueError
    if type(value) is np.ndarray or isinstance(value, np.generic):
        if value.nbytes <= LARGEST_ARRAY_BYTES and not value.dtype.hasobject:
            return isinstance(value, np.generic), value.dtype, value.shape, value.tobytes()
    elif type(value) is tuple or type(value) is list:
        return keys(*value)
    elif type(value) is dict:
        return keys(*value.items())
    elif _is_pure(value):
        return _ByIdentity(id(value), value)
    elif isinstance(value, types.FunctionType):
        state = (value.__defaults__, value.__kwdefaults__, vars(value))
        return value.__code__, keys(*state, *_values_read(value))
    elif isinstance(value, types.MethodType):
        return keys(value.__func__, value.__self__)
    elif type(value) is functools.partial:
        return keys(value.func, value.args, value.keywords)
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith("qjax."):
        return keys(*[getattr(value, field.name) for field in dataclasses.fields(value)])
    elif _is_small_on_device(value):
        return _ByIdentity(id(value), value)
    raise _OpaqueError


def _is_small_on_device(value: object) -> bool:
    is_known = isinstance(value, jax.Array) and not is_traced(value)
    return is_known and getattr(value, "nbytes", 0) <= LARGEST_ARRAY_BYTES


def _is_pure(value: object) -> bool:
    """Whether it is a dtype, or a library's function or class that has no state."""
    if isinstance(value, np.dtype):
        return True
    if isinstance(value, np.ufunc):  # `np.frompyfunc` makes one of any Python function.
        return vars(np).get(value.__name__) is value
    if not callable(value):
        return False
    module, name = (str(getattr(value, each, "")) for each in ("__module__", "__qualname__"))
    if module.partition(".")[0] in ("jax", "qjax", "math"):
        found: object = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        return found is value
    is_scalar_type = isinstance(value, type) and module == "numpy" and issubclass(value, np.generic)
    return is_scalar_type or any(value is each for each in _PURE_BUILTINS)


def _values_read(function: types.FunctionType) -> Iterator[object]:
    """The globals and closure variables that it reads. For `a.b`, only `b` if it is stored data."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for is_global, name, attributes in _names_read(function.__code__):
        if not is_global and name not in cells:
            continue  # A local variable that an inner function captures.
        try:
            if is_global:
                scope = function.__globals__ if name in function.__globals__ else vars(builtins)
                value = scope[name]
            else:
                value = cells[name].cell_contents
        except (KeyError, ValueError):  # It is not bound yet.
            raise _OpaqueError from None
        for attribute in attributes:
            if attribute not in getattr(value, "__dict__", ()):
                break
            value = getattr(value, attribute)
        yield value


@functools.lru_cache(maxsize=1024)
def _names_read(code: types.CodeType) -> list[tuple[bool, str, list[str]]]:
    """`(is_global, name, attributes)` for each dotted name in the code or its inner functions."""
    names: list[tuple[bool, str, list[str]]] = []
    attributes: list[str] = []
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if operation in ("IMPORT_NAME", "LOAD_BUILD_CLASS"):
            raise _OpaqueError
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(instruction.argval)
            continue
        attributes = []  # The `LOAD_ATTR`s that follow fill this list in place.
        if operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names.append((operation == "LOAD_GLOBAL", instruction.argval, attributes))
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return names + [name for each in inner for name in _names_read(each)]
