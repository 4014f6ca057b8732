"""The filter constructors."""

import math

import pytest

import aa_kernels as aa


def test_documented_values():
    assert aa.gaussian() == pytest.approx((0.292815, 0.414371, 0.292815), abs=5e-7)
    assert aa.binomial() == (0.25, 0.5, 0.25)
    assert aa.binomial(5) == tuple(count / 16 for count in (1, 4, 6, 4, 1))
    assert aa.box(4) == (0.25,) * 4


@pytest.mark.parametrize("size", [1, 2, 3, 6, 7, 1024])
@pytest.mark.parametrize("make", [aa.gaussian, aa.binomial, aa.box])
def test_filters_are_symmetric_floats_that_sum_to_one(make, size):
    taps = make(size)
    assert len(taps) == size
    assert all(type(tap) is float for tap in taps)
    assert taps == taps[::-1]
    assert math.fsum(taps) == pytest.approx(1, abs=1e-14)


def test_gaussian_at_extreme_widths():
    assert aa.gaussian(3, 1e-200) == (0, 1, 0)
    assert aa.gaussian(4, 1e-200) == (0, 0.5, 0.5, 0)
    assert aa.gaussian(4, math.inf) == aa.box(4)


@pytest.mark.parametrize("make", [aa.gaussian, aa.binomial, aa.box])
@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_bad_size(make, size, error):
    with pytest.raises(error, match=f"size .*got {size}"):
        make(size)


@pytest.mark.parametrize(
    ("sigma", "error"), [(0, ValueError), (math.nan, ValueError), (None, TypeError)]
)
def test_bad_sigma(sigma, error):
    with pytest.raises(error, match=f"sigma .*got {sigma}"):
        aa.gaussian(3, sigma)
