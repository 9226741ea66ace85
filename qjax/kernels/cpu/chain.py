"""Several kernels as one call, which spares each of them XLA's costs for a call and its constants.

With enough examples, each thread takes a slice of the batch through all the kernels, so threads
meet only at the end and activations stay in their caches. Otherwise they share each kernel in turn.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax import jaxprs
from qjax.arrays import is_traced
from qjax.kernels import cpu
from qjax.kernels.cpu import runtime
from qjax.kernels.cpu.call import CACHE_BYTES, Call, Schedule, crowding
from qjax.kernels.cpu.ir import ADDRESS, Pointer, Value
from qjax.kernels.sources import Conv

# What a kernel costs when threads share it, and when one thread just calls it.
_SHARED_CYCLES, _STAGE_CYCLES = 3000, 200


@dataclasses.dataclass(eq=False)
class Tensor:
    """A value of a jaxpr. `array` is `None` until it has been computed."""

    shape: tuple[int, ...]
    dtype: Any
    array: Any = None

    @classmethod
    def of(cls, array: Any) -> "Tensor":
        return cls(array.shape, array.dtype, array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def example_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


@dataclasses.dataclass
class Link:
    """An equation. In a chain it is a kernel or a reshape, and `sliced` inputs have the batch."""

    equation: Any
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    sliced: Sequence[int] = ()

    @property
    def kernel(self) -> Any:
        return self.equation.params.get("kernel")

    @property
    def batch(self) -> int:
        return self.outputs[0].shape[0]

    @property
    def whole(self) -> list[Tensor]:
        return [each for n, each in enumerate(self.inputs) if n not in self.sliced]

    def bind(self) -> None:
        """Computes the outputs on their own."""
        arrays = jaxprs.bind(self.equation, [each.array for each in self.inputs])
        for tensor, array in zip(self.outputs, arrays, strict=True):
            tensor.array = array


class _Stage(Call):
    """A kernel for `size` examples and `cores` threads, which the chain's task calls."""

    def __init__(self, chain: Call, link: Link, size: int, cores: int) -> None:
        super().__init__(chain.isa)
        self.cores, self.caller = cores, chain.code
        operands, tensors = [each.array for each in link.inputs], {}
        for n in link.sliced:
            tensor = link.inputs[n]
            operands[n] = jax.ShapeDtypeStruct((size, *tensor.shape[1:]), tensor.dtype)
            tensors[id(operands[n])] = tensor
        self.is_generated = cpu.generate(self, link.kernel, operands) is not None
        self.operands = [*(tensors.get(id(each), each) for each in self.inputs), *link.outputs]

    def run(self, tasks: int, workers: int) -> list[Any]:
        self.tasks, self.workers = tasks, self.finish(tasks, workers)
        self.function = self.caller.link(self.code.module)
        return self.outputs


def run(call: Call, links: Sequence[Link], kept: Sequence[Tensor]) -> bool:
    """Computes the `kept` tensors, and returns whether it could."""
    batch, kernels = links[0].batch, [link for link in links if link.kernel]
    size, workers, cores = _choose_slices(call, kernels, batch)
    stages = [_Stage(call, link, size, cores) for link in kernels]
    if not all(stage.is_generated for stage in stages):
        return False

    # A reshape's result lies where its input does.
    owners: dict[int, Tensor] = {}

    def owner(operand: Any) -> Any:
        return owners.get(id(operand), operand)

    for link in (each for each in links if not each.kernel):
        owners[id(link.outputs[0])] = owner(link.inputs[0])
    stored = list(dict.fromkeys(map(owner, kept)))
    operands = [list(map(owner, stage.operands)) for stage in stages]
    # The last slice steps back to be full.
    places = _place(call, operands, stored, (call.task * size).minimum(batch - size), size)

    scratch = call.scratch(np.uint8, max(each.scratch_bytes * each.workers for each in stages))
    addresses = call.code.stack(ADDRESS, max(map(len, operands)))
    for stage, own in zip(stages, operands, strict=True):
        for n, each in enumerate(own):
            (addresses + n).store(places[id(each)])
        tasks, most, share = map(
            call.code.constant, (stage.tasks, stage.workers, stage.scratch_bytes)
        )
        runtime.share_tasks(call.buffers, stage.function, addresses, tasks, most, scratch, share)
    arrays = dict(zip(stored, call.run(math.ceil(batch / size), workers), strict=True))
    for tensor in kept:
        tensor.array = arrays[owner(tensor)].reshape(tensor.shape)
    return True


