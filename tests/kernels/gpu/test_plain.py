"""The plain XLA lowerings for GPUs and TPUs, run on the default device and exported."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from qjax import ops
from qjax.kernels import gpu, tpu
from tests.kernels.gpu.cases import CASES

LOWERINGS = [pytest.param(gpu, id="gpu"), pytest.param(tpu, id="tpu", marks=pytest.mark.cpu)]


@pytest.mark.parametrize("platform", LOWERINGS)
@pytest.mark.parametrize("name", CASES)
def test_sums_match_the_oracle(rng, platform, name):
    kernel, operands, expected = CASES[name].build(rng)
    [sums] = jax.jit(functools.partial(platform.lower, kernel, False))(*operands)
    assert sums.dtype == np.int32
    np.testing.assert_array_equal(sums, expected)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", CASES)
def test_exported_products_are_int8_into_int32(rng, name, platform):
    kernel, (x, *others), _ = CASES[name].build(rng)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, ...", like=x.shape), x.dtype)
    text = jax.export.export(jax.jit(kernel.bind), platforms=[platform])(x, *others).mlir_module()
    assert not re.search("x(b?f16|f32|f64)>", text)
    products = re.findall(r"stablehlo.(dot_general|\w*conv(?:olution)?\b).* : (.*) loc", text)
    assert products or (platform == "cuda" and kernel.source.groups > 1)
    for operation, types in products:
        assert platform == "tpu" or operation == "dot_general"
        assert re.findall(r"x(\w?i\d+)>", types) == ["i8", "i8", "i32"]


@pytest.mark.cpu
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["2d", "grouped", "depthwise", "long window"])
def test_the_batch_can_be_sharded(rng, name, axis_type):
    kernel, (x, *others), expected = CASES[name].build(rng)
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,))
    x = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh):
        [sums] = jax.jit(functools.partial(gpu.lower, kernel, False))(x, *others)
    np.testing.assert_array_equal(sums, expected)


def test_sums_pass_what_float32_holds():
    x, kernel = jnp.full((1, 1041), 127, jnp.int8), jnp.full((1041, 1), 127, jnp.int8)
    assert ops.dense(x, kernel).item() == 16790289
