"""How long a user waits: compiling a training step, and evaluation mode beside the frozen network.

python -m benchmarks.waiting [training] [evaluation]
"""

import argparse
import multiprocessing
import time

import jax
import numpy as np
import optax
from flax import nnx

import qjax
from benchmarks import imagenet, timing

INT8 = {"weights": qjax.Int(8), "activations": qjax.Int(8), "target": "litert"}
IMAGES = np.random.default_rng(0).normal(size=(64, 224, 224, 3)).astype(np.float32)


def compile_step(is_quantized):
    """The CPU seconds to trace, lower and compile an Adam step of MobileNetV3 at batch 8."""
    model, images, labels = imagenet.mobilenet_v3_small(nnx.Rngs(0)), IMAGES[:8], np.arange(8)
    model = qjax.quantize_model(model, images, **INT8) if is_quantized else model
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    def loss(model, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    @nnx.jit
    def step(model, optimizer, images, labels):
        optimizer.update(model, nnx.grad(loss)(model, images, labels))

    times, stage = [time.process_time()], step
    for name, arguments in (
        ("trace", (model, optimizer, images, labels)),
        ("lower", ()),
        ("compile", ()),
    ):
        stage = getattr(stage, name)(*arguments)
        times.append(time.process_time())
    return np.diff(times)


def training():
    # A fresh process for each, so that neither finds the other's traces and kernels.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, quantized = pool.map(compile_step, [False, True], chunksize=1)
    rows = [
        [name, *(f"{each:.1f}" for each in (*times, times.sum(), times.sum() / plain.sum()))]
        for name, times in (("Flax float", plain), ("`quantize_model`", quantized))
    ]
    print(timing.markdown(["CPU seconds", "trace", "lower", "XLA", "total", "÷ float"], rows))


def evaluation():
    model = qjax.quantize_model(imagenet.mobilenet_v2(nnx.Rngs(0)), IMAGES, **INT8)
    qjax.calibrate(model, [IMAGES[:2]], method="minmax", bias_correction=False, progress=False)
    leaves, structure = jax.tree.flatten(model)
    of_state = jax.jit(lambda leaves, x: structure.unflatten(leaves)(x))
    # nnx.jit replaces the arrays of its arguments, which the eager call would take for a change.
    of_model, twin = nnx.jit(lambda model, x: model(x)), nnx.clone(model)
    functions = {
        "frozen network": qjax.freeze(model, IMAGES),
        "`model(x)`": model,
        "`jax.jit`, closing over the model": jax.jit(lambda x: model(x)),
        "`jax.jit`, with the state's arrays as arguments": lambda x: of_state(leaves, x),
        "`nnx.jit`, with the model as an argument": lambda x: of_model(twin, x),
    }
    calls = {name: timing.waiting(function, IMAGES) for name, function in functions.items()}
    for call in calls.values():
        np.testing.assert_array_equal(call(), calls["frozen network"]())
    idle = nnx.jit(lambda model, x: x[0, 0, 0])
    calls["the same, for a function that ignores it"] = timing.waiting(
        lambda x: idle(twin, x), IMAGES
    )
    times = timing.compare(calls)
    rows = [
        [name, f"{1e3 * each:.1f}", f"{each / times['frozen network']:.2f}"]
        for name, each in times.items()
    ]
    print(timing.markdown([f"MobileNetV2, batch {len(IMAGES)}", "ms", "÷ frozen"], rows))


def main():
    sections = {"training": training, "evaluation": evaluation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}")
    print(timing.machine())
    for name in parser.parse_args().sections or sections:
        print()
        sections[name]()


if __name__ == "__main__":
    main()
