"""The weights that join a cell to its neighbours, where borders fold taps together.

The outputs that read a sample are a short run, even at a border, so a transpose is a gather. For 3
taps at stride 2 with reflection, and a cell of 4 samples from 2i on, the weights are:

    output           i       i + 1     i + 2
    sample 2i        t1      -         -
    sample 2i + 1    varies  t0        -           t2, or t0 + t2 in the first cell
    sample 2i + 2    -       t1        -
    sample 2i + 3    -       t2        t0

The host finds this pattern by trying the cells near both borders. A kernel works out only the
weights that vary, by the forward rule, so no padding mode needs an inverse.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import triton.language as tl

from ..._core.geometry import CIRCULAR, Axis, Window, border
from .compat import device_function
from .launch import ceil_div, round_up
from .maps import Cells, Planes, TileArgs, read_row, unfolded, unless_negative
from .windows import (
    MAX_UNROLLED,
    AxisArgs,
    columns,
    modulo,
    position_of,
    source_of,
    taps_of,
    unrolls,
)

NEVER, VARIES = tl.constexpr(-1), tl.constexpr(-2)  # Any other entry of a pattern is a tap's index.
Pattern = tuple[tuple[tl.constexpr, ...], ...]


class Readers(NamedTuple):
    """Sample `i` is read only by `length` outputs from `(i - phase + lead) // stride - back`."""

    size: int
    out: int
    lead: int
    back: int  # keeps the numerator positive
    length: tl.constexpr
    stride: tl.constexpr
    wraps: tl.constexpr  # whether a run continues at the other end


def readers_of(axis: Axis, mode: int, has_phase: bool) -> Readers:
    stride, phases = axis.stride, range(axis.period if has_phase else 1)
    low, high, cycle = -axis.pad, axis.width - 1 - axis.pad, axis.out * stride
    displacements = {low, high}  # of a sample from an output that reads it
    for output in _near_the_ends(axis.out, (_margin(axis) + stride) // stride):
        for phase in phases:
            for sample in _taps_by_sample(axis, mode, output, phase):
                shift = sample - output * stride - phase
                turns = (shift - (low + high - cycle) // 2) // cycle if mode == CIRCULAR else 0
                displacements.add(shift - turns * cycle)
    low, high = min(displacements), max(displacements)
    back = max(0, ceil_div(high + len(phases) + MAX_UNROLLED, stride))
    constants = map(tl.constexpr, ((high - low) // stride + 1, stride, mode == CIRCULAR))
    return Readers(axis.size, axis.out, (back + 1) * stride - 1 - high, back, *constants)


def readers_per_sample(window: Window, has_phase: bool) -> int | None:
    """None if the transpose is too long to unroll."""
    if not unrolls(window) or max(window.rows.stride, window.cols.stride) > MAX_UNROLLED:
        return None
    rows, cols = (readers_of(axis, window.mode, has_phase).length.value for axis in window[:2])
    return int(rows * cols) if max(rows, cols) <= MAX_UNROLLED else None


class Transpose(NamedTuple):
    """An axis of a blur, as the samples of a cell see it."""

    along: AxisArgs
    readers: Readers
    pattern: Pattern  # by sample and reader


def transpose_of(
    along: AxisArgs, axis: Axis, has_phase: bool, cells: Cells, samples: range
) -> Transpose:
    """`samples` count from the start of a cell."""
    mode, readers = along.mode.value, readers_of(axis, along.mode.value, has_phase)
    count = readers.length.value + ceil_div(len(samples) - 1, axis.stride)

    def weights(axis: Axis, start: int, phase: int) -> Iterator[tuple[int, int, int]]:
        first = (start + samples[0] - phase + readers.lead) // axis.stride - readers.back
        for m in range(min(count, axis.out) if mode == CIRCULAR else count):
            output = (first + m) % axis.out if mode == CIRCULAR else first + m
            if 0 <= output < axis.out:  # Any other reads as 0, whatever its weight.
                taps = _taps_by_sample(axis, mode, output, phase)
                yield from (
                    (k, m, taps.get(start + at, NEVER.value)) for k, at in enumerate(samples)
                )

    seen = (
        weight
        for each in _with_longer_axes(axis, mode)
        for start in _telling_starts(cells, each.size - axis.size, _margin(axis) + len(samples))
        for phase in range(axis.period if has_phase else 1)
        for weight in weights(each, start, phase)
    )
    return Transpose(along, readers, _pattern(seen, len(samples), count))


def folded_pattern(axis: Axis, mode: int, cells: Cells) -> tuple[Pattern, int, int]:
    """The weights of a cell's outputs on consecutive samples, and how many more of those the border
    needs before and after the usual ones."""
    outputs, found = range(cells.length.value), []
    for each, k in itertools.product(_with_longer_axes(axis, mode), outputs):
        for start in _telling_starts(cells, each.out - axis.out, _margin(axis)):
            taps = _taps_by_sample(each, mode, start + k, 0).items()
            found.append((k, {at - start * axis.stride + axis.pad: tap for at, tap in taps}))
    usual = outputs[-1] * axis.stride + axis.width
    reached = [0, usual - 1, *(at for _, taps in found for at in taps)]
    samples = range(min(reached), max(reached) + 1)
    seen = ((k, m, taps.get(at, NEVER.value)) for k, taps in found for m, at in enumerate(samples))
    return _pattern(seen, len(outputs), len(samples)), -samples.start, samples.stop - usual


def _pattern(seen: Iterable[tuple[int, int, int]], rows: int, cols: int) -> Pattern:
    entries: dict[tuple[int, int], int] = {}
    for row, col, entry in seen:
        if entries.setdefault((row, col), entry) != entry:
            entries[row, col] = VARIES.value
    return tuple(
        tuple(tl.constexpr(entries.get((row, col), NEVER.value)) for col in range(cols))
        for row in range(rows)
    )


def _taps_by_sample(axis: Axis, mode: int, output: int, phase: int) -> dict[int, int]:
    """Which tap reads each sample, or `VARIES` if several do."""
    taps: dict[int, int] = {}
    if (position := border(output * axis.stride + phase, axis.extent, mode)) is not None:
        for tap in range(axis.width):
            if (sample := border(position + tap - axis.pad, axis.size, mode)) is not None:
                taps[sample] = VARIES.value if sample in taps else tap
    return taps


def _margin(axis: Axis) -> int:
    """A bound on how far from either end a border has any effect."""
    return axis.pad + axis.width + axis.period + abs(axis.extent - axis.size)


def _near_the_ends(count: int, margin: int) -> Sequence[int]:
    return range(count) if count <= 2 * margin else [*range(margin), *range(count - margin, count)]


def _with_longer_axes(axis: Axis, mode: int) -> Iterator[Axis]:
    """A pattern that suits maps of every size needs only one compilation."""
    longer = 4 * MAX_UNROLLED * axis.stride
    for more in (0, *range(longer, longer + (1 if mode == CIRCULAR else MAX_UNROLLED))):
        out = (
            axis.out
            + ceil_div(axis.extent + more, axis.stride)
            - ceil_div(axis.extent, axis.stride)
        )
        yield axis._replace(size=axis.size + more, extent=axis.extent + more, out=out)


def _telling_starts(cells: Cells, more: int, margin: int) -> list[int]:
    """Along an axis with `more` results, the cells near a border, and enough others to meet every
    remainder of a stride."""
    align, length = cells.overhang.value + 1, cells.length.value
    last = round_up(cells.size + more - length, align)
    near = _near_the_ends(ceil_div(last, length) + 1, ceil_div(margin, length) + MAX_UNROLLED)
    return [min(index * length, last) for index in near]


@device_function
def first_reader(readers: Readers, index: tl.tensor, phase: tl.tensor) -> tl.tensor:
    shifted = (index - phase + readers.lead).to(tl.uint32)
    first = (shifted // readers.stride).to(tl.int32) - readers.back
    if readers.wraps:
        first = modulo(first, readers.out)
    return first


@device_function
def reader(readers: Readers, first: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Output `k` of the run; negative if there is none."""
    output = first + k
    if readers.wraps:
        wrapped = tl.where(output < readers.out, output, output - readers.out)
        return tl.where(readers.out > k, wrapped, -1)
    else:
        return tl.where(output < readers.out, output, -1)


