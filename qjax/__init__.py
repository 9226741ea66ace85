"""Quantized neural networks on JAX and Flax: the network you train is the network that runs."""

import importlib
from typing import TYPE_CHECKING, Any

from qjax import ops, steps, targets
from qjax.formats import BIPOLAR, TERNARY, Int
from qjax.interop import InvalidModelError, UnsupportedModelError, load, save
from qjax.kernels import portable
from qjax.network import Network
from qjax.qarray import Grid, QArray
from qjax.targets import UnsupportedError

if TYPE_CHECKING:
    from qjax import layers
    from qjax.transforms.calibrate import calibrate
    from qjax.transforms.freeze import freeze
    from qjax.transforms.model import QuantizedModel
    from qjax.transforms.quantize import quantize_model
    from qjax.transforms.rules import Rule
    from qjax.transforms.summary import layer_codes, summary
    from qjax.transforms.table import Summary

__all__ = [
    "BIPOLAR",
    "TERNARY",
    "Grid",
    "Int",
    "InvalidModelError",
    "Network",
    "QArray",
    "QuantizedModel",
    "Rule",
    "Summary",
    "UnsupportedError",
    "UnsupportedModelError",
    "calibrate",
    "freeze",
    "layer_codes",
    "layers",
    "load",
    "ops",
    "portable",
    "quantize_model",
    "save",
    "steps",
    "summary",
    "targets",
]


def __getattr__(name: str) -> Any:
    """Imports the Flax-based API lazily, so that running a loaded model never imports Flax."""
    if name == "layers":
        return importlib.import_module("qjax.layers")
    if name in __all__:
        return getattr(importlib.import_module("qjax.transforms"), name)
    raise AttributeError(f"module 'qjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
