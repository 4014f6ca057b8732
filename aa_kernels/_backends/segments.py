"""Runs a long, thin map as a batch of short segments.

The CPU kernels build a table row for each position along an axis, which on such a map would
outweigh the map. But away from its ends every op repeats with its stride, so each segment can be
treated as a whole map, and its own ends thrown away. For 20 positions, with ends of 2:

    map       a b c d e f g h i j k l m n o p q r s t
    middle    . . c d e f . .
                      . . g h i j . .                    and so on, as one batch
    ends      a b . .                         . . s t    joined, so that they keep their border
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.geometry import Window
from .._core.layout import accumulation_dtype, empty_maps
from .kernels import ConvProblem
from .native import NativeKernels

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
        return empty_maps(whole, shape, channels_last)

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


def cut_of(x: Tensor, *windows: Window | None) -> Cut | None:
    """How to cut `x` for a chain of windows, or None if it is not long and thin."""
    _, _, height, width = x.shape
    if max(height, width) <= SHORTEST_SIDE:
        return None
    dim, chain = 2 if height > width else 3, [window for window in windows if window]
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
    per_position = x.numel() // x.shape[dim]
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


def _fill(
    out: Tensor,
    scale: int,
    cut: Cut,
    channels_last: bool,
    sources: Sequence[tuple[Tensor, int]],
    launch: Callable[..., None],
) -> None:
    """Calls `launch(segments, *short sources, short out)` until `out` is full."""
    for segments in batches(cut):
        short = segments.empty(out, scale, channels_last)
        launch(segments, *(segments.read(*source, channels_last) for source in sources), short)
        segments.write(short, out, scale)


def _short_problem(problem: ConvProblem, segments: Segments) -> ConvProblem:
    blur, conv, outer = (*segments.cut.windows, None)[:3]
    assert blur and conv
    return problem._replace(
        batch=problem.batch * segments.number, blur=blur, conv=conv, outer=outer
    )


class SegmentingKernels(NativeKernels):
    """Each method hands a map that needs no cut straight to its kernel."""

    def blur(
        self, x: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window
    ) -> None:
        kernel = super().blur
        if not (cut := _blur_cut(x, phase, window)):
            return kernel(x, phase, out, channels_last, window)

        def launch(segments: Segments, x: Tensor, out: Tensor) -> None:
            kernel(x, segments.phases(phase), out, channels_last, *cut.windows)

        _fill(out, 1, cut, channels_last, [(x, cut.stride)], launch)

    def blur_transpose(
        self, grad: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window
    ) -> None:
        kernel = super().blur_transpose
        if not (cut := _blur_cut(out, phase, window)):
            return kernel(grad, phase, out, channels_last, window)

        def launch(segments: Segments, grad: Tensor, out: Tensor) -> None:
            kernel(grad, segments.phases(phase), out, channels_last, *cut.windows)

        _fill(out, cut.stride, cut, channels_last, [(grad, 1)], launch)

    def choose_phase(
        self, x: Tensor, phase: Tensor, channels_last: bool, window: Window, p: float
    ) -> None:
        if _has_taps(window) and cut_of(x, window):  # A norm needs the whole map: blur it first.
            rows, cols = (a._replace(stride=1, period=1, out=a.extent) for a in window[:2])
            wide = x.to(accumulation_dtype(x.dtype))
            x = empty_maps(wide, x.shape, channels_last)
            self.blur(wide, None, x, channels_last, window._replace(rows=rows, cols=cols))
            rows, cols = (axis._replace(width=1, pad=0) for axis in window[:2])
            window = Window(rows, cols, window.mode, (1.0,), (1.0,))
        super().choose_phase(x, phase, channels_last, window, p)

    def polyphase_pool(
        self, x: Tensor, phase: Tensor, out: Tensor, channels_last: bool, window: Window, p: float
    ) -> None:
        if not cut_of(x, window):
            return super().polyphase_pool(x, phase, out, channels_last, window, p)
        self.choose_phase(x, phase, channels_last, window, p)
        self.blur(x, phase, out, channels_last, window)

    def max_blur(
        self, x: Tensor, out: Tensor, channels_last: bool, pool: Window, window: Window
    ) -> None:
        kernel = super().max_blur
        if not (cut := cut_of(x, pool, window)):
            return kernel(x, out, channels_last, pool, window)

        def launch(_: Segments, x: Tensor, out: Tensor) -> None:
            kernel(x, out, channels_last, *cut.windows)

        _fill(out, 1, cut, channels_last, [(x, cut.stride)], launch)

    def max_blur_backward(
        self,
        grad: Tensor,
        x: Tensor,
        out: Tensor,
        channels_last: bool,
        pool: Window,
        window: Window,
    ) -> None:
        kernel = super().max_blur_backward
        if not (cut := cut_of(x, pool, window)):
            return kernel(grad, x, out, channels_last, pool, window)

        def launch(_: Segments, grad: Tensor, x: Tensor, out: Tensor) -> None:
            kernel(grad, x, out, channels_last, *cut.windows)

        _fill(out, cut.stride, cut, channels_last, [(grad, 1), (x, cut.stride)], launch)

    def blur_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        exponent: Tensor | None,
        phase: Tensor | None,
        out: Tensor,
        problem: ConvProblem,
    ) -> None:
        kernel = super().blur_conv
        if not (cut := cut_of(x, problem.blur, problem.conv, problem.outer)):
            return kernel(x, weight, bias, exponent, phase, out, problem)

        def launch(segments: Segments, x: Tensor, out: Tensor) -> None:
            powers = None if exponent is None else segments.read(exponent, 1, False)
            short = _short_problem(problem, segments)
            kernel(x, weight, bias, powers, segments.phases(phase), out, short)

        _fill(out, 1, cut, problem.channels_last, [(x, cut.stride)], launch)

    def blur_conv_input_grad(
        self, grad: Tensor, weight: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
    ) -> None:
        kernel = super().blur_conv_input_grad
        if not (cut := cut_of(out, problem.blur, problem.conv, problem.outer)):
            return kernel(grad, weight, phase, out, problem)

        def launch(segments: Segments, grad: Tensor, out: Tensor) -> None:
            kernel(grad, weight, segments.phases(phase), out, _short_problem(problem, segments))

        _fill(out, cut.stride, cut, problem.channels_last, [(grad, 1)], launch)

    def blur_conv_weight_grad(
        self, grad: Tensor, x: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
    ) -> None:
        kernel = super().blur_conv_weight_grad
        if not (cut := cut_of(x, problem.blur, problem.conv, problem.outer)):
            return kernel(grad, x, phase, out, problem)
        total = torch.zeros_like(out, dtype=accumulation_dtype(out.dtype))
        part, channels_last = torch.empty_like(total), problem.channels_last
        for segments in batches(cut):
            share = segments.read_results(grad, channels_last).to(total.dtype)
            maps = segments.read(x, cut.stride, channels_last).to(total.dtype)
            kernel(share, maps, segments.phases(phase), part, _short_problem(problem, segments))
            total += part
        out.copy_(total)


def _blur_cut(x: Tensor, phase: Tensor | None, window: Window) -> Cut | None:
    """Without a phase, the kernel along rows needs no table, and takes a single column as a row."""
    cut = cut_of(x, window)
    return cut if cut and (phase is not None or (cut.dim == 2 and window.cols.size > 1)) else None


def _has_taps(window: Window) -> bool:
    return (window.row_taps, window.col_taps) != ((1.0,), (1.0,))
