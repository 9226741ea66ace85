"""Small models that between them hold every kind of layer. They take `X` and return floats."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import qjax
from qjax import Int, layers, steps

X = np.float32(np.random.default_rng(0).normal(size=(8, 4, 4, 4)))
# Enough examples for the Hopper kernels.
LARGE_X = np.float32(np.random.default_rng(1).normal(size=(1024, 4, 4, 4)))
INT8 = Int(8)


class Branches(nnx.Module):
    def __init__(self, target):
        common = {"weights": INT8, "activations": INT8, "target": target, "rngs": nnx.Rngs(0)}
        self.input = layers.Quantize(target=target)
        self.stem = layers.Conv(4, 4, (3, 3), batch_norm=True, activation="relu6", **common)
        self.table = layers.Table("tanh", INT8, target=target)
        self.mul, self.add = layers.Mul(INT8, target=target), layers.Add(INT8, target=target)
        self.pool = layers.AvgPool(2, 2, target=target)
        self.mean = layers.Mean(INT8, target=target)
        self.head = layers.Dense(4, 4, **common)
        self.softmax = layers.Softmax(target=target)

    def __call__(self, x):
        x = self.input(x)
        y = self.add(x, self.mul(self.stem(x), self.table(x)))
        return self.softmax(self.head(self.mean(self.pool(y)))).dequantize()


class Moves(nnx.Module):
    def __init__(self, target):
        common = {"weights": INT8, "activations": INT8, "target": target, "rngs": nnx.Rngs(0)}
        self.input = layers.Quantize(target=target)
        self.pool = layers.MaxPool(2, 2)
        self.up = layers.ConvTranspose(4, 4, (2, 2), strides=2, **common)
        self.resize = layers.Move(steps.Resize.nearest((2, 2), (3, 3)))
        self.pad = layers.Move(steps.Pad(((0, 1), (1, 0), (0, 0))))
        self.join = layers.Concatenate(INT8, target=target)
        self.table = layers.Table(jnp.sin, INT8, target=target)

    def __call__(self, x):
        x = self.pool(self.input(x))
        y = self.table(self.join(self.up(x), self.pad(self.resize(x))))
        return y[:, 1:].reshape(x.shape[0], 96).dequantize()


def low_bit():
    common = {"weights": Int(4), "target": "finn", "rngs": nnx.Rngs(0)}
    return nnx.Sequential(
        layers.Quantize(target="finn"),
        layers.Conv(4, 8, (2, 2), activations=Int(4), activation="relu", batch_norm=True, **common),
        layers.SumPool(2, 2, activations=Int(4, signed=False)),
        layers.Conv(8, 8, (1, 1), activations=None, **common),
        layers.MultiThreshold(8, Int(3), scale=0.25),
        lambda x: x.reshape(x.shape[0], 32),
        layers.Dense(32, 4, activations=None, **common),
        qjax.QArray.dequantize,
    )


def converted():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(4, 4, (3, 3), feature_group_count=4, rngs=rngs),
        nnx.relu,
        lambda x: x.reshape(x.shape[0], 64),
        nnx.Linear(64, 4, rngs=rngs),
    )
    return qjax.quantize_model(model, X, weights=INT8, activations=INT8, target="litert")


MODELS = {
    "branches": lambda: Branches("tflite-micro"),
    "low bit": low_bit,
    "onnx branches": lambda: Branches("onnxruntime"),
    "moves": lambda: Moves("litert"),
    "converted": converted,
}


def calibrated(name):
    """The model in evaluation mode, with ranges for `X`."""
    model = MODELS[name]()
    qjax.calibrate(model, [X])
    model.eval()
    return model
