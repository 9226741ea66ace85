"""Networks trained in qjax, in the real runtimes and in Vela."""

import functools
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import Int, layers
from qjax.interop.tflite.decode import decode
from tests.interop.tflite.runtimes import INPUTS, TARGETS, Runtime, assert_same
from tests.layers.models import INT8, Residual, images, train


def classifier(target, body, format=INT8):
    """`body(conv)` lists the layers that take images to 8 channels."""
    common = {"weights": INT8, "activations": format, "target": target, "rngs": nnx.Rngs(0)}
    return nnx.Sequential(
        layers.Quantize(format, target=target),
        *body(functools.partial(layers.Conv, **common)),
        layers.Mean(format, target=target),
        layers.Dense(8, 4, **common),
    )


def plain(target, format=INT8):
    return classifier(target, lambda conv: [conv(3, 8, (3, 3), activation="relu")], format)


def sixteen_bit(target):
    return plain(target, Int(16))


def separable(target):
    def body(conv):
        depthwise = conv(3, 6, (3, 3), 2, padding=1, feature_group_count=3, batch_norm=True)
        return [depthwise, conv(6, 8, (1, 1), activation="relu6", batch_norm=True)]

    return classifier(target, body)


def four_bit(target):
    return Residual(target, Int(4), Int(4))


def tables(target, functions=("silu", "hard_swish", "tanh", "leaky_relu", "sigmoid")):
    activations = [layers.Table(each, INT8, target=target) for each in functions]
    return classifier(target, lambda conv: [conv(3, 8, (3, 3)), *activations])


def any_table(target):
    return tables(target, ("gelu", jnp.sin))


# Without QJAX_TEST_INPUTS, each model is trained for the target beside it alone.
MODELS = {
    Residual: "litert",
    separable: "litert-reference",
    four_bit: "tflite-micro",
    tables: "tflite-micro",
    **dict.fromkeys((plain, sixteen_bit, any_table)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "target"),
    [(each, t) for each, usual in MODELS.items() for t in TARGETS if INPUTS or t == usual],
)
def test_a_trained_model_is_the_one_that_runs(build, target, tmp_path):
    model, (x, _), path = build(target), images(INPUTS or 64, seed=100), tmp_path / "model.tflite"
    train(model)
    model.eval()
    expected = nnx.jit(lambda model, x: model(x))(model, x)
    assert len(np.unique(expected.codes)) > 8
    qjax.save(qjax.freeze(model, x), path)

    loaded = qjax.load(path, target=target)
    np.testing.assert_array_equal(loaded(x), expected.dequantize())
    codes = qjax.steps.Quantize.build(target, loaded.integer_inputs[0].grid)(x)
    assert_same(expected.codes, Runtime(path.read_bytes(), target).batch(np.asarray(codes)))

    accelerator = "ethos-u85-256" if build is any_table else "ethos-u55-128"
    options = [f"--accelerator-config={accelerator}", f"--output-dir={tmp_path}"]
    subprocess.run([sys.executable, "-m", "ethosu.vela", path, *options], check=True)
    compiled = decode((tmp_path / "model_vela.tflite").read_bytes())
    assert [op.kind for op in compiled.operators] == ["CUSTOM 'ethos-u'"]
