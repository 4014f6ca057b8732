"""Outputs and gradients of every case against the float64 reference."""

import pytest
import torch
from cases import CASES, DTYPES, LAYOUTS, assert_matches_reference, memory_format

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def check(case, backend, dtype, layout):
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
    if route != "fused" and backend.interpreted and dtype != torch.float32:
        pytest.skip("the route is shared by all backends, and the interpreter is slow")
    check(case, backend, dtype, layout)
