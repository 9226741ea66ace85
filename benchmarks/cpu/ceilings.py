"""What this CPU can do at best: multiply-accumulates and bytes moved in a second."""

import functools

import jax
import numpy as np

from benchmarks.timing import compare, waiting
from qjax import kernels
from qjax.kernels.cpu import binary_lookup, isa, popcount
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.ir import Variable

_STEPS, _TOTALS = 2**16, 12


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
    if operands == "binary" and machine.counts_bits:
        return _dot_rate(popcount.DIFFERENCES) * popcount.DIFFERENCES.depth
    if operands == "binary":
        dot = binary_lookup.shuffle_dot(machine)
        # A byte is four signs of two pixels. Parting those adds two instructions to every six.
        return _dot_rate(dot) * dot.depth * 2 * 6 / 8
    if "i8mm" in machine.features:
        return 2 * _dot_rate(isa.SMMLA)  # Each weight meets two pixels.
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
    """Times a loop of nothing but that instruction's steps, on registers and on every core."""
    machine = isa.supported()[0]
    lanes = {
        kind: machine.vector_bytes // np.dtype(kind).itemsize
        for kind in (dot.x, dot.weights, dot.total)
    }

    def spin(data):
        call = Call(machine)
        code, source = call.code, call.input(data)
        result = call.output((tasks, _TOTALS, lanes[dot.total]), dot.total)
        zero = code.constant(0, dot.total, lanes[dot.total])
        totals = [Variable(zero) for _ in range(_TOTALS)]
        x = Variable(source.to(dot.x).load(lanes[dot.x]))
        weights = source.to(dot.weights).load(lanes[dot.weights])
        for _ in code.times(_STEPS):
            for total in totals:
                x.value = x.value.pinned(machine.register)  # Or LLVM would multiply only once.
                product = dot.multiply(total.value, x.value, weights)
                new = product if dot.accumulates else total.value + product
                total.value = new.pinned(machine.register)
        for n, total in enumerate(totals):
            (result + (call.task * len(totals) + n) * lanes[dot.total]).store(total.value)
        return call.run(tasks, call.cores)[0]

    tasks = 16 * Call(machine).cores
    macs = tasks * _STEPS * _TOTALS * lanes[dot.weights]
    return macs / _best(waiting(jax.jit(spin), np.ones(64, np.uint8)))


def _best(call):
    return min(compare({"": call}, rounds=1)[""] for _ in range(5))
