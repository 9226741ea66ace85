"""Weight packing, as in BLAS: panels one tile wide, in the order that the microkernel reads."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qjax.arrays import namespace
from qjax.kernels.cpu.encoding import Encoding
from qjax.kernels.cpu.ir import Code, Index, Value
from qjax.kernels.cpu.isa import InstructionSet
from qjax.kernels.cpu.tiles import Reduction, Tile, first_columns


@dataclasses.dataclass(frozen=True)
class Panels:
    """The weights of `groups` products, each of `channels` inputs and `features` outputs.

    Attributes:
        merged: How many of the convolution's groups make up one product. Groups too small to
            fill a vector are merged into a block-diagonal matrix.
    """

    encoding: Encoding
    tile: Tile
    groups: int
    channels: int
    features: int
    merged: int = 1

    @classmethod
    def choices(
        cls, isa: InstructionSet, encoding: Encoding, groups: int, kernel: Any, rows: int
    ) -> Iterator["Panels"]:
        channels, features = kernel.shape[-2], kernel.shape[-1] // groups
        most = max(1, isa.lanes // features) if encoding.can_merge else 1
        for merged in (n for n in range(1, most + 1) if groups % n == 0):
            sizes = (groups // merged, channels * merged, features * merged)
            for tile in encoding.tile.choices(
                isa, encoding.dot, rows, sizes[-1], encoding.safe_steps
            ):
                yield cls(encoding, tile, *sizes, merged)

    @functools.cached_property
    def first_features(self) -> np.ndarray:
        return first_columns(self.groups, self.features, self.tile.width)

    def steps(self, length: int) -> int:
        """The steps that take in `length` consecutive inputs."""
        return math.ceil(length / self.tile.dot.depth)

    @property
    def step_size(self) -> int:
        """The stored weights of one panel that one step reads."""
        return (
            self.tile.vectors
            * self.tile.isa.vector_bytes
            // np.dtype(self.tile.dot.weights).itemsize
        )

    def bytes(self, steps: int) -> int:
        return len(self.first_features) * steps * self.tile.vectors * self.tile.isa.vector_bytes

    def cycles(self, rows: int, steps: int) -> float:
        return self.groups * self.tile.cycles(rows, self.features, steps)

    def share(self, parts: int) -> float:
        """The largest part's fraction of the panels, when they are split into `parts`."""
        return math.ceil(len(self.first_features) / parts) / len(self.first_features)

    def pack(self, runs: Any, dtype: Any) -> Any:
        """Lays out `(runs, inputs, features)` weights of `dtype` as words `(panels, runs, ...)`."""
        xp, tile, count = namespace(runs), self.tile, len(self.first_features)
        if self.merged > 1:
            group = np.arange(runs.shape[-1]) // (self.features // self.merged) % self.merged
            belongs = (group == np.arange(self.merged)[:, None, None]).astype(runs.dtype)
            taps = runs.reshape(len(runs), -1, 1, self.channels // self.merged, runs.shape[-1])
            runs = (taps * belongs).reshape(len(runs), -1, runs.shape[-1])
        if self.features % tile.width:
            runs = xp.take(runs, (self.first_features[:, None] + np.arange(tile.width)).ravel(), -1)
        runs = runs.reshape(*runs.shape[:2], count, tile.width)
        spare = (-runs.shape[1] % tile.dot.depth, -tile.width % tile.lanes)
        if any(spare):
            runs = xp.pad(runs, [(0, 0), (0, spare[0]), (0, 0), (0, spare[1])])
        steps = runs.reshape(len(runs), -1, tile.dot.depth, count, runs.shape[-1])
        words = self.encoding.words(xp.unstack(steps, axis=2), tile.lanes, np.dtype(dtype))
        return xp.moveaxis(words, 2, 0)

    def reduction(self, code: Code, run_starts: Any, length: int) -> Reduction:
        """The sum over runs of `length` consecutive inputs."""
        steps, stride = self.steps(length), self.tile.input_stride
        burst = self.tile.burst(steps)
        starts = np.add.outer(run_starts, np.arange(0, steps, burst) * stride).ravel()
        masks = None
        if (spare := -length % self.tile.dot.depth) and not self.encoding.has_zero:
            run = [2**32 - 1] * (steps // burst - 1) + [2**32 - 1 >> spare]
            masks = code.table(run * len(run_starts), np.uint32)
        return Reduction(code.table(starts), len(starts), burst, stride, self.step_size, masks)

    def chunks(self, widest: int, parts: int) -> "Chunks":
        """Groups the panels into chunks of about `widest` features, as many in each part."""
        count, width = len(self.first_features), self.tile.width
        unit = max(1, self.tile.isa.vector_bytes // width)  # Enough for the epilogue's vectors.
        unit = 1 if parts > 1 and count % (unit * parts) else unit
        units = math.ceil(count / unit)
        chunks = min(units, math.ceil(count * width / widest / parts) * parts)
        return Chunks(
            self,
            [min(count, n * units // chunks * unit) for n in range(chunks + 1)],
            min(parts, chunks),
        )


@dataclasses.dataclass(frozen=True)
class Chunks:
    """Ranges of panels whose sums are finished together. A task computes one part of the chunks."""

    panels: Panels
    bounds: list[int]
    parts: int

    @property
    def widths(self) -> list[int]:
        """The features in each chunk."""
        first, width = self.panels.first_features, self.panels.tile.width
        return [int(first[b - 1] + width - first[a]) for a, b in itertools.pairwise(self.bounds)]

    def each(self, part: Value) -> Iterator["Chunk"]:
        code, count, panels = part.code, len(self.bounds) - 1, self.panels
        bounds, features = (
            code.table(self.bounds, np.int64),
            code.table(panels.first_features, np.int64),
        )
        for n in code.range(part * count // self.parts, (part + 1) * count // self.parts):
            width = (
                self.widths[0] if len({*self.widths}) == 1 else code.table(self.widths, np.int64)[n]
            )
            yield Chunk(panels, bounds[n], bounds[n + 1], features, features[bounds[n]], width)


@dataclasses.dataclass(frozen=True)
class Chunk:
    panels: Panels
    start: Value
    stop: Value
    first_features: Any
    first_feature: Value
    width: Any

    def each_panel(self) -> Iterator[tuple[Value, Value, Index]]:
        """Yields a panel's number, its first feature, and the offset of its group's inputs."""
        panels, tile = self.panels, self.panels.tile
        group_stride = panels.channels * tile.input_stride // tile.dot.depth
        for panel in self.start.code.range(self.start, self.stop):
            group = panel // math.ceil(panels.features / tile.width) if panels.groups > 1 else 0
            yield panel, self.first_features[panel], group * group_stride
