"""The table that `summary` returns, as text and as HTML."""

import dataclasses
import html
from typing import Any

from qjax.formats import Format


@dataclasses.dataclass(frozen=True)
class Row:
    """One layer of a `Summary`. Counts are for one example; `None` means that it does not apply.

    Attributes:
        shape: That of its result, without the batch.
        weights: The kernel's format.
        activations: The result's format; `None` for floats.
        macs: Multiply-accumulates.
        bit_operations: `macs` times the widths of both factors.
        weight_bytes: The kernel's size when packed at its format's width.
        accumulator_bits: The signed width that holds its sums and bias for any input.
        clipped: The share of the float model's values that lie outside its range. A `Network`
            has no float model, so there it is the share of codes at a limit other than zero.
        snr: Signal-to-noise ratio against the float model in dB, with all earlier layers' noise.
            For a concatenation it is that of the worst part.
        is_float: It computes in floats, outside the promise of equal codes.
    """

    name: str
    operation: str
    shape: tuple[int, ...]
    activations: Format | None
    is_float: bool
    weights: Format | None = None
    macs: int | None = None
    bit_operations: int | None = None
    weight_bytes: int | None = None
    accumulator_bits: int | None = None
    clipped: float | None = None
    snr: float | None = None


# Each column's field, heading and format. The first few hold text, and the rest numbers.
_COLUMNS = (
    ("name", "layer", ""),
    ("operation", "operation", ""),
    ("shape", "shape", ""),
    ("weights", "weights", ""),
    ("activations", "result", ""),
    ("macs", "MACs", ","),
    ("bit_operations", "bit ops", ","),
    ("weight_bytes", "weight bytes", ","),
    ("accumulator_bits", "acc bits", "d"),
    ("clipped", "clipped", ".2%"),
    ("snr", "SNR dB", ".1f"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table that prints in a terminal and renders in a notebook.

    Attributes:
        rows: Each layer's `Row` by name, in the order in which they run.

    Example:
        >>> model = nnx.Sequential(qjax.layers.Quantize(target="litert", range=(0, 1)))
        >>> table = qjax.summary(model, jnp.array([[0.2, 7.0]]))
        >>> table.rows["layers/0"].clipped, table.total("macs")
        (0.5, 0)
    """

    rows: dict[str, Row]

    def total(self, field: str) -> int:
        """The sum of `"macs"`, `"bit_operations"` or `"weight_bytes"` over the layers."""
        return sum(getattr(row, field) or 0 for row in self.rows.values())

    def __repr__(self) -> str:
        lines = self._cells()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        specs = [
            f"{'>' if spec else '<'}{n}" for (*_, spec), n in zip(_COLUMNS, widths, strict=True)
        ]
        return "\n".join("  ".join(map(format, line, specs)).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        lines = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line)
            for number, line in enumerate(self._cells())
            for tag in ["td" if number else "th"]
        )
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"

    def _cells(self) -> list[list[str]]:
        totals = {field: self.total(field) for field in ("macs", "bit_operations", "weight_bytes")}
        lines = [
            vars(row) | {"operation": row.operation + " [float]" * row.is_float}
            for row in self.rows.values()
        ]
        return [[heading for _, heading, _ in _COLUMNS]] + [
            [_cell(line.get(field), spec) for field, _, spec in _COLUMNS]
            for line in [*lines, {"name": "total", **totals}]
        ]


def _cell(value: Any, spec: str) -> str:
    text = "" if value is None else format(value, spec)
    # A name from a file could hold a terminal's control codes.
    return text if text.isprintable() else repr(text)
