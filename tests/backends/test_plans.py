"""Repeated calls skip the checks, and nothing else about them differs."""

import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from cases import TINY, TOLERANCE, assert_close
from module_cases import each_module, trained
from recording import run_both_passes

import aa_kernels as aa
from aa_kernels._backends import native
from aa_kernels._core import checks as _checks
from aa_kernels._core import op


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def inputs_like(shape):
    yield torch.randn(shape)
    yield torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
    yield torch.randn(shape[0] + 1, *shape[1:])[1:]
    yield torch.randn(*shape, 2)[..., 1]
    yield torch.randn(shape[1:])


@each_module
def test_repeated_calls_follow_new_values_and_layouts(build, shape, define):
    module, results = build(), []
    for _ in range(3):
        module.reset_parameters()
        for x in inputs_like(shape):
            y = trained(module)(x)
            with aa.use_backend("cpp"):
                results.append((y, module(x)))
    for y, expected in results:  # Comparing last shows that no call wrote into an earlier result.
        assert torch.equal(y, expected)
        assert y.stride() == expected.stride()


@each_module
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_second_call_runs_no_checks(build, shape, define, mode, monkeypatch):
    with mode():
        module, x = build(), torch.randn(shape)
        y = module(x)
        monkeypatch.setattr("aa_kernels._core.op.Op._new_plan", None)
        # These two are several ops, and only each of those has a plan.
        if not isinstance(module, (aa.nn.BlurConv3d, aa.nn.MaxBlurPool3d)):
            monkeypatch.setattr(_checks, "floating", None)
        assert torch.equal(module(x), y)


def test_given_phases_are_read_afresh():
    pool, unpool = aa.nn.PolyphasePool2d(return_phase=True), aa.nn.PolyphaseUnpool2d()
    x = torch.randn(2, 3, 6, 6)
    for phase in torch.randint(-3, 4, (4, 2, 2)):
        y, wrapped = pool(x, phase)
        assert torch.equal(wrapped, phase % 2)
        assert torch.equal(y, aa.reference.polyphase_pool2d(x, phase=phase)[0])
        assert torch.equal(unpool(y, phase), aa.reference.polyphase_unpool2d(y, phase))


def test_changed_options_and_dtypes_take_effect():
    module, x = aa.nn.BlurPool2d(), torch.randn(1, 2, 9, 9)
    module(x)
    for stride in (3, [1, 2]):
        module.stride = stride
        assert torch.equal(module(x), aa.blur_pool2d(x, stride=stride))
    assert module(x.double()).dtype == torch.float64
    with pytest.raises(TypeError, match="int64"):
        module(x.long())


def test_autograd_autocast_and_backends_apply_after_a_plan(monkeypatch):
    module, x = aa.nn.BlurConv2d(2, 2, 3, 2), torch.randn(1, 2, 9, 9)
    y = module(x)
    with torch.enable_grad():
        assert module(x).requires_grad
    with torch.autocast("cpu"):
        assert module(x).dtype == torch.bfloat16
    monkeypatch.setattr(aa._plain, "convolve", lambda *_: -y)
    with aa.use_backend("reference"):
        assert_close(module(x), -y, TOLERANCE[torch.float32])


@pytest.mark.parametrize("case", TINY, ids=str)
def test_a_second_backward_pass_runs_no_checks(case, monkeypatch):
    with torch.enable_grad():
        tensors = case.inputs(torch.float32)
        first = run_both_passes(case, tensors)
        monkeypatch.setattr(op.Op, "_new_plan", None)
        assert all(map(torch.equal, run_both_passes(case, tensors), first))


@pytest.mark.parametrize("stride", [2.0, True, np.float64(2), torch.tensor(2)], ids=repr)
def test_a_plan_does_not_let_an_equal_value_of_a_wrong_type_pass(stride):
    x = torch.ones(1, 4, 4)
    aa.blur_pool2d(x, stride=int(stride))
    with pytest.raises(TypeError, match="stride"):
        aa.blur_pool2d(x, stride=stride)


def test_options_that_change_in_place_take_effect():
    x = torch.randn(1, 2, 6, 6)
    for taps in ([0.25, 0.5, 0.25], np.array([0.25, 0.5, 0.25])):
        aa.blur_pool2d(x, taps)
        taps[0] = 1.0
        assert torch.equal(aa.blur_pool2d(x, taps), aa.blur_pool2d(x, (1.0, 0.5, 0.25)))


def test_arrays_with_the_same_bytes_are_told_apart():
    x, taps = torch.randn(1, 2, 6, 6), np.array([0.5, 0.5], dtype=np.float32)
    for each in (taps, taps.view(np.float64), taps.view(np.int32)):
        assert torch.equal(aa.blur_pool2d(x, each), aa.blur_pool2d(x, each.tolist()))


def test_plans_hold_no_tensor_of_the_call():
    for case in TINY:
        tensors = case.inputs(torch.float32)
        case(aa, tensors)
        references = [weakref.ref(tensor) for tensor in tensors.values()]
        del tensors
        assert not any(reference() is not None for reference in references), case


def test_an_interrupted_first_call_leaves_nothing_behind(monkeypatch):
    module, x = aa.nn.BlurConv2d(2, 2, 3, 2), torch.randn(1, 2, 9, 9)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "pack", mock.Mock(side_effect=KeyboardInterrupt))
        module(x)
    assert not op.plans
    assert [entry.backend for entry in aa.explain(module, x)] == ["cpp"]


def test_the_number_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(op, "MAX_PLANS", 3)
    for size in range(1, 9):
        aa.nn.BlurPool1d()(torch.ones(1, size))
    assert 1 <= len(op.plans) <= 3
