"""The operations of a frozen network: integer constants, and how each target derives them.

A step whose arithmetic depends on the target has a `build(target, *input grids, output grid, ...)`
constructor. It takes known or traced values, gives the same integers for both, and raises
`targets.UnsupportedError` for what it cannot match. The other steps are constructed directly.
"""

from qjax.steps.activations import CLIPS
from qjax.steps.base import Step
from qjax.steps.binary import Add, Mul, Prelu
from qjax.steps.convert import Dequantize, Quantize, Requantize, Threshold
from qjax.steps.floats import Arithmetic, Function
from qjax.steps.host import UNBOUNDED, Activation
from qjax.steps.labels import ArgMax, TopK
from qjax.steps.linear import Linear, quantize_bias
from qjax.steps.pools import AvgPool, MaxPool, Mean, SumPool
from qjax.steps.shapes import (
    Concatenate,
    Constant,
    DepthToSpace,
    Pad,
    Reshape,
    Resize,
    Slice,
    Transpose,
)
from qjax.steps.softmax import Softmax
from qjax.steps.unary import Table

__all__ = [
    "CLIPS",
    "UNBOUNDED",
    "Activation",
    "Add",
    "ArgMax",
    "Arithmetic",
    "AvgPool",
    "Concatenate",
    "Constant",
    "DepthToSpace",
    "Dequantize",
    "Function",
    "Linear",
    "MaxPool",
    "Mean",
    "Mul",
    "Pad",
    "Prelu",
    "Quantize",
    "Requantize",
    "Reshape",
    "Resize",
    "Slice",
    "Softmax",
    "Step",
    "SumPool",
    "Table",
    "Threshold",
    "TopK",
    "Transpose",
    "quantize_bias",
]
