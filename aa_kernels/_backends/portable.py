"""The steps of `_plain`, written for speed: a blur is padding and a depthwise convolution.

They run where there are no kernels, and under `torch.func` and forward mode.
"""

import contextlib
import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _plain as plain
from .._core import torch_compat
from .._core.geometry import NO_BLUR, Axes, Blur, Conv, Pool, Taps
from .._core.layout import is_channels_last
from .._plain import like, signed_pow, unpool

__all__ = ["blur", "blur_axes", "blur_conv", "choose_phase", "max_blur", "signed_pow", "unpool"]

MOST_WINDOW = 49  # Larger windows go one axis at a time.


def blur(x: Tensor, options: Blur, phase: Tensor | None = None) -> Tensor:
    taps = options.row_taps, options.col_taps
    if taps == ((1.0,), (1.0,)) or x.shape[1] == 0:
        return plain.blur(x, options, phase)
    if phase is None:
        return like(_filter(x, taps, options.stride, options.padding, options.mode), x)
    y = _filter(x, taps, (1, 1), options.padding, options.mode)
    return like(plain.component(y, phase, options.stride, options.mode), x)


def blur_axes(x: Tensor, axes: Axes) -> Tensor:
    sides = reversed(list(zip(axes.padding[::2], axes.padding[1::2])))
    widths = [width for side in sides for width in side]
    if x.shape[1] == 0 or not _pads_natively(x, widths, axes.mode):
        return plain.blur_axes(x, axes)
    return _filter(x, (axes.taps,) * len(axes.stride), axes.stride, widths, axes.mode).to(x.dtype)


def max_blur(x: Tensor, pool: Pool, options: Blur) -> Tensor:
    if x.shape[1] == 0:
        return plain.max_blur(x, pool, options)
    return like(blur(F.max_pool2d(plain.widen(x), pool.kernel_size, 1, pool.padding), options), x)


def choose_phase(x: Tensor, p: float, options: Blur) -> Tensor:
    if x.dtype == torch.float64 or options.row_taps == (1.0,):
        return plain.choose_phase(x, p, options)
    blurred = blur(plain.widen(x.detach()), options._replace(stride=(1, 1)))
    return plain.choose_phase(
        blurred, p, NO_BLUR._replace(stride=options.stride, mode=options.mode)
    )


def blur_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, first: Blur, conv: Conv, phase: Tensor | None
) -> Tensor:
    if weight.shape[2:] == (1, 1) and not any(conv.padding) and first.stride == (1, 1):
        if phase is None:  # A 1x1 convolution needs the blur only where it samples.
            first, conv = first._replace(stride=conv.stride), conv._replace(stride=(1, 1))
    y = x if first == NO_BLUR else blur(x, first)
    left, right, top, bottom = conv.padding
    is_usual = phase is None and (conv.mode, left, top) == ("zeros", right, bottom)
    if not is_usual or (x.is_cpu and x.element_size() == 2):
        return plain.convolve(y, weight, bias, conv, phase)
    return like(F.conv2d(y, weight, bias, conv.stride, (top, left), conv.dilation, conv.groups), x)


def _filter(
    x: Tensor, taps: tuple[Taps, ...], stride: Sequence[int], widths: Sequence[int], mode: str
) -> Tensor:
    rank, device = len(taps), x.device.type
    if x.element_size() == 2 and (x.is_cpu or not _survive_rounding(taps, x.dtype)):
        x = x.float()
    padding = list(widths[-2::-2])
    if mode != "zeros" or widths[::2] != widths[1::2]:
        loses_layout = mode == "circular" and is_channels_last(x)
        if rank == 2 and (loses_layout or not _pads_natively(x, widths, mode)):
            x = plain.pad(x, (widths[0], widths[1], widths[2], widths[3]), mode)
        elif any(widths):
            x = F.pad(x, widths, "constant" if mode == "zeros" else mode)
        padding = [0] * rank
    is_small = math.prod(map(len, taps)) <= MOST_WINDOW
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if autocasts else contextlib.nullcontext():
        for axes in [range(rank)] if is_small else [[axis] for axis in range(rank)]:
            lines = tuple(taps[axis] if axis in axes else (1.0,) for axis in range(rank))
            make = _kept_weight if torch_compat.may_keep_constants() else _weight
            weight = make(lines, x.shape[1], x.dtype, x.device)
            steps = [stride[axis] if axis in axes else 1 for axis in range(rank)]
            pads = [padding[axis] if axis in axes else 0 for axis in range(rank)]
            x = (F.conv1d, F.conv2d, F.conv3d)[rank - 1](
                x, weight, None, steps, pads, 1, x.shape[1]
            )
    return x


def _pads_natively(x: Tensor, widths: Sequence[int], mode: str) -> bool:
    """`F.pad` refuses to repeat a map."""
    return mode in ("zeros", "replicate") or max(widths) + (mode == "reflect") <= min(x.shape[2:])


def _survive_rounding(taps: tuple[Taps, ...], dtype: torch.dtype) -> bool:
    """Whether every product of a tap of each axis is exact in `dtype`, as short binomials are."""
    bits = -math.log2(torch.finfo(dtype).eps) + 1
    ratios = [[abs(tap).as_integer_ratio() for tap in line] for line in taps]
    numerator, denominator = (math.prod(max(r[i] for r in line) for line in ratios) for i in (0, 1))
    return numerator <= 2**bits and denominator <= 2**14


def _weight(
    lines: tuple[Taps, ...], channels: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    kernel = torch.ones((), dtype=torch.float64, device="cpu")
    for line in lines:
        kernel = kernel[..., None] * kernel.new_tensor(line)
    return kernel.to(dtype).to(device).repeat(channels, 1, *[1] * len(lines))


@functools.lru_cache(maxsize=256)
def _kept_weight(*arguments: object) -> Tensor:
    """Copying it to a GPU would make every call wait. No plan can hold it under `torch.func`."""
    with torch_compat.outside_functorch(), torch.inference_mode(False):
        return _weight(*arguments)  # type: ignore[arg-type]
