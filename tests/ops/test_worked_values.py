"""Small results that can be checked by hand."""

import pytest
import torch
from implementations import each_implementation

import aa_kernels as aa

pytestmark = each_implementation

RAMP = torch.arange(16.0).view(1, 1, 4, 4)
WEIGHT = torch.arange(9.0).view(1, 1, 3, 3)


def assert_values(tensor, expected):
    assert tensor.flatten().tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2.5, 4, 8.5, 10]),
        ({"padding_mode": "zeros"}, [0.9375, 2.5, 6.25, 10]),
        ({"padding_mode": "replicate"}, [1.25, 3, 8.25, 10]),
        ({"padding_mode": "circular"}, [5, 6, 9, 10]),
        ({"taps": aa.binomial(4)}, [3.75, 5.25, 9.75, 11.25]),
    ],
)
def test_blur_pool(ops, options, expected):
    assert_values(ops.blur_pool2d(RAMP, **options), expected)


def test_blur_pool_on_maps_smaller_than_the_padding(ops):
    assert_values(ops.blur_pool2d(torch.tensor([[[1.0, 2], [3, 4]]]), aa.binomial(5)), [2.5])
    assert_values(ops.blur_pool2d(torch.ones(1, 1, 1), aa.binomial(5)), [1])
    assert_values(ops.blur_pool2d(torch.ones(1, 1, 9), aa.binomial(5)), [1] * 5)


def test_max_blur_pool(ops):
    assert_values(ops.max_blur_pool2d(RAMP), [7.5, 8.5, 11.5, 12.5])


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ("before", [75.25, 138.5, 196.5625, 302]),
        ("after", [70.875, 131, 186.5625, 302]),
        ("both", [69.625, 118.7421875, 141.08984375, 220.41015625]),
        ("erf", [140, 120.3125, 80.9375, 61.25]),
    ],
)
def test_blur_conv(ops, placement, expected):
    y = ops.blur_conv2d(RAMP, WEIGHT, None, 2, 1, taps=aa.binomial(3), placement=placement)
    assert_values(y, expected)


@pytest.mark.parametrize(
    ("x", "expected", "expected_phase"), [(RAMP, [5, 7, 13, 15], 1), (WEIGHT, [0, 2, 6, 8], 0)]
)
def test_polyphase_pool(ops, x, expected, expected_phase):
    y, phase = ops.polyphase_pool2d(x)
    assert y.flatten().tolist() == expected
    assert phase.tolist() == [[expected_phase] * 2]


def test_polyphase_unpool(ops):
    y, phase = torch.tensor([[[1.0, 2], [3, 4]]]), torch.tensor([1, 0])
    x = ops.polyphase_unpool2d(y, phase, output_size=(4, 3))
    assert x.tolist() == [[[0, 0, 0], [1, 0, 2], [0, 0, 0], [3, 0, 4]]]


def test_signed_pow(ops):
    x = torch.tensor([-2.0, 0, 0, 4], requires_grad=True)
    exponent = torch.tensor([2, 1, 0.5, 0.5], requires_grad=True)
    y = ops.signed_pow(x, exponent)
    y.sum().backward()
    assert_values(y, [-4, 0, 0, 2])
    assert_values(x.grad, [4, 1, 0, 0.25])
    assert_values(exponent.grad, [-2.772589, 0, 0, 2.772589])


def test_polyphase_conv(ops):
    x = torch.zeros(1, 1, 4, 4)
    x[0, 0, 1, 2] = -16
    y, phase = ops.polyphase_conv2d(x, WEIGHT, taps=aa.binomial(3), exponent=torch.tensor(2.0))
    assert_values(y, [-1024, -4096, -256, -1024])
    assert phase.tolist() == [[1, 0]]
