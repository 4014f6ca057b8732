"""Random cases against the reference. AA_RANDOM_CASES sets how many run on a compiled backend."""

import os

import pytest
import torch
from cases import LAYOUTS, assert_matches_reference
from random_cases import draw

COUNT = int(os.environ.get("AA_RANDOM_CASES", 400))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_cases(backend, route, layout):
    for seed in range(8 if backend.interpreted else COUNT):
        case = draw(seed, 8, 9) if backend.interpreted else draw(seed)
        if route == "fused" or case.is_conv:
            torch.manual_seed(seed)
            try:
                with backend.use():
                    tensors = case.inputs(torch.float64, layout, backend.device)
                    assert_matches_reference(case, tensors)
            except AssertionError as error:
                raise AssertionError(f"{case!r}: {error}") from error
