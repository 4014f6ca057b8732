"""`torch.library.opcheck` on every operator, with the arguments that the public ops give them."""

import pytest
import torch
from backends import Backend
from cases import LAYOUTS, SKEWED, TINY, Case
from kernel_cases import every_kernel
from recording import operator_calls

WITHOUT_TRACING = ("test_schema", "test_autograd_registration", "test_faketensor")
OTHER_RANKS = [
    Case("blur_pool1d", "signal", (2, 3, 5), {"taps": SKEWED}),
    Case("blur_pool3d", "volume", (2, 2, 3, 1, 4), {"taps": SKEWED}),
]
EVERY_OP = [*TINY, *OTHER_RANKS]


def test_the_cases_reach_every_operator():
    names = torch._C._dispatch_get_all_op_names()
    registered = {name for name in names if name.startswith("aa_kernels::")}
    calls = [call for c in EVERY_OP for call in operator_calls(c, c.inputs(torch.float32))]
    assert {op.name() for op, _ in calls} == registered


@pytest.mark.parametrize("case", EVERY_OP, ids=str)
def test_every_check(case, backend):
    with backend.use():
        calls = operator_calls(case, case.inputs(torch.float64, device=backend.device))
    for op, args in dict(calls).items():
        torch.library.opcheck(op, args, test_utils=WITHOUT_TRACING)
        if op.name().endswith("_backward") and torch.__version__ < "2.14":
            # PyTorch 2.11 fails an internal assertion when it traces these second derivatives
            # with symbolic sizes. torch.compile never asks for second derivatives.
            args = tuple(arg.detach() if torch.is_tensor(arg) else arg for arg in args)
        if not backend.interpreted:
            torch.library.opcheck(op, args, test_utils="test_aot_dispatch_dynamic")


AMBIGUOUS = [*every_kernel((2, 1, 8, 8)), *every_kernel((2, 8, 1, 1)), *every_kernel((2, 3, 4, 5))]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sliced", [False, True], ids=["whole", "sliced"])
@pytest.mark.parametrize("case", AMBIGUOUS + OTHER_RANKS, ids=str)
def test_fake_strides_equal_real_ones(case, sliced, layout, monkeypatch):
    backend = Backend("cpp")  # Outputs are allocated above the backends, so one is enough.
    tensors = case.inputs(torch.float32, layout)
    if sliced:
        name, x = next(iter(tensors.items()))
        tensors[name] = torch.cat((x, x), dim=-1)[..., ::2].detach().requires_grad_()
    for route in ("fused", "unfused")[: 1 + case.is_conv]:
        backend.force_route(route, monkeypatch)
        for op, args in operator_calls(case, tensors):
            torch.library.opcheck(op, args, test_utils="test_faketensor")
