"""The second stage of a reduction: adding up what the programs of the first one wrote."""

import triton
import triton.language as tl

from .compat import INTERPRETED, convert, loop
from .launch import Launch, ceil_div

TILE = 2**15 if INTERPRETED else 2048


@triton.jit
def sum_parts_kernel(
    partial: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    block_parts: tl.constexpr,
    block_items: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64) * block_items + tl.arange(0, block_items)
    totals = tl.full((block_parts, block_items), 0, partial.dtype.element_ty)
    for first in loop(0, parts, block_parts):
        part = (first + tl.arange(0, block_parts)).to(tl.int64)[:, None]
        exists = (part < parts) & (item[None, :] < count)
        totals += tl.load(partial + part * count + item[None, :], exists, 0.0)
    tl.store(out + item, convert(tl.sum(totals, 0), out.dtype.element_ty), item < count)


def sum_parts(parts: int, count: int) -> Launch:
    """Takes `partial`, [parts, count], in the memory order of dense `out`, and `out`."""
    items = 1 if count == 1 else TILE // (4 if parts <= 4 else 64)
    blocks = map(tl.constexpr, (TILE // items, items))
    return Launch(sum_parts_kernel, ceil_div(count, items), 4, parts, count, *blocks)
