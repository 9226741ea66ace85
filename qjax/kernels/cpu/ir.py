"""A small typed layer over `llvmlite.ir`: values with operators, and pointers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Union

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from qjax.kernels.cpu.code import Code

INDEX = np.dtype(np.int64)
ADDRESS = np.dtype(object)  # The dtype of a pointer that is itself loaded, stored or passed.
BOOL = np.dtype(bool)

Index = Union["Value", int]


def llvm_type(dtype: np.dtype, lanes: int = 0) -> ir.Type:
    """The type of a scalar, or of a vector if `lanes` is not zero."""
    special = {"O": ir.PointerType(), "f": ir.FloatType(), "b": ir.IntType(1)}
    element = special.get(dtype.kind) or ir.IntType(8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def _arithmetic(signed: str, unsigned: str, real: str = "", swapped: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        name = {"i": signed, "f": real}.get(self.dtype.kind, unsigned)
        a, b = (self.like(other), self) if swapped else (self, self.like(other))
        return self.wrap(getattr(self.code.builder, name)(a.ir, b.ir))

    return method


def _comparison(operator: str) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        real = "fcmp_unordered" if operator == "!=" else "fcmp_ordered"
        name = {"i": "icmp_signed", "f": real}.get(self.dtype.kind, "icmp_unsigned")
        compare = getattr(self.code.builder, name)
        return self.wrap(compare(operator, self.ir, self.like(other).ir), BOOL)

    return method


class Value:
    """A scalar or vector with a NumPy dtype. Integers wrap; `//` and `%` are unsigned.

    Attributes:
        source: Where it was loaded from, if it was.
    """

    source: "Pointer | None" = None

    def __init__(self, code: "Code", value: ir.Value, dtype: DTypeLike) -> None:
        self.code, self.ir, self.dtype = code, value, np.dtype(dtype)
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 0

    __add__ = __radd__ = _arithmetic("add", "add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "mul", "fmul")
    __sub__ = _arithmetic("sub", "sub", "fsub")
    __rsub__ = _arithmetic("sub", "sub", "fsub", swapped=True)
    __floordiv__ = __truediv__ = _arithmetic("udiv", "udiv", "fdiv")
    __mod__ = _arithmetic("urem", "urem")
    __lshift__, __rshift__ = _arithmetic("shl", "shl"), _arithmetic("ashr", "lshr")
    __and__, __or__, __xor__ = (_arithmetic(name, name) for name in ("and_", "or_", "xor"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Value":
        return self.wrap(self.code.builder.fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def wrap(self, value: ir.Value, dtype: DTypeLike | None = None) -> "Value":
        return Value(self.code, value, self.dtype if dtype is None else dtype)

    def like(self, other: Any) -> "Value":
        """`other`, or a constant of this type if it is a number."""
        is_value = isinstance(other, Value)
        return other if is_value else self.code.constant(other, self.dtype, self.lanes)

    def select(self, yes: Any, no: Any) -> Any:
        """`yes` where this is true, else `no`. One of them may be a number."""
        model = no if isinstance(no, Value) else yes
        if not isinstance(model, Value):
            model = self.code.constant(0)
        return model.wrap(self.code.builder.select(self.ir, model.like(yes).ir, model.like(no).ir))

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
        if old.kind == "f":
            name = "bitcast" if new.kind == "f" else "fptosi" if new.kind == "i" else "fptoui"
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif new.itemsize < old.itemsize:
            name = "trunc"
        else:
            name = "sext" if old.kind == "i" else "zext"
        return self.wrap(getattr(self.code.builder, name)(self.ir, llvm_type(new, self.lanes)), new)

    def view(self, dtype: DTypeLike) -> "Value":
        """The same bits as lanes of another type."""
        new = np.dtype(dtype)
        bits = self.lanes * (1 if self.dtype == BOOL else 8 * self.dtype.itemsize)
        target = llvm_type(new, bits // (8 * new.itemsize))
        return self.wrap(self.code.builder.bitcast(self.ir, target), new)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`."""
        if list(lanes) == list(range(self.lanes)):
            return self
        mask = ir.Constant(llvm_type(np.dtype(np.int32), len(lanes)), list(map(int, lanes)))
        return self.wrap(self.code.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def resize(self, lanes: int) -> "Value":
        """The first `lanes` lanes, repeated if there are too few; a scalar is one lane."""
        vector = self
        if not self.lanes:
            blank = ir.Constant(llvm_type(self.dtype, 1), None)
            vector = self.wrap(self.code.builder.insert_element(blank, self.ir, self.code.lane(0)))
        return vector.shuffle([lane % vector.lanes for lane in range(lanes)])

    def split(self, lanes: int) -> list["Value"]:
        return [self.shuffle(range(n, n + lanes)) for n in range(0, self.lanes, lanes)]

    def __getitem__(self, lane: int) -> "Value":
        return self.wrap(self.code.builder.extract_element(self.ir, self.code.lane(lane)))

    def pinned(self, register: str) -> Any:
        """The same value, computed here: LLVM's reordering would spill a full register file."""
        kind = self.ir.type
        fence = ir.InlineAsm(ir.FunctionType(kind, [kind]), "", f"={register},0", side_effect=True)
        return self.wrap(self.code.builder.call(fence, [self.ir]))

    def intrinsic(self, name: str, *others: "Value") -> "Value":
        """Calls one of LLVM's generic intrinsics, which return their first argument's type."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        suffix = f"v{self.lanes}{element}" if self.lanes else element
        return self.code.call(f"llvm.{name}.{suffix}", self.dtype, self.lanes, self, *others)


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

    def __init__(self, code: "Code", value: ir.Value, element: DTypeLike) -> None:
        super().__init__(code, value, ADDRESS)
        self.element = np.dtype(element)
        self._stored = stored(element)

    def wrap(self, value: ir.Value, dtype: DTypeLike | None = None) -> Any:
        return (
            Pointer(self.code, value, self.element) if dtype is None else super().wrap(value, dtype)
        )

    def __add__(self, offset: Index) -> "Pointer":
        index = offset.astype(INDEX) if isinstance(offset, Value) else self.code.constant(offset)
        return self.wrap(
            self.code.builder.gep(self.ir, [index.ir], source_etype=llvm_type(self._stored))
        )

    @classmethod
    def at(cls, number: Value, element: DTypeLike) -> "Pointer":
        return cls(number.code, number.code.builder.inttoptr(number.ir, ir.PointerType()), element)

    @property
    def number(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.ir, llvm_type(INDEX)), INDEX)

    def to(self, element: DTypeLike) -> "Pointer":
        return Pointer(self.code, self.ir, element)

    def load(self, lanes: int = 0) -> Any:
        loaded = self.code.builder.load(self.ir, align=1, typ=llvm_type(self._stored, lanes))
        if self.element == ADDRESS:
            return Pointer(self.code, loaded, np.uint8)
        value = Value(self.code, loaded, self._stored)
        value.source = self
        return value.astype(BOOL) if self.element == BOOL else value

    def __getitem__(self, offset: Index) -> Any:
        return (self + offset).load()

    def store(self, value: Any) -> None:
        if not isinstance(value, Value):
            value = self.code.constant(value, self.element)
        stored = value.astype(np.uint8) if value.dtype == BOOL else value
        self.code.builder.store(stored.ir, self.ir, align=1)

    def prefetch(self, count: int) -> None:
        """Starts loading the whole cache lines among `count` elements. Any address will do."""
        hints = [self.code.constant(n, np.int32) for n in (0, 2, 1)]
        for line in range(0, count * self.element.itemsize - 63, 64):
            self.code.call("llvm.prefetch.p0", None, 0, self.to(np.uint8) + line, *hints)

    def fetch_add(self, amount: Index) -> Value:
        """Adds atomically, ordering other accesses both ways, and returns the old value."""
        addend = self.code.constant(0, self.element).like(amount)
        return addend.wrap(self.code.builder.atomic_rmw("add", self.ir, addend.ir, "acq_rel"))

    def replace(self, old: Index, new: Index) -> Value:
        """Atomically stores `new` if `old` is there, and returns whether it was."""
        builder, zero = self.code.builder, self.code.constant(0, self.element)
        outcome = builder.cmpxchg(
            self.ir, zero.like(old).ir, zero.like(new).ir, "acq_rel", "acquire"
        )
        return Value(self.code, builder.extract_value(outcome, 1), BOOL)

    def acquire(self) -> Value:
        size, typ = self.element.itemsize, llvm_type(self.element)
        return Value(
            self.code,
            self.code.builder.load_atomic(self.ir, "acquire", size, typ=typ),
            self.element,
        )
