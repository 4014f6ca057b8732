"""Moves a blur from after a stride-1 convolution to before a strided one.

The two commute wherever the blur stays inside the convolution's result. The outputs where it does
not form a thin frame. Each row or column of that frame is still a blur followed by a convolution,
with the taps folded by the border rule, so it is a small problem of the same kind on a strip of
the input.

For 8 samples, 3 taps t0 t1 t2 at stride 2 with reflection, and the convolution's result c0..c7:

    output 0     t1 c0 + (t0 + t2) c1       a piece of its own, with the taps (t1, t0 + t2)
    outputs 1-3  t0 c1 + t1 c2 + t2 c3, ... the main piece: blur, then convolve at stride 2

In two dimensions the pieces are the main one, a row, a column and their corner.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backends.registry import Backend, Declined, Run
from ..._core.geometry import CIRCULAR, REFLECT, ZEROS, Axis, Taps, Window, border, identity_window
from ..._core.layout import accumulation_dtype, conformed, conv_layouts
from ..._core.problems import ConvPass, ConvProblem
from .staged import blurs, inner_blur, outer_blur

Region = tuple[slice, slice, slice, slice]

_ALL = slice(None)


class Piece(NamedTuple):
    """`problem`, run on a region of the input, adds to a region of the output."""

    problem: ConvProblem
    inputs: Region
    outputs: Region
    blanks: tuple[Region, ...]  # of its own result, which other pieces replace


class _Part(NamedTuple):
    """A piece along one axis."""

    blur: Axis
    taps: Taps
    conv: Axis
    inputs: slice
    outputs: slice
    blanks: tuple[slice, ...]


class BorderSplit:
    """`build` gives the default route of each piece."""

    def __init__(self, backend: Backend, problem: ConvProblem, build: Callable[..., Run]) -> None:
        self.backend, self.problem, self.build = backend, problem, build
        self.pieces = split(problem)
        if not self.pieces:
            raise Declined

    def blur_conv(self) -> Run:
        blur, runs = self._inner_blur(), self._runs("blur_conv")
        problem, single = self.problem, self.problem._replace(batch=1, channels_last=False)
        gain = blurs(self.backend, single, outer_blur(problem), 1)

        def run(x: Tensor, weight: Tensor, bias: Tensor | None, _: None) -> Tensor:
            x = blur(x)
            parts = (_blank(each(_strip_of(x, p), weight, None, None, None), p) for p, each in runs)
            total = next(parts)
            for piece, part in zip(self.pieces[1:], parts, strict=True):
                total[piece.outputs].add_(part)
            if bias is not None:
                ones = x.new_ones((1, 1, *problem.conv.output_size))
                total.addcmul_(bias[:, None, None], gain(ones))
            return total

        return run

    def blur_conv_input_grad(self) -> Run:
        unblur, runs = self._inner_blur(transpose=True), self._runs("blur_conv_input_grad")

        def run(grad: Tensor, weight: Tensor, _: None) -> Any:
            parts = (each(_share(grad, piece), weight, None) for piece, each in runs)
            total = next(parts)
            for piece, part in zip(self.pieces[1:], parts, strict=True):
                total[piece.inputs].add_(part)
            return unblur(total)

        return run

    def blur_conv_weight_grad(self) -> Run:
        blur, runs = self._inner_blur(), self._runs("blur_conv_weight_grad")
        layout = conv_layouts(self.problem)[1]

        def run(grad: Tensor, x: Tensor, _: None) -> Tensor:
            x = blur(x)
            total = torch.zeros_like(layout.empty(x), dtype=accumulation_dtype(x.dtype))
            for piece, each in runs:
                total += each(_share(grad, piece), _strip_of(x, piece), None)
            return conformed(total.to(x.dtype), layout)

        return run

    def _inner_blur(self, transpose: bool = False) -> Run:
        problem = self.problem
        return blurs(self.backend, problem, inner_blur(problem), problem.in_channels, transpose)

    def _runs(self, step: ConvPass) -> list[tuple[Piece, Run]]:
        return [(piece, self.build(self.backend, step, piece.problem)) for piece in self.pieces]


def _blank(result: Tensor, piece: Piece) -> Tensor:
    for region in piece.blanks:
        result[region].zero_()
    return result


def _strip_of(x: Tensor, piece: Piece) -> Tensor:
    return conformed(x[piece.inputs], conv_layouts(piece.problem)[0])


def _share(grad: Tensor, piece: Piece) -> Tensor:
    """The part of the output gradient that belongs to `piece`."""
    share, layout = grad[piece.outputs], conv_layouts(piece.problem)[2]
    return (
        _blank(layout.empty(grad).copy_(share), piece) if piece.blanks else conformed(share, layout)
    )


def split(problem: ConvProblem) -> tuple[Piece, ...]:
    """The pieces of the convolution and outer blur of `problem`, or none if it does not split.

    They read the result of its inner blur. The first covers all of that and all of the output.
    """
    conv, outer = problem.conv, problem.outer
    if outer is None or not all(_can_split(axis) for axis in (conv.rows, conv.cols)):
        return ()
    if conv.rows.width == conv.cols.width == 1:  # A 1x1 convolution commutes at the border too.
        pointwise = identity_window(*outer.output_size)
        whole = (_ALL,) * 4
        return (Piece(problem._replace(blur=outer, conv=pointwise, outer=None), whole, whole, ()),)
    pieces = []
    for rows, cols in itertools.product(
        _parts(conv.rows, conv.mode, outer.rows, outer.row_taps, outer.mode),
        _parts(conv.cols, conv.mode, outer.cols, outer.col_taps, outer.mode),
    ):
        blur = Window(rows.blur, cols.blur, conv.mode, rows.taps, cols.taps)
        commuted = problem._replace(blur=blur, conv=Window(rows.conv, cols.conv, ZEROS), outer=None)
        blanks = [(_ALL, _ALL, blank, _ALL) for blank in rows.blanks]
        blanks += [(_ALL, _ALL, _ALL, blank) for blank in cols.blanks]
        inputs = (_ALL, _ALL, rows.inputs, cols.inputs)
        outputs = (_ALL, _ALL, rows.outputs, cols.outputs)
        pieces.append(Piece(commuted, inputs, outputs, tuple(blanks)))
    return tuple(pieces)


def _span(conv: Axis) -> int:
    return (conv.width - 1) * conv.dilation


def _can_split(conv: Axis) -> bool:
    """Strips are cut on the premise that every window of the convolution touches the map."""
    pad_after = conv.extent + _span(conv) - conv.size - conv.pad
    return conv.stride == 1 and max(conv.pad, pad_after) <= _span(conv)


def _parts(conv: Axis, conv_mode: int, outer: Axis, taps: Taps, mode: int) -> Iterator[_Part]:
    # Outputs from `head` to `tail` see no border of the outer blur.
    head = min(-(-outer.pad // outer.stride), outer.out)
    tail = max(min((outer.size + outer.pad - outer.width) // outer.stride + 1, outer.out), head)
    frame = tuple(slice(a, b) for a, b in ((0, head), (tail, outer.out)) if a < b)
    blur, strided = _commute(conv, conv.size, outer.pad + conv.pad, taps, outer.out, outer.stride)
    yield _Part(blur, taps, strided, _ALL, _ALL, frame)
    for output in (*range(head), *range(tail, outer.out)):
        for start, run in _fold(outer, taps, mode, output):
            first = start - conv.pad
            inputs, pad = _strip(conv.size, conv_mode, first, first + len(run) + _span(conv))
            blur, single = _commute(conv, inputs.stop - inputs.start, pad, run, 1, 1)
            yield _Part(blur, run, single, inputs, slice(output, output + 1), ())


def _commute(
    conv: Axis, size: int, pad: int, taps: Taps, outputs: int, stride: int
) -> tuple[Axis, Axis]:
    """A blur that also pads, and the unpadded convolution that follows it."""
    extent = (outputs - 1) * stride + 1
    length = extent + _span(conv)
    return (
        Axis(size, length, len(taps), 1, 1, pad, length, 1),
        Axis(length, outputs, conv.width, stride, conv.dilation, 0, extent, stride),
    )


def _fold(outer: Axis, taps: Taps, mode: int, output: int) -> Iterator[tuple[int, Taps]]:
    """The taps of one output as runs over consecutive samples; wrapping round makes two."""
    weights: dict[int, float] = {}
    for index, tap in enumerate(taps):
        source = border(output * outer.stride + index - outer.pad, outer.size, mode)
        if source is not None:
            weights[source] = weights.get(source, 0.0) + tap
    for _, run in itertools.groupby(enumerate(sorted(weights)), lambda pair: pair[1] - pair[0]):
        sources = [source for _, source in run]
        yield sources[0], tuple(weights[source] for source in sources)


def _strip(size: int, mode: int, first: int, end: int) -> tuple[slice, int]:
    """The samples that a window over [first, end) needs, and its padding before them."""
    if mode in (CIRCULAR, REFLECT) and (first < 0 or end > size):
        period = size if mode == CIRCULAR else max(2 * size - 2, 1)
        return slice(0, size), -first % period
    return slice(max(first, 0), min(end, size)), max(-first, 0)
