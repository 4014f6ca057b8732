"""Recipes that make a ResNet invariant to circular shifts, by choosing where to sample."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..._core import arguments as parse
from ..._core.geometry import Pair
from ...filters import box
from ...nn import BlurPool2d, LearnablePolyphasePool2d, PolyphaseConv2d, PolyphasePool2d
from ...nn.circular import CircularConv2d
from ...nn.sampled import (
    CentredPolyphaseConv2d,
    ConvBeforeSampler2d,
    ConvThenSample2d,
    FollowChoice2d,
    MaxThenSample2d,
    SampledBlock,
)
from .._convs import conv_like, is_strided, placed_like
from .._plan import CannotConvert, Plan, require_unmodified
from ._resnets import ResNet, StridedBlock, find_resnets, refusing, require_size_kept

Taps = parse.Filters | None
# Takes the convolution whose output is to be sampled, the stride, and whether to return the choice.
NewSampler = Callable[[nn.Conv2d, Pair, bool], nn.Module]


def plan_aps(plan: Plan, *, taps: Taps = None, polyphase_conv: bool = False) -> dict[str, Any]:
    taps = PolyphasePool2d(taps=taps).taps
    parse.flag("polyphase_conv", polyphase_conv)

    def new_sampler(_: nn.Conv2d, stride: Pair, shares: bool) -> nn.Module:
        return PolyphasePool2d(stride, taps=taps, return_phase=shares)

    for resnet in find_resnets(plan, "aps", taps=taps, polyphase_conv=polyphase_conv):
        _Wiring(plan, "aps", taps, new_sampler, polyphase_conv).convert(resnet)
    return {"taps": taps, "polyphase_conv": polyphase_conv}


def plan_lps(
    plan: Plan, *, taps: Taps = None, hidden_channels: int | None = None, temperature: float = 1.0
) -> dict[str, Any]:
    options: dict[str, Any] = {"hidden_channels": hidden_channels, "temperature": temperature}
    taps = options["taps"] = LearnablePolyphasePool2d(1, taps=taps, device="meta", **options).taps

    def new_sampler(source: nn.Conv2d, stride: Pair, shares: bool) -> nn.Module:
        return LearnablePolyphasePool2d(
            source.out_channels, stride, return_choice=shares, **options, **placed_like(source)
        )

    for resnet in find_resnets(plan, "lps", **options):
        _Wiring(plan, "lps", taps, new_sampler, False).convert(resnet)
    hidden = None if hidden_channels is None else int(hidden_channels)
    return {"taps": taps, "hidden_channels": hidden, "temperature": float(temperature)}


class _Wiring:
    """Puts a sampler at every subsampling, and makes all padding circular."""

    def __init__(
        self, plan: Plan, method: str, taps: Taps, new_sampler: NewSampler, polyphase_conv: bool
    ) -> None:
        self.plan, self.method, self.taps = plan, method, taps
        self.new_sampler, self.polyphase_conv = new_sampler, polyphase_conv

    def convert(self, resnet: ResNet) -> None:
        shortcut_pools = {block.shortcut_pool for block in resnet.blocks}
        unstrided_means = _unstrided_shortcut_means(resnet)
        for layer in resnet.layers:
            with refusing(self.plan, self.method, layer):
                if isinstance(layer, nn.Conv2d):
                    self._unstride_and_wrap(layer)
                elif isinstance(layer, nn.MaxPool2d) and layer is resnet.stem_pool:
                    self._max_pool(layer, resnet.stem_convs[-1])
                elif layer in unstrided_means:
                    self.plan.convert(layer, BlurPool2d(None, 2, 1, "circular"))
                elif isinstance(layer, (nn.MaxPool2d, nn.AvgPool2d)):
                    if layer not in shortcut_pools:
                        raise CannotConvert("its padding cannot be made circular")
        for conv in (resnet.stem_convs[0], resnet.stem_pool):
            if isinstance(conv, nn.Conv2d) and is_strided(conv):
                self._stem_conv(conv)
        for block in resnet.blocks:
            self._block(block)

    def _unstride_and_wrap(self, conv: nn.Conv2d) -> None:
        if require_size_kept(conv) != (0, 0):
            require_unmodified(conv, nn.Conv2d)
            self.plan.convert(conv, self._circular(CircularConv2d, conv))
        elif is_strided(conv):
            self.plan.convert(conv, conv_like(nn.Conv2d, conv, 1))

    def _max_pool(self, pool: nn.MaxPool2d, source: nn.Conv2d) -> None:
        sampler = self.new_sampler(source, parse.pair("stride", pool.stride), False)
        size, padding = parse.pair("kernel_size", pool.kernel_size), require_size_kept(pool)
        self.plan.convert(pool, MaxThenSample2d(size, padding, sampler, circular=True))

    def _stem_conv(self, conv: nn.Conv2d) -> None:
        if self.polyphase_conv:
            self.plan.convert(conv, self._polyphase(CentredPolyphaseConv2d, conv))
        else:
            target = self._circular(ConvThenSample2d, conv)
            target.sampler = self.new_sampler(conv, parse.pair("stride", conv.stride), False)
            self.plan.convert(conv, target)

    def _block(self, block: StridedBlock) -> None:
        *main_path, activation = block.calls
        follower = FollowChoice2d(block.stride, self.taps)
        if block.shortcut_pool is not None:
            follower.taps = self.taps or box(2)
            self.plan.convert(block.shortcut_pool, nn.Identity())
        if self.polyphase_conv:
            conv = self._polyphase(PolyphaseConv2d, block.conv, return_phase=True)
            self.plan.convert(block.conv, conv)
            target = SampledBlock(tuple(main_path), block.conv_name, activation, follower)
        else:
            conv = self._circular(ConvBeforeSampler2d, block.conv)
            conv.stride = block.stride
            self.plan.convert(block.conv, conv)
            main_path.insert(main_path.index(block.next_name), "sampler")
            target = SampledBlock(tuple(main_path), "sampler", activation, follower)
            target.sampler = self.new_sampler(block.conv, block.stride, True)
        vars(target)["expansion"] = block.module.expansion  # Users size their heads by it.
        self.plan.convert(block.module, target)

    def _circular(self, kind: type[nn.Conv2d], conv: nn.Conv2d) -> nn.Conv2d:
        return conv_like(kind, conv, 1, padding=require_size_kept(conv), padding_mode="circular")

    def _polyphase(self, kind: type[PolyphaseConv2d], conv: nn.Conv2d, **options: Any) -> nn.Module:
        with refusing(self.plan, self.method, conv):
            if parse.pair("dilation", conv.dilation) != (1, 1):
                raise CannotConvert("polyphase_conv2d takes no dilation")
        geometry = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.groups
        return kind(*geometry, conv.bias is not None, taps=self.taps, device="meta", **options)


def _unstrided_shortcut_means(resnet: ResNet) -> list[nn.Module]:
    """Where a dilation replaces a stride, timm keeps the shortcut's 2x2 mean, at stride 1."""
    shortcuts = (layer._modules.get("downsample") for layer in resnet.layers)
    firsts = (path[0] for path in shortcuts if isinstance(path, nn.Sequential) and len(path))
    pools = (pool for pool in firsts if type(pool).__name__ == "AvgPool2dSame")
    return [p for p in pools if vars(p)["kernel_size"] == (2, 2) and not is_strided(p)]
