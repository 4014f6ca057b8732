"""`aa.audit` and `aa.metrics.equivariance`, on signals whose answers are known."""

import copy
import math

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from resnets import small_resnet
from torch import nn

import aa_kernels as aa
from aa_kernels.metrics import equivariance


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def wave(cycles, side=48):
    return torch.cos(2 * math.pi * cycles / side * torch.arange(side)).expand(2, 4, side, side)


def merged(x):
    return x.permute(0, 2, 3, 1).reshape(2, 24, 2, 24, 2, 4).permute(0, 1, 3, 4, 2, 5).flatten(3)


POINTWISE = torch.eye(4)[..., None, None]
HALVINGS = {
    "slice": lambda x: x[..., ::2, ::2],
    "all-phases": lambda x: torch.cat([x[:, :, r::2, c::2] for r in (0, 1) for c in (0, 1)], 1),
    "channels-last": lambda x: x.permute(0, 2, 3, 1)[:, ::2, ::2],
    "conv": lambda x: F.conv2d(x, POINTWISE, stride=2),
    "max": lambda x: F.max_pool2d(x, 1, 2),
    "indices": lambda x: F.max_pool2d(x, 1, stride=[2], return_indices=True),
    "mean": lambda x: F.avg_pool2d(input=x, kernel_size=1, stride=2),
    "nearest": lambda x: F.interpolate(x, scale_factor=0.5),
    "unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "unfold": lambda x: F.unfold(x, 2, stride=2),
    "reshapes": merged,
    "polyphase": aa.polyphase_pool2d,
}


@pytest.mark.parametrize("function", HALVINGS.values(), ids=HALVINGS)
def test_each_way_to_subsample_is_seen_and_measured(function):
    # The new Nyquist frequency is 12 cycles. The mean does not count, and energy is squared.
    x = 5 + wave(12) + 2 * wave(13).mT
    (site,) = aa.audit(nn.Sequential(nn.Identity(), Call(function)), x)
    assert site == ("1", (2, 2), False, pytest.approx(4 / 5))


@pytest.mark.parametrize(
    "function, stride, share",
    [
        (lambda x: x[:, :, ::4], (4, 1), 3 / 4),
        (lambda x: F.conv1d(x.flatten(2), POINTWISE[..., 0], stride=3), (3,), 2 / 3),
        (lambda x: F.max_pool3d(x[:, None], 1, (1, 2, 2)), (1, 2, 2), 3 / 4),
        (lambda x: F.interpolate(x, 64), (1.5, 1.5), 5 / 9),
        # A mean of two keeps 1/2 + 1/pi of its energy along each axis.
        (nn.AvgPool2d(2), (2, 2), 1 - (1 / 2 + 1 / math.pi) ** 2),
        (nn.AdaptiveAvgPool2d(48), (2, 2), 1 - (1 / 2 + 1 / math.pi) ** 2),
    ],
)
def test_white_noise(function, stride, share):
    (site,) = aa.audit(Call(function), torch.randn(2, 4, 96, 96))
    assert site[1:] == (stride, False, pytest.approx(share, abs=0.02))


@pytest.mark.parametrize(
    "function",
    [
        nn.AdaptiveAvgPool2d(1),
        nn.AvgPool2d(48),
        nn.ConvTranspose2d(4, 4, 2, 2),
        nn.Upsample(scale_factor=2),
        nn.PixelShuffle(2),
        lambda x: x[::2, ::2, 1:],
        lambda x: (x[..., ::2], x[..., 1::2]),
        lambda x: timm.models.swin_transformer.window_partition(x.permute(0, 2, 3, 1), (4, 4)),
    ],
)
def test_what_keeps_the_resolution_or_pools_globally_is_not_listed(function):
    assert aa.audit(Call(function), wave(3)) == []


