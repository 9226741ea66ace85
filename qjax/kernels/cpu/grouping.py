"""Finds the runs of kernels in a jaxpr that can form a chain, and evaluates the rest as usual."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from qjax import jaxprs
from qjax.kernels import cpu
from qjax.kernels.batching import Batch
from qjax.kernels.cpu import chain, isa
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.chain import Link, Tensor
from qjax.kernels.primitive import kernel_p


def run(*operands: jax.Array, jaxpr: Any) -> list[Any]:
    """The jaxpr's results."""
    links: list[Link] = []
    results = _flatten(links, jaxpr, [Tensor.of(each) for each in operands])
    last_reads = {tensor: n for n, link in enumerate(links) for tensor in link.inputs}
    last_reads |= dict.fromkeys(results, len(links))
    waiting: list[Link] = []

    def flush(now: int) -> None:
        kept = [each for link in waiting for each in link.outputs if last_reads.get(each, 0) >= now]
        if not (kept and chain.run(Call(isa.supported()[0]), waiting, kept)):
            for link in waiting:
                link.bind()
        waiting.clear()

    for n, link in enumerate(links):
        link.sliced = _sliced(link)
        is_blocked = any(each.array is None for each in link.whole)
        if is_blocked or (link.sliced and waiting and link.batch != waiting[0].batch):
            flush(n)
            link.sliced = _sliced(link)
        if link.sliced:
            waiting.append(link)
        else:
            link.bind()
    flush(len(links))
    return [each.array for each in results]


def _flatten(links: list[Link], jaxpr: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Appends the equations, with calls inlined. Derivatives no longer matter in a lowering."""
    return jaxprs.interpret(jaxpr, arguments, functools.partial(_append, links), Tensor.of)


def _append(links: list[Link], equation: Any, inputs: list[Tensor]) -> Sequence[Tensor]:
    name, params = equation.primitive.name, equation.params
    if name in ("jit", "custom_jvp_call"):
        return _flatten(links, params.get("call_jaxpr") or params["jaxpr"], inputs)
    if name == "stop_gradient":
        return inputs
    outputs = [Tensor(each.aval.shape, each.aval.dtype) for each in equation.outvars]
    links.append(Link(equation, inputs, outputs))
    return outputs


def _sliced(link: Link) -> list[int]:
    """The inputs that a chain would cut along the batch; none if it cannot hold the link."""
    equation, inputs = link.equation, link.inputs
    if jaxprs.keeps_order(equation.primitive.name, equation.params):
        (x,), (y,) = inputs, link.outputs
        return [0] if x.array is None and (x.shape[:1], x.size) == (y.shape[:1], y.size) else []
    if equation.primitive is not kernel_p:
        return []
    kernel = equation.params["kernel"]
    batch = Batch.of(kernel, [each.shape for each in inputs])
    if not batch or kernel.sums or kernel.is_portable or not cpu.accepts(inputs):
        return []
    # In a batch of one, only what the chain makes is known to belong to an example.
    made = [n for n in batch.separable if inputs[n].array is None]
    sliced = sorted({*batch.spanning, *made}) or batch.separable[:1]
    own, shape = range(kernel.source.arity if kernel.source else 0), kernel.shape(*inputs)
    return sliced if all(n in own or inputs[n].shape == shape for n in sliced) else []
