"""`fuse` swaps other libraries' layers and changes no output."""

import copy
import pickle

import antialiased_cnns
import foreign_layers as foreign
import pytest
import timm
import torch
from cases import TOLERANCE, assert_close
from fusable_layers import LAYERS, Zhang
from processes import run_python
from timm.layers import BlurPool2d as TimmBlurPool
from torch import nn

import aa_kernels as aa
from aa_kernels.surgery import ConversionWarning, changes

pytestmark = pytest.mark.filterwarnings("error::aa_kernels.surgery.ConversionWarning")

# name -> (builder, the numbers of BlurPool2d and MaxBlurPool2d after fusing)
MODELS = {
    "resnetblur50": (lambda: timm.create_model("resnetblur50"), 3, 1),
    "densenetblur121d": (lambda: timm.create_model("densenetblur121d"), 0, 1),
    "tresnet_m": (lambda: timm.create_model("tresnet_m"), 3, 0),
    "mobilenetv4": (lambda: timm.create_model("mobilenetv4_conv_blur_medium"), 4, 0),
    "zhang-resnet18": (antialiased_cnns.resnet18, 6, 1),
    "zhang-densenet": (lambda: antialiased_cnns.DenseNet(8, (1, 1), 16, filter_size=3), 1, 1),
    "zhang-mobilenet": (antialiased_cnns.mobilenet_v2, 4, 0),
}


def count(model, kind):
    return sum(type(layer) is kind for layer in model.modules())


def packages(model):
    return {type(layer).__module__.split(".")[0] for layer in model.modules()}


def assert_left_alone(model, message):
    text, x = repr(model), torch.randn(1, 4, 12, 13)
    y = model(x)
    with pytest.warns(ConversionWarning, match=message):
        aa.fuse(model)
    assert repr(model) == text
    assert torch.equal(model(x), y)


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_each_layer_keeps_values_gradients_and_state(build):
    old = build().double()
    new = copy.deepcopy(old)
    assert aa.fuse(new) is new
    assert packages(new) <= {"aa_kernels", "torch"}
    assert count(new, nn.MaxPool2d) == 0
    assert list(new.state_dict()) == list(old.state_dict())
    new.load_state_dict(old.state_dict())
    new = pickle.loads(pickle.dumps(new))
    for size in ((12, 13), (9, 8)):
        x = torch.randn(2, 4, *size, dtype=torch.float64, requires_grad=True)
        results = []
        for model in (new, old):
            y = model(x)
            results.append((y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])))
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected, TOLERANCE[torch.float64])


@pytest.mark.parametrize("build, blurs, merged", MODELS.values(), ids=MODELS)
def test_real_models_keep_logits_and_checkpoints(build, blurs, merged):
    model, x = build(), torch.randn(2, 3, 68, 76)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            # Residual branches start at zero, and untrained statistics let the signal die out.
            nn.init.uniform_(layer.weight, 0.2, 0.4)
            layer.momentum = 1.0
    with torch.no_grad():
        model(x)
        expected, checkpoint = model.eval()(x), model.state_dict()
        aa.fuse(model)
        assert list(model.state_dict()) == list(checkpoint)
        model.load_state_dict(checkpoint)
        assert_close(model(x), expected, 1e-4)
    assert (count(model, aa.nn.BlurPool2d), count(model, aa.nn.MaxBlurPool2d)) == (blurs, merged)
    assert not any(layer.training for layer in model.modules())


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv4_conv_small_035"])
def test_our_class_works_as_timms_aa_layer(name):
    theirs = timm.create_model(name, aa_layer=TimmBlurPool)
    ours = timm.create_model(name, aa_layer=aa.nn.BlurPool2d)
    ours.load_state_dict(theirs.state_dict())
    assert count(ours, aa.nn.BlurPool2d) == count(theirs, TimmBlurPool) > 0
    x = torch.randn(4, 3, 70, 64, dtype=torch.float64)
    assert_close(ours.double()(x), theirs.double()(x), 1e-9)


@pytest.mark.parametrize("name", ["max-then-zhang", "ffcv"])
def test_second_call_changes_nothing(name):
    model = aa.fuse(LAYERS[name]())
    saved = pickle.dumps(model)
    assert pickle.dumps(aa.fuse(model)) == saved


def test_changes_lists_what_was_swapped():
    model = aa.fuse(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2, 1), TimmBlurPool()))
    assert [str(change) for change in changes(model)] == [
        "1: torch.nn.modules.pooling.MaxPool2d -> Identity()",
        f"2: timm.layers.blur_pool.BlurPool2d -> {model[2]}",
    ]


