"""`antialias` blurs before strided convolutions and keeps everything else about a model."""

import copy
import pickle

import foreign_layers as foreign
import pytest
import torch
import torchvision
from cases import SKEWED, TOLERANCE, assert_close
from resnets import without_records
from timm.layers import Conv2dSame
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.parametrizations import weight_norm

import aa_kernels as aa
from aa_kernels.surgery import ConversionWarning, changes

pytestmark = pytest.mark.filterwarnings("error::aa_kernels.surgery.ConversionWarning")

STAGES = [f"layer{n}.0.{name}" for n in (2, 3, 4) for name in ("conv1", "downsample.0")]


def converted(model):
    return [change.name for change in changes(model)]


def meta_resnet():
    with torch.device("meta"):
        return torchvision.models.resnet18()


def strided():
    return nn.Conv2d(16, 16, 3, 2, 1)


def blurred(x):
    return aa.reference.blur_pool2d(x, aa.gaussian(), 1, padding_mode="zeros")


@pytest.mark.parametrize(
    "name, options, layers", [("resnet18", {}, 6), ("mobilenet_v2", {"width_mult": 0.2}, 4)]
)
def test_gfc_is_a_blur_before_each_strided_convolution(name, options, layers):
    by_hooks = torchvision.models.get_model(name, **options).double()
    model = copy.deepcopy(by_hooks)
    for conv in by_hooks.modules():
        if isinstance(conv, nn.Conv2d) and conv.stride != (1, 1) and conv.in_channels >= 16:
            conv.register_forward_pre_hook(lambda _, args: blurred(args[0]))
    assert aa.antialias(model, "gfc") is model
    assert len(changes(model)) == layers
    assert list(without_records(model.state_dict())) == list(by_hooks.state_dict())
    x, logits = torch.randn(3, 3, 38, 45, dtype=torch.float64), []
    for each in (model, by_hooks):
        torch.manual_seed(1)  # for dropout
        logits.append(each(x))
    assert_close(*logits, 1e-9)


@pytest.mark.parametrize("placement", ["before", "after", "both", "erf"])
def test_filter_and_placement_options(placement):
    conv = nn.Conv2d(16, 6, (3, 5), (2, 1), (1, 2), 2, 2, padding_mode="reflect")
    options = {"taps": SKEWED, "placement": placement, "blur_padding_mode": "replicate"}
    x = torch.randn(2, 16, 11, 12)
    expected = aa.reference.blur_conv2d(
        x, conv.weight, conv.bias, (2, 1), (1, 2), 2, 2, padding_mode="reflect", **options
    )
    assert_close(aa.antialias(conv, **options)(x), expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    "options, names",
    [
        ({}, STAGES),
        ({"min_channels": 0}, ["conv1", *STAGES]),
        ({"min_channels": 128}, STAGES[2:]),
        ({"include": "layer3"}, STAGES[2:4]),
        ({"include": ["layer2", "layer4"], "exclude": "*.downsample"}, [STAGES[0], STAGES[4]]),
        ({"exclude": lambda name, layer: "conv" in name}, STAGES[1::2]),
    ],
)
def test_choice_of_layers(options, names):
    assert converted(aa.antialias(meta_resnet(), **options)) == names


@pytest.mark.parametrize(
    "name, layers",
    [("resnet34", 6), ("resnet50", 6), ("resnext50_32x4d", 6), ("efficientnet_v2_s", 4)],
)
@pytest.mark.parametrize("taps", [aa.gaussian(3, 0.6), aa.box(3)], ids=["sigma", "mean"])
def test_gfc_on_the_larger_networks_of_the_paper(name, layers, taps):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    convs = [conv for conv in model.modules() if getattr(conv, "stride", 1) == (2, 2)]
    originals = [copy.copy(conv) for conv in convs[1:]]  # These share the parameters.
    assert [change.layer for change in changes(aa.antialias(model, taps=taps))] == convs[1:]
    assert len(originals) == layers
    for conv, original in zip(convs[1:], originals):
        conv.to_empty(device="cpu").reset_parameters()
        x = torch.randn(1, conv.in_channels, 5, 6)
        expected = original(aa.reference.blur_pool2d(x, taps, 1, padding_mode="zeros"))
        assert_close(conv(x), expected, TOLERANCE[torch.float32])


