"""`aa.adapt` brings a converted model back to its original, and damages nothing."""

import copy
import runpy
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from processes import ROOT
from resnets import small_resnet, with_statistics
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import detection

import aa_kernels as aa
from aa_kernels._core.running import tensors_in
from aa_kernels.surgery._refit import RIDGE, refit
from aa_kernels.surgery.recipes import RECIPES


def smooth_noise(count, *shape):
    """Neighbours are correlated, as in pictures and sounds."""
    blur = getattr(aa, f"blur_pool{len(shape) - 1}d")
    return blur(torch.randn(count, *shape), aa.binomial(5), 1) * 3


def gap(model, original, x):
    with torch.no_grad():
        ours, theirs = (next(tensors_in(m(x.to(next(m.parameters()))))) for m in (model, original))
    return float((ours.cpu().float() - theirs.cpu()).norm() / theirs.norm())


def gaps(original, method, shape, count=96, convert=lambda model: model, **options):
    """Before and after, on inputs that it never saw."""
    selection = {"min_channels": 4} if method in ("gfc", "all") else {}
    model, x = (
        convert(aa.antialias(copy.deepcopy(original.eval()), method, **selection)),
        smooth_noise(16, *shape),
    )
    before = gap(model, original, x)
    assert (
        aa.adapt(model, original, smooth_noise(count, *shape).split(32), progress=False, **options)
        is model
    )
    return before, gap(model, original, x)


def chain():
    layers = (
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, 2, 1),
        nn.BatchNorm2d(16),
    )
    return nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Conv2d(16, 4, 1, bias=False))


@pytest.mark.parametrize("method", RECIPES)
def test_every_recipe_comes_closer(method):
    original = with_statistics(small_resnet(), smooth_noise(32, 3, 32, 32))
    before, after = gaps(original, method, (3, 32, 32))
    assert after < 0.9 * before


@pytest.mark.parametrize(
    "layer, shape",
    [
        (nn.Conv2d(16, 8, 3, 2, 1), (16, 12, 12)),
        (nn.Conv2d(16, 16, 3, 2, 1, groups=16), (16, 12, 12)),
        (Conv2dSame(16, 8, 3, 2, groups=2), (16, 12, 12)),
        (nn.Conv1d(16, 8, 5, 2), (16, 64)),
        (nn.Conv3d(16, 8, 3, (1, 2, 2), 1), (16, 4, 8, 8)),
        (nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(16, 8, 3)), (16, 16, 16)),
    ],
    ids=["dense", "depthwise", "same", "1d", "3d", "after-a-pool"],
)
def test_the_closed_form_alone(layer, shape):
    before, after = gaps(layer, "all", shape, passes=0, max_shift=0)
    assert after < 0.85 * before


def test_the_closed_form_is_ridge_regression_towards_the_old_weight():
    original, x = nn.Conv2d(16, 4, 3, 2, 1).double(), smooth_noise(8, 16, 9, 9).double()
    model = aa.antialias(copy.deepcopy(original)).requires_grad_(False)
    patches = F.unfold(
        aa.blur_pool2d(x, model.taps, 1, padding_mode="zeros"), 3, 1, 1, 2
    ).mT.flatten(0, 1)
    wanted = (original(x) - original.bias[:, None, None]).flatten(2).mT.flatten(0, 1)
    pull = (RIDGE * patches.square().sum(0).mean()).sqrt() * torch.eye(144).double()
    system = torch.cat((patches, pull)), torch.cat((wanted, pull @ model.weight.flatten(1).T))
    with torch.no_grad():
        refit(model, original, "", x.split(3))
    torch.testing.assert_close(model.weight.flatten(1).T, torch.linalg.lstsq(*system).solution)


def test_a_layer_that_is_not_linear_in_its_weight_is_only_distilled():
    before, after = gaps(StdConv2d(16, 8, 3, 2), "all", (16, 12, 12), passes=0)
    assert after == before
    before, after = gaps(StdConv2d(16, 8, 3, 2), "all", (16, 12, 12), count=256, max_shift=0)
    assert after < 0.9 * before


