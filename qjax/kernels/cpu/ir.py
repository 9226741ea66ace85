"""A typed layer for writing LLVM IR: values with operators, pointers, and control flow."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Union

import numpy as np
from numpy.typing import DTypeLike

from qjax.kernels.cpu.assembly import Function, Module

INDEX = np.dtype(np.int64)
ADDRESS = np.dtype(object)  # The dtype of a pointer that is itself loaded, stored or passed.
BOOL = np.dtype(bool)

Index = Union["Value", int]


@functools.cache
def llvm_type(dtype: np.dtype, lanes: int = 0) -> str:
    """The type of a scalar, or of a vector if `lanes` is not zero."""
    element = {"O": "ptr", "f": "float", "b": "i1"}.get(dtype.kind, f"i{8 * dtype.itemsize}")
    return f"<{lanes} x {element}>" if lanes else element


def _binary(
    signed: str, unsigned: str, real: str = "", result: np.dtype | None = None
) -> Callable[["Value", Any], "Value"]:
    names = {"i": signed, "f": real}

    def method(self: "Value", other: Any) -> "Value":
        name = names.get(self.dtype.kind, unsigned)
        return self._derive(f"{name} {self}, {self.like(other).name}", result)

    return method


def _comparison(name: str) -> Callable[["Value", Any], "Value"]:
    return _binary(f"icmp s{name}", f"icmp u{name}", f"fcmp o{name}", BOOL)


class Value:
    """A scalar or vector with a NumPy dtype. Integers wrap; `//` and `%` are unsigned."""

    def __init__(self, code: "Code", name: str, dtype: DTypeLike, lanes: int = 0) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, np.dtype(dtype), lanes
        self.type = llvm_type(self.dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _binary("add", "add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "mul", "fmul")
    __sub__ = _binary("sub", "sub", "fsub")
    __floordiv__ = __truediv__ = _binary("udiv", "udiv", "fdiv")
    __mod__ = _binary("urem", "urem")
    __lshift__, __rshift__ = _binary("shl", "shl"), _binary("ashr", "lshr")
    __and__, __or__, __xor__ = (_binary(name, name) for name in ("and", "or", "xor"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    equals = _binary("icmp eq", "icmp eq", "fcmp oeq", BOOL)
    differs = _binary("icmp ne", "icmp ne", "fcmp une", BOOL)

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __neg__(self) -> "Value":
        return self._derive(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def _derive(self, instruction: str, dtype: np.dtype | None = None) -> Any:
        return self.code.emit(instruction, self.dtype if dtype is None else dtype, self.lanes)

    def like(self, other: Any) -> "Value":
        """`other`, or a constant of this type if it is a number."""
        is_value = isinstance(other, Value)
        return other if is_value else self.code.constant(other, self.dtype, self.lanes)

    def select(self, yes: Any, no: Any) -> Any:
        """`yes` where this is true, else `no`. One of them may be a number."""
        model = no if isinstance(no, Value) else yes
        if not isinstance(model, Value):
            model = self.code.constant(0)
        return model._derive(f"select {self}, {model.like(yes)}, {model.like(no)}")

    def minimum(self, other: Any) -> "Value":
        """The smaller of the two; for floats, `self` if either is NaN."""
        return (self > other).select(other, self)

    def maximum(self, other: Any) -> "Value":
        return (self < other).select(other, self)

    def astype(self, dtype: DTypeLike) -> "Value":
        """Converts as C does; a float must fit the integer type."""
        old, new = self.dtype, np.dtype(dtype)
        if new == BOOL:
            return self.differs(0)
        if llvm_type(old) == llvm_type(new):
            return Value(self.code, self.name, new, self.lanes)
        if old.kind == "f":
            name = "fptosi" if new.kind == "i" else "fptoui"
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif new.itemsize < old.itemsize:
            name = "trunc"
        else:
            name = "sext" if old.kind == "i" else "zext"
        return self._derive(f"{name} {self} to {llvm_type(new, self.lanes)}", new)

    def view(self, dtype: DTypeLike) -> "Value":
        """The same bits as lanes of another type."""
        new = np.dtype(dtype)
        bits = self.lanes * (1 if self.dtype == BOOL else 8 * self.dtype.itemsize)
        lanes = bits // (8 * new.itemsize)
        if (type := llvm_type(new, lanes)) == self.type:
            return Value(self.code, self.name, new, lanes)
        return self.code.emit(f"bitcast {self} to {type}", new, lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`."""
        if (order := tuple(lanes)) == tuple(range(self.lanes)):
            return self
        instruction = f"shufflevector {self}, {other or self}, {_mask(order)}"
        return self.code.emit(instruction, self.dtype, len(order))

    def resize(self, lanes: int) -> "Value":
        """The first `lanes` lanes, repeated if there are too few; a scalar is one lane."""
        if self.lanes == lanes:
            return self
        if not self.lanes:
            blank = f"{llvm_type(self.dtype, 1)} poison"
            vector = self.code.emit(f"insertelement {blank}, {self}, i32 0", self.dtype, 1)
            return vector.shuffle((0,) * lanes)
        return self.shuffle([lane % self.lanes for lane in range(lanes)])

    def split(self, lanes: int) -> list["Value"]:
        return [self.shuffle(range(n, n + lanes)) for n in range(0, self.lanes, lanes)]

    def __getitem__(self, lane: int) -> "Value":
        return self.code.emit(f"extractelement {self}, i32 {lane}", self.dtype)

    def pinned(self, register: str) -> Any:
        """An empty inline `asm`, as a barrier: LLVM's reordering would cause register spills."""
        return self._derive(f'call {self.type} asm sideeffect "", "={register},0"({self})')

    def intrinsic(self, name: str, *others: "Value") -> "Value":
        """Calls one of LLVM's generic intrinsics, which return their first argument's type."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        suffix = f"v{self.lanes}{element}" if self.lanes else element
        return self.code.call(f"llvm.{name}.{suffix}", self.dtype, self.lanes, self, *others)


@functools.lru_cache(1024)
def _mask(order: tuple[int, ...]) -> str:
    lanes = f"<{', '.join(f'i32 {n}' for n in order)}>" if any(order) else "zeroinitializer"
    return f"<{len(order)} x i32> {lanes}"


def join(parts: Sequence[Value]) -> Value:
    """One vector from a power of two of equal ones."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def stored(dtype: DTypeLike) -> np.dtype:
    """The type that holds `dtype` in memory."""
    return np.dtype(np.uint8 if dtype == BOOL else dtype)


