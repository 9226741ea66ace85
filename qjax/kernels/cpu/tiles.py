"""The GEMM microkernel: a tile of accumulators held in registers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from qjax.kernels.cpu.ir import Index, Pointer, Value, Variable
from qjax.kernels.cpu.isa import Dot, InstructionSet

_UNROLLED = 48  # Multiply steps in a loop's body: enough to hide the loop's overhead.
_STORES = 12  # The next tile cannot start while more stores than this wait for their sums.
_PANEL_BYTES = 24_000  # Larger panels stream from the L2 cache.

Inputs = Callable[[int, int], Value]  # A row's input for a step of the burst.
Weights = Callable[[int], list[Value]]  # The weights for a step.


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A tile's reduction (K) loop. Each iteration is a burst of `steps` unrolled steps.

    Attributes:
        starts: Where each burst's inputs are, relative to a row's address.
        input_stride: How far the inputs move in a step.
        weight_stride: How far the weights move in a step.
        masks: For each burst, the bits of its last step's input that count, if not all do.
    """

    starts: Pointer
    bursts: Index
    steps: int
    input_stride: int
    weight_stride: int
    masks: Pointer | None = None


@dataclasses.dataclass(frozen=True)
class Tile:
    """`rows` by `width` accumulators. A step broadcasts each row's input against the weights.

    Attributes:
        safe_steps: After this many steps, narrow accumulators must be widened.
        most_rows: The limit on rows, each of whose addresses takes a general register.
        layers: How many pixels are packed into each row's input. Each has sums of its own.
        totals: The accumulators for one vector of a row.
        registers: The registers that those take.
        together: A burst is best a multiple of this many steps.
        widening: The cycles that widening them takes.
    """

    isa: InstructionSet
    dot: Dot
    rows: int
    width: int
    safe_steps: int | None = None
    most_rows: ClassVar[int] = 8
    layers: ClassVar[int] = 1
    totals: ClassVar[int] = 1
    registers: ClassVar[int] = 1
    together: ClassVar[int] = 1
    widening: ClassVar[float] = 1.5

    @classmethod
    def choices(
        cls, isa: InstructionSet, dot: Dot, rows: int, columns: int, safe_steps: int | None = None
    ) -> Iterator["Tile"]:
        """The tiles that fit in the registers, for a product of at least this size."""
        lanes = cls(isa, dot, 1, 1).lanes
        for vectors in range(1, min(8, math.ceil(columns / lanes)) + 1):
            spare = isa.registers - 2 - vectors
            fitting = spare // vectors // cls.registers
            most = min(cls.most_rows, math.ceil(rows / cls.layers), fitting)
            # A single row's weights are used straight from memory.
            most = max(most, vectors * cls.registers <= isa.registers - 2)
            for height in range(max(1, most // 2), most + 1):
                yield cls(isa, dot, height, min(vectors * lanes, columns), safe_steps)

    @property
    def lanes(self) -> int:
        """The columns that one vector holds."""
        return self.isa.lanes

    @property
    def vectors(self) -> int:
        return math.ceil(self.width / self.lanes)

    @property
    def input_stride(self) -> int:
        """The staged elements that one step reads for each row."""
        return self.dot.depth

    def cycles(self, rows: int, columns: int, steps: int) -> float:
        """An estimate for a whole product."""
        size = self.rows * self.vectors
        latency = 5.4 if self.dot.accumulates else 1
        step = max(size * self.dot.cycles, 0.6 * (self.rows + self.vectors), latency)
        if steps * self.vectors * self.isa.vector_bytes > _PANEL_BYTES:
            step = max(step, 2.05 * self.vectors)
        flushes = math.ceil(steps / (self.safe_steps or steps))
        tiles = math.ceil(rows / self.layers / self.rows) * math.ceil(columns / self.width)
        ending = flushes * self.widening * size if self.safe_steps else 2 * max(0, size - _STORES)
        return tiles * (steps * (step + 0.01 * (self.rows + self.vectors)) + ending + 3)

    def burst(self, steps: int) -> int:
        """How many of a run's `steps` to unroll."""
        size = self.rows * self.vectors
        wanted = max(_UNROLLED // size, 3, 4 * (self.together - 1))
        wanted = steps if steps * size <= 3 * _UNROLLED else wanted  # A short run needs no loop.
        limit = min(wanted, 16, self.safe_steps or steps)
        bursts = (n for n in range(limit, 0, -1) if steps % n == 0)
        return min(bursts, key=lambda n: math.ceil(n / self.together) / n)

    def sweep(
        self,
        x: Pointer,
        starts: Pointer,
        count: Index,
        weights: Pointer,
        reduction: Reduction,
        initial: Pointer | Callable[[Value], Pointer] | None,
        sums: Pointer,
        stride: int,
        spacing: int = 0,
        prefetch: Callable[[Value], None] | None = None,
    ) -> None:
        """`multiply` for `count` rows at `x + starts[row]`, rounded up to whole tiles."""
        code = x.code
        rows, step, layer_step = map(code.argument, (count, stride, spacing))
        with code.subroutine():
            for first in code.times(rows, self.rows):
                own = [first + n for n in range(self.rows)]
                if prefetch:
                    for row in own:
                        prefetch(row)
                self.multiply(
                    [x + starts[row] for row in own],
                    weights,
                    reduction,
                    [initial(row) if callable(initial) else initial for row in own]
                    if initial
                    else None,
                    sums + first * step,
                    step,
                    layer_step if self.layers > 1 else None,
                )

    def multiply(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        reduction: Reduction,
        initial: Sequence[Pointer] | None,
        sums: Pointer,
        stride: Index,
        spacing: Index | None = None,
    ) -> None:
        """Writes `initial + rows @ weights` to rows of `sums` that are `stride` apart.

        `initial` has an address for each row, or is `None` for zeros. `spacing` is how far apart
        the layers are in `sums` or, with one layer, the vectors of a row.
        """
        code, whole = sums.code, min(self.lanes, self.isa.lanes)
        columns = [(n, min(whole, self.width - n)) for n in range(0, self.width, whole)]
        size = self.isa.vector_bytes // np.dtype(self.dot.total).itemsize
        zero = code.constant(0, self.dot.total, size)

        if self.safe_steps is None:
            places = [(row, *column) for row in range(self.rows) for column in columns]
            starts = [
                (initial[row] + column).load(lanes).resize(whole) if initial else zero
                for row, column, lanes in places
            ]
            totals = self._reduce(rows, weights, reduction, starts, 0, reduction.bursts)
            targets = [sums + row * stride for row in range(self.rows)]
            for (row, column, lanes), total in zip(places, totals, strict=True):
                offset = column if spacing is None else column // whole * spacing
                (targets[row] + offset).store(total.resize(lanes))
            return

        assert initial is not None
        assert isinstance(reduction.bursts, int)
        rounds = math.ceil(reduction.bursts / (self.safe_steps // reduction.steps))
        bursts = math.ceil(reduction.bursts / rounds)
        for first in code.times(reduction.bursts, bursts):
            count = (reduction.bursts - first).minimum(bursts) if rounds > 1 else bursts
            zeros = [zero] * (self.rows * self.vectors * self.totals)
            narrow = iter(self._reduce(rows, weights, reduction, zeros, first, count))
            for row, vector in np.ndindex(self.rows, self.vectors):
                layers = self._widen([next(narrow) for _ in range(self.totals)])
                for layer, parts in enumerate(layers):
                    target = sums + row * stride + layer * (spacing or 0)
                    earlier = first.equals(0).select(initial[row], target)
                    own = columns[vector * len(parts) :]
                    for part, (column, lanes) in zip(parts, own, strict=False):
                        (target + column).store((earlier + column).load(lanes) + part.resize(lanes))

    def _reduce(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        reduction: Reduction,
        starts: Sequence[Value],
        first: Index,
        count: Index,
    ) -> list[Value]:
        code, dot, totals = weights.code, self.dot, [Variable(start) for start in starts]
        per_vector = self.isa.vector_bytes // np.dtype(dot.weights).itemsize
        # Integer weights are packed in whole vectors; float ones may be read where they are.
        size = self.width if dot.depth == 1 else self.vectors * per_vector

        def load_weights(packed: Pointer, step: int) -> list[Value]:
            return [
                (packed + (step * reduction.weight_stride + column))
                .load(min(per_vector, size - column))
                .resize(per_vector)
                .astype(dot.weights)
                for column in range(0, size, per_vector)
            ]

        def load_input(inputs: list[Pointer], mask: Value | None, row: int, step: int) -> Value:
            x = self._broadcast(inputs[row] + step * reduction.input_stride)
            return x & mask.view(x.dtype) if mask and step == reduction.steps - 1 else x

        for index in code.times(count if count == 1 else code.argument(count)):
            burst = index + first
            start = reduction.starts[burst].astype(np.int64)
            mask = reduction.masks and reduction.masks[burst].resize(self.lanes)
            packed = weights + burst * (reduction.steps * reduction.weight_stride)
            values = self._burst(
                [total.value for total in totals],
                functools.partial(load_input, [row + start for row in rows], mask),
                functools.partial(load_weights, packed),
                reduction.steps,
            )
            for total, value in zip(totals, values, strict=True):
                total.value = value
        return [total.value for total in totals]

    def _burst(self, totals: list[Value], x: Inputs, weights: Weights, steps: int) -> list[Value]:
        for step in range(steps):
            totals = self._step(totals, x, weights, step)
        return totals

    def _step(self, totals: list[Value], x: Inputs, weights: Weights, step: int) -> list[Value]:
        """Two products and then their two additions keep the most execution ports busy."""
        vectors, register, results = weights(step), self.isa.register, list[Value]()
        for row in range(self.rows):
            inputs = x(row, step)
            for n in range(0, len(vectors), 2):
                pairs = list(zip(totals[len(results) :], vectors[n : n + 2], strict=False))
                new = [self.dot.multiply(t, inputs, w).pinned(register) for t, w in pairs]
                if not self.dot.accumulates:
                    new = [(t + p).pinned(register) for (t, _), p in zip(pairs, new, strict=True)]
                results += new
        return results

    def _broadcast(self, x: Pointer) -> Value:
        word = x if self.dot.depth == 1 else x.to(np.int32)
        return self.isa.repeat(word.load(), self.lanes).view(self.dot.x)

    def _widen(self, totals: Sequence[Value]) -> list[list[Value]]:
        """One vector's narrow accumulators, as each layer's int32 vectors."""
        return [[self.isa.add_pairs(totals[0], 1, 1)]]


def first_columns(groups: int, columns: int, width: int) -> np.ndarray:
    """Each tile's first column. In each group, the last tile overlaps the one before to be full."""
    starts = np.minimum(np.arange(0, columns, width), columns - width)
    return (np.arange(groups)[:, None] * columns + starts).ravel()
