"""The layers that ArsenicNet adds to a pre-activation ResNet."""

import math

import torch
from torch import Tensor, nn

from .._plain import adaptive_mean
from ..filters import BINOMIAL_3
from ..nn import BlurConv2d

REDUCTION = 16
GRID = 7
# The 16 frequencies of a 7x7 DCT, as (row, column), that FcaNet found to work best.
FREQUENCIES = (
    *((0, 0), (0, 1), (6, 0), (0, 5), (0, 2), (1, 0), (1, 2), (4, 0)),
    *((5, 0), (1, 6), (3, 0), (0, 4), (0, 6), (0, 3), (3, 5), (2, 2)),
)


class DepthwiseAntialias(BlurConv2d):
    """A binomial blur and a learnt depthwise 3x3 filter, which starts as the identity."""

    def __init__(self, channels: int) -> None:
        geometry = {"kernel_size": 3, "padding": 1, "groups": channels}
        options = {"taps": BINOMIAL_3, "blur_padding_mode": "reflect"}
        super().__init__(channels, channels, bias=False, **geometry, **options)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.weight.zero_()[:, :, 1, 1] = 1


class InstanceBatchNorm(nn.Module):
    """Instance normalisation of the first half of the channels, and batch norm of the rest."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.sizes = [channels // 2, channels - channels // 2]
        # With a group per channel this is instance norm, and it keeps channels_last.
        self.instance = nn.GroupNorm(self.sizes[0], self.sizes[0])
        self.batch = nn.BatchNorm2d(self.sizes[1])

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.split(self.sizes, 1)
        return torch.cat((self.instance(first), self.batch(second)), 1)


class MultiAttention(nn.Module):
    """Scales each channel by the product of two gates: squeeze-excitation with a hard sigmoid,
    and frequency channel attention, which reads one DCT coefficient per group of channels."""

    basis: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.excitation = _gate(channels, nn.Hardsigmoid())
        self.frequency = _gate(channels, nn.Sigmoid())
        # In the state_dict, so that loading restores it after `to_empty`.
        self.register_buffer("basis", torch.empty(len(FREQUENCIES), 1, GRID, GRID))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        images = [[[r * c for c in _cosine(v)] for r in _cosine(u)] for u, v in FREQUENCIES]
        self.basis.copy_(self.basis.new_tensor(images)[:, None])

    def forward(self, x: Tensor) -> Tensor:
        groups = adaptive_mean(x, (GRID, GRID)).unflatten(1, (len(FREQUENCIES), -1))
        coefficients = (groups * self.basis).sum((3, 4)).flatten(1)
        scale: Tensor = self.excitation(x.mean((2, 3))) * self.frequency(coefficients)
        return x * scale[:, :, None, None]


def _gate(channels: int, squash: nn.Module) -> nn.Sequential:
    hidden = channels // REDUCTION
    return nn.Sequential(
        nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), squash
    )


def _cosine(frequency: int) -> list[float]:
    """One vector of the orthonormal DCT-II."""
    gain = math.sqrt((2 if frequency else 1) / GRID)
    return [gain * math.cos(math.pi * frequency * (index + 0.5) / GRID) for index in range(GRID)]
