"""Writing one LLVM function: constants, memory, calls and loops."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from qjax.kernels.cpu.ir import ADDRESS, BOOL, INDEX, Index, Pointer, Value, llvm_type, stored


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
    """The body of one function."""

    def __init__(
        self, module: ir.Module, name: str, parameters: Sequence[np.dtype], result: Any = None
    ) -> None:
        function = ir.Function(module, _signature(result, 0, map(llvm_type, parameters)), name)
        function.attributes.add("nounwind")
        self.module, self.builder = module, ir.IRBuilder(function.append_basic_block())
        self._entry = ir.IRBuilder(self.builder.block)
        self.builder.position_at_end(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.parameters = [
            self._typed(*each) for each in zip(function.args, parameters, strict=True)
        ]
        self.address = Pointer(self, function, np.uint8)

    def _typed(self, value: ir.Value, dtype: Any) -> Any:
        return Pointer(self, value, np.uint8) if dtype == ADDRESS else Value(self, value, dtype)

    def constant(self, number: Any, dtype: DTypeLike = INDEX, lanes: int = 0) -> Any:
        dtype = np.dtype(dtype)
        if dtype == ADDRESS:
            return self._typed(ir.Constant(llvm_type(dtype), None), dtype)
        number = float(number) if dtype.kind == "f" else int(number)
        scalar = ir.Constant(llvm_type(dtype), bool(number) if dtype == BOOL else number)
        if not lanes:
            return Value(self, scalar, dtype)
        vector = ir.FormattedConstant(scalar.type, f"splat ({scalar})")
        vector.type = llvm_type(dtype, lanes)
        return Value(self, vector, dtype)

    def lane(self, number: int) -> ir.Value:
        return self.constant(number, np.int32).ir

    def table(self, values: Any, dtype: DTypeLike = np.int32, writable: bool = False) -> Pointer:
        """Data that lives as long as the code."""
        data = bytearray(np.asarray(values).astype(dtype).tobytes())
        kind = ir.ArrayType(ir.IntType(8), len(data))
        table = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        table.initializer, table.global_constant = ir.Constant(kind, data), not writable
        table.linkage, table.align, table.type = "private", 64, ir.PointerType()
        return Pointer(self, table, dtype)

    def stack(self, dtype: DTypeLike, size: int) -> Pointer:
        slot = self._entry.alloca(ir.ArrayType(llvm_type(stored(dtype)), size))
        slot.type, slot.align = ir.PointerType(), 64
        return Pointer(self, slot, dtype)

    def declare(self, name: str, result: Any, parameters: Sequence[np.dtype]) -> ir.Function:
        """A function that is defined elsewhere."""
        return self._declared(name, _signature(result, 0, map(llvm_type, parameters)))

    def _declared(self, name: str, signature: ir.FunctionType) -> ir.Function:
        return self.module.globals.get(name) or ir.Function(self.module, signature, name)

    def call(self, function: "str | Pointer", result: Any, lanes: int, *arguments: Value) -> Any:
        """Calls a function by name or address. `result` is a dtype, or `None` for no result."""
        signature = _signature(result, lanes, (each.ir.type for each in arguments))
        if isinstance(function, str):
            callee = self._declared(function, signature)
        else:
            callee = ir.FormattedConstant(signature.as_pointer(), function.ir.get_reference())
            callee.function_type = signature
        returned = self.builder.call(callee, [each.ir for each in arguments])
        return None if result is None else self._typed(returned, result)

    def finish(self, result: Value | None = None) -> None:
        self.builder.ret(result.ir) if result else self.builder.ret_void()

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def repeat(self, condition: Any) -> Iterator[None]:
        """`for _ in code.repeat(lambda: test)` emits a while loop."""
        head, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
        """`for i in code.range(...)` emits a loop; Python runs its body once."""
        first = self.constant(0).like(start)
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield first
            return
        counter = Variable(first)
        for _ in self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def cover(self, size: Index, width: int) -> Iterator[Value]:
        """The starts of pieces of `width <= size`. The last one steps back to end at `size`."""
        for start in self.range(0, size, width):
            is_even = isinstance(size, int) and size % width == 0
            yield start if is_even else start.minimum(size - width)


def _signature(result: Any, lanes: int, parameters: Any) -> ir.FunctionType:
    returned = ir.VoidType() if result is None else llvm_type(np.dtype(result), lanes)
    return ir.FunctionType(returned, list(parameters))
