"""The anti-aliased convolutions. Both are `nn.Conv2d`s, so initialisers and pruners find them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _arguments as parse
from .. import _checks as check
from .._arguments import Ints
from .._geometry import check_mode
from ..filters import GAUSSIAN_3
from ..functional import blur_conv2d, polyphase_conv2d
from ._base import Device, describe
from ._replay import replay
from .power import new_exponent


class BlurConv2d(torch.nn.Conv2d):
    """`blur_conv2d`, with the arguments, initialisation and state_dict of `nn.Conv2d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        taps: Sequence[float] = GAUSSIAN_3,
        placement: str = "before",
        blur_padding_mode: str = "zeros",
    ) -> None:
        geometry = (kernel_size, stride, padding, dilation)
        super().__init__(
            in_channels, out_channels, *geometry, groups, bias, padding_mode, device, dtype
        )
        self.taps = parse.filter_taps(taps)
        self.placement = placement
        self.blur_padding_mode = check_mode(blur_padding_mode, "blur_padding_mode")
        parse.check_placement(placement)
        check.blur_options(parse.blur(self.taps, self.stride, None, blur_padding_mode))

    def forward(self, input: Tensor) -> Tensor:
        return replay(
            blur_conv2d,
            input,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            taps=self.taps,
            placement=self.placement,
            padding_mode=self.padding_mode,
            blur_padding_mode=self.blur_padding_mode,
        )

    def extra_repr(self) -> str:
        return _describe_conv(self, ("taps", "placement", "blur_padding_mode"))


class PolyphaseConv2d(torch.nn.Conv2d):
    """`polyphase_conv2d`. Returns `y`, or `(y, phase)` if built with `return_phase=True`.

    `exponent_shape` adds an `exponent` parameter of ones, which broadcasts to the output.
    Without it, the state_dict is that of `nn.Conv2d`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 2,
        groups: int = 1,
        bias: bool = True,
        *,
        taps: Sequence[float] | None = GAUSSIAN_3,
        exponent_shape: Ints | None = None,
        p: float = 2,
        padding_mode: Any = "circular",
        return_phase: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        rows, cols = parse.pair("kernel_size", kernel_size)
        if rows % 2 == 0 or cols % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size!r}")
        geometry = ((rows, cols), parse.pair("stride", stride), (rows // 2, cols // 2), 1)
        super().__init__(
            in_channels, out_channels, *geometry, groups, bias, padding_mode, device, dtype
        )
        self.taps = None if taps is None else parse.filter_taps(taps)
        self.p = p
        self.return_phase = parse.flag("return_phase", return_phase)
        parse.norm_order(p)
        check.blur_options(parse.polyphase_blur(self.taps, stride, padding_mode))
        self.exponent: torch.nn.Parameter | None = None
        if exponent_shape is not None:
            self.exponent = new_exponent("exponent_shape", exponent_shape, device, dtype)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        exponent = getattr(self, "exponent", None)  # nn.Conv2d calls this before it exists.
        if exponent is not None:
            torch.nn.init.ones_(exponent)

    def forward(  # type: ignore[override]
        self, input: Tensor, phase: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        y, phase = replay(
            _polyphase_conv,
            input,
            self.weight,
            self.bias,
            self.exponent,
            phase,
            stride=self.stride,
            groups=self.groups,
            taps=self.taps,
            p=self.p,
            padding_mode=self.padding_mode,
        )
        return (y, phase) if self.return_phase else y

    def extra_repr(self) -> str:
        text = _describe_conv(self, ("taps", "p", "return_phase"))
        if self.exponent is not None:
            text += f", exponent_shape={tuple(self.exponent.shape)}"
        return text


def _polyphase_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exponent: Tensor | None,
    phase: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    return polyphase_conv2d(x, weight, bias, exponent=exponent, phase=phase, **options)


def _describe_conv(conv: torch.nn.Conv2d, names: tuple[str, ...]) -> str:
    return f"{torch.nn.Conv2d.extra_repr(conv)}, {describe(conv, names)}"
