"""The choice of the polyphase component with the largest norm.

The choice is always that of float64, which most GPUs are slow at. So the norms are first summed in
float32, with a bound on their error. Only a sample whose two best norms lie within that bound, or
out of range, is summed again; the other programs of the second round return at once.

Every component is summed in the same order, so equal ones tie exactly, and that order does not
depend on the batch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core import geometry
from ..._core.geometry import Window
from ..._core.layout import accumulation_dtype
from ..._core.problems import PoolProblem
from .. import registry
from . import long_windows
from .compat import device_function, loop
from .launch import Launch, real_type
from .maps import (
    BatchSpec,
    TileArgs,
    batch_spec,
    cells_of,
    place_of,
    planes_of,
    read_row,
    step_of,
    tiling_of,
    zeros,
)
from .windows import AxisArgs, axis_args, blur_samples, patch_of, unrolls, without_folds

MAXIMUM = tl.constexpr(0)  # stands for p = inf
PARTS_PER_STEP = tl.constexpr(256)
UNDECIDED = tl.constexpr(-1)
ROUNDING = 2.0**-24
SMALLEST_NORM = tl.constexpr(1e-12)  # Below this, squares may have underflowed.


@device_function
def _rank(value: tl.tensor) -> tl.tensor:
    """The bits of magnitudes order as they do, with NaN on top, and are cheaper to compare."""
    if value.dtype == tl.float64:
        return value.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
    else:
        return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@device_function
def _combine(total: tl.tensor, value: tl.tensor, p: tl.constexpr) -> tl.tensor:
    if p == MAXIMUM:
        return tl.maximum(_rank(total), _rank(value)).to(total.dtype, bitcast=True)
    elif p == 1:
        return total + tl.abs(value)
    else:
        return tl.fma(value, value, total)


@device_function
def _reduce(totals: tl.tensor, p: tl.constexpr) -> tl.tensor:
    if p == MAXIMUM:
        return tl.max(_rank(totals)).to(totals.dtype, bitcast=True)
    else:
        return tl.sum(totals)


@triton.jit
def norms_kernel(
    x: tl.tensor,
    earlier: tl.tensor,
    partial: tl.tensor,
    tiling: TileArgs,
    rows: AxisArgs,
    cols: AxisArgs,
    parts: tl.tensor,
    slots: tl.constexpr,
    cell: tl.constexpr,
    p: tl.constexpr,
) -> None:
    """Fills partial[sample, slot, part], with a slot for each phase.

    With a `cell` of 2, the axes have stride 1, and a program takes all four phases. Otherwise it
    takes one. Any further slots get the norm of the samples that those blurs are centred on.
    """
    turns: tl.constexpr = rows.period * cols.period
    phases: tl.constexpr = turns * cell * cell
    which, rest = tl.program_id(0) % turns, tl.program_id(0) // turns
    sample, part = (rest // parts).to(tiling.index), rest % parts
    if earlier is not None:
        if tl.load(earlier + 2 * sample) != UNDECIDED:
            return
    place = place_of(tiling, part)
    down = patch_of(rows, place.top, which // cols.period, tiling.rows.length)
    across = patch_of(cols, place.left, which % cols.period, tiling.cols.length)
    totals, bound = (), zeros(tiling)
    for _k in tl.static_range(cell * cell):
        totals += (zeros(tiling),)
    for step in loop(tiling.steps):
        _, channel, is_new = step_of(tiling, place, step)
        source = planes_of(x, tiling, sample, channel, rows.size, cols.size)
        samples = [read_row(tiling, source, row, across) for row in down]
        values = blur_samples(tiling, samples, rows, cols)
        updated, magnitude, is_new = (), bound, is_new & source.exists
        for a in tl.static_range(cell):
            for b in tl.static_range(cell):
                total = totals[a * cell + b]
                for row in tl.static_range(a, tiling.rows.length, cell):
                    for col in tl.static_range(b, tiling.cols.length, cell):
                        counts = (
                            is_new & (place.repeated_rows <= row) & (place.repeated_cols <= col)
                        )
                        total = tl.where(counts, _combine(total, values[row][col], p), total)
                        if slots > phases:
                            centre = samples[row * rows.step + rows.pad][col * cols.step + cols.pad]
                            magnitude = _combine(magnitude, centre, p)
                updated += (total,)
        totals, bound = updated, tl.where(source.exists, magnitude, bound)
    slot = partial + (sample.to(tl.int64) * slots + which) * parts + part
    for k in tl.static_range(cell * cell):
        tl.store(slot + k * parts.to(tl.int64), _reduce(totals[k], p))
    if slots > phases:
        tl.store(slot + phases * parts.to(tl.int64), _reduce(bound, p))


@device_function
def _total(partial: tl.tensor, count: tl.tensor, p: tl.constexpr) -> tl.tensor:
    second: tl.constexpr = MAXIMUM if p == MAXIMUM else 1
    totals = tl.full((PARTS_PER_STEP,), 0, tl.float64)
    for first in loop(0, count, PARTS_PER_STEP):
        part = first + tl.arange(0, PARTS_PER_STEP)
        totals = _combine(totals, tl.load(partial + part, part < count, 0.0).to(tl.float64), second)
    return _reduce(totals, second)


@device_function
def _root(total: tl.tensor, p: tl.constexpr) -> tl.tensor:
    return tl.sqrt(total) if p == 2 else total


@triton.jit
def best_phase_kernel(
    partial: tl.tensor,
    earlier: tl.tensor,
    phase: tl.tensor,
    parts: tl.tensor,
    phases: tl.tensor,
    slots: tl.tensor,
    col_period: tl.tensor,
    errors: tl.tuple,
    p: tl.constexpr,
) -> None:
    """`errors` bound that of a float32 norm, relative to it and to the norm of the samples."""
    sample = tl.program_id(0).to(tl.int64)
    if earlier is not None:
        if tl.load(earlier + 2 * sample) != UNDECIDED:
            return
    best, best_norm = tl.full((), 0, tl.int32), tl.full((), -1, tl.float64)
    runner_up = tl.full((), 0, tl.float64)
    for candidate in loop(phases):
        norm = _total(partial + (sample * slots + candidate) * parts, parts, p)
        better = (norm > best_norm) | ((norm != norm) & (best_norm == best_norm))
        runner_up = tl.maximum(runner_up, tl.where(better, best_norm, norm))
        best, best_norm = tl.where(better, candidate, best), tl.where(better, norm, best_norm)
    row = best // col_period
    if partial.dtype.element_ty == tl.float32:
        rest = (slots - phases).to(tl.int64) * parts
        samples = _root(_total(partial + (sample * slots + phases) * parts, rest, p), p)
        first, second = _root(best_norm, p), _root(runner_up, p)
        is_clear = first - second > 2 * (errors[0] * first + errors[1] * samples)
        row = tl.where(is_clear & (first > SMALLEST_NORM), row, UNDECIDED)
    tl.debug_barrier()  # `earlier` is `phase`.
    tl.store(phase + 2 * sample, row)
    tl.store(phase + 2 * sample + 1, best % col_period)


def choose_phase(problem: PoolProblem) -> registry.Launch:
    maps, window, p = batch_spec(problem), problem.window, problem.p or 2
    if not unrolls(window):
        return _after_blurring(problem)
    dtypes = dict.fromkeys((accumulation_dtype(maps.dtype), torch.float64))
    rounds = [_round(maps, window, p, dtype) for dtype in dtypes]

    def launch(x: Tensor, phase: Tensor) -> None:
        for each, earlier in zip(rounds, (None, phase)):
            each(x, earlier, phase)

    return launch


def _round(maps: BatchSpec, window: Window, p: float, dtype: torch.dtype) -> registry.Launch:
    axes, area = (window.rows, window.cols), window.rows.width * window.cols.width
    is_even = window.mode == geometry.CIRCULAR or all(axis.extent % 2 == 0 for axis in axes)
    cell = 2 if is_even and all(axis.period == 2 and axis.width <= 4 for axis in axes) else 1
    phases, col_period = window.rows.period * window.cols.period, window.cols.period
    if cell == 2:
        beyond = without_folds(window) if window.mode == geometry.CIRCULAR else window
        rows, cols = (a._replace(stride=1, period=1, out=2 * a.out) for a in beyond[:2])
        window = window._replace(rows=rows, cols=cols)
    tile = (maps._replace(dtype=dtype) if dtype == torch.float64 else maps).tile("norms", area / 9)
    cells = (
        cells_of(window.rows.out, cell * tile.rows, cell),
        cells_of(window.cols.out, cell * tile.cols, cell),
    )
    if not maps.channels_last and cells[0].number * cells[1].number < 3 * tile.pixels:
        tile = tile._replace(channels=tile.channels * 4, pixels=tile.pixels // 4)  # to fill it
    tiling = tiling_of(maps, tile, *cells, False, fills_gpu=False)._replace(
        groups=1, real=real_type(dtype)
    )
    parts, turns = tiling.programs(), phases // cell**2
    has_bound = dtype == torch.float32 and not window.only_copies
    slots, order = phases + turns * has_bound, MAXIMUM if p == math.inf else tl.constexpr(int(p))
    arguments = tiling, *axis_args(window, dtype, True), parts, *map(tl.constexpr, (slots, cell))
    norms = Launch(
        norms_kernel, maps.batch * parts * turns, tile.warps, *arguments, order, registers=255
    )
    # A thread's terms are added in turn, and then those of the tile in a tree or in turn.
    terms = tiling.steps * tile.rows * tile.cols + 32
    gain = math.prod(sum(map(abs, taps)) for taps in (window.row_taps, window.col_taps))
    # A border can make up to `area` windows read the same sample with the same tap.
    of_blur = (window.rows.width + window.cols.width + 2) * gain * area ** (1 / p)
    errors = float(terms * ROUNDING), float(of_blur * ROUNDING)
    best = Launch(best_phase_kernel, maps.batch, 1, parts, phases, slots, col_period, errors, order)

    def launch(x: Tensor, earlier: Tensor | None, phase: Tensor) -> None:
        partial = x.new_empty(maps.batch * slots * parts, dtype=dtype)
        norms(x, earlier, partial)
        best(partial, earlier, phase)

    return launch


def _after_blurring(problem: PoolProblem) -> registry.Launch:
    """The blur at stride 1 in float64, and then a choice that only subsamples."""
    wide, window = problem._replace(dtype=torch.float64), problem.window
    rows, cols = (axis._replace(out=axis.extent, stride=1, period=1) for axis in window[:2])
    maps, size = batch_spec(wide), (rows.out, cols.out)
    blur = long_windows.blur(maps, window._replace(rows=rows, cols=cols), False)
    rows, cols = (axis._replace(size=axis.extent, width=1, pad=0) for axis in window[:2])
    choose = choose_phase(wide._replace(window=Window(rows, cols, window.mode, (1.0,), (1.0,))))

    def launch(x: Tensor, phase: Tensor) -> None:
        blurred = long_windows.scratch_maps(maps, size, x)
        blur(x, None, blurred)
        choose(blurred, phase)

    return launch
