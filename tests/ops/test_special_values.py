"""Zeros, ties, infinities and NaN in the power and the max filter."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import (
    DTYPES,
    LAYOUTS,
    TOLERANCE,
    assert_close,
    assert_matches_reference,
    polyphase_conv,
    power,
    with_layout,
)
from implementations import each_implementation

import aa_kernels as aa

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@each_implementation
@each_dtype
def test_exponent_one_changes_no_bit(ops, dtype):
    limits = torch.finfo(dtype)
    special = [0, limits.tiny / 4, limits.tiny, limits.max, math.inf]
    x = torch.cat((torch.tensor(special, dtype=dtype), (torch.randn(40) * 3).exp().to(dtype)))
    x = torch.cat((x, -x))
    y = ops.signed_pow(x, torch.tensor(1.0))
    assert torch.equal(y.view(torch.uint8), x.view(torch.uint8))


@each_dtype
@pytest.mark.parametrize("rectified", [False, True], ids=["signed", "relu"])
def test_zero_and_negative_bases(dtype, rectified, backend):
    case = power("special", (4, 40), (4, 1))
    tensors = case.inputs(dtype, device=backend.device)
    with torch.no_grad():
        tensors["x"][:, 0] = 0
        tensors["x"].clamp_(min=0 if rectified else None, max=4)
        tensors["exponent"][:, 0] = torch.tensor([0, 0.5, 1, 2.5])
    with backend.use():
        y, (grad_x, grad_exponent) = assert_matches_reference(case, tensors, torch.ones_like)
    assert all(tensor.isfinite().all() for tensor in (y, grad_x, grad_exponent))
    assert y[:, 0].tolist() == [0] * 4
    assert grad_x[:, 0].tolist() == [0, 0, 1, 0]
    assert grad_exponent.dtype == tensors["exponent"].dtype


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 2.5])
def test_a_convolution_that_gives_zero_has_finite_gradients(exponent, backend, route):
    case = polyphase_conv("zero", (1, 2, 4, 4), (2, 2, 3, 3), exponent=())
    tensors = case.inputs(torch.float32, device=backend.device)
    del tensors["bias"]
    tensors["x"].detach().zero_()
    tensors["exponent"].detach().fill_(exponent)
    with backend.use():
        y, grads = assert_matches_reference(case, tensors)
    assert not y.any()
    assert all(grad.isfinite().all() for grad in grads)


@each_implementation
def test_the_power_passes_on_nan_and_infinity(ops):
    x = torch.tensor([math.nan, math.inf, -math.inf, 2])
    y = ops.signed_pow(x, torch.tensor([2, 2, 0.5, math.nan]))
    expected = torch.tensor([math.nan, math.inf, -math.inf, math.nan])
    torch.testing.assert_close(y, expected, equal_nan=True)


@each_implementation
def test_a_scalar_input(ops):
    assert ops.signed_pow(torch.tensor(-3.0), torch.tensor(2.0)).item() == pytest.approx(-9)


def sprinkled(value):
    return lambda x: x.masked_fill(torch.rand_like(x) < 0.06, value)


@each_implementation
@each_layout
@pytest.mark.parametrize("pool", [(2, 0), (3, 1)], ids=str)
@pytest.mark.parametrize(
    "fill",
    [
        pytest.param(lambda x: torch.full_like(x, -math.inf), id="all-minus-inf"),
        pytest.param(lambda x: -1 - x.abs(), id="all-negative"),
        pytest.param(torch.ones_like, id="all-equal"),
        pytest.param(torch.round, id="ties"),
        pytest.param(sprinkled(math.nan), id="nan"),
        pytest.param(sprinkled(math.inf), id="inf"),
    ],
)
def test_the_max_filter_follows_max_pool2d(ops, layout, pool, fill):
    kernel_size, padding = pool
    x = with_layout(fill(torch.randn(1, 9, 7, 10)), layout).requires_grad_()
    y = ops.max_blur_pool2d(x, kernel_size, pool_padding=padding)
    expected = aa.reference.blur_pool2d(F.max_pool2d(x.contiguous(), kernel_size, 1, padding))
    torch.testing.assert_close(y, expected, equal_nan=True)
    grad = torch.randn_like(y)
    actual, wanted = (torch.autograd.grad(result, x, grad)[0] for result in (y, expected))
    assert_close(actual, wanted, TOLERANCE[torch.float32])


@each_implementation
@each_layout
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_taps_and_sums_are_not_rounded_to_half_precision(ops, layout, dtype):
    # Rounded to half precision, the two taps would cancel. The row below is padding.
    x = with_layout(torch.full((1, 2, 1, 2), 1024, dtype=dtype), layout)
    y = ops.blur_pool2d(x, (1 + 2**-12, -1.0), padding_mode="zeros")
    assert y.flatten().tolist() == [0.25, 0.25]


@each_implementation
@pytest.mark.parametrize("op", ["blur_pool2d", "max_blur_pool2d"])
@pytest.mark.parametrize("taps", [(0.0, 1.0, 0.5), (0.5, 0.0, 0.2, 0.0)], ids=str)
def test_a_zero_tap_turns_an_infinity_into_nan(ops, op, taps):
    x, grad = torch.randn(1, 2, 11, 12), torch.randn(1, 2, 6, 6)
    x[0, 0, 5, 5:7] = grad[0, 1, 2, 3] = math.inf
    x.requires_grad_()

    def both_passes(module):
        y = getattr(module, op)(x, taps=taps, padding=(1, 3, 1, 3))[..., :6, :6]
        return y, *torch.autograd.grad(y, x, grad)

    results = both_passes(ops)
    assert all(result.isnan().any() for result in results)
    torch.testing.assert_close(results, both_passes(aa.reference), equal_nan=True)


@each_implementation
@pytest.mark.parametrize("op", ["blur_pool2d", "max_blur_pool2d"])
def test_taps_that_cancel_at_a_border_turn_an_infinity_into_nan(ops, op):
    x = torch.randn(1, 2, 6, 7)
    x[0, 0, -1, -1] = math.inf
    x.requires_grad_()

    def both_passes(module):
        y = getattr(module, op)(x, taps=(1.0, -1.0), stride=1, padding_mode="replicate")
        grad = torch.ones_like(y)
        grad[0, 1, -1, -1] = math.inf
        return y, *torch.autograd.grad(y, x, grad)

    results = both_passes(ops)
    assert all(result.isnan().any() for result in results)
    torch.testing.assert_close(results, both_passes(aa.reference), equal_nan=True)


NEAR_THE_TOP = 60000.0  # of float16's range


@each_implementation
@each_layout
def test_partial_sums_may_pass_the_range_of_float16(ops, layout):
    x = with_layout(torch.full((1, 3, 4, 6), NEAR_THE_TOP, dtype=torch.float16), layout)
    taps = {"taps": (1.0, 1.0, -1.0), "padding_mode": "circular"}
    weight = torch.tensor([1, 1, -1], dtype=torch.float16).view(1, 3, 1, 1)
    for y in (
        ops.blur_pool2d(x, **taps),
        ops.max_blur_pool2d(x, **taps),
        ops.polyphase_pool2d(x, **taps)[0],
        ops.blur_conv2d(x, weight, None, 2, taps=taps["taps"], blur_padding_mode="circular"),
        ops.polyphase_conv2d(x, weight, **taps)[0],
    ):
        assert (y == NEAR_THE_TOP).all()


@each_implementation
@each_layout
def test_an_exponent_gradient_may_pass_the_range_of_float16(ops, layout):
    x = with_layout(torch.full((2, 3, 8, 8), 128, dtype=torch.float16), layout)
    exponent = torch.full((3, 1, 1), 2.0, requires_grad=True)
    y = ops.signed_pow(x, exponent)
    y.backward(torch.ones_like(y))
    assert exponent.grad.flatten().tolist() == pytest.approx([128**3 * math.log(128)] * 3, 1e-5)
