"""The public ops. Each parses its arguments and calls the primitives in `_ops`."""

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Proxy

from . import _ops as ops
from ._backends.registry import requested_backend
from ._core import arguments as parse
from ._core import checks as check
from ._core.arguments import Ints
from ._core.capture import record
from ._core.geometry import NO_BLUR, Axes, check_mode
from ._core.layout import is_channels_last
from ._plain import pad
from .filters import BINOMIAL_3, GAUSSIAN_3


def blur_pool2d(
    x: Tensor,
    taps: Sequence[float] = BINOMIAL_3,
    stride: Ints = 2,
    *,
    padding: Ints | None = None,
    padding_mode: str = "reflect",
) -> Tensor:
    """Pad, filter with `taps` along both axes, and keep every `stride`-th sample.

    `x` is [N, C, H, W] or [C, H, W]. With `k` taps, `padding=None` pads `(k - 1) // 2` before
    and `k // 2` after, which gives `ceil(H / stride)` rows. `padding` also takes an int,
    `(rows, cols)`, or four widths in the order of `F.pad`. `stride=1` is a plain blur.
    """
    if isinstance(x, Proxy):
        return record(blur_pool2d, locals())
    blur = parse.blur(taps, stride, padding, padding_mode)
    return parse.unbatch(ops.blur(parse.batch(x), None, blur, requested_backend()), x)


def blur_pool1d(
    x: Tensor,
    taps: Sequence[float] = BINOMIAL_3,
    stride: Ints = 2,
    *,
    padding: Ints | None = None,
    padding_mode: str = "reflect",
) -> Tensor:
    """`blur_pool2d` for signals, [N, C, L] or [C, L]. `padding` also takes `(before, after)`."""
    if isinstance(x, Proxy):
        return record(blur_pool1d, locals())
    return _blur_axes(x, parse.axes(1, taps, stride, padding, padding_mode))


def blur_pool3d(
    x: Tensor,
    taps: Sequence[float] = BINOMIAL_3,
    stride: Ints = 2,
    *,
    padding: Ints | None = None,
    padding_mode: str = "reflect",
) -> Tensor:
    """`blur_pool2d` for volumes, [N, C, D, H, W] or [C, D, H, W].

    `stride` and `padding` also take one int an axis, and `padding` six widths in the order of
    `F.pad`. The slices and the depth are blurred in turn, so half precision rounds twice.
    """
    if isinstance(x, Proxy):
        return record(blur_pool3d, locals())
    return _blur_axes(x, parse.axes(3, taps, stride, padding, padding_mode))


def _blur_axes(x: Tensor, axes: Axes) -> Tensor:
    batched = parse.is_batched(x, len(axes.stride))
    y: Tensor = ops.blur_axes(x if batched else x.unsqueeze(0), axes, requested_backend())
    return y if batched else y.squeeze(0)


def max_blur_pool2d(
    x: Tensor,
    kernel_size: Ints = 2,
    taps: Sequence[float] = BINOMIAL_3,
    stride: Ints = 2,
    *,
    pool_padding: Ints = 0,
    padding: Ints | None = None,
    padding_mode: str = "reflect",
) -> Tensor:
    """`blur_pool2d(F.max_pool2d(x, kernel_size, 1, pool_padding), ...)` in one pass.

    NaN and ties behave as in `F.max_pool2d`.
    """
    if isinstance(x, Proxy):
        return record(max_blur_pool2d, locals())
    pool = parse.pool(kernel_size, pool_padding)
    blur = parse.blur(taps, stride, padding, padding_mode)
    return parse.unbatch(ops.max_blur(parse.batch(x), pool, blur, requested_backend()), x)


def blur_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    taps: Sequence[float] = GAUSSIAN_3,
    placement: str = "before",
    padding_mode: str = "zeros",
    blur_padding_mode: str = "zeros",
) -> Tensor:
    """An anti-aliased `F.conv2d`, whose positional arguments it takes.

    With `conv(v, s)` the convolution at stride `s` under `padding_mode`, and `blur(v, s)` being
    `blur_pool2d(v, taps, s, padding_mode=blur_padding_mode)`, the result is, borders included:

        "before"  conv(blur(x, 1), stride)
        "after"   blur(conv(x, 1), stride)
        "both"    blur(conv(blur(x, 1), 1), stride)
        "erf"     conv(blur(x, stride), 1)
    """
    if isinstance(x, Proxy):
        return record(blur_conv2d, locals())
    conv = parse.conv(parse.kernel_size(weight), stride, padding, dilation, groups, padding_mode)
    parse.check_placement(placement)
    mode = check_mode(blur_padding_mode, "blur_padding_mode")
    maps, weight, bias = parse.autocast(parse.batch(x), weight, bias)
    steps = parse.placed(placement, taps, mode, conv)
    y = ops.blur_conv(maps, weight, bias, None, None, *steps, requested_backend())
    return parse.unbatch(y, x)


