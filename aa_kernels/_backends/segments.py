"""Runs a long, thin map as a batch of short segments.

The CPU kernels build a table row for each position along an axis, which on such a map would
outweigh the map. But away from its ends every op repeats with its stride, so each segment can be
treated as a whole map, and its own ends thrown away. For 20 positions, with ends of 2:

    map       a b c d e f g h i j k l m n o p q r s t
    middle    . . c d e f . .
                      . . g h i j . .                    and so on, as one batch
    ends      a b . .                         . . s t    joined, so that they keep their border
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.geometry import Window
from .._core.layout import accumulation_dtype, dense_layout
from .._core.problems import ConvProblem, PoolProblem
from .registry import Launch, Planner

Problem = PoolProblem | ConvProblem

# What each tensor of a kernel is laid out along: the input, the output, the batch or nothing.
SPACES = {
    "blur": "x phase y",
    "blur_transpose": "y phase x",
    "max_blur": "x y",
    "max_blur_backward": "y x x",
    "blur_conv": "x - - y phase y",
    "blur_conv_input_grad": "y - phase x",
}
SHORTEST_SIDE = 8192  # Tables of shorter axes take a few megabytes.
SEGMENT_OUTPUTS = 512
BATCH_VALUES = 2**18
VALUES_PER_TAP = 48  # A map with more than this at each position outweighs its tables.


class Cut(NamedTuple):
    """How to shorten one axis. Lengths count outputs."""

    dim: int
    stride: int  # inputs per output
    end: int  # how far a border reaches into a segment
    kept: int  # between the two ends of a segment
    removed: int  # from the map, to leave a segment
    batch: int  # segments in one call
    windows: tuple[Window, ...]  # of a segment


class Segments(NamedTuple):
    """`number` segments from `offset` on, which each give outputs from `first` to their end.

    With no offset, the map's two ends as one segment. `scale` is a tensor's positions per output.
    """

    cut: Cut
    offset: int | None
    number: int
    first: int

    def empty(self, whole: Tensor, scale: int, channels_last: bool) -> Tensor:
        shape = [self.number * len(whole), *whole.shape[1:]]
        shape[self.cut.dim] -= self.cut.removed * scale
        return dense_layout(shape, channels_last).empty(whole)

    def read(self, whole: Tensor, scale: int, channels_last: bool) -> Tensor:
        short = self.empty(whole, scale, channels_last)
        for part, source in self._pairs(short, whole, scale, only_results=False):
            part.copy_(source)
        return short

    def read_results(self, whole: Tensor, channels_last: bool) -> Tensor:
        """Zeros, but for the outputs that these segments give."""
        short = self.empty(whole, 1, channels_last).zero_()
        for part, source in self._pairs(short, whole, 1, only_results=True):
            part.copy_(source)
        return short

    def write(self, short: Tensor, whole: Tensor, scale: int) -> None:
        for part, target in self._pairs(short, whole, scale, only_results=True):
            target.copy_(part)

    def phases(self, phase: Tensor | None) -> Tensor | None:
        return None if phase is None else phase.repeat(self.number, 1)

    def _pairs(
        self, short: Tensor, whole: Tensor, scale: int, only_results: bool
    ) -> list[tuple[Tensor, Tensor]]:
        """Views of the same places in both tensors."""
        dim, length = self.cut.dim, short.shape[self.cut.dim]
        end, step = self.cut.end * scale, self.cut.kept * scale
        if self.offset is None:
            head = end if only_results else end + step // 2
            tail = length - (end + step if only_results else head)
            return [
                (short.narrow(dim, 0, head), whole.narrow(dim, 0, head)),
                (short.narrow(dim, -tail, tail), whole.narrow(dim, -tail, tail)),
            ]
        span = whole.narrow(dim, self.offset * scale, (self.number - 1) * step + length)
        views = span.unfold(dim, length, step).movedim(dim, 0).movedim(-1, dim + 1)
        first = self.first * scale
        start, size = (first, end + step - first) if only_results else (0, length)
        parts = short.unflatten(0, (self.number, -1))
        return [(parts.narrow(dim + 1, start, size), views.narrow(dim + 1, start, size))]


def cut_of(problem: Problem) -> Cut | None:
    """How to cut the maps, or None if they are not long and thin."""
    _, _, height, width = shape = problem.input_shape
    if max(height, width) <= SHORTEST_SIDE:
        return None
    dim, chain = 2 if height > width else 3, list(_windows(problem).values())
    axes = [window.rows if dim == 2 else window.cols for window in chain]
    stride, reach = 1, 0
    for axis in axes:
        span = (axis.width - 1) * axis.dilation
        pad_after = axis.extent + span - axis.size - axis.pad
        reach += stride * (span + axis.pad + abs(pad_after) + axis.period)
        stride *= axis.stride
    end = 2 * reach // stride + 2
    kept = max(SEGMENT_OUTPUTS, 8 * end)
    removed = min(axes[-1].out, axes[0].size // stride) - kept - 2 * end
    per_position = math.prod(shape) // shape[dim]
    if removed < 2 * kept or per_position > VALUES_PER_TAP * sum(axis.width for axis in axes):
        return None
    shortened, less = [], removed * stride
    for window, axis in zip(chain, axes):
        short = axis._replace(
            size=axis.size - less, extent=axis.extent - less, out=axis.out - less // axis.stride
        )
        shortened.append(window._replace(rows=short) if dim == 2 else window._replace(cols=short))
        less //= axis.stride
    batch = max(BATCH_VALUES // (per_position * kept * stride), 1)
    return Cut(dim, stride, end, kept, removed, batch, tuple(shortened))


def batches(cut: Cut) -> Iterator[Segments]:
    yield Segments(cut, None, 1, 0)
    count, rest = divmod(cut.removed, cut.kept)
    for index in range(0, count + 1, cut.batch):
        yield Segments(cut, index * cut.kept, min(cut.batch, count + 1 - index), cut.end)
    if rest:
        yield Segments(cut, cut.removed, 1, cut.end + cut.kept - rest)


def segmenting(planners: dict[str, Planner]) -> dict[str, Planner]:
    """The same kernels, which now cut the maps that need it."""
    cutting: dict[str, Planner] = {op: partial(_local, planners[op], SPACES[op]) for op in SPACES}
    return (
        planners
        | cutting
        | {
            "blur_conv_weight_grad": partial(_weight_grad, planners["blur_conv_weight_grad"]),
            "choose_phase": partial(_choice, planners["choose_phase"], cutting["blur"]),
            "polyphase_pool": lambda p: None if cut_of(p) else planners["polyphase_pool"](p),
        }
    )


def _windows(problem: Problem) -> dict[str, Window]:
    """In the order that they slide."""
    names = ("pool", "window") if isinstance(problem, PoolProblem) else ("blur", "conv", "outer")
    return {name: getattr(problem, name) for name in names if getattr(problem, name)}


def _launches(plan: Planner, problem: Problem, cut: Cut) -> list[tuple[Segments, Any]]:
    windows: dict[str, Any] = dict(zip(_windows(problem), cut.windows))
    kernels = {}
    for number in {segments.number for segments in batches(cut)}:
        kernels[number] = plan(problem._replace(batch=problem.batch * number, **windows))
    return [(segments, kernels[segments.number]) for segments in batches(cut)]


def _local(plan: Planner, spaces: str, problem: Problem) -> Launch | None:
    """For a kernel each of whose results depends only on its neighbours."""
    cut, last = cut_of(problem), problem.channels_last
    if cut and isinstance(problem, PoolProblem) and not (problem.has_phase or problem.pool):
        # The kernel along rows needs no table, and takes a single column as a row.
        cut = cut if cut.dim == 2 and problem.window.cols.size > 1 else None
    if cut is None:
        return plan(problem)
    launches, scales = _launches(plan, problem, cut), {"x": cut.stride, "y": 1}
    *sources, target = spaces.split()

    def read(segments: Segments, tensor: Tensor | None, space: str) -> Tensor | None:
        if tensor is None or space == "-":
            return tensor
        return (
            segments.phases(tensor)
            if space == "phase"
            else segments.read(tensor, scales[space], last)
        )

    def launch(*tensors: Any) -> None:
        for segments, kernel in launches:
            short = segments.empty(tensors[-1], scales[target], last)
            kernel(*map(partial(read, segments), tensors, sources), short)
            segments.write(short, tensors[-1], scales[target])

    return launch


def _weight_grad(plan: Planner, problem: ConvProblem) -> Launch | None:
    if not (cut := cut_of(problem)):
        return plan(problem)
    dtype, last = accumulation_dtype(problem.dtype), problem.channels_last
    launches = _launches(plan, problem._replace(dtype=dtype), cut)

    def launch(grad: Tensor, x: Tensor, phase: Tensor | None, out: Tensor) -> None:
        total = torch.zeros_like(out, dtype=dtype)
        part = torch.empty_like(total)
        for segments, kernel in launches:
            share = segments.read_results(grad, last).to(dtype)
            kernel(
                share, segments.read(x, cut.stride, last).to(dtype), segments.phases(phase), part
            )
            total += part
        out.copy_(total)

    return launch


def _choice(plan: Planner, plan_blur: Planner, problem: PoolProblem) -> Launch | None:
    """A norm needs the whole map, so that is blurred first."""
    window = problem.window
    if window.only_copies or not cut_of(problem):
        return plan(problem)
    wide = problem._replace(dtype=accumulation_dtype(problem.dtype))
    rows, cols = (axis._replace(stride=1, period=1, out=axis.extent) for axis in window[:2])
    unstrided = window._replace(rows=rows, cols=cols)
    blur: Any = plan_blur(wide._replace(has_phase=False, window=unstrided, p=None))
    rows, cols = (axis._replace(width=1, pad=0) for axis in window[:2])
    choose: Any = plan(wide._replace(window=Window(rows, cols, window.mode, (1.0,), (1.0,))))

    def launch(x: Tensor, phase: Tensor) -> None:
        blurred = torch.empty_like(x, dtype=wide.dtype)
        blur(x.to(wide.dtype), None, blurred)
        choose(blurred, phase)

    return launch
