"""`blur_pool1d` and `blur_pool3d` against the padded depthwise convolution that they replace."""

import functools

import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, MODES, SKEWED, SKEWED_4, TOLERANCE, assert_close
from implementations import each_implementation

import aa_kernels as aa

# (input shape, taps, stride, padding, the widths that it means for F.pad)
CASES = [
    ((2, 3, 37), SKEWED, 2, None, (1, 1)),
    ((2, 3, 38), SKEWED_4, 3, None, (1, 2)),
    ((1, 5, 9), SKEWED, 1, (0, 3), (0, 3)),
    ((2, 1, 9), SKEWED, (4,), 2, (2, 2)),
    ((2, 3, 5, 6, 7), SKEWED, 2, None, (1,) * 6),
    ((1, 2, 4, 6, 5), SKEWED_4, (1, 2, 3), (2, 1, 0), (0, 0, 1, 1, 2, 2)),
    ((2, 2, 4, 4, 4), SKEWED, 2, (0, 1, 2, 3, 1, 0), (0, 1, 2, 3, 1, 0)),
]


def depthwise(x, taps, stride, widths, mode):
    rank, channels = x.dim() - 2, x.shape[1]
    line = torch.tensor(taps, dtype=x.dtype)
    kernel = functools.reduce(lambda outer, _: outer[..., None] * line, range(rank - 1), line)
    padded = F.pad(x, widths, "constant" if mode == "zeros" else mode)
    convolve = F.conv1d if rank == 1 else F.conv3d
    return convolve(padded, kernel.expand(channels, 1, *kernel.shape), None, stride, 0, 1, channels)


def blur_pool(ops, x, *arguments, **options):
    return getattr(ops, f"blur_pool{x.dim() - 2}d")(x, *arguments, **options)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_matches(ops, x, taps, stride, padding, widths, mode):
    x, exact = x.requires_grad_(), x.detach().double().requires_grad_()
    y = blur_pool(ops, x, taps, stride, padding=padding, padding_mode=mode)
    expected = depthwise(exact, taps, stride, widths, mode)
    grad = torch.randn_like(y)
    assert y.dtype == x.dtype
    assert_close(y, expected, TOLERANCE[x.dtype])
    wanted = torch.autograd.grad(expected, exact, grad.double())[0]
    assert_close(torch.autograd.grad(y, x, grad)[0], wanted, TOLERANCE[x.dtype])


@each_implementation
@pytest.mark.parametrize("index", range(len(CASES)))
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_values_and_gradients(ops, index, layout):
    shape, *options = CASES[index]
    # The Triton interpreter is slow, so there the cases share out the modes.
    for mode in [MODES[index % 4]] if ops.name == "triton" else MODES:
        assert_matches(ops, layout(torch.randn(shape, dtype=torch.float64)), *options, mode)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", [CASES[0], CASES[4]], ids=["1d", "3d"])
def test_dtypes(case, dtype):
    assert_matches(aa, torch.randn(case[0]).to(dtype), *case[1:], "reflect")


@pytest.mark.parametrize("shape", [(2, 4, 12), (2, 4, 6, 6, 6), (2, 4, 1, 6, 6), (2, 4, 6, 1, 1)])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_layout_is_read_in_place_and_kept(shape, layout):
    x = layout(torch.randn(shape)).requires_grad_()
    grad = layout(torch.ones_like(blur_pool(aa, x)))
    with torch.autograd.profiler.profile() as profile:
        y = blur_pool(aa, x)
        (grad_x,) = torch.autograd.grad(y, x, grad)
    assert "aten::copy_" not in {event.name for event in profile.function_events}
    for tensor in (y, grad_x):
        assert (tensor.movedim(1, -1) if layout is channels_last else tensor).is_contiguous()


@pytest.mark.parametrize("ops", [aa, aa.reference], ids=["ours", "reference"])
def test_unbatched_empty_and_tiny_inputs(ops):
    for function, size in ((ops.blur_pool1d, (5,)), (ops.blur_pool3d, (5, 1, 2))):
        x = torch.randn(2, 3, *size)
        assert torch.equal(function(x[1]), function(x)[1])
        assert function(x[:0]).shape == function(x)[:0].shape
        assert function(x[:, :0]).shape == function(x)[:, :0].shape
        assert (function(torch.ones_like(x), aa.binomial(7)) == 1).all()


@pytest.mark.parametrize("shape", [(1, 2, 5), (1, 2, 3, 3, 2)])
def test_second_derivatives_and_forward_mode(shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    function = functools.partial(blur_pool, aa, taps=SKEWED)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


@pytest.mark.parametrize("ops", [aa, aa.reference], ids=["ours", "reference"])
@pytest.mark.parametrize(
    "rank, x, options, error, message",
    [
        (1, torch.ones(1, 1, 4, 4), {}, ValueError, r"\[N, C, L\].*\(1, 1, 4, 4\)"),
        (3, torch.ones(4, 4, 4), {}, ValueError, r"\[N, C, D, H, W\].*\(4, 4, 4\)"),
        (3, torch.ones(1, 1, 0, 4, 4), {}, ValueError, "empty spatial axis"),
        (1, torch.ones(1, 4, dtype=torch.int64), {}, TypeError, "int64"),
        (1, torch.ones(1, 4), {"stride": (2, 2)}, ValueError, r"stride.*\(2, 2\)"),
        (3, torch.ones(1, 4, 4, 4), {"padding": (1, 1)}, ValueError, r"padding.*\(1, 1\)"),
        (3, torch.ones(1, 2, 4, 4), {"padding": 0}, ValueError, "does not fit"),
    ],
)
def test_bad_arguments(ops, rank, x, options, error, message):
    with pytest.raises(error, match=message):
        getattr(ops, f"blur_pool{rank}d")(x, **options)
