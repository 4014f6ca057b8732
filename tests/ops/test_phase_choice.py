"""The polyphase choice: ties, NaN, precision, independence and shift equivariance."""

import itertools
import math

import pytest
import torch
from cases import DTYPES, LAYOUTS, SKEWED, assert_close, with_layout
from implementations import each_implementation

import aa_kernels as aa
from benchmarks.machine import thread_count

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_norm = pytest.mark.parametrize("p", [1, 2, math.inf])


def phase_of(ops, x, layout="contiguous", **options):
    return ops.polyphase_pool2d(with_layout(x, layout), **options)[1].tolist()


@each_implementation
@each_layout
@each_norm
def test_an_exact_tie_goes_to_the_first(ops, layout, p):
    x = torch.zeros(3, 5, 6, 10)
    x[1] = 0.3
    x[2, :, 0::2, 1::2] = x[2, :, 1::2, 0::2] = -0.3
    assert phase_of(ops, x, layout, p=p) == [[0, 0], [0, 0], [0, 1]]


@each_implementation
@each_layout
@each_norm
def test_a_nan_norm_wins(ops, layout, p):
    x = torch.randn(3, 5, 6, 10)
    x[:, 0, 0, 0] = math.inf
    x[0, 4, 5, 8] = x[1, 0, 1, 1] = x[1, 2, 4, 3] = math.nan
    assert phase_of(ops, x, layout, p=p) == [[1, 0], [0, 1], [0, 0]]


@each_implementation
@each_layout
def test_sums_do_not_overflow_in_float16(ops, layout):
    x = torch.ones(1, 64, 64, 64, dtype=torch.float16)
    x[:, :, 1::2, 1::2] = 2
    assert phase_of(ops, x, layout) == [[1, 1]]


@each_implementation
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_beyond_the_range_of_float32(ops, layout, dtype, scale):
    x = torch.full((1, 3, 4, 6), scale, dtype=dtype)
    x[:, :, 1::2, ::2] *= 2
    assert phase_of(ops, x, layout) == [[1, 0]]


@each_implementation
@each_layout
@each_dtype
@pytest.mark.parametrize("p", [1, 2])
def test_norms_two_parts_in_a_million_apart(ops, layout, dtype, p):
    """The components hold the same values in different orders, but for one nudged sample."""
    values = (torch.rand(8 * 16 * 16) + 0.5).to(dtype)
    values[0] = 0
    x = torch.empty(4, 8, 32, 32, dtype=dtype)
    phases = list(itertools.product(range(2), repeat=2))
    for (sample, winner), (row, col) in itertools.product(enumerate(phases), phases):
        part = values.clone()
        if (row, col) == winner:
            part[0] = (2e-6 * p * values.double().pow(p).sum()) ** (1 / p)
        x[sample, :, row::2, col::2] = part[torch.randperm(len(part))].view(8, 16, 16)
    assert phase_of(ops, x, layout, p=p) == [list(phase) for phase in phases]


@each_layout
@pytest.mark.parametrize("taps", [None, SKEWED], ids=["plain", "blurred"])
def test_a_choice_within_rounding_ignores_threads_and_other_samples(layout, taps):
    # Transposing such a map swaps components (0, 1) and (1, 0), so only rounding separates them.
    x = torch.randn(12, 16, 48, 48, dtype=torch.float64)
    x[:, :, ::2, 1::2] *= 4
    x = (x + x.mT).float()
    expected = phase_of(aa, x, layout, taps=taps)
    for count in (1, 2, 5):
        with thread_count(count):
            assert phase_of(aa, x, layout, taps=taps) == expected
            assert [phase_of(aa, sample[None], layout, taps=taps)[0] for sample in x] == expected


@each_implementation
@each_dtype
def test_rolling_the_input_rolls_the_output(ops, dtype):
    x = torch.randn(1, 4, 6, 8).to(dtype)
    shifts = [(0, 0), (0, 1), (1, 0), (1, 1), (4, 7)]
    rolled = torch.cat([x.roll(shift, (2, 3)) for shift in shifts])
    pooled = ops.polyphase_unpool2d(*ops.polyphase_pool2d(rolled, taps=SKEWED))
    for sample, shift in zip(pooled, shifts):
        assert torch.equal(sample, pooled[0].roll(shift, (1, 2)))


@each_implementation
def test_the_convolution_is_shift_equivariant(ops):
    x, weight = torch.randn(1, 3, 6, 8).double(), torch.randn(4, 3, 3, 3).double()
    rolled = torch.cat((x, x.roll((1, 3), (2, 3))))
    y = ops.polyphase_unpool2d(*ops.polyphase_conv2d(rolled, weight))
    assert_close(y[1], y[0].roll((1, 3), (1, 2)), 1e-12)


@each_implementation
def test_any_phase_is_taken_modulo_the_stride(ops):
    x, weight, stride = torch.randn(2, 2, 7, 9), torch.randn(2, 2, 3, 3), (3, 5)
    values = [[2**63 - 1, -(2**63)], [2**32 + 1, -(2**31) - 1]]
    wrapped = torch.tensor([[row % 3, col % 5] for row, col in values])
    for call in (
        lambda phase: ops.polyphase_pool2d(x, stride, phase=phase),
        lambda phase: ops.polyphase_conv2d(x, weight, None, stride, phase=phase),
        lambda phase: (ops.polyphase_unpool2d(x, phase, stride), wrapped),
    ):
        y, phase = call(torch.tensor(values))
        assert torch.equal(y, call(wrapped)[0])
        assert torch.equal(phase, wrapped)
