"""Under `aa.autotune`, a call takes the fastest route that is right, and the result is kept."""

import json
import math
import multiprocessing
import time

import pytest
import torch
from cases import CASES, LAYOUTS, SKEWED, TINY
from conditioning import assert_matches_within_rounding
from recording import named_passes, run_both_passes
from torch.utils.checkpoint import checkpoint

import aa_kernels as aa
from aa_kernels._backends import checking, tuning, tuning_cache
from aa_kernels._core import op

X = torch.randn(2, 3, 8, 8)


@pytest.fixture(autouse=True)
def tuned(reproducible_and_poisoned, monkeypatch):
    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(tuning, "BUDGET", 0)
    monkeypatch.setattr(checking, "warned", set())
    with aa.autotune():
        yield


def slow(*_):
    time.sleep(0.05)


def entry():
    (found,) = aa.explain(aa.blur_pool2d, X)
    torch.testing.assert_close(aa.blur_pool2d(X), aa.reference.blur_pool2d(X))
    return found


def stored():
    return list(tuning_cache.folder().rglob("*.json"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_candidate_is_right_and_so_is_the_result(dtype, layout, monkeypatch):
    trials = []
    monkeypatch.setattr(tuning, "observers", [lambda name, each: trials.extend(each)])
    for case in CASES[: len(TINY)] + CASES[len(TINY) :: 3]:
        tensors = case.inputs(dtype, layout)
        assert_matches_within_rounding(case, tensors, *named_passes(case, tensors))
        assert not [trial for trial in trials if trial.fault], case
    names = {trial.route.name for trial in trials}
    assert names == {"kernel", "one-pass", "staged", "staged-own", "border-split", "pytorch"}


def test_a_slow_kernel_loses(plant):
    plant(slow)
    assert entry().backend == "portable"


def test_each_pass_has_its_own_route(plant):
    plant(slow, "blur_conv_weight_grad")
    case = TINY[5]
    entries = aa.explain(run_both_passes, case, case.inputs(torch.float32))
    assert all(entry.reason.startswith("measured") for entry in entries)
    assert entries[-1].op == "blur_conv_weight_grad" and entries[-1].route in ("staged", "pytorch")


@pytest.mark.parametrize(
    "fault, reason",
    [
        (lambda *tensors: tensors[-1].mul_(1.01), "wrong by"),
        (lambda *tensors: tensors[-1][-1, -1, -1, -1].fill_(math.nan), "wrong by nan"),
        (lambda *_: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_is_dropped(fault, reason, plant):
    plant(fault)
    with pytest.warns(RuntimeWarning, match=f"avoiding the route 'cpp kernel' .*{reason}"):
        aa.blur_pool2d(torch.zeros_like(X))  # on which a wrong scale would not show
    found = entry()
    assert found.backend == "portable" and f"cpp kernel {reason}" in found.reason


def test_a_stored_result_is_used_without_timing(plant, monkeypatch):
    plant(slow)
    first = entry()
    op.plans.clear()
    monkeypatch.setattr(tuning, "race", None)
    assert entry() == first


def test_results_are_kept_by_device_and_versions(monkeypatch):
    entry()
    assert torch.__version__ in tuning_cache.describe(X.device)
    monkeypatch.setattr(tuning_cache, "describe", lambda _: "another")
    op.plans.clear()
    entry()
    assert len({path.parent for path in stored()}) == 2


def test_outside_the_block_the_default_holds(plant):
    plant(slow)
    entry()
    with tuning.registry.requesting("auto"):
        assert entry().backend == "cpp"


def test_a_forced_backend_is_kept(plant):
    plant(slow)
    with aa.use_backend("cpp"):
        assert entry().backend == "cpp"


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe", b"[]", b"{}", b"7", "another route"])
def test_a_damaged_result_is_measured_again(damage):
    entry()
    (path,) = stored()
    if isinstance(damage, str):
        damage = json.dumps(json.loads(path.read_text()) | {"route": damage}).encode()
    path.write_bytes(damage)
    op.plans.clear()
    assert entry().reason == json.loads(path.read_text())["reason"]


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AA_KERNELS_CACHE", str(tmp_path / "file"))
    assert entry().reason.startswith("measured")


def write_and_read(rank):
    for turn in range(100):
        tuning_cache.write(X.device, "shared", f"{rank}", f"{rank}" * 9000)
        tuning_cache.write(X.device, f"{rank} {turn % 2}", "own", "")
        route, reason = tuning_cache.read(X.device, "shared")
        assert reason == route * 9000


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_ranks_write_at_once():
    with multiprocessing.get_context("fork").Pool(8) as pool:
        pool.map(write_and_read, range(8))
    assert sum(path.is_file() for path in tuning_cache.folder().rglob("*")) == 17


def test_nothing_is_timed_under_deterministic_algorithms(monkeypatch):
    monkeypatch.setattr(tuning, "race", None)
    torch.use_deterministic_algorithms(True)
    assert entry().backend == "cpp"


def test_timing_waits_until_a_graph_is_captured(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "race", None)
        patch.setattr(checking, "is_capturing", lambda _: True)
        assert entry().reason == tuning.POSTPONED
    assert entry().reason.startswith("measured")


def test_cudnn_benchmark_turns_tuning_on_for_a_gpu():
    class OnGpu:
        is_cuda, is_cpu, dtype = True, False, torch.float16

    for benchmark in (False, True):
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
            assert tuning.settings("auto", OnGpu).tunes == benchmark
            assert not tuning.settings("auto", X).tunes


def test_polyphase_ops_stay_exactly_equivariant(plant):
    for name in ("blur", "choose_phase", "polyphase_pool", "blur_conv"):
        plant(lambda *_: time.sleep(0.005), name)
    x, weight = torch.randn(4, 8, 12, 12).bfloat16(), torch.randn(8, 8, 3, 3).bfloat16()
    for call in (
        lambda x: aa.polyphase_pool2d(x, taps=SKEWED),
        lambda x: aa.polyphase_conv2d(x, weight),
    ):
        assert aa.explain(call, x)[0].backend == "cpp"
        assert torch.equal(call(x.roll((2, 6), (2, 3)))[0], call(x)[0].roll((1, 3), (2, 3)))


def test_either_of_two_tied_phases_is_right():
    x = torch.randn(40, 30, 1, 2, dtype=torch.float64)  # Its reflected phases repeat.
    (found,) = aa.explain(
        aa.polyphase_pool2d, x, 4, taps=aa.gaussian(6, 2.4), padding_mode="reflect"
    )
    assert found.backend == "cpp" and "wrong" not in found.reason


def test_tuning_draws_none_of_the_users_random_numbers():
    state = torch.get_rng_state()
    entry()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"), id="compile"),
        pytest.param(lambda f: lambda *t: checkpoint(f, *t, use_reentrant=False), id="checkpoint"),
        pytest.param(lambda f: f, id="eager"),
    ],
)
@pytest.mark.parametrize("watched", [False, True])
def test_backward_passes_are_tuned_wherever_they_run(wrap, watched, monkeypatch):
    faults = {}
    monkeypatch.setattr(
        tuning,
        "observers",
        [lambda name, each: faults.update({name: [t.fault for t in each if t.fault]})],
    )
    x, weight = (
        torch.randn(2, 4, 8, 8, requires_grad=True),
        torch.randn(4, 4, 3, 3).requires_grad_(),
    )

    def model(x, weight, module=aa):
        return module.max_blur_pool2d(module.blur_conv2d(x, weight, stride=2))

    with torch.profiler.profile() if watched else torch.enable_grad():
        grads = torch.autograd.grad(wrap(model)(x, weight).sum(), (x, weight))
    expected = torch.autograd.grad(model(x, weight, aa.reference).sum(), (x, weight))
    torch.testing.assert_close(grads, expected)
    assert len(faults) == 5 and not any(faults.values()), faults


def test_inference_mode_and_autocast():
    with torch.inference_mode(), torch.autocast("cpu"):
        (found,) = aa.explain(aa.nn.BlurConv2d(3, 4, 3, 2), X)
    assert found.reason.startswith("measured") and "wrong" not in found.reason
