"""Outputs and gradients of every case against the float64 reference."""

import os
import zlib

import pytest
from cases import CASES, DTYPES, LAYOUTS, assert_matches_reference, memory_format

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def check(case, backend, dtype, layout):
    # Each case still meets both layouts, and each kernel every dtype in both.
    turn = zlib.crc32(str(case).encode()) + DTYPES.index(dtype) + LAYOUTS.index(layout)
    if backend.interpreted and turn % 4 and "AA_INTERPRET_ALL" not in os.environ:
        pytest.skip("the interpreter is slow; AA_INTERPRET_ALL=1 runs every combination")
    tensors = case.inputs(dtype, layout, backend.device)
    with backend.use():
        y, grads = assert_matches_reference(case, tensors)
    if y.dim() == 4:
        assert y.is_contiguous(memory_format=memory_format(layout))
        assert grads[0].is_contiguous(memory_format=memory_format(layout))


@each_layout
@each_dtype
@pytest.mark.parametrize("case", [case for case in CASES if not case.is_conv], ids=str)
def test_op(case, backend, dtype, layout):
    check(case, backend, dtype, layout)


@each_layout
@each_dtype
@pytest.mark.parametrize("case", [case for case in CASES if case.is_conv], ids=str)
def test_convolution(case, backend, route, dtype, layout):
    if route == "pieces" and case.options.get("placement") not in ("after", "both"):
        pytest.skip("only an outer blur splits into pieces")
    check(case, backend, dtype, layout)
