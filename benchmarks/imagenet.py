"""ResNet-18, MobileNetV2 and V3 in plain Flax, with torchvision's shapes and random weights."""

import functools
import math

import jax
import numpy as np
from flax import nnx


class Residual(nnx.Module):
    def __init__(self, branch, shortcut=()):
        self.branch, self.shortcut = nnx.Sequential(*branch), nnx.data(shortcut or None)

    def __call__(self, x):
        skip = self.shortcut(x) if self.shortcut else x
        return self.branch(x) + skip


class SqueezeExcite(nnx.Module):
    def __init__(self, rngs, channels):
        narrow = 8 * math.ceil(channels / 32)
        self.squeeze, self.excite = _dense(rngs, channels, narrow), _dense(rngs, narrow, channels)

    def __call__(self, x):
        gate = nnx.hard_sigmoid(self.excite(nnx.relu(self.squeeze(_mean(x)))))
        return x * gate[:, None, None]


def resnet18(rngs):
    conv = functools.partial(_conv_norm, rngs)
    pool = functools.partial(
        nnx.max_pool, window_shape=(3, 3), strides=(2, 2), padding=[(1, 1)] * 2
    )
    layers, channels = [conv(3, 64, 7, 2), nnx.relu, pool], 64
    for features in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = features // channels
        branch = [conv(channels, features, 3, stride), nnx.relu, conv(features, features, 3)]
        layers += [Residual(branch, stride > 1 and conv(channels, features, 1, stride)), nnx.relu]
        channels = features
    return nnx.Sequential(*layers, _mean, nnx.Linear(channels, 1000, rngs=rngs))


def mobilenet_v2(rngs):
    conv = functools.partial(_conv_norm, rngs)
    layers = [conv(3, 32, 3, 2), nnx.relu6, conv(32, 32, 3, groups=32), nnx.relu6, conv(32, 16, 1)]
    channels = 16
    stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for features, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = 6 * channels
            branch = [conv(channels, wide, 1), nnx.relu6, conv(wide, wide, 3, stride, wide)]
            branch += [nnx.relu6, conv(wide, features, 1)]
            layers += [Residual(branch)] if features == channels else branch
            channels = features
    head = [conv(channels, 1280, 1), nnx.relu6, _mean, nnx.Linear(1280, 1000, rngs=rngs)]
    return nnx.Sequential(*layers, *head)


def mobilenet_v3_small(rngs):
    conv = functools.partial(_conv_norm, rngs)
    layers, channels = [conv(3, 16, 3, 2), nnx.hard_swish], 16
    # Each block's window, expanded width, features and stride.
    blocks = [(3, 16, 16, 2), (3, 72, 24, 2), (3, 88, 24, 1), (5, 96, 40, 2), (5, 240, 40, 1)]
    blocks += [(5, 240, 40, 1), (5, 120, 48, 1), (5, 144, 48, 1), (5, 288, 96, 2)]
    for size, wide, features, stride in [*blocks, (5, 576, 96, 1), (5, 576, 96, 1)]:
        activation = nnx.relu if size == 3 else nnx.hard_swish
        branch = [] if wide == channels else [conv(channels, wide, 1), activation]
        branch += [conv(wide, wide, size, stride, wide), activation]
        branch += [] if features == 24 else [SqueezeExcite(rngs, wide)]
        branch += [conv(wide, features, 1)]
        layers += [Residual(branch)] if (features, stride) == (channels, 1) else branch
        channels = features
    head = [conv(channels, 576, 1), nnx.hard_swish, _mean, _dense(rngs, 576, 1024), nnx.hard_swish]
    return nnx.Sequential(*layers, *head, _dense(rngs, 1024, 1000))


def _dense(rngs, channels, features):
    return nnx.Linear(channels, features, kernel_init=_normal, rngs=rngs)


def _conv_norm(rngs, channels, features, size, stride=1, groups=1):
    options = {"padding": size // 2, "feature_group_count": groups, "use_bias": False}
    conv = nnx.Conv(
        channels, features, (size, size), stride, **options, kernel_init=_normal, rngs=rngs
    )
    return nnx.Sequential(conv, nnx.BatchNorm(features, momentum=0.9, rngs=rngs))


def _normal(key, shape, dtype):
    """Drawn in NumPy, since JAX would compile a generator for each shape."""
    values = np.random.default_rng(np.asarray(jax.random.key_data(key))).standard_normal(
        shape, dtype
    )
    return jax.device_put(values / math.sqrt(math.prod(shape[:-1])))


def _mean(x):
    return x.mean((1, 2))