@device_function
def weight_of(
    tiling: TileArgs,
    along: AxisArgs,
    entry: tl.constexpr,
    output: tl.tensor,
    phase: tl.tensor,
    sample: tl.tensor,
) -> tl.tensor:
    """The weight of `sample` in `output`, given its entry in a pattern."""
    taps = taps_of(along, tiling)
    if entry == VARIES:
        position, weight = position_of(along, output, phase), 0.0
        for tap in tl.static_range(along.width):
            weight += tl.where(source_of(along, position, tap) == sample, taps[tap], 0.0)
        return tl.where(sample < 0, 0.0, weight)
    else:
        return taps[0 if entry == NEVER else entry]


@device_function
def apply(values: tl.tuple, pattern: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """The matrix `weights` times `values`. A value of weight 0 is not read: it may be infinite."""
    results = ()
    for k in tl.static_range(len(pattern)):
        total = tl.full(values[0].shape, 0, values[0].dtype)
        for m in tl.static_range(len(values)):
            if pattern[k][m] == VARIES:
                total = tl.where(weights[k][m] != 0, tl.fma(values[m], weights[k][m], total), total)
            elif pattern[k][m] != NEVER:
                total = tl.fma(values[m], weights[k][m], total)
        results += (total,)
    return results


@device_function
def gather_of(tiling: TileArgs, axis: Transpose, sample: tl.tensor, phase: tl.tensor) -> tl.tuple:
    """The indices of the outputs that read the samples from `sample` on, and their weights."""
    first, indices, weights = first_reader(axis.readers, sample, phase), (), ()
    for m in tl.static_range(len(axis.pattern[0])):
        if axis.readers.wraps:
            indices += (unless_negative(reader(axis.readers, first, m)),)
        else:
            indices += (unfolded(first, m, axis.readers.out, False),)
    for k in tl.static_range(len(axis.pattern)):
        line = ()
        for m in tl.static_range(len(indices)):
            output = indices[m][0] + indices[m][1]
            line += (weight_of(tiling, axis.along, axis.pattern[k][m], output, phase, sample + k),)
        weights += (line,)
    return indices, weights


@device_function
def gather(
    tiling: TileArgs,
    planes: Planes,
    rows: Transpose,
    cols: Transpose,
    down: tl.tuple,
    across: tl.tuple,
) -> tl.tuple:
    """A cell's transposed blur, by column and row. `down` and `across` are from `gather_of`."""
    lines = [
        apply(read_row(tiling, planes, row, across[0]), cols.pattern, across[1]) for row in down[0]
    ]
    return [apply(column, rows.pattern, down[1]) for column in columns(lines, len(lines))]
