"""The ops in plain PyTorch at stride 2, written for speed.

Filters are built once, zero padding is left to the convolution, and a blur is evaluated only
where it is sampled. `fusable=True` spells a step as element-wise arithmetic, which is slow in
eager mode but lets `torch.compile` make one kernel of it.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Taps = tuple[float, ...]
Blur = Callable[[Tensor, int], Tensor]  # (maps, stride)


def make_blur(like: Tensor, channels: int, taps: Taps, mode: str, fusable: bool) -> Blur:
    """A blur with an odd number of taps, for maps of the dtype and device of `like`."""
    reach = len(taps) // 2
    kernel = torch.outer(torch.tensor(taps), torch.tensor(taps)).to(like).repeat(channels, 1, 1, 1)

    def depthwise(x: Tensor, stride: int) -> Tensor:
        if mode == "zeros":
            return F.conv2d(x, kernel, None, stride, reach, 1, channels)
        return F.conv2d(pad(x, reach, mode), kernel, None, stride, 0, 1, channels)

    def stencil(x: Tensor, stride: int) -> Tensor:
        height, width = x.shape[2:]
        padded = pad(x, reach, mode)
        terms = [
            row_tap
            * col_tap
            * padded[:, :, row : row + height : stride, col : col + width : stride]
            for row, row_tap in enumerate(taps)
            for col, col_tap in enumerate(taps)
        ]
        return sum(terms[1:], terms[0])

    return stencil if fusable else depthwise


def pad(x: Tensor, reach: int, mode: str) -> Tensor:
    if reach == 0:
        return x
    if mode == "circular" and not x.is_contiguous():  # F.pad would lose channels_last.
        x = torch.cat((x[:, :, -reach:], x, x[:, :, :reach]), dim=2)
        return torch.cat((x[..., -reach:], x, x[..., :reach]), dim=3)
    return F.pad(x, (reach,) * 4, "constant" if mode == "zeros" else mode)


def conv(x: Tensor, weight: Tensor, stride: int, padding: int | None = None) -> Tensor:
    padding = weight.shape[-1] // 2 if padding is None else padding
    return F.conv2d(x, weight, None, stride, padding, 1, x.shape[1] // weight.shape[1])


def signed_pow(x: Tensor, exponent: Tensor, fusable: bool) -> Tensor:
    if fusable:
        magnitude = torch.exp(exponent * x.abs().clamp_min(1e-37).log())
    else:
        magnitude = x.abs().pow(exponent)
    return x.sign() * magnitude.to(x.dtype)


def choose_phase(x: Tensor) -> tuple[Tensor, Tensor]:
    """The row and column, each [N, 1], of the component with the largest 2-norm."""
    x = x.detach()
    if x.is_contiguous():
        energy = x.square().sum(1, dtype=torch.float32)
    else:
        energy = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32).square()
    if x.shape[2] % 2 or x.shape[3] % 2:
        energy = F.pad(energy[None], (0, x.shape[3] % 2, 0, x.shape[2] % 2), "circular")[0]
    energy = energy.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).sum((1, 3))
    best = energy.flatten(1).argmax(1, keepdim=True)
    return best // 2, best % 2


def component(x: Tensor, phase: tuple[Tensor, Tensor], fusable: bool) -> Tensor:
    height, width = x.shape[2:]
    if fusable and height % 2 == width % 2 == 0:
        odd_row, odd_col = (index.bool()[..., None, None] for index in phase)
        x = torch.where(odd_row, x[:, :, 1::2], x[:, :, ::2])
        return torch.where(odd_col, x[..., 1::2], x[..., ::2])
    return _gather(x, phase, 0, 2)


def shifted_conv(x: Tensor, weight: Tensor, phase: tuple[Tensor, Tensor]) -> Tensor:
    """One component of a circular convolution, as a shift and then a strided convolution."""
    reach = weight.shape[-1] // 2
    if reach == 0:
        return conv(_gather(x, phase, 0, 2), weight, 1)
    return conv(_gather(x, phase, reach, 1), weight, 2, padding=0)


def _gather(x: Tensor, phase: tuple[Tensor, Tensor], reach: int, step: int) -> Tensor:
    """Every `step`-th sample of each circularly padded map, counted from its phase."""
    batch, channels, height, width = x.shape
    rows, cols = (
        (torch.arange(-reach, (size - 1) // 2 * 2 + reach + 1, step, device=x.device) + first)
        % size
        for size, first in zip((height, width), phase)
    )
    pixels = rows[:, :, None] * width + cols[:, None, :]
    size = pixels.shape[1:]
    if x.is_contiguous():
        index = pixels.view(batch, 1, -1).expand(-1, channels, -1)
        return x.flatten(2).gather(2, index).view(batch, channels, *size)
    pixels = pixels + height * width * torch.arange(batch, device=x.device)[:, None, None]
    vectors = x.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, pixels.flatten())
    return vectors.view(batch, *size, channels).permute(0, 3, 1, 2)