class Pointer(Value):
    """An address of `element`s, which need no alignment. Adding to it counts in elements."""

    def __init__(self, code: "Code", name: str, element: DTypeLike) -> None:
        super().__init__(code, name, ADDRESS)
        self.element = np.dtype(element)
        self._stored = stored(self.element)

    def _derive(self, instruction: str, dtype: np.dtype | None = None) -> Any:
        value = super()._derive(instruction, dtype)
        return value.to(self.element) if dtype is None else value

    def __add__(self, offset: Index) -> "Pointer":  # type: ignore[override]
        if isinstance(offset, Value):
            index = offset.astype(INDEX).name
        elif (index := str(offset)) == "0":
            return self
        return self._derive(f"getelementptr {llvm_type(self._stored)}, {self}, i64 {index}")

    @classmethod
    def at(cls, number: Value, element: DTypeLike) -> "Pointer":
        return number.code.emit(f"inttoptr {number} to ptr", ADDRESS).to(element)

    @property
    def number(self) -> Value:
        return self._derive(f"ptrtoint {self} to i64", INDEX)

    def to(self, element: DTypeLike) -> "Pointer":
        return Pointer(self.code, self.name, element)

    def load(self, lanes: int = 0) -> Any:
        type = llvm_type(self._stored, lanes)
        value = self.code.emit(f"load {type}, {self}, align 1", self._stored, lanes)
        return value.astype(BOOL) if self.element == BOOL else value

    def __getitem__(self, offset: Index) -> Any:
        return (self + offset).load()

    def store(self, value: Any) -> None:
        if not isinstance(value, Value):
            value = self.code.constant(value, self.element)
        value = value.astype(np.uint8) if value.dtype == BOOL else value
        self.code.do(f"store {value}, {self}, align 1")

    def prefetch(self, count: int) -> None:
        """Starts loading the whole cache lines among `count` elements. Any address will do."""
        hints = [self.code.constant(n, np.int32) for n in (0, 2, 1)]
        for line in range(0, count * self.element.itemsize - 63, 64):
            self.code.call("llvm.prefetch.p0", None, 0, self.to(np.uint8) + line, *hints)

    def fetch_add(self, amount: Index) -> Value:
        """Adds atomically, with acquire-release ordering, and returns the old value."""
        addend = self.code.constant(0, self.element).like(amount)
        return self._derive(f"atomicrmw add {self}, {addend} acq_rel", self.element)

    def compare_exchange(self, old: Index, new: Index) -> Value:
        """Compare-and-swap: stores `new` if the value is `old`, and returns whether it did."""
        zero = self.code.constant(0, self.element)
        outcome = zero._derive(
            f"cmpxchg {self}, {zero.like(old)}, {zero.like(new)} acq_rel acquire"
        )
        return self._derive(f"extractvalue {{{zero.type}, i1}} {outcome.name}, 1", BOOL)

    def load_acquire(self) -> Value:
        type, size = llvm_type(self.element), self.element.itemsize
        return self._derive(f"load atomic {type}, {self} acquire, align {size}", self.element)


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._lanes = initial.lanes
        self._slot = initial.code.stack(initial.dtype, max(initial.lanes, 1))
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.store(new)


