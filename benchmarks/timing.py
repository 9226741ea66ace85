"""How every benchmark times its contenders and reports on them."""

import platform
import statistics
import time
from pathlib import Path

import jax

from qjax.kernels.cpu import isa
from qjax.kernels.cpu.call import count_cores

THREADS = count_cores()


def first_call(call):
    """`(result, seconds)` of a call that may compile. Check the result before timing more."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def compare(calls, rounds=5, seconds=0.03):
    """The median seconds that each call of `{name: call}` takes, from interleaved rounds.

    A call must wait for its own result. In each round it runs once to warm the caches, then
    for `seconds` or at least once. One that returns a `Seconds` has timed itself.
    """
    turns = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            _wait_until_idle()
            call()
            samples, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or not samples:
                result = call()
                elapsed = time.perf_counter() - start
                samples.append(result if isinstance(result, Seconds) else elapsed)
            turns[name].append(statistics.median(samples))
    return {name: statistics.median(times) for name, times in turns.items()}


class Seconds(float):
    """A time from a runtime's own profiler."""


def waiting(function, *arrays):
    """A call of a JAX function with one result, on arrays that are already on the device."""
    arrays = jax.device_put(arrays)
    return lambda: function(*arrays).block_until_ready()


def machine():
    """The CPU, its instruction set, the threads and JAX's version, for the caption of a table."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    kernels = isa.supported()[0].name if isa.supported() else "no kernels"
    return f"{next(names, platform.machine())}, {kernels}, {THREADS} threads, JAX {jax.__version__}"


def markdown(header, rows):
    """A table whose first column is text and whose others are right-aligned."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    first, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    lines = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _wait_until_idle():
    """Lets the last contender's threads stop spinning, so that they take no core from the next."""
    for _ in range(200):
        busy = time.process_time()
        time.sleep(0.005)
        if time.process_time() - busy < 0.001:
            return