def test_gfc_before_the_max_pool_alone():
    model = nn.ModuleDict({"maxpool": nn.MaxPool2d(3, 2, 1), "layer2": strided()})
    for _ in range(2):
        aa.antialias(model, include="maxpool", max_pool=True)
    with pytest.warns(ConversionWarning, match="maxpool: it is already anti-aliased"):
        aa.antialias(model, include="maxpool", max_pool=True, taps=aa.box(3))
    assert converted(model) == ["maxpool"]
    x = torch.randn(2, 3, 9, 12)
    expected = nn.functional.max_pool2d(blurred(x), 3, 2, 1)
    assert_close(model.maxpool(x), expected, TOLERANCE[torch.float32])


def test_gfc_names_a_max_pool_that_it_cannot_keep():
    with pytest.warns(ConversionWarning, match="0: it dilates, returns indices or has ceil_mode"):
        model = aa.antialias(nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True)), max_pool=True)
    assert converted(model) == []


def test_a_warning_names_every_site_that_is_left():
    with torch.device("meta"):
        model = torchvision.models.densenet121()
    with pytest.raises(ConversionWarning) as caught:
        aa.antialias(model, max_pool=True)
    assert converted(model) == []
    for name in ("conv0", *(f"transition{number}.pool" for number in (1, 2, 3))):
        assert f"features.{name}" in str(caught.value)
    assert "pool0" not in str(caught.value)


@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool3d(2),
        nn.LPPool1d(2, 2),
        nn.PixelUnshuffle(2),
        nn.Upsample(scale_factor=0.5),
        torchvision.models.swin_transformer.PatchMerging(4),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_other_kinds_of_downsampling_are_named(layer):
    with pytest.warns(ConversionWarning, match="1: 'gfc' blurs only"):
        aa.antialias(nn.Sequential(strided(), layer))
    aa.antialias(nn.Sequential(strided(), layer), exclude="1")


def test_upsampling_and_existing_blurs_are_not_named():
    others = nn.ConvTranspose2d(4, 4, 2, 2), nn.MaxUnpool2d(2), nn.Upsample(scale_factor=2)
    model = nn.Sequential(strided(), *others, aa.nn.BlurPool2d(), foreign.BlurPool2d())
    assert converted(aa.antialias(model)) == ["0"]


def test_stages_can_be_converted_one_at_a_time():
    model = aa.antialias(meta_resnet(), include="layer2")
    assert converted(aa.antialias(model)) == STAGES


def test_optimiser_hooks_mode_and_frozen_flags_survive():
    model = nn.Sequential(strided(), strided().eval().requires_grad_(False))
    optimiser, calls = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    handle = model[0].register_forward_hook(lambda *_: calls.append("forward"))
    model[1].register_full_backward_hook(lambda *_: calls.append("backward"))
    state = torch.get_rng_state()
    aa.antialias(model)
    assert torch.equal(torch.get_rng_state(), state)
    before, x = [p.clone() for p in model.parameters()], torch.randn(1, 16, 8, 8)
    model(x).sum().backward()
    optimiser.step()
    handle.remove()
    model(x)
    assert calls == ["forward", "backward"]
    assert [layer.training for layer in model] == [True, False]
    moved = [not torch.equal(p, old) for p, old in zip(model.parameters(), before)]
    assert moved == [True, True, False, False]


