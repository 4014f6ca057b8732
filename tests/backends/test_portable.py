"""The portable route, which runs where there are no kernels, equals the reference."""

import math

import pytest
import torch
from cases import (
    CASES,
    DTYPES,
    LAYOUTS,
    MODES,
    SKEWED_4,
    TOLERANCE,
    assert_close,
    with_layout,
)
from conditioning import assert_matches_within_rounding
from recording import named_passes

import aa_kernels as aa
from aa_kernels._backends import registry


@pytest.fixture(autouse=True)
def portable():
    with aa.use_backend("portable"):
        yield


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_table_of_cases(dtype, layout):
    for case in CASES:
        tensors = case.inputs(dtype, layout)
        y, *others = named_passes(case, tensors)
        assert_matches_within_rounding(case, tensors, y, *others)
        assert y.is_contiguous() == case(aa.reference, tensors)[0].is_contiguous(), case


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 3, 17), (2, 3, 2), (2, 3, 5, 6, 7)], ids=str)
def test_signals_and_volumes(shape, layout, mode):
    name, x = f"blur_pool{len(shape) - 2}d", with_layout(torch.randn(shape), layout)
    y, expected = (getattr(m, name)(x, SKEWED_4, padding_mode=mode) for m in (aa, aa.reference))
    assert_close(y, expected, TOLERANCE[torch.float32])


def test_a_blur_is_padding_and_one_convolution():
    x = torch.randn(2, 3, 8, 8)
    aa.blur_pool2d(x)
    with torch.profiler.profile() as profile:
        aa.blur_pool2d(x)
    outermost = [event.name for event in profile.events() if event.cpu_parent is None]
    assert outermost == [
        "aten::pad",
        "aten::conv2d",
    ]


def test_autocast_does_not_round_the_taps():
    x = torch.randn(2, 3, 8, 8)
    with torch.autocast("cpu"):
        y = aa.blur_pool2d(x, SKEWED_4)
    assert_close(y, aa.reference.blur_pool2d(x, SKEWED_4), TOLERANCE[torch.float32])


def test_a_filter_made_in_inference_mode_or_a_transform_serves_training():
    x = torch.randn(2, 5, 8, 8, requires_grad=True)
    with torch.inference_mode():
        aa.blur_pool2d(x, (0.3, 0.7))
    torch.func.grad(lambda x: aa.blur_pool2d(x, (0.7, 0.3)).sum())(x)
    for taps in ((0.3, 0.7), (0.7, 0.3)):
        assert torch.autograd.grad(aa.blur_pool2d(x, taps).sum(), x)[0].sum() == pytest.approx(160)


@pytest.mark.parametrize("device, hip", [("mps", None), ("xpu", None), ("cuda", "6.4")])
def test_devices_without_kernels_take_it_silently(device, hip, monkeypatch, recwarn):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert registry.backends_for("auto", device) == ([], "there are no kernels for this device")
    assert not recwarn


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_the_choice_is_that_of_float64_at_any_scale(p):
    x = (torch.rand(1, 3, 4, 4) + 1).repeat_interleave(2, 2).repeat_interleave(2, 3)
    x = x.repeat(7, 1, 1, 1)
    x[:3, :, 1::2, ::2] *= 1 + 2e-6
    x[1] *= 1e37
    x[2] *= -1e-37
    x[4:6, 0, 0, 1] = math.inf
    x[5, 1, 1, 1], x[6] = math.nan, 0
    assert aa.polyphase_pool2d(x, p=p)[1].tolist() == [[1, 0]] * 3 + [
        [0, 0],
        [0, 1],
        [1, 1],
        [0, 0],
    ]
