"""Partitions a native kernel over the batch axis, with `custom_partitioning`.

XLA cannot partition a custom call, and it all-gathers the batch for a grouped convolution.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir


def lower_by_shards(
    run: Callable[..., list[jax.Array]],
    batched: Sequence[int],
    summed: int,
    ctx: Any,
    *operands: Any,
) -> Any:
    """Lowers `run`, whose `batched` operands share a first axis and whose last results are sums."""
    axes = ctx.module_context.axis_context
    batch = ctx.avals_in[batched[0]].shape[0]
    shards = math.gcd(batch, axes.num_devices)
    # `custom_partitioning` needs a device assignment, but uses it only to describe shardings.
    devices = tuple(jax.devices("cpu")[: axes.num_devices])
    each_shard = jax.vmap(run, tuple(0 if n in batched else None for n in range(len(operands))))

    def partition(mesh: Any, arguments: Any, results: Any) -> Any:
        def on_one_device(*arrays: jax.Array) -> list[jax.Array]:
            # Explicit axes would put sharding constraints into code that is already partitioned.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return each_shard(*arrays)

        # XLA proposes shardings, and reshards to the ones returned. Only `shard` may stay split.
        proposed = (*results, *(arguments[n] for n in batched))
        by_shard = max(
            (_shard_mesh(each, devices, shards) for each in proposed),
            key=lambda m: m.shape["shard"],
        )
        split, whole = (jax.NamedSharding(by_shard, spec) for spec in (jax.P("shard"), jax.P()))
        inputs = tuple(split if n in batched else whole for n in range(len(arguments)))
        return mesh, on_one_device, [split] * len(results), inputs

    def whole(*arrays: jax.Array) -> list[jax.Array]:
        # A host callback's result is on one device, which the partitioner cannot describe.
        split = [
            array.reshape(shards, -1, *array.shape[1:])
            if n in batched
            else lax.optimization_barrier(array)
            for n, array in enumerate(arrays)
        ]
        inputs = [_factors(f"a{n}", array.ndim, n in batched) for n, array in enumerate(split)]
        results = jax.eval_shape(each_shard, *split)
        outputs = [_factors(f"r{n}", result.ndim, True) for n, result in enumerate(results)]
        function = custom_partitioning(lambda *arrays: each_shard(*arrays))
        function.def_partition(
            partition,
            sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (inputs, outputs)),
            need_replication_factors=tuple(
                f for each in inputs + outputs for f in each if f != "shard"
            ),
        )
        results = function(*split)
        kept = len(results) - summed
        return [jnp.reshape(each, (batch, *each.shape[2:])) for each in results[:kept]] + [
            each.sum(0) for each in results[kept:]
        ]

    module = ctx.module_context.replace(
        axis_context=dataclasses.replace(axes, device_assignment=devices)
    )
    # The partitioner decides from here on, so explicit axes are dropped from the types.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        avals_in, avals_out = (
            [jax.core.ShapedArray(each.shape, each.dtype) for each in avals]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        ctx = ctx.replace(module_context=module, avals_in=avals_in, avals_out=avals_out)
        return mlir.lower_fun(whole)(ctx, *operands)


def _shard_mesh(
    array: jax.ShapeDtypeStruct, devices: Sequence[Any], shards: int
) -> jax.sharding.Mesh:
    """A mesh whose axis `shard` matches the sharding of the array's first axis, where possible."""
    shape = (len(devices),) * array.ndim
    count = math.gcd(shards, len(devices) // array.sharding.shard_shape(shape)[0])
    indices = array.sharding.devices_indices_map(shape)
    inner = next((n for n, device in enumerate(devices) if indices[device][0].start), 1)
    by_shard = np.reshape(devices, (-1, count, math.gcd(inner, len(devices) // count)))
    return jax.sharding.Mesh(by_shard, ("outer", "shard", "inner"))


def _factors(name: str, rank: int, is_sharded: bool) -> list[str]:
    """An array's factor names in a Shardy sharding rule."""
    return ["shard" if is_sharded and axis == 0 else f"{name}_{axis}" for axis in range(rank)]
