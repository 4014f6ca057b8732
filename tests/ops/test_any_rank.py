"""Taps for each axis, and the ops on signals and volumes, against PyTorch's own layers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, MODES, SKEWED, SKEWED_4, TOLERANCE, assert_close
from implementations import each_implementation

import aa_kernels as aa

PLACEMENTS = ("before", "after", "both", "erf")
both_packages = pytest.mark.parametrize("ops", [aa, aa.reference], ids=["ours", "reference"])


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


each_layout = pytest.mark.parametrize("layout", [torch.clone, channels_last])


def function(ops, name, x):
    return getattr(ops, f"{name}{x.dim() - 2}d")


def padded(x, sides, mode):
    widths = [width for side in reversed(sides) for width in side]
    return F.pad(x, widths, "constant" if mode == "zeros" else mode)


def blurred(x, taps, stride, mode):
    lines = [taps] * (x.dim() - 2) if isinstance(taps[0], float) else [t or (1,) for t in taps]
    kernel = functools.reduce(
        lambda k, line: k[..., None] * x.new_tensor(line), lines, x.new_ones(())
    )
    x = padded(x, [((size - 1) // 2, size // 2) for size in kernel.shape], mode)
    weight = kernel.expand(x.shape[1], 1, *kernel.shape)
    return function(F, "conv", x)(x, weight, None, stride, 0, 1, x.shape[1])


def assert_same_function(ours, definition, *tensors):
    tensors = [t.requires_grad_() for t in tensors]
    exact = [t.detach().double().requires_grad_() for t in tensors]
    y, expected = ours(*tensors), definition(*exact)
    grad = torch.randn_like(y)
    actual = y, *torch.autograd.grad(y, tensors, grad)
    for a, b in zip(actual, (expected, *torch.autograd.grad(expected, exact, grad.double()))):
        assert a.dtype == tensors[0].dtype
        assert_close(a, b, TOLERANCE[a.dtype])
    is_last = tensors[0].stride(1) == 1
    assert (y.movedim(1, -1) if is_last else y).is_contiguous()


@each_implementation
@each_layout
@pytest.mark.parametrize(
    "shape, taps, stride, mode",
    [
        ((2, 3, 9), (SKEWED_4,), 2, "reflect"),
        ((2, 3, 7, 8), (None, SKEWED), (1, 2), "zeros"),
        ((2, 3, 4, 5, 6), (None, SKEWED, SKEWED_4), (1, 2, 3), "circular"),
        ((2, 3, 5, 4, 3), (SKEWED, None, None), (2, 1, 2), "replicate"),
    ],
)
def test_a_filter_for_each_axis(ops, layout, shape, taps, stride, mode):
    x = layout(torch.randn(shape))
    ours = functools.partial(function(ops, "blur_pool", x), taps=taps, padding_mode=mode)
    assert_same_function(
        lambda v: ours(v, stride=stride), lambda v: blurred(v, taps, stride, mode), x
    )


@each_implementation
@each_layout
@pytest.mark.parametrize(
    "shape, size, padding, taps, stride, mode",
    [
        ((2, 3, 11), 3, 1, SKEWED, 2, "reflect"),
        ((2, 3, 4, 5, 6), (2, 3, 2), (0, 1, 1), SKEWED, 2, "zeros"),
        ((1, 2, 3, 6, 5), (1, 3, 3), (0, 1, 1), (None, SKEWED, SKEWED), (1, 2, 2), "replicate"),
    ],
)
def test_max_blur_pools_break_ties_as_pytorch_does(
    ops, layout, shape, size, padding, taps, stride, mode
):
    x = layout(torch.randint(0, 3, shape).float())
    pool = function(ops, "max_blur_pool", x)
    assert_same_function(
        lambda v: pool(v, size, taps, stride, pool_padding=padding, padding_mode=mode),
        lambda v: blurred(function(F, "max_pool", v)(v, size, 1, padding), taps, stride, mode),
        x,
    )


def convolved(x, weight, bias, stride, padding, dilation, groups, taps, placement, modes):
    def conv(v, step):
        v = padded(v, [(padding, padding)] * (v.dim() - 2), modes[0])
        return function(F, "conv", v)(v, weight, bias, step, 0, dilation, groups)

    if placement != "after":
        x = blurred(x, taps, stride if placement == "erf" else 1, modes[1])
    y = conv(x, stride if placement == "before" else 1)
    return blurred(y, taps, stride, modes[1]) if placement in ("after", "both") else y


CONVS = {
    "1d": ((2, 4, 19), (6, 2, 3), 3, 2, 2, 2, SKEWED_4),
    "1d-pointwise": ((2, 3, 10), (5, 3, 1), 2, 0, 1, 1, SKEWED),
    "3d": ((1, 2, 6, 7, 6), (3, 2, 2, 3, 3), (1, 2, 2), 1, 1, 1, (None, SKEWED, SKEWED_4)),
    "3d-pointwise": ((2, 3, 4, 5, 6), (2, 3, 1, 1, 1), 2, 0, 1, 1, SKEWED),
}


def check_conv(ops, name, placement, modes, layout=torch.clone, dtype=torch.float32):
    shape, weight, *geometry, taps = CONVS[name]
    tensors = layout(torch.randn(shape)), torch.randn(weight), torch.randn(weight[0])
    options = {"padding_mode": modes[0], "blur_padding_mode": modes[1], "placement": placement}
    assert_same_function(
        lambda *t: function(ops, "blur_conv", t[0])(*t, *geometry, taps=taps, **options),
        lambda *t: convolved(*t, *geometry, taps, placement, modes),
        *(tensor.to(dtype) for tensor in tensors),
    )


@each_implementation
@pytest.mark.parametrize("turn", range(4))
@pytest.mark.parametrize("name", CONVS)
def test_convolutions(ops, name, turn):
    modes, layout = (MODES[turn], MODES[turn - 1]), (torch.clone, channels_last)[turn % 2]
    check_conv(ops, name, PLACEMENTS[turn], modes, layout)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["1d", "3d"])
def test_convolutions_in_every_dtype(name, dtype):
    check_conv(aa, name, "before", ("zeros", "zeros"), channels_last, dtype)


@both_packages
@pytest.mark.parametrize("sides", [(9,), (5, 4, 6)])
def test_unbatched_and_empty_inputs_named_padding_and_autocast(ops, sides):
    x, weight = torch.randn(2, 3, *sides), torch.randn(4, 3, *[2] * len(sides))
    conv = functools.partial(function(ops, "blur_conv", x), weight=weight, padding="same")
    for op in (conv, function(ops, "max_blur_pool", x)):
        torch.testing.assert_close(op(x[1]), op(x)[1])
        assert op(x[:0]).shape == op(x)[:0].shape
    expected = function(F, "conv", x)(padded(x, [(0, 1)] * len(sides), "zeros"), weight)
    torch.testing.assert_close(conv(x, taps=(1.0,)), expected)
    with torch.autocast("cpu"):
        assert conv(x).dtype == torch.bfloat16


@pytest.mark.parametrize("sides", [(6,), (3, 3, 4)])
def test_second_derivatives_and_forward_mode(sides):
    shapes = (1, 2, *sides), (2, 2, *[2] * len(sides))
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def both(x, weight):
        return function(aa, "max_blur_pool", x)(function(aa, "blur_conv", x)(x, weight, padding=1))

    assert torch.autograd.gradcheck(both, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(both, tensors, fast_mode=True)


SIGNAL, VOLUME = torch.ones(1, 2, 8), torch.ones(1, 2, 4, 4, 4)


@both_packages
@pytest.mark.parametrize(
    "name, arguments, options, error, message",
    [
        ("blur_pool3d", [VOLUME], {"taps": (SKEWED, None)}, TypeError, "hold 3, one an axis"),
        ("blur_pool2d", [VOLUME[0]], {"taps": (SKEWED, 0.5)}, TypeError, "sequence of floats"),
        ("blur_conv1d", [SIGNAL, torch.ones(2, 2, 3, 3)], {}, ValueError, "groups, length"),
        ("blur_conv3d", [SIGNAL, torch.ones(2, 2, 1, 1, 1)], {}, ValueError, "N, C, D, H, W"),
        ("blur_conv3d", [VOLUME, torch.ones(2, 3, 1, 1, 1)], {}, ValueError, "2 input channels"),
        ("blur_conv3d", [VOLUME, torch.ones(2, 2, 5, 1, 1)], {}, ValueError, "does not fit"),
        ("blur_conv3d", [VOLUME, VOLUME.double()], {}, TypeError, "input's dtype"),
        ("blur_conv1d", [SIGNAL, SIGNAL], {"stride": (2, 2)}, ValueError, "stride"),
        ("max_blur_pool1d", [SIGNAL], {"pool_padding": 2}, ValueError, "pool_padding"),
        ("max_blur_pool3d", [VOLUME], {"kernel_size": (5, 1, 1)}, ValueError, "does not fit"),
    ],
)
def test_bad_arguments(ops, name, arguments, options, error, message):
    with pytest.raises(error, match=message):
        getattr(ops, name)(*arguments, **options)