def test_parameters_flags_and_random_state_are_kept():
    model = LAYERS["composer-conv"]()
    model.conv.bias.requires_grad_(False)
    before, state = list(model.parameters()), torch.get_rng_state()
    aa.fuse(model)
    assert [id(p) for p in model.parameters()] == [id(p) for p in before]
    assert [p.requires_grad for p in model.parameters()] == [True, False]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("hooked", [0, 1])
def test_hooks_see_the_same_tensors_so_nothing_is_merged(hooked):
    model, seen, x = LAYERS["max-then-timm"](), [], torch.randn(1, 4, 8, 8)
    handle = model[hooked].register_forward_hook(lambda _, args, y: seen.append((args[0], y)))
    model(x)
    with pytest.warns(ConversionWarning, match="0: .*hooks"):
        aa.fuse(model)
    model(x)
    handle.remove()
    model(x)
    assert type(model[1]) is aa.nn.BlurPool2d
    assert len(seen) == 2
    torch.testing.assert_close(*seen)


def test_a_blur_used_twice_is_swapped_but_not_merged():
    blur, x = TimmBlurPool(), torch.randn(1, 4, 16, 16)
    model = nn.Sequential(blur, nn.MaxPool2d(2, 1), blur)
    y = model(x)
    with pytest.warns(ConversionWarning, match="1: .*also used elsewhere"):
        aa.fuse(model)
    assert model[0] is model[2]
    assert_close(model(x), y, TOLERANCE[torch.float32])


def test_only_plain_max_pools_in_a_chain_are_merged():
    strided = nn.Sequential(nn.MaxPool2d(2), TimmBlurPool())
    branches = nn.ModuleList([nn.MaxPool2d(2, 1), TimmBlurPool()])
    assert count(aa.fuse(nn.ModuleList([strided, branches])), nn.MaxPool2d) == 2
    dilated = nn.Sequential(nn.MaxPool2d(2, 1, dilation=2), aa.nn.BlurPool2d())
    assert_left_alone(dilated, "0: .*dilates")


def test_subclass_with_its_own_forward_is_left_alone():
    class Doubled(TimmBlurPool):
        def forward(self, x):
            return 2 * super().forward(x)

    assert_left_alone(nn.Sequential(nn.ReLU(), Doubled()), "1: Doubled has its own forward")


def test_edited_copy_of_a_known_class_is_left_alone():
    edited = {"forward": lambda self, x: self.conv(foreign.smooth(x.relu(), self.blur_filter, 1))}
    kind = type("BlurPoolConv2d", (foreign.BlurPoolConv2d,), edited)
    assert_left_alone(nn.Sequential(kind(nn.Conv2d(4, 4, 3, 2))), "0: its output differs")


def test_other_filters_and_options_are_left_alone():
    boxed, learnt = Zhang(4), Zhang(4)
    boxed.filt.fill_(1 / 16)
    learnt.filt = nn.Parameter(learnt.filt)
    assert_left_alone(boxed, "the model itself.*output differs")
    assert_left_alone(learnt, "learnt filter")
    assert_left_alone(Zhang(4, filt_size=2, pad_off=-1), "not supported.*padding")
    assert_left_alone(foreign.BlurMaxPool2d(2, 2, dilation=2), "output differs")


def test_model_without_blur_layers_gets_a_warning():
    assert_left_alone(nn.Sequential(nn.Conv2d(4, 4, 3, 2)), "changed nothing: Sequential has no")


def test_checkpoint_with_another_filter_is_refused():
    model = aa.fuse(nn.Sequential(Zhang(4)))
    model.load_state_dict(nn.Sequential(Zhang(4)).bfloat16().state_dict())
    with pytest.raises(RuntimeError, match=r"0\.filt is not the binomial filter"):
        model.load_state_dict({"0.filt": torch.full((4, 1, 4, 4), 1 / 16)})


def test_fusing_on_the_meta_device():
    def build():
        return nn.Sequential(LAYERS["ffcv"](), nn.MaxPool2d(2, 1), TimmBlurPool(6))

    old, x = build(), torch.randn(1, 4, 12, 12)
    with torch.device("meta"):
        new = aa.fuse(build())
    new.to_empty(device="cpu").load_state_dict(old.state_dict())
    assert_close(new(x), old(x), TOLERANCE[torch.float32])


def test_no_other_library_is_imported():
    script = """
import sys, torch, aa_kernels as aa
aa.fuse(torch.nn.Sequential(torch.nn.MaxPool2d(2, 1), aa.nn.BlurPool2d()))
print(sorted({"timm", "kornia", "antialiased_cnns", "torchvision", "triton"} & set(sys.modules)))
"""
    assert run_python("-c", script).strip() == "[]"
