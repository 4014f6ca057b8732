"""Moves a blur from after a stride-1 convolution to before a strided one.

The two commute wherever the blur stays inside the convolution's result. The outputs where it does
not form a thin frame. Each row or column of that frame is still a blur followed by a convolution,
with the taps folded by the border rule, so it is a small problem of the same kind on a strip of
the input.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..._backends.kernels import ConvProblem
from ..._core.geometry import CIRCULAR, REFLECT, ZEROS, Axis, Taps, Window, border, identity_window
from ..._core.memo import memoize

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


@memoize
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
