"""Random Flax networks with random rules give the same codes in every form, and stay accurate.

QJAX_TEST_NETWORKS sets how many networks each target gets.
"""

import functools
import os
from random import Random

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import strategies as st

import qjax
from qjax import Int
from tests.transforms.models import Net, data, evaluated, unsettled
from tests.transforms.test_quantize import assert_runtime_agrees

NETWORKS = int(os.environ.get("QJAX_TEST_NETWORKS", 1))
CHANNELS = 4
X = data(32, 5, 4, CHANNELS)
FUNCTIONS = {
    "none": lambda x: x,
    "relu": nnx.relu,
    "relu6": nnx.relu6,
    "clip": lambda x: jnp.clip(x, -0.7, 1.3),
    "leaky_relu": functools.partial(nnx.leaky_relu, negative_slope=0.2),
    "sigmoid": nnx.sigmoid,
    "tanh": jnp.tanh,
    "silu": nnx.silu,
    "hard_swish": nnx.hard_swish,
    "elu": nnx.elu,
    "gelu": nnx.gelu,
    "sin": jnp.sin,
}
MOVES = {
    "none": lambda x: x,
    "max pool": lambda x: nnx.max_pool(x, (2, 2), (1, 2), "SAME"),
    "average pool": lambda x: nnx.avg_pool(x, (2, 3), (2, 1), "SAME"),
    "pad": lambda x: jnp.pad(x, ((0, 0), (1, 0), (0, 1), (0, 0))),
    "reverse": lambda x: x[:, ::-1],
    "transpose": lambda x: x.swapaxes(1, 2),
    "repeat": lambda x: x.repeat(2, 1),
}
JOINS = {
    "none": lambda x, y: y,
    "add": jnp.add,
    "add, relu": lambda x, y: nnx.relu(x + y),
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "gate": lambda x, y: x * nnx.sigmoid(y.mean((1, 2), keepdims=True)),
    "concatenate": lambda x, y: jnp.concatenate([x, y], 2),
}
ENDS = {
    "none": lambda x: x,
    "mean": lambda x: x.mean((1, 2)),
    "max": lambda x: x.max((1, 2)),
    "flatten": lambda x: x.reshape(len(x), -1),
}
SQUARE = functools.partial(nnx.Conv, CHANNELS, CHANNELS)
LAYERS = {
    "conv": functools.partial(SQUARE, (3, 3)),
    "dilated": functools.partial(SQUARE, (2, 3), kernel_dilation=(2, 1), use_bias=False),
    "grouped": functools.partial(SQUARE, (1, 3), feature_group_count=2),
    "depthwise": functools.partial(SQUARE, (3, 3), feature_group_count=CHANNELS),
    "dense": functools.partial(nnx.Linear, CHANNELS, CHANNELS),
    # These change the size, so nothing joins their result to their input.
    "strided": functools.partial(SQUARE, (3, 2), 2, padding=((1, 2), (1, 0))),
    "transposed": functools.partial(nnx.ConvTranspose, CHANNELS, CHANNELS, (3, 2), (2, 1)),
}


class Block(nnx.Module):
    def __init__(self, rngs, layer, has_norm, function, join, move):
        self.layer = LAYERS[layer](rngs=rngs)
        self.norm = nnx.BatchNorm(CHANNELS, rngs=rngs) if has_norm else FUNCTIONS["none"]
        self.function, self.join, self.move = function, join, move

    def __call__(self, x):
        y = FUNCTIONS[self.function](self.norm(self.layer(x)))
        return MOVES[self.move](JOINS[self.join](x, y) if x.shape == y.shape else y)


def random_model(random, target):
    """It avoids only what docs/targets.md says that the target lacks."""
    lacks = {"tflite-micro": ("gelu", "sin"), "onnxruntime": ("subtract",), "finn": ("softmax",)}

    def pick(options):
        return random.choice([each for each in options if each not in lacks.get(target, ())])

    parts = (LAYERS, (False, True), FUNCTIONS, JOINS, MOVES)
    blocks = [[*map(pick, parts)] for _ in range(random.randint(1, 3))]
    end, last, rngs = pick(ENDS), pick(("none", "none", "softmax")), nnx.Rngs(random.randrange(99))
    hypothesis.note(f"{blocks=}, {end=}, {last=}")
    body = nnx.Sequential(*(Block(rngs, *each) for each in blocks), ENDS[end])
    head = nnx.Linear(nnx.eval_shape(lambda body: body(X), body).shape[-1], 5, rngs=rngs)
    finish = nnx.softmax if last == "softmax" else FUNCTIONS[last]
    return unsettled(Net(lambda m, x: finish(m.head(m.body(x))), body=body, head=head))


def random_formats(random, target):
    has_words = qjax.targets.get(target).file == "tflite"
    return {
        "weights": random.choice([Int(8), Int(8), Int(6), Int(7, narrow=True)]),
        "activations": Int(random.choice([8, 8, 6, 5, *([16, 16, 12] if has_words else [7])])),
    }


def decibels(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())


def check(random, target, folder):
    model, defaults = random_model(random, target), random_formats(random, target)
    convert = functools.partial(qjax.quantize_model, model, X, **defaults, target=target)
    names = [name for name, layer in convert().layers.items() if getattr(layer, "output", None)]
    chosen = random.sample(names, random.randint(1, len(names)))
    rules = {name: qjax.Rule(**random_formats(random, target)) for name in chosen}
    hypothesis.note(f"{defaults=}, {rules=}")
    qmodel = convert(rules=rules)
    qjax.calibrate(qmodel, [X], progress=False)

    expected, frozen = evaluated(qmodel, X), qjax.freeze(qmodel, X)
    np.testing.assert_array_equal(frozen(X), expected)
    assert_runtime_agrees(frozen, X, folder)
    (file,) = folder.iterdir()
    np.testing.assert_array_equal(qjax.load(file, target=target)(X), expected)

    # A bit is worth 6 dB, less an allowance for the noise of all the layers. Weights may have 6.
    narrowest = min(each.activations.bits for each in [qjax.Rule(**defaults), *rules.values()])
    assert decibels(evaluated(model, X), expected) > 6 * min(narrowest, 6) - 22


@pytest.mark.slow
@pytest.mark.parametrize("target", qjax.targets.TARGETS)
def test_evaluation_the_frozen_network_and_the_runtime_agree(target, tmp_path):
    # A network takes seconds to compile, which is too slow to shrink.
    @hypothesis.settings(max_examples=NETWORKS, phases=[hypothesis.Phase.generate])
    @hypothesis.given(st.integers(0, 2**32))
    def test(seed):
        check(Random(f"{target} {seed}"), target, tmp_path)

    test()
