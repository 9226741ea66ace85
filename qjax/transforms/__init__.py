"""Whole-model transforms: from a float model to a quantized one, and on to a frozen network."""

from qjax.transforms.calibrate import calibrate
from qjax.transforms.freeze import freeze
from qjax.transforms.model import QuantizedModel
from qjax.transforms.quantize import quantize_model
from qjax.transforms.rules import Rule
from qjax.transforms.summary import layer_codes, summary
from qjax.transforms.table import Summary

__all__ = [
    "QuantizedModel",
    "Rule",
    "Summary",
    "calibrate",
    "freeze",
    "layer_codes",
    "quantize_model",
    "summary",
]
