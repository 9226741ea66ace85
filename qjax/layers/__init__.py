"""Flax NNX modules that take and return `QArray`s, and train with straight-through gradients."""

from qjax.layers.arithmetic import Add, Mul, Subtract
from qjax.layers.base import Layer
from qjax.layers.concatenate import Concatenate
from qjax.layers.conv import BatchNorm, Conv, ConvTranspose, Dense
from qjax.layers.elementwise import Dropout, Move, Quantize
from qjax.layers.functions import MultiThreshold, Softmax, Table, TopLabels
from qjax.layers.linear import Linear
from qjax.layers.pools import AvgPool, MaxPool, Mean, SumPool
from qjax.layers.quantizer import Quantizer
from qjax.layers.watch import watching

__all__ = [
    "Add",
    "AvgPool",
    "BatchNorm",
    "Concatenate",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Layer",
    "Linear",
    "MaxPool",
    "Mean",
    "Move",
    "Mul",
    "MultiThreshold",
    "Quantize",
    "Quantizer",
    "Softmax",
    "Subtract",
    "SumPool",
    "Table",
    "TopLabels",
    "watching",
]