def test_dense_outputs_of_transformers():
    sizes = {"hidden_sizes": [16] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = transformers.SegformerConfig(decoder_hidden_size=8, **sizes)
    before, after = gaps(
        transformers.SegformerForSemanticSegmentation(config), "all", (3, 64, 64), 96
    )
    assert after < 0.9 * before


@pytest.mark.filterwarnings("ignore::aa_kernels.surgery.ConversionWarning")
def test_a_detector_is_matched_on_its_features():
    backbone, x = chain(), smooth_noise(4, 3, 32, 32)
    backbone.out_channels = 4
    anchors = detection.rpn.AnchorGenerator(((8,),), ((1.0,),))
    sizes = {"min_size": 32, "max_size": 32, "rpn_post_nms_top_n_test": 20}
    original = detection.FasterRCNN(backbone, 2, rpn_anchor_generator=anchors, **sizes).eval()
    model, maps = aa.antialias(copy.deepcopy(original)), original.transform(list(x))[0].tensors
    before = gap(model.backbone, backbone, maps)
    aa.adapt(model, original, smooth_noise(24, 3, 32, 32).split(8), progress=False)
    assert gap(model.backbone, backbone, maps) < 0.9 * before


@pytest.mark.parametrize("place", ["bfloat16", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_another_dtype_or_device_than_the_originals(place):
    target = getattr(torch, place) if place == "bfloat16" else place
    before, after = gaps(chain(), "gfc", (3, 16, 16), convert=lambda model: model.to(target))
    torch.manual_seed(0)
    assert after < before and after == pytest.approx(gaps(chain(), "gfc", (3, 16, 16))[1], rel=0.1)


def test_only_later_parameters_change_and_the_run_repeats():
    original, x = chain().train(), smooth_noise(32, 3, 16, 16)
    state, model = copy.deepcopy(original.state_dict()), aa.antialias(copy.deepcopy(original))
    model[5].requires_grad_(False)
    twin, parameters, rng = copy.deepcopy(model), list(model.parameters()), torch.get_rng_state()
    loader = DataLoader(TensorDataset(x, torch.zeros(32)), 5, shuffle=True)
    aa.adapt(model, original, loader, progress=False)
    with torch.inference_mode(), torch.autocast("cpu"):
        aa.adapt(twin, original, loader, progress=False)
    assert torch.equal(rng, torch.get_rng_state()) and model.training and original.training
    assert all(torch.equal(value, original.state_dict()[name]) for name, value in state.items())
    changed = {name for name in state if not torch.equal(state[name], model.state_dict()[name])}
    assert "2.weight" in changed <= {"2.weight", "2.bias", "3.weight", "3.bias"}
    for old, new, other in zip(parameters, model.parameters(), twin.parameters()):
        assert old is new and new.grad is None and torch.equal(new, other)
    assert not model[5].weight.requires_grad and model[0].weight.requires_grad


def test_it_shows_progress_and_holds_few_activations(capsys):
    original, alive, most = chain(), weakref.WeakSet(), []

    def count(_, __, output):
        alive.add(output)
        most.append(sum(map(len, list(alive))))

    model = aa.antialias(copy.deepcopy(original))
    for each in (model, original):
        each[2].register_forward_hook(count)
    aa.adapt(model, original, [*smooth_noise(90, 3, 16, 16).split(30), smooth_noise(9, 3, 20, 12)])
    assert max(most) <= 32 and "adapting" in capsys.readouterr().err


def test_an_error_midway_changes_nothing():
    class Failing(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            if self.reads > 4:
                raise KeyboardInterrupt
            return super().__iter__()

    original = chain()
    model = aa.antialias(copy.deepcopy(original))
    with pytest.raises(KeyboardInterrupt):
        aa.adapt(model, original, Failing([smooth_noise(16, 3, 16, 16)]), progress=False)
    assert all(map(torch.equal, model.parameters(), original.parameters()))


def test_bad_arguments():
    original, x = chain(), torch.randn(4, 3, 8, 8)
    model = aa.antialias(copy.deepcopy(original))
    for arguments, error, message in (
        ((model, model, [x]), ValueError, "deepcopy"),
        ((model, original, iter([x])), TypeError, "several times"),
        ((model, original, x), TypeError, r"split\(32\)"),
        ((model, original, []), ValueError, "at least 2 inputs"),
        ((model, original, [{"x": x}]), TypeError, "tuples that start with one"),
        ((model, original, [x * torch.nan]), ValueError, "finite"),
        ((model, F.relu, [x]), TypeError, "original must be"),
    ):
        with pytest.raises(error, match=message):
            aa.adapt(*arguments, progress=False)


def test_the_example_ends_with_a_picture(tmp_path, monkeypatch, capsys):
    for name, mode in (("a.jpg", "RGB"), ("b.PNG", "P"), ("c.jpeg", "L")):
        Image.effect_noise((90, 70), 50).convert(mode).save(tmp_path / name)
    options = "--crops=8", f"--output={tmp_path / 'out.png'}"
    monkeypatch.setattr(sys, "argv", ["adapt.py", str(tmp_path), *options])
    runpy.run_path(str(ROOT / "examples" / "adapt.py"))
    assert "layer4.0.conv1" in capsys.readouterr().out
    assert Image.open(tmp_path / "out.png").size > (400, 400)