def _place(
    call: Call, stages: Sequence[Sequence[Any]], stored: Sequence[Tensor], first: Value, size: int
) -> dict[int, Pointer]:
    """Declares the buffers, and returns by `id` where each operand is for the slice at `first`."""
    operands = {id(each): each for own in stages for each in own}
    arrays = [each for each in operands.values() if not isinstance(each, Tensor)]
    places = _join_constants(call, [each for each in arrays if not is_traced(each)])
    for key, each in operands.items():
        if is_traced(each):
            places[key] = call.input(each)
        elif isinstance(each, Tensor) and each.array is not None:
            places[key] = call.input(each.array).to(np.uint8) + first * each.example_bytes
    for each in stored:
        result = call.output(each.shape, each.dtype)
        places[id(each)] = result.to(np.uint8) + first * each.example_bytes
    offsets, total = _lay_out([[t for t in own if id(t) not in places] for own in stages], size)
    arena = call.scratch(np.uint8, total)
    return places | {id(tensor): arena + offset for tensor, offset in offsets.items()}


def _join_constants(call: Call, arrays: Sequence[Any]) -> dict[int, Pointer]:
    """Declares them as one buffer, since XLA spends a quarter of a microsecond a call on each."""
    if not arrays:
        return {}
    parts = [np.asarray(each).tobytes() for each in arrays]
    parts = [each + bytes(-len(each) % 64) for each in parts]
    start = call.input(np.frombuffer(b"".join(parts), np.uint8))
    offsets = itertools.accumulate(map(len, parts), initial=0)
    return {id(each): start + offset for each, offset in zip(arrays, offsets, strict=False)}


def _choose_slices(call: Call, links: Sequence[Link], batch: int) -> tuple[int, int, int]:
    """The examples in a slice, the threads that take slices, and those that share each kernel."""
    shapes = [link.kernel.shape(*link.inputs) for link in links]
    weights = {n: k.inputs[1] for n, k in enumerate(links) if isinstance(k.kernel.source, Conv)}
    products = sum(each.size * math.prod(shapes[n][:-1]) for n, each in weights.items())
    elements = sum(map(math.prod, shapes))
    work = (products / 3 + 6 * elements) / call.isa.lanes / batch
    weight_bytes = 2 * sum(each.size for each in weights.values())
    streaming = weight_bytes / (48 if weight_bytes > CACHE_BYTES else 128)
    largest = max(each.outputs[0].example_bytes for each in links)

    def cycles(size: int) -> float:
        return size * work * (1 + 0.015 * crowding(4 * size * largest))

    def schedule(size: int) -> Schedule:
        tasks = math.ceil(batch / size)
        return call.schedule(tasks, cycles(size) + streaming + len(links) * _STAGE_CYCLES)

    size = min({math.ceil(batch / n) for n in range(1, min(batch, 4096) + 1)}, key=schedule)
    # A shared kernel ends with some threads idle.
    shared = 1.1 * (cycles(batch) + streaming) / call.cores + len(links) * _SHARED_CYCLES
    cost, workers = schedule(size)
    return (size, workers, 1) if cost < shared else (batch, 1, call.cores)


def _lay_out(stages: Sequence[Sequence[Tensor]], size: int) -> tuple[dict[Tensor, int], int]:
    """An offset for each tensor's slice, at the first gap among those still needed, and the end."""
    last_uses = {tensor: n for n, tensors in enumerate(stages) for tensor in tensors}
    spans: dict[Tensor, tuple[int, int]] = {}
    for n, tensors in enumerate(stages):
        for tensor in (each for each in tensors if each not in spans):
            start, length = 0, math.ceil(size * tensor.example_bytes / 64) * 64
            for low, high in sorted(span for each, span in spans.items() if last_uses[each] >= n):
                start = high if start + length > low else start
            spans[tensor] = start, start + length
    end = max((high for _, high in spans.values()), default=0)
    return {tensor: low for tensor, (low, _) in spans.items()}, end
