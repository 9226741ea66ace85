"""Runs several kernels as one FFI call, which saves XLA's overhead for each call and buffer.

With enough examples, each thread takes a slice of the batch through all the kernels, so threads
synchronize only at the end and activations stay in cache. Otherwise each kernel is parallelized in
turn, with a barrier after it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax import jaxprs
from qjax.arrays import Array, is_traced
from qjax.kernels import cpu
from qjax.kernels.cpu import isa, moves, runtime, threads
from qjax.kernels.cpu.call import CACHE_BYTES, Call, Schedule, cache_pressure
from qjax.kernels.cpu.ir import ADDRESS, INDEX, Pointer
from qjax.kernels.sources import Conv

# A kernel's overhead when it is parallelized, and when a single thread calls it.
_SHARED_CYCLES, _STAGE_CYCLES = 3000, 700
# Slice sizes are preferably powers of this, so that a few compiled versions serve all batch sizes.
_GROWTH = 4
# A kernel planned for a few threads runs about as fast on one. To save compile time, a long chain
# therefore reuses the kernels of batch size 1 for its one-example slices.
_FEW_CORES, _LONG_CHAIN = 4, 20


@dataclasses.dataclass(eq=False)
class Tensor:
    """A value in the jaxpr of one example.

    Attributes:
        is_batched: Whether it differs from one example to the next.
        constant: Its value, if it is a constant or a literal of the jaxpr.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    is_batched: bool = False
    constant: Array | None = None

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        return cls(array.shape, array.dtype, constant=array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


Arrays = dict[Tensor, Array]


@dataclasses.dataclass(eq=False)
class Link:
    """An equation and its tensors. In a chain it is a kernel, a reshape or a strided copy."""

    equation: Any
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    @property
    def kernel(self) -> Any:
        return self.equation.params.get("kernel")

    @property
    def is_reshape(self) -> bool:
        keeps_order = jaxprs.keeps_order(self.equation.primitive.name, self.equation.params)
        return keeps_order and self.inputs[0].size == self.outputs[0].size

    def run(self, arrays: Arrays, batch: int) -> None:
        """Adds its outputs to `arrays`, outside any chain."""
        axes = [0 if each.is_batched else None for each in self.inputs]
        bind = functools.partial(jaxprs.bind, self.equation)
        inputs = [arrays.get(each, each.constant) for each in self.inputs]
        results = jax.vmap(bind, (axes,))(inputs) if 0 in axes else bind(inputs)
        arrays.update(zip(self.outputs, results, strict=True))


class _Stage(Call):
    """A kernel for `size` examples and `cores` threads, which the chain's task calls."""

    wake_cycles = 2000  # The threads are already spinning.

    def __init__(self, link: Link, arrays: Arrays, size: int, cores: int) -> None:
        super().__init__(isa.supported()[0])
        self.cores = cores
        operands = [
            jax.ShapeDtypeStruct((size * math.prod(each.shape[:1]), *each.shape[1:]), each.dtype)
            if each.is_batched
            else arrays.get(each, each.constant)
            for each in link.inputs
        ]
        tensors = {id(x): t for x, t in zip(operands, link.inputs, strict=True) if t.is_batched}
        if link.kernel:
            self.is_generated = cpu.generate(self, link.kernel, operands) is not None
        else:
            self.is_generated = bool(moves.generate(self, link.equation, operands, size))
        self.operands = [*(tensors.get(id(each), each) for each in self.inputs), *link.outputs]

    def run(self, tasks: int, workers: int) -> list[Any]:
        """Records the launch in place of making an FFI call."""
        self.tasks, self.workers = tasks, self.finish(tasks, workers)
        return self.outputs


@dataclasses.dataclass
class Chain:
    """Consecutive links, of whose outputs only the `kept` are needed afterwards."""

    links: Sequence[Link]
    kept: Sequence[Tensor]
    _stages: dict[tuple[Link, int, int], _Stage] = dataclasses.field(default_factory=dict)

    def run(self, arrays: Arrays, batch: int) -> None:
        """Adds the kept tensors to `arrays`."""
        call, kernels = (
            Call(isa.supported()[0]),
            [each for each in self.links if not each.is_reshape],
        )
        size, workers, sharers = _choose_slices(call, kernels, batch)
        cores = sharers
        if size == 1 and call.cores <= _FEW_CORES and len(kernels) > _LONG_CHAIN:
            cores = _choose_slices(call, kernels, 1)[2]
        stages = [self._stage(link, arrays, size, cores) for link in kernels]
        if not all(stage.is_generated for stage in stages):
            for link in self.links:
                link.run(arrays, batch)
            return

        # A reshape's result aliases its input's buffer.
        owners: dict[int, Tensor] = {}

        def owner(operand: Any) -> Any:
            return owners.get(id(operand), operand)

        for link in (each for each in self.links if each.is_reshape):
            owners[id(link.outputs[0])] = owner(link.inputs[0])
        stored = list(dict.fromkeys(map(owner, self.kept)))
        operands = [list(map(owner, stage.operands)) for stage in stages]
        _call_stages(call, stages, _place(call, operands, arrays, stored, size, batch), sharers)
        results = dict(zip(stored, call.run(math.ceil(batch / size), workers), strict=True))
        for tensor in self.kept:
            arrays[tensor] = results[owner(tensor)].reshape(batch, *tensor.shape)

    def _stage(self, link: Link, arrays: Arrays, size: int, cores: int) -> _Stage:
        stage = self._stages.get((link, size, cores)) or _Stage(link, arrays, size, cores)
        if not is_traced(stage.inputs):
            self._stages[link, size, cores] = stage
        return stage


Place = tuple[Pointer, int]  # The start of a buffer, and an offset in it.


def _call_stages(
    call: Call, stages: Sequence[_Stage], places: Sequence[Sequence[Place]], sharers: int
) -> None:
    """Emits the chain's task from tables, so a long chain compiles as fast as a short one."""
    code, flat = call.code, list(itertools.chain(*places))
    buffers = {start: n for n, start in enumerate(dict.fromkeys(start for start, _ in flat))}
    starts, addresses = code.stack(ADDRESS, len(buffers)), code.stack(ADDRESS, len(flat))
    for start, n in buffers.items():
        (starts + n).store(start)
    which = code.table([buffers[start] for start, _ in flat])
    offsets = code.table([offset for _, offset in flat], INDEX)
    for index in code.times(len(flat)):
        (addresses + index).store(starts[which[index]] + offsets[index])

    firsts = itertools.accumulate(map(len, places), initial=0)
    rows = [
        threads.Stage(first, stage.tasks, min(stage.workers, sharers))
        for first, stage in zip(firsts, stages, strict=False)
    ]
    # Each thread reuses one scratch area for all stages, so that it stays in cache.
    share, tasks = max(each.scratch_bytes for each in stages), [each.code.module for each in stages]
    scratch = call.scratch(np.uint8, max(row.workers for row in rows), share)
    runtime.run(call.buffers, threads.Job.of(rows, tasks, addresses, scratch, share))


def _place(
    call: Call,
    stages: Sequence[Sequence[Any]],
    arrays: Arrays,
    stored: Sequence[Tensor],
    size: int,
    batch: int,
) -> list[list[Place]]:
    """Declares the buffers, and returns where each stage's operands are for the task's slice."""
    # The last slice may overlap the one before. Both then write the same values.
    first = (call.task * size).minimum(batch - size)
    operands = {id(each): each for own in stages for each in own}
    others = [each for each in operands.values() if not isinstance(each, Tensor)]
    places = _join_constants(call, [each for each in others if not is_traced(each)])
    for key, each in operands.items():
        if is_traced(each):
            places[key] = call.input(each), 0
        elif isinstance(each, Tensor) and each in arrays:
            places[key] = call.input(arrays[each]).to(np.uint8) + first * each.nbytes, 0
    for each in stored:
        result = call.output((batch, *each.shape), each.dtype)
        places[id(each)] = result.to(np.uint8) + first * each.nbytes, 0
    offsets, total = _plan_arena([[t for t in own if id(t) not in places] for own in stages], size)
    arena = call.scratch(np.uint8, total)
    places |= {id(tensor): (arena, offset) for tensor, offset in offsets.items()}
    return [[places[id(each)] for each in own] for own in stages]


def _join_constants(call: Call, arrays: Sequence[Any]) -> dict[int, Place]:
    """Concatenates constants into one buffer, since each buffer costs XLA 0.25 µs on each call."""
    if not arrays:
        return {}
    parts = [np.asarray(each).tobytes() for each in arrays]
    parts = [each + bytes(-len(each) % 64) for each in parts]
    start = call.input(np.frombuffer(b"".join(parts), np.uint8))
    offsets = itertools.accumulate(map(len, parts), initial=0)
    return {id(each): (start, offset) for each, offset in zip(arrays, offsets, strict=False)}


def _choose_slices(call: Call, links: Sequence[Link], batch: int) -> tuple[int, int, int]:
    """By a cost model: the slice size, the threads across slices, and those within a kernel."""
    shapes = [each.kernel.shape(*each.inputs) if each.kernel else () for each in links]
    sources = [each.kernel and each.kernel.source for each in links]
    weights = {n: links[n].inputs[1] for n, each in enumerate(sources) if isinstance(each, Conv)}
    products = sum(each.size * math.prod(shapes[n][:-1]) for n, each in weights.items())
    elements = sum(map(math.prod, shapes))
    dot = min((d for d in call.isa.dots if d.total == np.int32), key=lambda d: d.cycles / d.depth)
    moved = sum(each.outputs[0].nbytes for each in links if not each.kernel)
    work = (products * dot.cycles / dot.depth + 5 * elements) / call.isa.lanes + moved / 16
    weight_bytes = sum(each.size for each in weights.values()) * np.dtype(dot.weights).itemsize
    streaming = weight_bytes / (40 if weight_bytes > CACHE_BYTES else 80)
    largest = max(each.outputs[0].nbytes for each in links)

    def cycles(size: int) -> float:
        return size * work * (1 + 0.015 * cache_pressure(4 * size * largest))

    def schedule(size: int) -> Schedule:
        tasks = math.ceil(batch / size)
        return call.schedule(tasks, cycles(size) + streaming + len(links) * _STAGE_CYCLES)

    def cost(size: int, cycles: float) -> float:
        """Adds a penalty for slice sizes that need their own compilation."""
        return cycles * (1 + (size > 1) * 0.005 * len(links) + 0.1 * (size not in powers))

    def sharing(size: int) -> float:
        # A shared kernel ends with some threads idle.
        each = 1.1 * (cycles(size) + streaming) / call.cores + len(links) * _SHARED_CYCLES
        return math.ceil(batch / size) * (each + call.wake_cycles)

    powers = [n for power in range(7) if (n := _GROWTH**power) <= batch]
    sizes = [*powers, *(n for n in (batch, math.ceil(batch / call.cores)) if n <= _GROWTH**6)]
    choices = [(cost(n, schedule(n).cycles), n, schedule(n).workers, 1) for n in sizes]
    choices += [(cost(n, sharing(n)), n, 1, call.cores) for n in sizes]
    return min(choices)[1:]


def _plan_arena(stages: Sequence[Sequence[Tensor]], size: int) -> tuple[dict[Tensor, int], int]:
    """First-fit allocation by live range. Returns each tensor's offset, and the arena's size."""
    last_uses = {tensor: n for n, tensors in enumerate(stages) for tensor in tensors}
    spans: dict[Tensor, tuple[int, int]] = {}
    for n, tensors in enumerate(stages):
        for tensor in (each for each in tensors if each not in spans):
            start, length = 0, math.ceil(size * tensor.nbytes / 64) * 64
            for low, high in sorted(span for each, span in spans.items() if last_uses[each] >= n):
                start = high if start + length > low else start
            spans[tensor] = start, start + length
    end = max((high for _, high in spans.values()), default=0)
    return {tensor: low for tensor, (low, _) in spans.items()}, end
