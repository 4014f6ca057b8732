"""A 3-D blur as two 2-D blurs over views, so that every backend has it."""

from torch import Tensor

from . import _ops as ops
from ._geometry import Blur
from ._layout import is_channels_last_3d


def blur_volumes(x: Tensor, blurs: tuple[Blur, ...], backend: str) -> Tensor:
    """Blurs [N, C, D, H, W] by one column blur an axis. Slices go first: they shrink the most."""
    depth, rows, cols = blurs
    in_plane = _as_rows(rows, cols)
    across = _as_rows(depth, Blur((1.0,), (1.0,), (1, 1), (0, 0, 0, 0), depth.mode))
    batch, channels, slices, _, _ = x.shape
    # The slices join whichever dimension lies next to them in memory.
    if is_channels_last_3d(x):
        y = ops.blur(x.transpose(1, 2).flatten(0, 1), None, in_plane, backend)
        y = y.unflatten(0, (batch, slices)).transpose(1, 2)
    else:
        y = ops.blur(x.flatten(0, 1), None, in_plane, backend).unflatten(0, (batch, channels))
    blurred: Tensor = ops.blur(y.flatten(3), None, across, backend).unflatten(3, y.shape[3:])
    return blurred


def _as_rows(rows: Blur, cols: Blur) -> Blur:
    """The blur that applies the column blur `rows` along the rows, and `cols` as it is."""
    stride, padding = (rows.stride[1], cols.stride[1]), cols.padding[:2] + rows.padding[:2]
    return Blur(rows.col_taps, cols.col_taps, stride, padding, cols.mode)