def polyphase_pool2d(
    x: Tensor,
    stride: Ints = 2,
    *,
    taps: Sequence[float] | None = None,
    p: float = 2,
    phase: Tensor | None = None,
    padding_mode: str = "circular",
) -> tuple[Tensor, Tensor]:
    """Adaptive polyphase sampling. Returns `(y, phase)`.

    1. If `taps` is given, blur at stride 1.
    2. Pad at the bottom and right to a multiple of the stride.
    3. For each sample, keep the component `[..., r::stride, c::stride]` with the largest
       `p`-norm (1, 2 or inf). The first wins a tie, and a NaN norm wins.

    `phase` is int64 [N, 2], holding `(r, c)`. Passing it skips the choice; its values are taken
    modulo the stride. The choice is a constant for autograd.
    """
    if isinstance(x, Proxy):
        return record(polyphase_pool2d, locals())
    maps, blur = parse.batch(x), parse.polyphase_blur(taps, stride, padding_mode)
    order = parse.norm_order(p)
    if phase is None:
        y, chosen = ops.polyphase_pool(maps, order, blur, requested_backend())
    else:
        phase = parse.batch_phase(phase, x)
        y = ops.blur(maps, phase, blur, requested_backend())
        chosen = parse.wrap_phase(phase, blur.stride)
    return parse.unbatch(y, x), parse.unbatch(chosen, x)


def polyphase_unpool2d(
    y: Tensor, phase: Tensor, stride: Ints = 2, *, output_size: Ints | None = None
) -> Tensor:
    """Write `y` at `phase` into zeros of `stride` times its size, cropped to `output_size`."""
    if isinstance(y, Proxy):
        return record(polyphase_unpool2d, locals())
    maps, phase = parse.batch(y, "y"), parse.batch_phase(phase, y)
    blur = parse.polyphase_blur(None, stride, "zeros")
    check.floating("y", maps)
    check.blur(maps, None, blur)
    channels_last = is_channels_last(maps)
    size = parse.unpooled_size(maps, blur.stride, output_size)
    if output_size is not None:
        rows, cols = ((length + step - 1) // step for length, step in zip(size, blur.stride))
        if (rows, cols) != maps.shape[2:]:
            maps = pad(maps, (0, cols - maps.shape[3], 0, rows - maps.shape[2]), "zeros")
    x = ops.blur_transpose(maps, phase, size, channels_last, blur, requested_backend())
    return parse.unbatch(x, y)


def signed_pow(x: Tensor, exponent: Tensor, *, residual: bool = False) -> Tensor:
    """`sign(x) * |x| ** exponent`, plus `x` if `residual`, in the dtype of `x`.

    `exponent` broadcasts to `x`. At exponent 1 the power term is `x` bit for bit. At `x == 0`
    the term and its exponent gradient are 0, and its input gradient is 1 where the exponent is
    1, else 0.
    """
    if isinstance(x, Proxy):
        return record(signed_pow, locals())
    x, exponent = parse.tensor("x", x), parse.tensor("exponent", exponent)
    y: Tensor = ops.signed_pow(x, exponent, parse.flag("residual", residual), requested_backend())
    return y


def polyphase_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 2,
    groups: int = 1,
    *,
    taps: Sequence[float] | None = GAUSSIAN_3,
    exponent: Tensor | None = None,
    p: float = 2,
    phase: Tensor | None = None,
    padding_mode: str = "circular",
) -> tuple[Tensor, Tensor]:
    """A shift-equivariant strided convolution. Returns `(y, phase)`.

    1. `b` is `x` blurred at stride 1, or `x` itself if `taps` is None.
    2. `phase` is what `polyphase_pool2d` chooses on `b`, unless given.
    3. `y` is that component of the stride-1, same-size convolution of `b`.
    4. If `exponent` is given, `y = signed_pow(y, exponent)`.

    The kernel's sizes are odd, and `padding_mode` holds for every step.
    """
    if isinstance(x, Proxy):
        return record(polyphase_conv2d, locals())
    conv = parse.polyphase_conv(weight, stride, groups, padding_mode)
    maps, weight, bias = parse.autocast(parse.batch(x), weight, bias)
    order, backend = parse.norm_order(p), requested_backend()
    if exponent is not None:
        parse.tensor("exponent", exponent)
    if phase is None:
        strided = parse.polyphase_blur(taps, stride, padding_mode)
        chosen = ops.choose_phase(maps.detach(), order, strided, backend)
    else:
        chosen = parse.batch_phase(phase, x)
    blur = parse.polyphase_blur(taps, 1, padding_mode)
    y = ops.blur_conv(maps, weight, bias, exponent, chosen, blur, conv, NO_BLUR, backend)
    if phase is not None:
        chosen = parse.wrap_phase(chosen, conv.stride)
    return parse.unbatch(y, x), parse.unbatch(chosen, x)
