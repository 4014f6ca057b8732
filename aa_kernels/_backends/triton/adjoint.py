"""Transposing a window as a gather.

The outputs that read a given sample are a short run, even at a border. A kernel visits that run,
and applies the forward rule to each to find the weight, so no padding mode needs an inverse.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton.language as tl

from ..._core.geometry import CIRCULAR, Axis, Window, border
from .compat import device_function
from .launch import ceil_div, plan
from .maps import TileArgs, read_grid
from .windows import MAX_UNROLLED, AxisArgs, correlate, modulo, position_of, sources_of, unrolls

_Stages = tuple[tuple[Axis, int], ...]  # axes with their modes, from the output to the input


class Readers(NamedTuple):
    """Sample `i` is read only by `length` outputs from `(i - shift + lead) // stride - back`.

    `shift` is the phase times `phase_step`. Each half of the map has its own lead, because only
    one border widens its runs.
    """

    size: int
    out: int
    low_lead: int
    high_lead: int
    back: int  # keeps the numerator positive
    length: tl.constexpr
    stride: tl.constexpr
    phase_step: tl.constexpr
    wraps: tl.constexpr  # whether a run continues at the other end


@plan
def reader_ranges(has_phase: bool, *windows: Window) -> tuple[Readers, Readers]:
    """Of one window, or of one that slides over the output of another."""
    rows = _reader_range(tuple((window.rows, window.mode) for window in windows), has_phase)
    cols = _reader_range(tuple((window.cols, window.mode) for window in windows), has_phase)
    return rows, cols


def readers_per_pixel(reaches: tuple[Readers, Readers]) -> int:
    return int(reaches[0].length.value * reaches[1].length.value)


def can_unroll(has_phase: bool, *windows: Window) -> bool:
    return all(map(unrolls, windows)) and all(
        reach.length.value <= MAX_UNROLLED for reach in reader_ranges(has_phase, *windows)
    )


def _reader_range(stages: _Stages, has_phase: bool) -> Readers:
    (outer, _), size = stages[0], stages[-1][0].size
    phase_step = stages[1][0].stride if stages[1:] else 1
    stride, phases = outer.stride * phase_step, range(outer.period if has_phase else 1)
    wraps = any(mode == CIRCULAR for _, mode in stages)
    low = high = 0  # the displacements of the samples that an output far from any border reads
    for axis, _ in stages:
        low = low * axis.stride - axis.pad
        high = high * axis.stride - axis.pad + (axis.width - 1) * axis.dilation
    halves = [{low, high}, {low, high}]
    cycle = outer.out * stride
    for output in _outputs_near_a_border(stages, len(phases)):
        for phase in phases:
            for sample in _samples_read(stages, output, phase):
                displacement = sample - output * stride - phase * phase_step
                if wraps:
                    displacement -= (displacement - (low + high - cycle) // 2) // cycle * cycle
                halves[2 * sample >= size].add(displacement)
    length = max((max(half) - min(half)) // stride + 1 for half in halves)
    back = max(0, ceil_div(max(map(max, halves)) + len(phases) * phase_step, stride))
    low_lead, high_lead = ((back + 1) * stride - 1 - max(half) for half in halves)
    constants = map(tl.constexpr, (length, stride, phase_step, wraps))
    return Readers(size, outer.out, low_lead, high_lead, back, *constants)


def _outputs_near_a_border(stages: _Stages, phases: int) -> Iterator[int]:
    def is_clear(output: int) -> bool:
        first, last, shift = output, output, phases - 1
        for axis, _ in stages:
            position = last * axis.stride + shift
            first, shift = first * axis.stride - axis.pad, 0
            last = position + (axis.width - 1) * axis.dilation - axis.pad
            if first < 0 or position >= axis.extent or last >= axis.size:
                return False
        return True

    outputs = range(stages[0][0].out)
    for order in (outputs, reversed(outputs)):
        for output in order:
            if is_clear(output):
                break
            yield output


def _samples_read(stages: _Stages, output: int, phase: int) -> set[int]:
    indices = {output}
    for axis, mode in stages:
        positions = {border(index * axis.stride + phase, axis.extent, mode) for index in indices}
        sources = {
            border(position + tap * axis.dilation - axis.pad, axis.size, mode)
            for position in positions
            if position is not None
            for tap in range(axis.width)
        }
        indices, phase = {source for source in sources if source is not None}, 0
    return indices


@device_function
def first_reader(reach: Readers, index: tl.tensor, phase: tl.tensor) -> tl.tensor:
    lead = tl.where(2 * index < reach.size, reach.low_lead, reach.high_lead)
    shifted = (index - phase * reach.phase_step + lead).to(tl.uint32)
    first = (shifted // reach.stride).to(tl.int32) - reach.back
    if reach.wraps:
        first = modulo(first, reach.out)
    return first


@device_function
def reader(reach: Readers, first: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Output `k` of the run; negative if there is none."""
    output = first + k
    if reach.wraps:
        return tl.where(reach.out > k, tl.where(output < reach.out, output, output - reach.out), -1)
    else:
        return tl.where(output < reach.out, output, -1)


@device_function
def readers_of(
    reach: Readers, index: tl.tensor, phase: tl.tensor, extra: tl.constexpr = 0
) -> tl.tuple:
    first = first_reader(reach, index, phase)
    readers = ()
    for k in tl.static_range(reach.length + extra):
        readers += (reader(reach, first, k),)
    return readers


@device_function
def weight_on(index: tl.tensor, sources: tl.tuple, taps: tl.tuple) -> tl.tensor:
    """The sum of the taps whose source is `index`."""
    weight = tl.where(sources[0] == index, taps[0], 0.0)
    for tap in tl.static_range(1, len(taps)):
        weight += tl.where(sources[tap] == index, taps[tap], 0.0)
    return tl.where(index < 0, 0.0, weight)


@device_function
def weight_in(
    along: AxisArgs, output: tl.tensor, phase: tl.tensor, index: tl.tensor, taps: tl.tuple
) -> tl.tensor:
    """The weight of sample `index` in `output`, which may be negative."""
    sources = sources_of(along, (position_of(along, output, phase),), along.width)
    return weight_on(tl.where(output < 0, -1, index), sources, taps)


@device_function
def weighted_sum(values: tl.tuple, first: tl.constexpr, weights: tl.tuple) -> tl.tensor:
    """`correlate`, skipping values of weight 0, which may be infinite."""
    total = tl.where(weights[0] != 0, values[first] * weights[0], 0.0)
    for k in tl.static_range(1, len(weights)):
        total = tl.where(weights[k] != 0, tl.fma(values[first + k], weights[k], total), total)
    return total


@device_function
def unless_weightless(indices: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """Turns indices of weight 0 into padding, so that an infinity there is not read."""
    kept = ()
    for k in tl.static_range(len(indices)):
        kept += (tl.where(weights[k] != 0, indices[k], -1),)
    return kept


@device_function
def gather_lines(
    tiling: TileArgs, planes: tl.tuple, rows: tl.tuple, cols: tl.tuple, col_weights: tl.tuple
) -> tl.tuple:
    """For each of `rows`, the weighted sum of its pixels at `cols`."""
    grid = read_grid(tiling, planes, rows, unless_weightless(cols, col_weights), True)
    return [correlate(line, 0, col_weights) for line in grid]
