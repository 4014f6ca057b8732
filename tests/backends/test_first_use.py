"""On hardware without a passing record, a kernel is checked before it is trusted."""

import warnings

import pytest
import torch
from backends import Backend
from cases import CASES, LAYOUTS, TINY, assert_matches_reference
from recording import run_both_passes

import aa_kernels as aa
from aa_kernels._backends import checking, registry, tuning, tuning_cache
from aa_kernels._core import op

X = torch.randn(2, 3, 8, 8)
FAULTS = {"wrong by": lambda *tensors: tensors[-1].add_(0.1), "raised": lambda *_: 1 / 0}


@pytest.fixture(autouse=True)
def unproven(monkeypatch):
    monkeypatch.setattr(Backend("cpp").kernels, "is_proven", lambda _: False)
    monkeypatch.setattr(checking, "warned", set())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_right_kernels_pass(dtype, layout):
    for case in CASES:
        entries = aa.explain(run_both_passes, case, case.inputs(dtype, layout))
        assert {entry.backend for entry in entries} == {"cpp"}, case


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("case", TINY, ids=str)
def test_faulty_kernels_give_way_after_one_warning(case, fault, plant):
    for name in Backend("cpp").kernels.planners:
        plant(FAULTS["raised" if "phase" in name else fault], name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches_reference(case, case.inputs(torch.float32))
    assert len(caught) == 1 and "aa_kernels check" in str(caught[0].message)


def test_the_next_route_is_taken(plant):
    plant(FAULTS["wrong by"], "blur_conv")
    with pytest.warns(RuntimeWarning, match="'cpp one-pass' for blur_conv, which was wrong"):
        (entry,) = aa.explain(aa.blur_conv2d, X, torch.randn(4, 3, 3, 3), stride=2)
    assert entry[1:3] == ("cpp", "staged") and entry.reason.startswith("cpp one-pass wrong by")


def test_a_wrong_phase_is_noticed(plant):
    plant(lambda x, phase: phase.copy_(1 - phase), "choose_phase")
    with pytest.warns(RuntimeWarning, match="choose_phase"):
        _, phase = aa.polyphase_conv2d(X, torch.ones(1, 3, 1, 1), taps=None)
    assert torch.equal(phase, aa.reference.polyphase_pool2d(X)[1])


def test_the_check_runs_once_and_on_a_slice(plant):
    batches = []
    plant(lambda x, *_: batches.append(len(x)))
    for shape in ((9, 16, 64, 64), (9, 16, 64, 64), (5, 16, 80, 72)):
        aa.blur_pool2d(torch.ones(shape))
        op.plans.clear()  # as in a new process
    assert batches == [2, 9, 9, 5]
    aa.blur_pool2d(torch.ones(9, 16, 64, 65))
    assert batches[4:] == [2, 9]


def test_a_failure_is_remembered(plant, monkeypatch):
    plant(FAULTS["raised"])
    for _ in range(2):
        op.plans.clear()
        checking.warned.clear()
        with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
            assert aa.explain(aa.blur_pool2d, X)[0].backend == "portable"
        monkeypatch.setattr(checking, "Check", None)


def test_the_check_waits_until_a_graph_is_captured(plant, monkeypatch):
    calls = []
    plant(lambda *_: calls.append(1))
    with monkeypatch.context() as patch:
        patch.setattr(checking, "is_capturing", lambda _: True)
        assert aa.explain(aa.blur_pool2d, X)[0].reason == tuning.POSTPONED
    aa.blur_pool2d(X)
    assert len(calls) == 3


def test_a_forced_backend_is_not_checked(plant):
    plant(FAULTS["raised"])
    with aa.use_backend("cpp"), pytest.raises(ZeroDivisionError):
        aa.blur_pool2d(X)


def test_a_record_spares_the_check(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    backend, gpu = registry.Backend("triton", "cuda", ""), torch.device("cuda", 0)
    for record, is_proven in (((8, 0), False), ((9, 0), True)):
        monkeypatch.setattr(registry, "PROVEN", {("triton", record)})
        assert backend.is_proven(gpu) == is_proven
    monkeypatch.delattr(Backend("cpp").kernels, "is_proven")
    aa.blur_pool2d(X)
    assert not list(tuning_cache.folder().iterdir())
