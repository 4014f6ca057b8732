"""Corruption error and mCE."""

import numpy as np
import pytest
import torch

from aa_kernels.metrics import ALEXNET_ERRORS, corruption_error, mean_corruption_error

BASELINE = {"fog": [0.2, 0.8], "snow": [0.4, 0.4]}


@pytest.mark.parametrize("row", [list, np.array, torch.tensor, np.mean])
def test_severities_are_summed_before_dividing(row):
    errors = {"snow": row([0.5, 0.5]), "fog": row([0.25, 0.25])}
    assert corruption_error(errors, BASELINE) == pytest.approx({"fog": 0.5, "snow": 1.25})
    assert mean_corruption_error(errors, BASELINE) == pytest.approx(0.875)


def test_alexnet_is_the_default_baseline():
    assert len(ALEXNET_ERRORS) == 15
    halved = {name: [rate / 2] * 5 for name, rate in ALEXNET_ERRORS.items()}
    assert mean_corruption_error(halved) == pytest.approx(0.5)
    errors = {"jpeg_compression": [0.1, 0.2, 0.3, 0.4, 0.5]}
    assert corruption_error(errors) == pytest.approx({"jpeg_compression": 0.3 / 0.6065})


@pytest.mark.parametrize(
    ("errors", "baseline", "error", "message"),
    [
        ({"fog": [25, 40]}, BASELINE, ValueError, r"errors\['fog'\] .* 0 to 1, got \[25, 40\]"),
        ({"fog": float("nan")}, BASELINE, ValueError, "0 to 1, got nan"),
        ({"fog": []}, BASELINE, ValueError, "0 to 1"),
        ({"fog": "0.5"}, BASELINE, TypeError, "0 to 1, got '0.5'"),
        ({"Fog": 0.5}, BASELINE, ValueError, "no corruption 'Fog'; it has"),
        ({"fog": [0.1] * 3}, BASELINE, ValueError, "2 severities, got 3"),
        ({"fog": [0.1] * 3}, ALEXNET_ERRORS, ValueError, "5 severities, got 3"),
        ({"fog": 0.5}, BASELINE, ValueError, r"lacks \('snow',\)"),
        ({"fog": 0.5}, {"fog": [0, 0]}, ValueError, "nothing to divide by"),
        ({}, BASELINE, ValueError, "errors must not be empty"),
        ([[0.5]], BASELINE, TypeError, "errors must map corruptions"),
    ],
)
def test_bad_tables(errors, baseline, error, message):
    with pytest.raises(error, match=message):
        mean_corruption_error(errors, baseline)
