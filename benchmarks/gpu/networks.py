"""Training steps and frozen networks of qjax, and the float Flax step."""

import jax
import numpy as np
import optax
from flax import nnx

import qjax
from benchmarks import imagenet, timing
from benchmarks.training import STEPS

INT8 = {"weights": qjax.Int(8), "activations": qjax.Int(8), "target": "litert"}


def inference(name, is_plain, setup):
    """The frozen network, from float32 images on the device to logits that equal the CPU's."""
    images = setup.images()
    with jax.default_device(jax.devices("cpu")[0]):
        model = qjax.quantize_model(_float_model(name, setup), images, **INT8)
        qjax.calibrate(model, [images[:2]], method="minmax", bias_correction=False, progress=False)
        network = qjax.freeze(model, images)
        expected = np.asarray(network(images[-4:]))
    assert len(np.unique(expected)) > 1, "the logits are all equal"
    call = timing.waiting(network, images)
    with qjax.portable(is_plain):
        np.testing.assert_array_equal(call()[-4:], expected)

    def measure():
        with qjax.portable(is_plain):
            return seconds_of(call)

    return measure


def training(name, is_quantized, setup):
    """One Adam step of the float32 model, or of its conversion to 8 bits."""
    images = setup.images()
    with jax.default_device(jax.devices("cpu")[0]):
        model = _float_model(name, setup)
        model = qjax.quantize_model(model, images, **INT8) if is_quantized else model
        optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    step = _compile_step((model, optimizer), images, np.arange(setup.batch))
    return lambda: seconds_of_step(step)


def seconds_of(call):
    return timing.Seconds(timing.compare({"": call}, seconds=0.1)[""])


def seconds_of_step(step):
    """The mean time of a step that returns its loss. Only every `STEPS`th loss is waited for."""

    def steps():
        return [step() for _ in range(STEPS)][-1].item()

    first = step().item()
    seconds = timing.compare({"": steps}, rounds=3)[""]
    assert (last := step().item()) < first, f"the loss went from {first} to {last}"
    return timing.Seconds(seconds / STEPS)


def _float_model(name, setup):
    build, rngs = getattr(imagenet, name), nnx.Rngs(0)
    if setup.is_small:
        stem = nnx.Conv(3, 8, (3, 3), rngs=rngs)
        return nnx.Sequential(stem, lambda x: x.reshape(x.shape[0], -1))
    return build(rngs)


def _compile_step(objects, images, labels):
    """A compiled call that takes the next step and returns its loss."""
    graph, state = nnx.split(objects)

    def step(state, images, labels):
        model, optimizer = nnx.merge(graph, state)

        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value, nnx.state((model, optimizer))

    state, *batch = jax.device_put((state, images, labels), jax.devices()[0])
    leaves, structure = jax.tree.flatten(state)

    # Flat arguments keep the cost of walking the modules out of the timing.
    def flat_step(leaves, *batch):
        value, state = step(jax.tree.unflatten(structure, leaves), *batch)
        return value, jax.tree.leaves(state)

    compiled = jax.jit(flat_step, donate_argnums=0).lower(leaves, *batch).compile()

    def call():
        value, leaves[:] = compiled(leaves, *batch)
        return value

    return call