class Code:
    """An IR builder for one function. A module exports its function named `"main"`."""

    def __init__(
        self, module: Module, name: str, parameters: Sequence[np.dtype], result: Any = None
    ) -> None:
        self.module, self._name, self._result = module, name, _result_type(result, 0)
        self._outer = self._function = Function(module)
        self.parameters = [
            self._typed(self._outer.value(llvm_type(dtype)), dtype) for dtype in parameters
        ]
        self.address = Pointer(self, f"@{name}", np.uint8)

    def _typed(self, name: str, dtype: np.dtype, lanes: int = 0) -> Any:
        return (
            Pointer(self, name, np.uint8) if dtype is ADDRESS else Value(self, name, dtype, lanes)
        )

    def emit(self, instruction: str, dtype: np.dtype, lanes: int = 0) -> Any:
        name = self._function.value(llvm_type(dtype, lanes))
        self._function.lines.append(f"{name} = {instruction}")
        return self._typed(name, dtype, lanes)

    def do(self, *lines: str) -> None:
        self._function.lines += lines

    def constant(self, number: Any, dtype: DTypeLike = INDEX, lanes: int = 0) -> Any:
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            text = f"0x{np.float64(np.float32(number)).view(np.uint64):016X}"
        else:
            words = {"O": "null", "b": "true" if number else "false"}
            text = words.get(dtype.kind) or str(int(number))
        return self._typed(
            f"splat ({llvm_type(dtype)} {text})" if lanes else str(text), dtype, lanes
        )

    def argument(self, number: Index) -> Value:
        """A number passed to a subroutine at run time, so that other shapes can share its code."""
        if isinstance(number, Value):
            return number
        name = self._outer.value("i64")
        self._outer.entry.append(f"{name} = add i64 0, {number}")
        return Value(self, name, INDEX)

    def table(self, values: Any, dtype: DTypeLike = np.int32, writable: bool = False) -> Pointer:
        """A global array in the module."""
        data = np.asarray(values).astype(dtype).tobytes()
        return Pointer(self, self.module.table(data, writable), dtype)

    def stack(self, dtype: DTypeLike, size: int) -> Pointer:
        name, element = self._function.value("ptr"), llvm_type(stored(dtype))
        self._function.entry.append(f"{name} = alloca [{size} x {element}], align 64")
        return Pointer(self, name, dtype)

    def link(self, module: Module) -> Pointer:
        """The address of another module's function."""
        return Pointer(self, self.module.link(module), np.uint8)

    def call(self, function: str | Pointer, result: Any, lanes: int, *arguments: Value) -> Any:
        """Calls a function by name or address. `result` is a dtype, or `None` for no result."""
        returned, types = _result_type(result, lanes), [each.type for each in arguments]
        if isinstance(function, str):
            callee = self._function.module.declare(function, returned, types)
        else:
            callee = function.name
        instruction = f"call {returned} {callee}({', '.join(map(str, arguments))})"
        if result is None:
            return self.do(instruction)
        return self.emit(instruction, np.dtype(result), lanes)

    def leave(self, result: Value | None = None) -> None:
        """Returns from the function."""
        self.do(f"ret {result or 'void'}", f"{self._function.label()}:")

    def finish(self, result: Value | None = None) -> None:
        self.do(f"ret {result or 'void'}")
        self._outer.define(self._name, self._result, list(map(str, self.parameters)))

    @contextlib.contextmanager
    def subroutine(self) -> Iterator[None]:
        """Outlines the enclosed code as a function, compiled once for all kernels that share it.

        Values from outside and tables become its arguments. Values from inside must not escape.
        """
        assert self._function is self._outer, "subroutines do not nest"
        self._function = Function(Module(self.module.target), prefix="s")
        yield
        self._function.outline(self._outer)
        self._function = self._outer

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._function.label(), self._function.label()
        self.do(f"br {condition}, label %{body}, label %{after}", f"{body}:")
        yield
        self.do(f"br label %{after}", f"{after}:")

    def repeat(self, condition: Callable[..., Value]) -> Iterator[None]:
        """`for _ in code.repeat(lambda: test)` emits a while loop."""
        head = self._function.label()
        self.do(f"br label %{head}", f"{head}:")
        with self.when(condition()):
            yield
            self.do(f"br label %{head}", f"{self._function.label()}:")

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """`for i in code.range(...)` emits a loop; Python runs its body once."""
        first, bounds = self.constant(0).like(start), (start, stop, step)
        if not any(isinstance(n, Value) for n in bounds) and start < stop <= start + step:
            yield first
            return
        counter = Variable(first)
        for _ in self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def times(self, count: Index, step: Index = 1) -> Iterator[Value]:
        """`range(0, count, step)` as a do-while loop, so `count` must be positive."""
        if not (isinstance(count, Value) or isinstance(step, Value)) and count <= step:
            yield self.constant(0)
            return
        counter, body, after = Variable(self.constant(0)), *(self._function.label() for _ in "ab")
        self.do(f"br label %{body}", f"{body}:")
        yield (index := counter.value)
        counter.value = index + step
        self.do(f"br {counter.value < count}, label %{body}, label %{after}", f"{after}:")

    def cover(self, size: Index, width: Index) -> Iterator[Value]:
        """Loops over pieces of `width <= size`. The last may overlap, so that it ends at `size`."""
        is_even = isinstance(size, int) and isinstance(width, int) and size % width == 0
        last = size - width
        for start in self.times(size, width):
            yield start if is_even else start.minimum(last)


def _result_type(dtype: Any, lanes: int) -> str:
    return "void" if dtype is None else llvm_type(np.dtype(dtype), lanes)
