"""Ops, steps, models and their derivatives are lowered for each accelerator, on a CPU."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import qjax
from qjax import ops
from qjax.kernels import gpu
from tests.kernels.gpu.cases import codes
from tests.kernels.gpu.test_ops import MULTIPLIER, OPS, SHAPE, SHIFT, STEPS, every_step
from tests.layers import zoo
from tests.ops import cases
from tests.sizes import usual

pytestmark = pytest.mark.cpu
# Each one's platform and compute capability.
ACCELERATORS = {"hopper": ("cuda", "9.0"), "t4": ("cuda", "7.5"), "tpu": ("tpu", None)}
X = zoo.LARGE_X


@pytest.fixture
def lower(monkeypatch):
    """Lowers a function for every accelerator, and returns whether Hopper runs any kernel."""

    def call_back(_, results, *arrays):
        return jax.ffi.ffi_call("host", results)(*arrays)

    # JAX lowers its own callback only with the platform's runtime.
    monkeypatch.setattr(jax, "pure_callback", call_back)

    def lower(function, *arguments):
        uses_kernels = {}
        for name, (platform, capability) in ACCELERATORS.items():
            device = types.SimpleNamespace(compute_capability=capability, core_count=132)
            monkeypatch.setattr(gpu, "get_default_device", lambda device=device: device)
            # A new function each time, or JAX would reuse Hopper's module.
            traced = jax.jit(lambda *each: function(*each)).trace(*arguments)
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            assert not re.search(r"custom_call @\"?(qjax_|\w*callback)|x(f64|ui64)>", text)
            if platform == "cuda":  # XLA has no integer convolution there.
                assert not re.search(r"stablehlo.convolution.*xu?i\d+>", text)
            uses_kernels[name] = "mosaic_gpu" in text
        assert not uses_kernels["t4"] and not uses_kernels["tpu"]
        return uses_kernels["hopper"]

    return lower


@pytest.mark.parametrize("name", usual(OPS, "binary, padded 1", "requantize float32"))
def test_ops(lower, rng, name):
    function, format = OPS[name]
    lower(function, codes(rng, format, SHAPE) if format else np.zeros(SHAPE, np.float32))


@pytest.mark.parametrize(("target", "format"), usual(STEPS, STEPS[0]), ids=str)
def test_steps(lower, rng, target, format):
    assert lower(every_step(target, format), codes(rng, format, SHAPE))


@pytest.mark.parametrize("is_traced", [False, True])
def test_requantizing_by_short_shifts_is_fused(lower, is_traced):
    def layer(x, shift):
        def finish(sums):
            own = shift if is_traced else SHIFT
            return ops.requantize(sums, MULTIPLIER, own, rounding="double")

        return ops.dense(x, np.ones((24, 24), np.int8), epilogue=finish)

    assert lower(layer, np.zeros((1024, 24), np.int8), np.int32(SHIFT))


@pytest.mark.parametrize("name", usual(cases.DIFFERENTIABLE, "quantized conv"))
def test_second_derivatives_of_ops(lower, name):
    function, x, *others = cases.DIFFERENTIABLE[name]
    gradient = jax.grad(cases.loss_of(lambda x: function(x, *others)))
    lower(lambda x: jax.jvp(gradient, (x,), (x,)), np.repeat(x, 64, 0))


def loss(model, x):
    return jnp.sin(model(x)).sum()


def training_gradients(model, x):
    model = nnx.clone(model)
    model.train()
    return nnx.grad(loss)(model, x), nnx.state(model)


USES = {
    "frozen": lambda model, network, x: network(x),
    "frozen gradient": lambda model, network, x: jax.grad(loss, 1)(network, x),
    "evaluation": lambda model, network, x: model(x),
    "frozen statistics": lambda model, network, x: nnx.grad(loss)(nnx.clone(model), x),
    "training": lambda model, network, x: training_gradients(model, x),
}


@pytest.mark.parametrize("name", usual(zoo.MODELS, "converted"))
def test_models(lower, name):
    model = zoo.calibrated(name)
    network = qjax.freeze(model, X)
    for label, use in USES.items():
        assert lower(lambda model, x, use=use: use(model, network, x), model, X), label
    assert lower(model, X)


@pytest.mark.slow
@pytest.mark.parametrize("kind", usual(["Auto", "Explicit"], "Explicit"))
def test_sharded_models_take_plain_xla(lower, kind):
    model = zoo.calibrated("converted")
    network, mesh = qjax.freeze(model, X), jax.make_mesh((2,), ("batch",), (AxisType[kind],))
    with jax.set_mesh(mesh):
        model, x = jax.device_put(model, jax.P()), jax.device_put(X, jax.P("batch"))
        for label, use in USES.items():
            assert not lower(lambda model, x, use=use: use(model, network, x), model, x), label
        spec = jax.P("batch")
        assert lower(jax.shard_map(network, in_specs=spec, out_specs=spec), x)
