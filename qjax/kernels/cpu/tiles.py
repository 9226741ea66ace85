"""The innermost loop of every dense product: a tile of sums held in registers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from qjax.kernels.cpu.code import Variable
from qjax.kernels.cpu.ir import Index, Pointer, Value
from qjax.kernels.cpu.isa import Dot, InstructionSet

_MOST_ROWS = 8  # Each row's address takes a general register.
_PANEL_BYTES = 20_000  # Larger panels stream from the second-level cache.


@dataclasses.dataclass(frozen=True)
class Reduction:
    """What a tile sums over: bursts of `steps` unrolled steps.

    Attributes:
        starts: Where each burst's inputs are, relative to a row's address.
        input_stride: How far the inputs move in a step.
        weight_stride: How far the weights move in a step.
    """

    starts: Pointer
    bursts: Index
    steps: int
    input_stride: int
    weight_stride: int


@dataclasses.dataclass(frozen=True)
class Tile:
    """`rows` by `width` sums. Each step repeats one input a row across vectors of weights.

    Attributes:
        safe_steps: After this many steps, narrow running sums must be widened.
        layers: How many pixels share each row's inputs. Each has sums of its own.
        totals: The running sums for one vector of a row.
        registers: The registers that those take.
        together: A burst is best a multiple of this many steps.
        widening: The cycles that widening them takes.
    """

    isa: InstructionSet
    dot: Dot
    rows: int
    width: int
    safe_steps: int | None = None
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
            fitting = ((isa.registers - 2) // vectors - 1) // cls.registers
            most = min(_MOST_ROWS, math.ceil(rows / cls.layers), fitting)
            # A single row's weights are used straight from memory.
            most = max(most, vectors * cls.registers <= isa.registers - 2)
            for height in range(max(1, most - 2), most + 1):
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
        latency = 4 if self.dot.accumulates else 1
        step = max(size * self.dot.cycles, 0.6 * (self.rows + self.vectors), latency)
        if steps * self.vectors * self.isa.vector_bytes > _PANEL_BYTES:
            step = max(step, 1.6 * self.vectors)
        flushes = math.ceil(steps / self.safe_steps) if self.safe_steps else 0.5
        tiles = math.ceil(rows / self.layers / self.rows) * math.ceil(columns / self.width)
        return tiles * (
            steps * (step + 0.03 * (self.rows + self.vectors)) + flushes * self.widening * size + 10
        )

    def burst(self, steps: int) -> int:
        """How many of a run's `steps` to unroll."""
        limit = min(max(9, 4 * self.together), self.safe_steps or steps)
        bursts = (n for n in range(limit, 0, -1) if steps % n == 0)
        return min(bursts, key=lambda n: math.ceil(n / self.together) / n)

    def multiply(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        reduction: Reduction,
        initial: Pointer | None,
        sums: Pointer,
        stride: int,
        layer_rows: int = 0,
    ) -> None:
        """Writes `initial + rows @ weights` to rows of `sums` that are `stride` apart.

        `initial` is one row for them all, `sums` itself, or `None` for zeros. Layers start
        `layer_rows` rows apart.
        """
        code = sums.code
        whole = self.isa.lanes
        columns = [(n, min(whole, self.width - n)) for n in range(0, self.width, whole)]
        places = [(row, column, lanes) for row in range(self.rows) for column, lanes in columns]
        zero = code.constant(
            0, self.dot.total, self.isa.vector_bytes // np.dtype(self.dot.total).itemsize
        )
        initial_stride = stride if initial is sums else 0

        if self.safe_steps is None:
            starts = [
                (initial + row * initial_stride + column).load(lanes).resize(self.lanes)
                if initial
                else zero
                for row, column, lanes in places
            ]
            totals = self._reduce(rows, weights, reduction, starts, 0, reduction.bursts)
            for (row, column, lanes), total in zip(places, totals, strict=True):
                (sums + row * stride + column).store(total.resize(lanes))
            return

        assert initial is not None
        assert isinstance(reduction.bursts, int)
        rounds = math.ceil(reduction.bursts / (self.safe_steps // reduction.steps))
        bursts = math.ceil(reduction.bursts / rounds)
        for first in code.range(0, reduction.bursts, bursts):
            last = (first + bursts).minimum(reduction.bursts)
            zeros = [zero] * (self.rows * self.vectors * self.totals)
            narrow = iter(self._reduce(rows, weights, reduction, zeros, first, last))
            earlier = first.equals(0).select(initial, sums)
            earlier_stride = first.equals(0).select(initial_stride, stride)
            for row, vector in np.ndindex(self.rows, self.vectors):
                layers = self._widen([next(narrow) for _ in range(self.totals)])
                for layer, parts in enumerate(layers):
                    own = row + layer * layer_rows
                    for part, (column, lanes) in zip(
                        parts, columns[vector * len(parts) :], strict=False
                    ):
                        so_far = (earlier + earlier_stride * own + column).load(lanes)
                        (sums + own * stride + column).store(so_far + part.resize(lanes))

    def _reduce(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        reduction: Reduction,
        starts: Sequence[Value],
        first: Index,
        last: Index,
    ) -> list[Value]:
        dot, totals = self.dot, [Variable(start) for start in starts]
        per_vector = self.isa.vector_bytes // np.dtype(dot.weights).itemsize
        # Integer weights are packed in whole vectors; float ones may be read where they are.
        size = self.width if dot.depth == 1 else self.vectors * per_vector

        def step(inputs: list[Pointer], packed: Pointer, values: list[Value], n: int) -> Any:
            vectors = [
                (packed + (n * reduction.weight_stride + column))
                .load(min(per_vector, size - column))
                .resize(per_vector)
                .astype(dot.weights)
                for column in range(0, size, per_vector)
            ]
            results: list[Value] = []
            for pointer in inputs:
                x = self._broadcast(pointer + n * reduction.input_stride)
                results += self._step(values[len(results) :][: len(vectors)], x, vectors)
            return results

        for burst in weights.code.range(first, last):
            start = reduction.starts[burst]
            packed = weights + burst * (reduction.steps * reduction.weight_stride)
            own_step = functools.partial(step, [row + start for row in rows], packed)
            values = self._burst([total.value for total in totals], own_step, reduction.steps)
            for total, value in zip(totals, values, strict=True):
                total.value = value
        return [total.value for total in totals]

    def _burst(self, totals: list[Value], step: Callable[..., Any], steps: int) -> list[Value]:
        return functools.reduce(step, range(steps), totals)

    def _step(self, totals: list[Value], x: Value, vectors: list[Value]) -> list[Value]:
        """Two products and then their two additions keep the most execution ports busy."""
        results: list[Value] = []
        for n in range(0, len(totals), 2):
            pairs = list(zip(totals[n : n + 2], vectors[n : n + 2], strict=True))
            new = [self.dot.multiply(t, x, w).pinned(self.isa.register) for t, w in pairs]
            if not self.dot.accumulates:
                new = [
                    (t + p).pinned(self.isa.register) for (t, _), p in zip(pairs, new, strict=True)
                ]
            results += new
        return results

    def _broadcast(self, x: Pointer) -> Value:
        word = x if self.dot.depth == 1 else x.to(np.int32)
        return word.load().resize(self.lanes).view(self.dot.x)

    def _widen(self, totals: Sequence[Value]) -> list[list[Value]]:
        """One vector's narrow running sums, as each layer's int32 vectors."""
        return [[self.isa.add_pairs(totals[0], 1, 1)]]


def first_columns(groups: int, columns: int, width: int) -> np.ndarray:
    """Where each tile starts in groups of columns. A group's last one steps back to be full."""
    starts = np.minimum(np.arange(0, columns, width), columns - width)
    return (np.arange(groups)[:, None] * columns + starts).ravel()
