"""The signed power, in tiles of [outer, exponents, inner] that need no division per element."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._core.problems import PowerProblem
from .. import registry
from . import tiles
from .compat import convert, device_function, exp2, log2, loop
from .launch import Launch, ceil_div, index_type
from .maps import steps_for
from .sums import sum_parts
from .tiles import Tile, vector_of

LN_2 = tl.constexpr(0.6931471805599453)


@device_function
def log_magnitude(x: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """log2 |x|, and 0 at x == 0, as precisely as results of dtype `stored` need."""
    return log2(tl.where(x == 0, 1.0, tl.abs(x)), stored.primitive_bitwidth == 16)


@device_function
def signed_power(x: tl.tensor, exponent: tl.tensor, log: tl.tensor) -> tl.tensor:
    # An infinite x to the power 0 is 1, which 0 * inf would lose; a NaN x must stay NaN.
    magnitude = exp2(exponent * tl.where((exponent == 0) & (log > 0), 0.0, log))
    return tl.where((exponent == 1) | (x == 0), x, tl.where(x < 0, -magnitude, magnitude))


class PowerArgs(NamedTuple):
    """The memory of a tensor as a kernel argument. Sizes count vectors of the given lengths."""

    outer: int
    exponent_vectors: tl.tensor
    inner_vectors: tl.tensor
    exponent_vector: tl.constexpr
    inner_vector: tl.constexpr
    tile_outer: tl.constexpr
    tile_exponents: tl.constexpr
    tile_inner: tl.constexpr  # 1 only where the inner size is
    index: tl.constexpr


@device_function
def _exponents_of(span: PowerArgs, table: tl.tensor) -> tl.tuple:
    """The number of exponents, this program's indices and values of them, and its part."""
    count = span.exponent_vectors.to(span.index) * span.exponent_vector
    blocks = (count + (span.tile_exponents - 1)) // span.tile_exponents
    which = tl.program_id(0) % blocks * span.tile_exponents + tl.arange(0, span.tile_exponents)
    values = tl.load(table + which[None, :, None], which[None, :, None] < count, 1.0)
    return count, which, values, tl.program_id(0) // blocks


@device_function
def _offsets_of(span: PowerArgs, count: tl.tensor, which: tl.tensor, block: tl.tensor) -> tl.tuple:
    """The elements of the exponents `which` in one block of [outer, inner], and which exist."""
    if span.tile_inner == 1:
        size, outer_block, inner = 1, block, 0
    else:
        size = span.inner_vectors.to(span.index) * span.inner_vector
        blocks = (size + (span.tile_inner - 1)) // span.tile_inner
        outer_block = block // blocks
        inner = block % blocks * span.tile_inner + tl.arange(0, span.tile_inner)[None, None, :]
    outer = outer_block * span.tile_outer + tl.arange(0, span.tile_outer)[:, None, None]
    exists = (outer < span.outer) & (which[None, :, None] < count) & (inner < size)
    return (outer * count + which[None, :, None]) * size + inner, exists


@triton.jit
def power_kernel(
    x: tl.tensor, table: tl.tensor, out: tl.tensor, span: PowerArgs, residual: tl.constexpr
) -> None:
    count, which, exponent, block = _exponents_of(span, table)
    offset, exists = _offsets_of(span, count, which, block)
    base = convert(tl.load(x + offset, exists), exponent.dtype)
    value = signed_power(base, exponent, log_magnitude(base, x.dtype.element_ty))
    if residual:
        value += base
    tl.store(out + offset, convert(value, out.dtype.element_ty), exists)


@triton.jit
def power_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    span: PowerArgs,
    blocks: tl.tensor,
    steps: tl.tensor,
    residual: tl.constexpr,
) -> None:
    count, which, exponent, part = _exponents_of(span, table)
    totals = tl.full((span.tile_outer, span.tile_exponents, span.tile_inner), 0, exponent.dtype)
    for block in loop(part * steps, tl.minimum(part * steps + steps, blocks)):
        offset, exists = _offsets_of(span, count, which, block)
        base = convert(tl.load(x + offset, exists, 0.0), exponent.dtype)
        incoming = convert(tl.load(grad + offset, exists, 0.0), exponent.dtype)
        log = log_magnitude(base, x.dtype.element_ty)
        # A second exp2 rather than value / x, which fails where the value overflows or underflows.
        slope = tl.where((exponent == 0) | (base == 0), 0.0, exponent * exp2((exponent - 1) * log))
        slope = tl.where(exponent == 1, 1.0, slope)
        if residual:
            slope += 1
        tl.store(grad_x + offset, convert(incoming * slope, grad_x.dtype.element_ty), exists)
        totals += tl.where(exists, incoming * (signed_power(base, exponent, log) * log), 0.0)
    total = tl.sum(tl.sum(totals, 2), 0) * tl.full((), LN_2, exponent.dtype)
    tl.store(partial + part * count + which, total, which < count)


def _span(name: str, problem: PowerProblem) -> tuple[Tile, PowerArgs, int, int]:
    """Also returns the number of blocks of exponents, and of blocks of [outer, inner]."""
    outer, count, inner, dtype, _ = problem
    tile = tiles.TILES[name][0]
    size = tile.channels * tile.pixels // (2 if dtype.itemsize == 8 else 1)
    # A few shapes of tile serve all sizes, each filled reasonably well.
    if count < 8 and inner >= size:
        along_inner = size
    else:
        along_inner = min(
            size, 1 if inner == 1 else 8 if inner < 24 else 64 if inner < 512 else 256
        )
    along_exponents = min(size // along_inner, 1 if count == 1 else 8 if count < 24 else 64)
    along_outer = size // (along_inner * along_exponents)
    vector = (
        16 if along_inner > 64 else 8
    ) // dtype.itemsize  # Small maps have fewer factors of 2.
    inner_vector = 1 if inner % vector else vector
    exponent_vector = vector_of(count, dtype.itemsize) if inner == 1 else 1
    constants = (exponent_vector, inner_vector, along_outer, along_exponents, along_inner)
    sizes = (outer, count // exponent_vector, inner // inner_vector)
    span = PowerArgs(
        *sizes, *map(tl.constexpr, (*constants, index_type(outer * count * inner).value))
    )
    blocks = ceil_div(outer, along_outer) * ceil_div(inner, along_inner)
    return tile, span, ceil_div(count, along_exponents), blocks


def signed_pow(problem: PowerProblem) -> Launch:
    tile, span, exponent_blocks, blocks = _span("power", problem)
    residual = tl.constexpr(problem.residual)
    return Launch(power_kernel, exponent_blocks * blocks, tile.warps, span, residual)


def signed_pow_backward(problem: PowerProblem) -> registry.Launch:
    tile, span, exponent_blocks, blocks = _span("power_backward", problem)
    steps = steps_for(tile, exponent_blocks * blocks)
    parts = ceil_div(blocks, steps)
    arguments = (span, blocks, steps, tl.constexpr(problem.residual))
    kernel = Launch(
        power_backward_kernel, exponent_blocks * parts, tile.warps, *arguments, registers=255
    )
    add_up = sum_parts(parts, problem.exponents)

    def launch(grad: Tensor, x: Tensor, table: Tensor, grad_x: Tensor, grad_table: Tensor) -> None:
        partial = table.new_empty((parts, problem.exponents))
        kernel(grad, x, table, grad_x, partial)
        add_up(partial, grad_table)

    return kernel if parts == 1 else launch
