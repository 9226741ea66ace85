"""One native call: the buffers that it takes, the code of its tasks, and launching it."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from qjax.kernels.cpu import runtime
from qjax.kernels.cpu.assembly import Module
from qjax.kernels.cpu.ir import ADDRESS, Code, Pointer
from qjax.kernels.cpu.isa import InstructionSet
from qjax.kernels.cpu.threads import MOST_WORKERS

_TASK_CYCLES = 300
_TASKS_PER_WORKER = 8
CACHE_BYTES = 512 * 1024  # A conservative size for a core's L2 cache.


class Schedule(NamedTuple):
    """An estimate of the cycles until a call returns, on this many threads."""

    cycles: float
    workers: int


def cache_pressure(size: float) -> float:
    """log2 of the factor by which `size` bytes exceed the L2 cache, or 0 if they fit."""
    return math.log2(max(1, size / CACHE_BYTES))


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Call:
    """A generator declares buffers here and writes the body of a task into `code`.

    Tasks are numbered from zero and may run in any order, on any thread.

    Attributes:
        wake_cycles: The cost of waking a thread, and so the least work worth giving to one.
    """

    wake_cycles = 5000

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.cores = isa, min(count_cores(), MOST_WORKERS)
        self.code = Code(Module(isa.name), "main", runtime.TASK_PARAMETERS)
        self.buffers, self.task, self._scratch = self.code.parameters
        self.inputs: list[Any] = []
        self.outputs: list[jax.ShapeDtypeStruct] = []
        self.scratch_bytes = 0

    def input(self, array: Any) -> Pointer:
        assert not self.outputs, "XLA passes all inputs before the outputs"
        self.inputs.append(array)
        return self._last_buffer(array.dtype)

    def output(self, shape: Sequence[int], dtype: DTypeLike) -> Pointer:
        self.outputs.append(jax.ShapeDtypeStruct(shape, dtype))
        return self._last_buffer(dtype)

    def _last_buffer(self, dtype: DTypeLike) -> Pointer:
        return self.buffers.to(ADDRESS)[len(self.inputs) + len(self.outputs) - 1].to(dtype)

    def scratch(self, dtype: DTypeLike, *shape: int) -> Pointer:
        """Allocates per-thread scratch memory, followed by 128 spare bytes for overruns."""
        start = self._scratch + self.scratch_bytes
        self.scratch_bytes += (math.prod(shape) * np.dtype(dtype).itemsize + 191) // 64 * 64
        return start.to(dtype)

    def schedule(self, tasks: int, cycles: float) -> Schedule:
        """The quickest way to run `tasks` tasks of `cycles` each."""
        cycles += _TASK_CYCLES
        workers = max(1, min(self.cores, tasks, int(tasks * cycles // self.wake_cycles)))
        # The 0.2 of a task allows for load imbalance.
        shared = (math.ceil(tasks / workers) + 0.2) * cycles + self.wake_cycles / 2
        return min(Schedule(tasks * cycles, 1), Schedule(shared, workers))

    def divide(self, cycles: float) -> tuple[int, int]:
        """How many tasks and workers suit work that can be cut anywhere."""
        most = self.cores * _TASKS_PER_WORKER
        workers = self.schedule(most, cycles / most).workers
        return _TASKS_PER_WORKER * workers if workers > 1 else 1, workers

    def finish(self, tasks: int, workers: int) -> int:
        """Ends the task's code, and returns how many of the workers have anything to do."""
        self.code.finish()
        if self.scratch_bytes and min(workers, tasks) > 1:
            # Padding, or one core's prefetcher would steal the lines that the next core writes.
            self.scratch_bytes += 8192
        return min(workers, tasks)

    def run(self, tasks: int, workers: int) -> list[jax.Array]:
        workers = self.finish(tasks, workers)
        results = [*self.outputs, jax.ShapeDtypeStruct((workers, self.scratch_bytes), np.uint8)]
        sizes = [each.size * each.dtype.itemsize for each in results]
        name = runtime.register(self.code.module, self.isa, len(self.inputs), sizes, tasks, workers)
        return list(jax.ffi.ffi_call(name, results)(*self.inputs)[:-1])
