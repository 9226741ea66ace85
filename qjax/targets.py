"""The runtimes whose codes qjax reproduces, each as a row of rule names."""

import dataclasses

from qjax.formats import Format, Int, format_of


class UnsupportedError(ValueError):
    """A target cannot run an operation, or qjax cannot give exactly that target's codes for it."""


@dataclasses.dataclass(frozen=True)
class Target:
    """Which arithmetic a runtime uses for each operation. `qjax.steps` implements the rules.

    Attributes:
        file: The kind of file that it runs: `"tflite"`, `"onnx"` or `"qonnx"`.
        activations: The types in which it stores activations; `None` if it takes any format.
        weights: The same for weights.
        quantize: How a float becomes a code.
        bounds: How the limits of a fused activation become codes.
        conv: How a convolution's sums are rounded; `"thresholds"` leaves them to a later step.
        dense: The same for a dense layer.
        elementwise: Whose addition, multiplication and unary functions it has.
        table: How it fills the table of a smooth function: a rule of `ops.make_lut`.
        average: Whose average pool it has.
        mean: Whose mean it has.
        softmax: Whose softmax it has.
    """

    name: str
    file: str
    activations: tuple[Int, ...] | None
    weights: tuple[Int, ...] | None
    quantize: str
    bounds: str
    conv: str
    dense: str
    elementwise: str
    table: str
    average: str | None
    mean: str | None
    softmax: str | None

    def require(self, *formats: Format, weights: bool = False) -> None:
        """Checks that the runtime has a type that stores each of these formats."""
        stored = self.weights if weights else self.activations
        for format in formats:
            if stored and not (isinstance(format, Int) and format_of(format.dtype) in stored):
                kind = "weights" if weights else "activations"
                raise self.refusal(f"{format} {kind}; it stores {', '.join(map(str, stored))}")

    def for_formats(self, *formats: Format) -> "Target":
        """The rules for an operation on these formats: XNNPACK leaves 16-bit ones to LiteRT."""
        is_left = self.bounds == "xnnpack" and not are_bytes(*formats)
        return dataclasses.replace(self, bounds="half_away") if is_left else self

    def refusal(self, what: str) -> UnsupportedError:
        """The error for something that this target cannot do."""
        return UnsupportedError(f"target {self.name!r} has no exact form of {what}")


def are_bytes(*formats: Format) -> bool:
    """Whether an operation takes a runtime's 8-bit kernel. One wider tensor makes it 16-bit."""
    return all(format.bits <= 8 for format in formats)


_BYTES = (Int(8), Int(8, signed=False))

_MICRO = Target(
    name="tflite-micro",
    file="tflite",
    activations=(Int(8), Int(16)),
    weights=(Int(8),),
    quantize="half_away",
    bounds="half_away",
    conv="double",
    dense="double",
    elementwise="micro",
    table="litert",
    average="raw_codes",
    mean="double",
    softmax="fixed_point",
)
_REFERENCE = dataclasses.replace(
    _MICRO, name="litert-reference", dense="float64", elementwise="litert"
)
_XNNPACK = dataclasses.replace(
    _REFERENCE,
    name="litert",
    quantize="reciprocal",
    bounds="xnnpack",
    conv="float32",
    dense="float32",
    elementwise="xnnpack",
    mean="xnnpack",
    softmax="litert",
)
_ONNXRUNTIME = Target(
    name="onnxruntime",
    file="onnx",
    activations=_BYTES,
    weights=_BYTES,
    quantize="half_even",
    bounds="half_even",
    conv="float32",
    dense="float32",
    elementwise="mlas",
    table="onnxruntime",
    average="mlas",
    mean="mlas",
    softmax="mlas",
)
_FINN = Target(
    name="finn",
    file="qonnx",
    activations=None,
    weights=None,
    quantize="offset_first",
    bounds="offset_first",
    conv="thresholds",
    dense="thresholds",
    elementwise="float",
    table="onnxruntime",
    average=None,
    mean=None,
    softmax=None,
)

TARGETS = {each.name: each for each in (_MICRO, _REFERENCE, _XNNPACK, _ONNXRUNTIME, _FINN)}


def get(target: str | Target) -> Target:
    """Looks a target up by name.

    Example:
        >>> qjax.targets.get("tflite-micro").conv
        'double'
    """
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(map(repr, TARGETS))}; got {target!r}")
    return TARGETS[target]