def test_second_call_changes_nothing():
    model = aa.antialias(nn.Sequential(strided()))
    text = repr(model)
    assert repr(aa.fuse(aa.antialias(model))) == text
    with pytest.warns(ConversionWarning, match="0: it is already anti-aliased"):
        aa.antialias(model, taps=aa.box(3))
    assert repr(pickle.loads(pickle.dumps(model))) == text


def test_shared_layers_stay_shared():
    conv = strided()
    model = aa.antialias(nn.Sequential(conv, nn.Sequential(conv)))
    assert model[0] is model[1][0] is conv
    assert type(conv) is aa.nn.BlurConv2d


class Preset(nn.Conv2d):
    """Fixes the arguments and nothing else."""

    def __init__(self):
        super().__init__(16, 16, 3, 2, 1)


@pytest.mark.parametrize(
    "build",
    [
        Preset,
        lambda: weight_norm(strided()),
        lambda: prune.l1_unstructured(strided(), "weight", 0.5),
    ],
    ids=["subclass", "parametrized", "pruned"],
)
def test_layers_that_only_change_the_weight_are_converted(build):
    conv, x = build(), torch.randn(2, 16, 8, 8)
    expected, keys = conv(blurred(x)), list(conv.state_dict())
    y = aa.antialias(conv)(x)
    assert_close(y, expected, TOLERANCE[torch.float32])
    assert list(without_records(conv.state_dict())) == keys
    assert all(grad.any() for grad in torch.autograd.grad(y.sum(), list(conv.parameters())))


def test_parametrizations_can_be_removed_afterwards():
    conv = aa.antialias(weight_norm(strided()))
    assert type(parametrize.remove_parametrizations(conv, "weight")) is aa.nn.BlurConv2d


def patched():
    conv = strided()
    conv.forward = lambda x: x
    return conv


@pytest.mark.parametrize(
    "build, reason",
    [
        (lambda: nn.LazyConv2d(16, 3, 2), "LazyConv2d has its own"),
        (patched, "its forward has been replaced"),
        (lambda: aa.nn.PolyphaseConv2d(16, 16, 3), "already anti-aliased"),
        (lambda: foreign.BlurPoolConv2d(strided()), "already anti-aliased"),
    ],
)
def test_layers_that_cannot_be_kept_are_named(build, reason):
    model = nn.ModuleDict({"odd": build(), "usual": strided()})
    with pytest.warns(ConversionWarning, match=rf"odd(\.conv)?: .*{reason}"):
        aa.antialias(model)
    assert converted(model) == ["usual"]


def test_model_without_strided_convolutions_gets_a_warning():
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.Conv2d(16, 16, 3), nn.MaxPool2d(2))
    with pytest.warns(ConversionWarning, match="changed nothing.*min_channels") as caught:
        aa.antialias(model)
    assert caught[0].filename == __file__
    assert converted(model) == []


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"method": "gauss"}, ValueError, "method.*gauss"),
        ({"sigma": 1.0}, TypeError, "no option 'sigma'.*taps"),
        ({"placement": "inside"}, ValueError, "placement.*inside"),
        ({"taps": (float("nan"),)}, ValueError, "taps.*nan"),
        ({"min_channels": -1}, ValueError, "min_channels.*-1"),
        ({"include": ["0", "layer9"]}, ValueError, "include pattern 'layer9'"),
        ({"exclude": nn.Conv2d}, TypeError, "exclude must be"),
        ({"include": lambda name, layer: name != "1" or 1 / 0}, ZeroDivisionError, "division"),
        ({"placement": "after"}, ConversionWarning, "1: its class has its own code"),
    ],
)
def test_failed_call_leaves_the_model_as_it_was(options, error, message):
    model = nn.Sequential(strided(), Conv2dSame(16, 16, 3, 2))
    with pytest.raises(error, match=message):
        aa.antialias(model, **options)
    assert type(model[0]) is nn.Conv2d


@pytest.mark.parametrize("function", [aa.antialias, aa.fuse, changes])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got 'resnet50'"):
        function("resnet50")
