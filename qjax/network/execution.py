"""Running nodes, with elementwise steps fused into the kernel before them."""

import collections
from collections.abc import Iterable, Mapping, Sequence

import jax

from qjax import kernels
from qjax.explicit import by_batch, replicated
from qjax.network.graph import Node, needed
from qjax.promotion import standard_promotion


@standard_promotion
def execute(
    nodes: Sequence[Node], feeds: Mapping[str, jax.Array], names: Sequence[str]
) -> tuple[jax.Array, ...]:
    """Computes the named tensors from those in `feeds`."""
    nodes, values = replicated(nodes), by_batch(dict(feeds))
    for group in _fusion_groups(needed(nodes, names, feeds), names):
        with jax.named_scope(type(group[0].step).__name__):
            values[group[-1].output.name] = _run(group, values)
    return tuple(values[name] for name in names)


def _fusion_groups(nodes: Sequence[Node], kept: Sequence[str]) -> Iterable[list[Node]]:
    """Fuses each elementwise node with the producers of which it is the only consumer."""
    uses = collections.Counter([*kept, *(name for node in nodes for name in node.inputs)])
    groups: dict[str, list[Node]] = {}
    for node in nodes:
        joinable = [
            name
            for name in node.inputs
            if node.step.is_elementwise
            and uses[name] == 1
            and name in groups
            and groups[name][-1].output.shape == node.output.shape
            and (groups[name][0].step.takes_epilogue or groups[name][0].step.is_elementwise)
        ]
        # At most one of the joined groups starts with a kernel, and it goes first.
        kernel_groups = [name for name in joinable if groups[name][0].step.takes_epilogue]
        joined = kernel_groups[-1:] + [name for name in joinable if name not in kernel_groups]
        groups[node.output.name] = [*(each for name in joined for each in groups.pop(name)), node]
    return groups.values()


def _run(group: Sequence[Node], values: Mapping[str, jax.Array]) -> jax.Array:
    first, *rest = group

    def finish(value: jax.Array) -> jax.Array:
        known = {**values, first.output.name: value}
        for node in rest:
            value = known[node.output.name] = node.step(*(known[name] for name in node.inputs))
        return value

    inputs = [values[name] for name in first.inputs]
    if not rest:
        return first.step(*inputs)
    if first.step.takes_epilogue:
        return first.step(*inputs, epilogue=finish)
    return kernels.pointwise(lambda *arrays: finish(first.step(*arrays)), *inputs)
