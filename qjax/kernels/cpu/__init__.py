"""Vector kernels for the CPU, generated with llvmlite for the static shapes of each call."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax

from qjax.kernels import xla_cpu
from qjax.kernels.cpu import channelwise, depthwise, elementwise, isa, kernel_gradient, rows
from qjax.kernels.cpu.blocks import axes_of
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.direct import Direct
from qjax.kernels.cpu.problem import Problem
from qjax.kernels.cpu.winograd import Winograd
from qjax.kernels.primitive import Kernel
from qjax.kernels.program import DTYPES
from qjax.kernels.sources import KernelGradient, Pool


def lower(kernel: Kernel, native: bool, *operands: jax.Array) -> list[jax.Array]:
    """Computes `kernel`; custom calls are allowed only if `native`."""
    if native and accepts(operands) and not _is_small(kernel, operands):
        results = generate(Call(isa.supported()[0]), kernel, operands)
        if results is not None:
            return results
    return xla_cpu.lower(kernel, *operands)


def _is_small(kernel: Kernel, operands: Sequence[jax.Array]) -> bool:
    """XLA can fold or fuse work this small, and a call of our own would prevent that.

    With several results it would compile a kernel for each, and repeat the work that they share.
    """
    shape, program = kernel.shape(*operands), kernel.program
    is_single = len(program.outputs) == 1 or not shape
    return not (kernel.source or program.per_row) and is_single and math.prod(shape) < 64


def accepts(operands: Sequence[Any]) -> bool:
    """Whether this CPU has kernels for such operands."""
    return bool(isa.supported()) and all(each.size and each.dtype in DTYPES for each in operands)


def generate(call: Call, kernel: Kernel, operands: Sequence[Any]) -> list[jax.Array] | None:
    """Writes and launches the kernel, or returns `None` where no plan fits."""
    source, program = kernel.source, kernel.program
    own, others = kernel.split(operands)
    if program.per_row:
        return rows.generate(call, kernel, operands)
    if source is None:
        return elementwise.generate(call, kernel, operands)
    x, axes = own[0], axes_of(own[0].shape, source.window)
    if isinstance(source, KernelGradient):
        return kernel_gradient.generate(call, source, axes, *own)
    if isinstance(source, Pool):
        return channelwise.pool(call, source, axes, x, own[1], program, others)

    weights = source.constant.array if source.constant else own[1]
    problem = Problem(
        source, axes, source.result(*own).shape, x, weights, own[2], own[3], program, others
    )
    if source.groups > 1 and source.groups == weights.shape[-1] == x.shape[-1]:
        return depthwise.generate(call, problem)
    plans: Any = itertools.chain(Direct.choices(call, problem), Winograd.choices(call, problem))
    best = min(plans, key=lambda plan: plan.schedule(call), default=None)
    return best and best.generate(call)