@pytest.mark.parametrize(
    "layer, stride",
    [
        (aa.nn.BlurPool2d(), (2, 2)),
        (aa.nn.MaxBlurPool2d(), (2, 2)),
        (aa.nn.PolyphasePool2d(taps=aa.binomial(3)), (2, 2)),
        (aa.nn.PolyphaseConv2d(4, 4, 3), (2, 2)),
        *(
            (aa.nn.BlurConv2d(4, 4, 3, 2, placement=at), (2, 2))
            for at in ("before", "after", "erf")
        ),
        (aa.unfuse(aa.nn.BlurConv2d(4, 4, 3, 2)), (2, 2)),
        (timm.layers.BlurPool2d(4), (2, 2)),
        (Call(lambda x: F.interpolate(x, 12, mode="bilinear", antialias=True)), (2, 2)),
        (aa.nn.BlurConv1d(4, 4, 3, 2), (2,)),
        (aa.nn.BlurPool3d(), (2, 2, 2)),
        (aa.nn.MaxBlurPool3d(), (2, 2, 2)),
        (aa.nn.BlurConv3d(4, 4, 3, (1, 2, 2), taps=(None, *[aa.binomial(3)] * 2)), (1, 2, 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_blurs_are_known(layer, stride):
    (site,) = aa.audit(layer, torch.randn(2, 4, *[24] * len(stride)))
    assert site.stride == stride and site.antialiased and 0 < site.aliasing < 0.35


def test_a_blur_counts_only_along_its_axes_and_until_an_activation():
    blur, pool = aa.nn.BlurPool2d(stride=1), nn.MaxPool2d(1, 2)
    half = aa.nn.BlurPool2d(stride=1, taps=(None, aa.binomial(3)))
    models = [blur, pool], [half, pool], [blur, nn.ReLU(inplace=True), pool]
    verdicts = [aa.audit(nn.Sequential(*layers), wave(3))[0].antialiased for layers in models]
    assert verdicts == [True, False, False]


def test_audit_changes_nothing_and_prints_and_draws(tmp_path):
    model, x = small_resnet().train(), torch.randn(2, 3, 32, 32)
    state, before = copy.deepcopy(model.state_dict()), aa.audit(model, x)
    assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())
    assert all(layer.training and not layer._forward_hooks for layer in model.modules())
    assert aa.audit(torch.compile(model), x)[0].aliasing == before[0].aliasing
    assert str(before).splitlines()[1].split()[:3] == ["conv1.0", "2x2", "no"]
    after = aa.audit(aa.antialias(model, min_channels=1, max_pool=True), x)
    figure = aa.metrics.plot({"before": before, "after": after}, tmp_path / "audit.png")
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [site.name for site in before]
    widths = [bar.get_width() / 100 for bar in axes.patches]
    assert widths == pytest.approx([site.aliasing for site in before + after])
    assert len(aa.metrics.plot(before).axes[0].patches) == len(before)


def test_a_module_that_runs_twice_is_one_place():
    pool = nn.MaxPool2d(1, 2)
    (site,) = aa.audit(nn.Sequential(pool, pool), wave(9))
    assert site.aliasing == pytest.approx(1 / 5)  # A quarter of the samples, all aliased.


def score(model, loader, **options):
    return equivariance(model, loader, progress=False, **options)


@pytest.mark.parametrize("shift", ["circular", "zeros", "crop"])
@pytest.mark.parametrize("sides", [(40,), (16, 24), (8, 8, 8)])
def test_a_pointwise_model_is_exactly_equivariant(shift, sides):
    for model in (nn.Softsign(), nn.Upsample(scale_factor=2)):
        assert score(model, [torch.randn(3, 2, *sides)], shift=shift, pairs=2) == math.inf


def test_equivariance_in_decibels():
    # Every shift by 1 moves the pattern's sign: an error of 0.2 on a signal of about 1.
    pattern = 0.1 * torch.tensor([1.0, -1.0]).repeat(8)
    decibels = score(Call(lambda x: x + pattern), [(torch.ones(2, 1, 16), 0)], max_shift=1)
    assert decibels == pytest.approx(10 * math.log10(1.01 / 0.04), abs=1e-4)


def test_a_segmenter_of_transformers_gains_from_conversion():
    sizes = {"hidden_sizes": [16] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = transformers.SegformerConfig(decoder_hidden_size=8, **sizes)
    model, x = transformers.SegformerForSemanticSegmentation(config), torch.randn(4, 3, 64, 64)
    before = score(model, [x])
    assert score(model, x.split(1)) == pytest.approx(before, abs=1e-3)
    assert score(aa.antialias(model, "all", min_channels=1), [x]) > before + 1


@pytest.mark.parametrize(
    "model, loader, options, error, message",
    [
        (nn.Flatten(), [wave(1)], {}, ValueError, "`evaluate` scores classifiers"),
        (nn.ReLU(), [], {}, ValueError, "no inputs"),
        (nn.ReLU(), [{"x": 1}], {}, TypeError, "tensors, or tuples"),
        (nn.ReLU(), [wave(1)], {"shift": "up"}, ValueError, "shift must be"),
        (nn.ReLU(), [wave(1)], {"shift": "crop", "max_shift": 24}, ValueError, "max_shift"),
        (nn.ReLU(), [wave(1)], {"max_shift": 0}, ValueError, "max_shift"),
        (abs, [wave(1)], {}, TypeError, "nn.Module"),
    ],
)
def test_equivariance_refuses(model, loader, options, error, message):
    with pytest.raises(error, match=message):
        score(model, loader, **options)
