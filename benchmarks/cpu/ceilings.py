"""What this CPU can do at best: multiply-accumulates and bytes moved in a second."""

import functools

import jax
import numpy as np

from benchmarks.timing import compare, waiting
from qjax import kernels
from qjax.kernels.cpu import isa, lookup
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.ir import Variable

_STEPS, _ROWS, _COLUMNS = 2**16, 5, 2


def share(case, seconds):
    """The time that the tighter of the two ceilings allows, as a share of `seconds`."""
    if not isa.supported():
        return ""
    times = {
        "MAC": case.macs and case.macs / mac_rate(case.operands),
        "memory": case.traffic and case.traffic / byte_rate(case.traffic.bit_length()),
    }
    bound = max(times, key=times.get)
    return f"{times[bound] / seconds:.0%} {bound}"


@functools.cache
def mac_rate(operands):
    """The rate of the best instruction that is exact for `"int8"`, `"low-bit"` or `"binary"`."""
    machine = isa.supported()[0]
    if operands == "binary":
        dot = lookup.shuffle_dot(machine)
        # A byte is four signs of two pixels. Parting those adds two instructions to every six.
        return _dot_rate(dot) * dot.depth * 2 * 6 / 8
    narrowest = {"int8": 4, "low-bit": 2}[operands]
    return max(_dot_rate(dot) for dot in machine.dots if np.dtype(dot.total).itemsize >= narrowest)


@functools.cache
def byte_rate(bits):
    """The rate of `x + 1` on about `2**bits` bytes, so that the same cache serves it."""
    x = np.zeros(3 * 2**bits // 8, np.int8)
    add = jax.jit(lambda x: kernels.pointwise(lambda x: x + 1, x))
    return 2 * x.size / _best(waiting(add, x))


@functools.cache
def _dot_rate(dot):
    """Times a loop of nothing but that instruction's steps, on every core."""
    machine = isa.supported()[0]
    lanes = {
        kind: machine.vector_bytes // np.dtype(kind).itemsize
        for kind in (dot.x, dot.weights, dot.total)
    }

    def spin(data):
        call = Call(machine)
        code, source = call.code, call.input(data)
        result = call.output((tasks, _ROWS * _COLUMNS, lanes[dot.total]), dot.total)
        zero = code.constant(0, dot.total, lanes[dot.total])
        totals = [Variable(zero) for _ in range(_ROWS * _COLUMNS)]
        for step in code.range(0, _STEPS):
            start = source + (step & 7) * 512
            weights = [
                (start + 64 * n).to(dot.weights).load(lanes[dot.weights]) for n in range(_COLUMNS)
            ]
            for n, total in enumerate(totals):
                x = (start + 64 * (_COLUMNS + n // _COLUMNS)).to(dot.x).load(lanes[dot.x])
                product = dot.multiply(total.value, x, weights[n % _COLUMNS])
                product = product.pinned(machine.register)
                total.value = product if dot.accumulates else total.value + product
        for n, total in enumerate(totals):
            (result + (call.task * len(totals) + n) * lanes[dot.total]).store(total.value)
        return call.run(tasks, call.cores)[0]

    tasks = 16 * Call(machine).cores
    macs = tasks * _STEPS * _ROWS * _COLUMNS * lanes[dot.weights]
    return macs / _best(waiting(jax.jit(spin), np.ones(8192, np.uint8)))


def _best(call):
    return min(compare({"": call}, rounds=1)[""] for _ in range(5))
