"""Chooses how the kernel primitive is compiled for each platform."""

import functools
import importlib
import math
from typing import Any

import jax
from jax.interpreters import mlir

from qjax.kernels.primitive import Batch, Kernel, kernel_p
from qjax.kernels.sharding import lower_by_shards
from qjax.promotion import standard_promotion


@standard_promotion
def _lower(platform: str, ctx: Any, *operands: Any, kernel: Kernel, **_: Any) -> Any:
    # An exported program cannot carry a custom call, and XLA cannot split one across devices.
    native = not (kernel.is_portable or ctx.module_context.lowering_parameters.for_export)
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        native &= set(axes.manual_axes) == set(axes.mesh.axis_names)
    elif native and axes.num_devices > 1:
        native, batch = False, Batch.of(kernel, [each.shape for each in ctx.avals_in])
        if (
            platform == "cpu"
            and batch
            and batch.size
            and math.gcd(batch.size, axes.num_devices) > 1
        ):
            return lower_by_shards(kernel.bind, batch.spanning, kernel.sums, ctx, *operands)

    def compute(*arrays: jax.Array) -> list[jax.Array]:
        # Only the CPU's kernels read packed bits.
        own, arrays = (kernel, arrays) if platform == "cpu" else kernel.unpacked(arrays)
        # A platform's code is imported late, to keep `import qjax` quick.
        return importlib.import_module(f"qjax.kernels.{platform}").lower(own, native, *arrays)

    return mlir.lower_fun(compute)(ctx, *operands)


mlir.register_lowering(
    kernel_p, mlir.lower_fun(lambda *operands, kernel, **_: kernel.define(*operands))
)
for _platform in ("cpu", "gpu", "tpu"):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
