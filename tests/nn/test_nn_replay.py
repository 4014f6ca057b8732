"""A module's repeated inference calls skip the checks, and nothing else about them differs."""

import pytest
import torch
from cases import TOLERANCE, assert_close
from module_cases import each_module, trained

import aa_kernels as aa
from aa_kernels._core import checks as _checks
from aa_kernels.nn import _replay


@pytest.fixture(autouse=True)
def inference_without_recordings(monkeypatch):
    monkeypatch.setattr(_replay, "_recordings", {})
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
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_second_call_runs_no_checks(build, shape, define, mode, monkeypatch):
    with mode():
        module, x = build(), torch.randn(shape)
        y = module(x)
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


def test_autograd_autocast_and_backends_apply_after_a_recording(monkeypatch):
    module, x = aa.nn.BlurConv2d(2, 2, 3, 2), torch.randn(1, 2, 9, 9)
    y = module(x)
    with torch.enable_grad():
        assert module(x).requires_grad
    with torch.autocast("cpu"):
        assert module(x).dtype == torch.bfloat16
    monkeypatch.setattr(aa._plain, "convolve", lambda *_: -y)
    with aa.use_backend("reference"):
        assert_close(module(x), -y, TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, other: aa.blur_pool2d(x).add_(1),
        lambda x, other: aa.blur_pool2d(aa.blur_pool2d(x).neg_()),
        lambda x, other: aa.blur_pool2d(x + 1),
        lambda x, other: aa.blur_pool2d(x) * 2,
        lambda x, other: aa.blur_pool2d(x[:, 1:]),
        lambda x, other: aa.signed_pow(x, other),
    ],
    ids=["edited-result", "edited-between", "computed-input", "computed-result", "offset", "twice"],
)
def test_calls_that_do_more_than_launch_kernels_stay_right(function):
    first = torch.rand(1, 2, 8, 8)
    _replay.replay(function, first, first)
    x, other = torch.rand(2, 1, 2, 8, 8)
    assert torch.equal(_replay.replay(function, x, other), function(x, other))


def test_the_number_of_recordings_is_bounded(monkeypatch):
    monkeypatch.setattr(_replay, "MAX_RECORDINGS", 3)
    for size in range(1, 9):
        aa.nn.BlurPool1d()(torch.ones(1, size))
    assert 1 <= len(_replay._recordings) <= 3
