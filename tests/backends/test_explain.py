"""`aa.explain` names each call's route and its reason."""

import threading

import pytest
import torch
from cases import CASES, TINY
from torch import nn

import aa_kernels as aa
from aa_kernels._backends import explaining


@pytest.mark.parametrize("case", TINY, ids=str)
def test_a_public_call_is_one_entry(case, backend):
    with backend.use():
        (entry,) = aa.explain(case, aa, case.inputs(torch.float32, device=backend.device))
    assert (entry.op, entry.backend) == (case.op, backend.name)
    assert all(isinstance(field, str) and field for field in entry)


def test_a_model_prints_as_a_table_in_order():
    model = nn.Sequential(aa.nn.BlurConv2d(8, 8, 3, 2), nn.ReLU(), aa.nn.BlurPool2d())
    for _ in range(2):  # A plan explains itself again.
        lines = str(aa.explain(model, torch.ones(1, 8, 9, 9))).splitlines()
        assert [line.split()[:2] for line in lines] == [
            ["op", "backend"],
            ["blur_conv2d", "cpp"],
            ["blur_pool2d", "cpp"],
        ]


def test_backward_passes_are_listed():
    x, weight = torch.ones(1, 8, 9, 9, requires_grad=True), torch.ones(8, 8, 3, 3).requires_grad_()
    entries = aa.explain(lambda: aa.blur_conv2d(x, weight, stride=2).sum().backward())
    assert [e.op for e in entries] == [
        "blur_conv2d",
        "blur_conv_input_grad",
        "blur_conv_weight_grad",
    ]


def test_the_route_that_is_named_is_the_one_that_runs(backend, route):
    case = next(case for case in CASES if str(case) == "blur_conv2d-after")
    tensors = case.inputs(torch.float32, device=backend.device)
    with backend.use():
        (entry,) = aa.explain(case, aa, tensors)
    has_kernel = route == "fused" and backend.name == "cpp"
    assert entry.route == (
        "one-pass" if has_kernel else "staged" if route == "unfused" else "border-split"
    )


def test_plain_pytorch_says_why():
    x = torch.ones(2, 1, 4, 4)
    (entry,) = aa.explain(torch.func.vmap(aa.blur_pool2d), x)
    assert entry[:2] == ("blur_pool2d", "portable") and "transform" in entry.reason
    with aa.use_backend("reference"):
        assert aa.explain(aa.blur_pool2d, x)[0][1:] == ("reference", "pytorch", "it was asked for")


def test_other_threads_and_errors_leave_no_trace():
    def elsewhere():
        thread = threading.Thread(target=aa.blur_pool2d, args=[torch.ones(1, 4, 4)])
        thread.start()
        thread.join()

    assert aa.explain(elsewhere) == []
    with pytest.raises(TypeError):
        aa.explain(aa.blur_pool2d, None)
    assert not explaining.listeners
