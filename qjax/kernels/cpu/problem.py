"""A convolution's operands and shapes, and the search that its plans share."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from qjax.kernels.cpu.blocks import Axis, Block
from qjax.kernels.cpu.call import CACHE_BYTES, Call, Schedule
from qjax.kernels.cpu.encoding import Encoding, weight_range
from qjax.kernels.cpu.epilogue import SumsEpilogue
from qjax.kernels.cpu.panels import Panels
from qjax.kernels.program import Program
from qjax.kernels.sources import Conv

_SHARED_LINE_CYCLES = 30


@dataclasses.dataclass(frozen=True)
class Problem:
    """A convolution to generate. `kernel` is a NumPy array if it is known."""

    conv: Conv
    axes: tuple[Axis, ...]
    shape: tuple[int, ...]
    x: Any
    kernel: Any
    zero_point: Any
    bias: Any
    program: Program
    others: Sequence[Any]

    @property
    def channels(self) -> int:
        return self.kernel.shape[-2] * self.conv.groups

    @property
    def has_byte_weights(self) -> bool:
        low, high = weight_range(self.conv)
        return low >= -128 and high <= 127

    def schedule(
        self, call: Call, blocks: int, parts: int, work: float, weights: int, others: int
    ) -> Schedule:
        """Adds the weights' cost to tasks of `work` cycles that touch `others` other bytes."""
        # Weights miss the L2 cache on a thread's first task, or on every task if they do not fit.
        stay = weights / parts + others <= CACHE_BYTES
        misses = min(1, call.cores / (blocks * parts)) if stay else 1
        # Threads that split the features contend for the cache lines where their parts meet.
        work += (parts > 1) * _SHARED_LINE_CYCLES * math.prod(self.shape[:-1]) / blocks
        cycles, workers = call.schedule(blocks * parts, work + misses * weights / parts / 40)
        # XLA packs weights that are not constants again on each call.
        return Schedule(cycles + (0 if self.conv.constant else 0.5 * weights), workers)

    def panels(self, call: Call, encoding: Encoding, rows: int) -> list[Panels]:
        choices = Panels.choices(call.isa, encoding, self.conv.groups, self.kernel, rows)
        return [each for each in choices if not (self.program.packs and each.tile.width % 8)]

    def epilogue(self, call: Call, counts: Sequence[int], widths: Sequence[int]) -> SumsEpilogue:
        return SumsEpilogue(call, self.program, self.others, self.shape, counts, widths)

    def stage(self, call: Call, block: Block, encoding: Encoding) -> Any:
        x, zero_point = call.input(self.x), call.input(self.zero_point).load()
        return encoding.staging(call, block, x, self.x.shape[-1], zero_point, self.conv.is_packed)


Plan = TypeVar("Plan", bound=Any)


def refine(
    call: Call,
    plan: Callable[[Panels, Block, int], Plan],
    usual: Panels,
    options: Sequence[Panels],
    blocks: Iterable[Block],
    any_height: bool = False,
) -> Iterator[Plan]:
    """Prunes the search: ranks the blockings with `usual`, and tries the best with each option.

    With `any_height`, the ranking also tries its tile's other heights, as blocks of few rows need.
    """
    alike = (each for each in options if each.tile.width == usual.tile.width)
    ranking = [each for each in alike if each.merged == usual.merged] if any_height else [usual]

    def cuts(panels: Panels, block: Block) -> Iterator[Plan]:
        most = len(panels.first_features)
        for parts in sorted({1, *(min(n * call.cores, most) for n in (1, 2, 4))}):
            yield plan(panels, block, parts)

    plans = (p for each in itertools.product(ranking, blocks) for p in cuts(*each))
    rough = sorted(plans, key=lambda p: p.schedule(call))
    # Also try one part for each core, which may win with panels that divide more evenly.
    even = (p for p in rough if p.parts == min(call.cores, len(usual.first_features)))
    for panels, each in itertools.product(options, [*rough[:3], *itertools.islice(even, 1)]):
        yield plan(panels, each.block, min(each.parts, len(panels.first_features)))
