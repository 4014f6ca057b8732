"""After "aps" and "lps", no circular shift changes the logits."""

import pytest
import torch
from cases import assert_close
from resnets import SMALL_RESNETS, small_resnet
from timm.models.resnet import BasicBlock, ResNet

import aa_kernels as aa

FORMS = {
    "aps": ("aps", {}),
    "aps-conv": ("aps", {"polyphase_conv": True}),
    "aps-blurred": ("aps", {"taps": aa.binomial(3)}),
    "lps": ("lps", {"hidden_channels": 4}),
}
SHIFTS = [(0, 0), (1, 0), (0, 1), (3, 5), (-6, 11)]


def converted(name, form):
    method, options = FORMS[form]
    return aa.antialias(small_resnet(name), method, **options)


def shifted_logits(model, x):
    """[shift, image, class]"""
    with torch.no_grad():
        return model(torch.cat([x.roll(s, (2, 3)) for s in SHIFTS])).unflatten(0, (len(SHIFTS), -1))


def assert_invariant(logits, tolerance):
    assert_close(logits, logits[:1].expand_as(logits), tolerance)
    # The images themselves must matter far more, or any model would pass.
    assert (logits[0, 0] - logits[0, 1]).abs().max() > 100 * tolerance * logits.abs().max()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SMALL_RESNETS)
def test_logits_ignore_shifts_at_any_size(name, form):
    model = converted(name, form)
    for size in [(16, 16), (28, 13)]:
        assert_invariant(shifted_logits(model, torch.randn(2, 3, *size)), 2e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("size", [(16, 24), (28, 21)])
def test_bfloat16_logits_are_identical(form, autocast, size):
    model, x = converted("timm-basic", form), torch.randn(4, 3, *size)
    if not autocast:
        model, x = model.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits = shifted_logits(model, x)
    assert logits.dtype == torch.bfloat16
    assert_invariant(logits, 0)


def test_other_recipes_are_not_invariant():
    logits = shifted_logits(aa.antialias(small_resnet(), "blurpool"), torch.randn(2, 3, 16, 16))
    assert (logits - logits[0]).abs().max() > 1e-3 * logits.abs().max()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_features_of_an_odd_map_stay_where_their_content_is(layout):
    conv = converted("timm-basic", "aps").conv1[0].double()
    x = torch.zeros(9, 3, 9, 9, dtype=torch.float64)
    for index in range(9):
        x[index, :, index, 8 - index] = 1
    torch.nn.init.dirac_(conv.weight)
    y = conv(x.contiguous(memory_format=layout))
    assert y.is_contiguous(memory_format=layout)
    image, rows, cols = y[:, 0].nonzero().T
    assert image.tolist() == list(range(9))
    assert (2 * rows - image).abs().max() <= 1
    assert (2 * cols - (8 - image)).abs().max() <= 1
    assert torch.autograd.gradcheck(conv, torch.randn(2, 3, 5, 4).to(x).requires_grad_())


def test_a_dilated_resnet_d_converts_and_is_invariant():
    options = {"stem_width": 4, "stem_type": "deep", "channels": (8, 8, 16, 24), "avg_down": True}
    model = ResNet(BasicBlock, (1,) * 4, 5, output_stride=8, zero_init_last=False, **options)
    aa.antialias(model.eval(), "aps")
    assert model.forward_features(torch.randn(1, 3, 32, 32)).shape[2:] == (4, 4)
    assert_invariant(shifted_logits(model, 10 * torch.randn(2, 3, 32, 29)), 2e-6)
