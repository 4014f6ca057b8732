"""What ResNet layers become when a recipe hands their stride to a module named `sampler`.

`aa.antialias` builds these. A sampler's choice is only ever a local variable, so calls from
several threads, and the second call that activation checkpointing makes, cannot mix choices up.
"""

from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from .._core.arguments import Filters, Ints, pair
from .._core.geometry import Pair
from ..functional import max_blur_pool2d
from ._base import NotScriptable, Stateless
from ._centring import centred
from ._components import follow
from ._folding import FoldableConv
from ._guard import GuardedConv
from .circular import IDENTITY_TAPS, convolve_circularly, wrap_around
from .conv import PolyphaseConv2d


class _ConvWithSampler2d(FoldableConv, nn.Conv2d):
    """Its `stride` is the sampler's."""

    sampler: Any

    @property
    def own_stride(self) -> Any:
        return self.sampler.stride if "sampler" in self._modules else super().own_stride

    def _set_stride(self, stride: Pair) -> None:
        super()._set_stride((1, 1))
        if "sampler" in self._modules:
            self.sampler.stride = stride


class SampleThenConv2d(_ConvWithSampler2d):
    """The sampler, then the convolution at stride 1."""

    def forward(self, input: Tensor) -> Tensor:
        x, padding = self.sampler(input), self.padding
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, self._reversed_padding_repeated_twice, self.padding_mode), (0, 0)
        return F.conv2d(x, self.weight, self.bias, 1, padding, self.dilation, self.own_groups)


class ConvThenSample2d(_ConvWithSampler2d):
    """The circular convolution at stride 1, then the sampler."""

    def after_bias(self) -> Literal["other"]:
        return "other"

    def forward(self, input: Tensor) -> Tensor:
        return self.apply_norm(centred(self._subsample, input, self.own_stride))

    def _subsample(self, x: Tensor) -> Tensor:
        y: Tensor = self.sampler(convolve_circularly(self, x, *self.parameters_without_norm(), 1))
        return y


class ConvBeforeSampler2d(GuardedConv, nn.Conv2d):
    """The circular convolution at stride 1. Its block samples later, at this layer's `stride`."""

    def _copy_from(self, source: Any, options: dict[str, Any]) -> None:
        """A copy runs at stride 1 too, so it needs nothing."""

    def forward(self, input: Tensor) -> Tensor:
        return convolve_circularly(self, input, self.weight, self.bias, 1)


class CentredPolyphaseConv2d(PolyphaseConv2d):
    """A `PolyphaseConv2d` that is shift-equivariant at any size, and shares no phase."""

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return centred(super().forward, input, self.own_stride)  # type: ignore[arg-type]


class MaxThenSample2d(NotScriptable):
    """A max pool at stride 1, then the sampler, whose `stride` is this layer's."""

    def __init__(
        self, kernel_size: Pair, padding: Pair, sampler: nn.Module, *, circular: bool
    ) -> None:
        super().__init__()
        self.kernel_size, self.padding, self.circular = kernel_size, padding, circular
        self.sampler: Any = sampler

    @property
    def stride(self) -> Pair:
        return pair("stride", self.sampler.stride)

    @stride.setter
    def stride(self, stride: Ints) -> None:
        self.sampler.stride = pair("stride", stride)

    def forward(self, x: Tensor) -> Tensor:
        if self.circular:
            return centred(self._subsample, x, self.sampler.stride)
        return self._subsample(x)

    def _subsample(self, x: Tensor) -> Tensor:
        x, padding = (wrap_around(x, self.padding), 0) if self.circular else (x, self.padding)
        maxima = max_blur_pool2d(x, self.kernel_size, IDENTITY_TAPS, 1, pool_padding=padding)
        y: Tensor = self.sampler(maxima)
        return y

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, padding={self.padding}, circular={self.circular}"


class FollowChoice2d(Stateless):
    """Subsamples as another layer chose to: at its phase, or under its weights."""

    shown = ("stride", "taps")

    def __init__(self, stride: Pair, taps: Filters | None) -> None:
        super().__init__()
        self.stride, self.taps = stride, taps

    def forward(self, x: Tensor, choice: Tensor) -> Tensor:
        return follow(x, choice, self.stride, self.taps)


class SampledBlock(NotScriptable):
    """A residual block whose shortcut follows the choice of its main path.

    `main_path` names the children in the order that they run. The one named `chooser` subsamples
    and also returns its choice. `activation` names the child that follows the sum.
    """

    downsample: nn.Module

    def __init__(
        self, main_path: tuple[str, ...], chooser: str, activation: str, follower: FollowChoice2d
    ) -> None:
        super().__init__()
        self.main_path, self.chooser, self.activation = main_path, chooser, activation
        self.follower = follower

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = getattr(self, self.activation)(centred(self._sum, x, self.update_stride()))
        return y

    def update_stride(self) -> Pair:
        """Users edit the stride on the convolution that had it, which an adapter may wrap."""
        convs = (getattr(self, name) for name in self.main_path if name.startswith("conv"))
        for layer in (layer for conv in convs for layer in conv.modules()):
            if isinstance(layer, (ConvBeforeSampler2d, PolyphaseConv2d)):
                if layer.own_stride != self.follower.stride:
                    self.follower.stride = getattr(self, self.chooser).stride = layer.own_stride
                break
        return self.follower.stride

    def _sum(self, x: Tensor) -> Tensor:
        y = x
        for name in self.main_path:
            layer = getattr(self, name)
            if name == self.chooser:
                y, choice = layer(y)
            elif layer is not None:
                y = layer(y)
        shortcut: Tensor = self.downsample(self.follower(x, choice))
        return y + shortcut

    def zero_init_last(self) -> None:
        """timm's `init_weights` calls this on each block, to start it as an identity."""
        last_norm = getattr(self, max(name for name in self.main_path if name.startswith("bn")))
        if getattr(last_norm, "weight", None) is not None:
            nn.init.zeros_(last_norm.weight)

    def extra_repr(self) -> str:
        return f"chooser={self.chooser!r}"


class BlurThenMax2d(nn.Sequential):
    """A blur and a max pool, one of which has the `stride`."""

    def __init__(self, *layers: nn.Module, strided: int = 1) -> None:
        super().__init__(*layers)
        self.strided = strided

    @property
    def stride(self) -> Any:
        return self[self.strided].stride

    @stride.setter
    def stride(self, stride: Any) -> None:
        self[self.strided].stride = stride
