"""The operations of a `Program` that read a table: `take` and `count_reached`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qjax.arrays import namespace
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.ir import BOOL, Pointer, Value, join

_SHUFFLED = 16  # The entries that one byte shuffle chooses among.
_NODE = 16  # The keys in a node of a search tree.


class Take:
    """`table[index]`. Creating one declares the table as an input of the call."""

    def __init__(self, call: Call, table: Any) -> None:
        self.isa, self.length = call.isa, len(table)
        self.is_small = table.dtype.kind in "iu" and table.itemsize == 1 and self.length <= 256
        # Shuffles read a power of two of entries, and gathers read whole words.
        spare = 256 - self.length if self.is_small else 4 // table.itemsize - 1
        self.start = call.input(namespace(table).pad(table, (0, spare)) if spare else table)
        self.row_starts = np.int32(0)

    def __call__(self, _: Value, index: Value) -> Value:
        index = index.astype(np.int32).maximum(0).minimum(self.length - 1)
        if self.is_small and index.lanes >= 4:
            size = self.isa.vector_bytes
            parts = index.astype(np.uint8).resize(max(index.lanes, size)).split(size)
            look_up = self._permute if self.isa.permute_bytes else self._shuffle
            return join(list(map(look_up, parts))).resize(index.lanes)
        slots, element = _spill(index), self.start.element
        if element == BOOL or index.lanes < 4:
            results = index.code.stack(element, index.lanes)
            for lane in _each_lane(index):
                (results + lane).store(self.start[slots[lane]])
            return results.load(index.lanes)
        lanes = min(index.lanes, self.isa.lanes)
        words = join([self._gather(slots + n, lanes) for n in range(0, index.lanes, lanes)])
        return words.view(element) if element.itemsize == 4 else words.astype(element)

    def _permute(self, index: Value) -> Value:
        """`vpermi2b` looks up the index's low seven bits, and a select handles the top one."""

        def among(start: int) -> Value:
            assert self.isa.permute_bytes
            low, high = (self.start + start).load(128).split(64)
            return index.code.call(self.isa.permute_bytes, low.dtype, 64, low, index, high)

        return among(0) if self.length <= 128 else (index < 128).select(among(0), among(128))

    def _shuffle(self, index: Value) -> Value:
        """`pshufb` looks up the index's low four bits, and a tree of selects handles the others."""
        bits, register = max(self.length - 1, _SHUFFLED).bit_length(), self.isa.register

        def as_sign(bit: int) -> Value:
            return (index.view(np.int16) << 7 - bit).view(np.int8)

        def row(start: int, lanes: Value) -> Value:
            entries = (self.start + start).load(_SHUFFLED).resize(index.lanes)
            return index.code.call(
                self.isa.shuffle_bytes, entries.dtype, index.lanes, entries, lanes
            )

        # A shuffle gives zero where the index's sign is set, so the top bit needs an OR, no select.
        low = (index & 15 | as_sign(bits - 1) & -128).pinned(register)
        high = (low ^ 128).pinned(register)

        def among(start: int, bit: int) -> Value:
            if bit < 4:
                found = row(start, low)
                if self.length > _SHUFFLED:
                    found |= row(start + 2 ** (bits - 1), high)
                return found.pinned(register)
            lower, upper = (among(start + (n << bit), bit - 1) for n in (0, 1))
            return (as_sign(bit) < 0).select(upper, lower).pinned(register)

        return among(0, bits - 2)

    def _gather(self, slots: Pointer, lanes: int) -> Value:
        """Broadcasts and blends, which beat both gather instructions and inserting each lane."""
        words = ((self.start + slots[n]).to(np.int32).load().resize(lanes) for n in range(lanes))
        result = next(words)
        for n, word in enumerate(words, 1):
            order = [lane + lanes * (lane == n) for lane in range(lanes)]
            result = result.shuffle(order, word.pinned(self.isa.register))
        return result


class CountReached:
    """Searches sorted rows of thresholds, one lane at a time, as static B-trees of 16-key nodes.

    One vector comparison picks among a node's 17 children. Rows are padded with their last
    threshold, and counts are clamped to their length.

    Attributes:
        spans: How many counts lie under one branch, at each level from the root down.
        row_starts: Where each row's tree starts.
    """

    def __init__(self, call: Call, thresholds: Any) -> None:
        *leading, self.length = thresholds.shape
        self.spans = [1]
        while self.spans[0] * (_NODE + 1) <= self.length:
            self.spans.insert(0, self.spans[0] * (_NODE + 1))
        keys = []
        for span in self.spans:
            nodes = np.arange(self._count_nodes(span))[:, None] * span * (_NODE + 1)
            keys.append((nodes + span * np.arange(1, _NODE + 1) - 1).ravel())
        order = np.minimum(np.concatenate(keys), self.length - 1)
        trees = namespace(thresholds).take(thresholds, order, axis=-1)
        self.start = call.input(trees)
        self.row_starts = np.arange(0, trees.size, len(order), dtype=np.int32).reshape(leading)

    def __call__(self, row_starts: Value, x: Value) -> Value:
        rows, values, counts = _spill(row_starts), _spill(x), x.code.stack(np.int32, x.lanes)
        for lane in _each_lane(x):
            level, value, node = self.start + rows[lane], values[lane], x.code.constant(0)
            for span in self.spans:
                reached = value.resize(_NODE) >= (level + node * _NODE).load(_NODE)
                count = reached.view(np.uint16)[0].astype(np.int64).intrinsic("ctpop")
                level += self._count_nodes(span) * _NODE
                node = (node * (_NODE + 1) + count).minimum(self.length // span)
            (counts + lane).store(node.astype(np.int32))
        return counts.load(x.lanes)

    def _count_nodes(self, span: int) -> int:
        return self.length // (span * (_NODE + 1)) + 1


READERS: dict[str, Any] = {"qjax_take": Take, "qjax_count_reached": CountReached}


def _spill(vector: Value) -> Pointer:
    """Stores a vector on the stack, since scalar loads are faster than extracting its lanes."""
    slots = vector.code.stack(vector.dtype, vector.lanes)
    slots.store(vector)
    return slots.pinned("r")


def _each_lane(vector: Value) -> Iterator[Value]:
    together = min(vector.lanes, 4)
    for first in vector.code.range(0, vector.lanes, together):
        yield from (first + n for n in range(together))
