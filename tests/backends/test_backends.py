"""Which backend runs a call, and what happens when one cannot."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends import BACKENDS, Backend
from cases import TINY
from processes import run_python
from recording import run_both_passes

import aa_kernels as aa
from aa_kernels import _plain
from aa_kernels._backends import portable, registry

each_case = pytest.mark.parametrize("case", TINY, ids=str)


@pytest.fixture
def launches(monkeypatch):
    """Collects the backend's name at each call of a kernel."""
    names = []

    def spy(name, planner):
        def plan(problem):
            kernel = planner(problem)
            return kernel and (lambda *tensors: (names.append(name), kernel(*tensors))[1])

        return plan

    for name in BACKENDS:
        kernels = registry.require(name)
        planners = {op: spy(name, planner) for op, planner in kernels.planners.items()}
        monkeypatch.setattr(kernels, "planners", planners)
    return names


@each_case
def test_both_passes_run_on_the_forward_backend_alone(case, backend, launches, monkeypatch):
    for step in ("blur", "max_blur", "choose_phase", "unpool", "convolve", "signed_pow"):
        monkeypatch.delattr(_plain, step)
        monkeypatch.delattr(portable, step, raising=False)
    with backend.use():
        y, _ = case(aa, case.inputs(torch.float32, device=backend.device))
    assert set(launches) == {backend.name}
    launches.clear()
    with aa.use_backend("reference"):
        y.sum().backward()
    assert set(launches) == {backend.name}


@each_case
def test_the_reference_runs_no_kernel(case, launches):
    tensors = case.inputs(torch.float32)
    run_both_passes(case, tensors, aa.reference)
    with aa.use_backend("reference"):
        y, _ = case(aa, tensors)
    y.sum().backward()
    assert not launches


def test_cpu_tensors_default_to_cpp(launches):
    aa.blur_pool2d(torch.ones(1, 4, 4))
    assert launches == ["cpp"]


def test_choices_nest_and_survive_errors():
    with aa.use_backend("reference"):
        with pytest.raises(KeyError), aa.use_backend("cpp"):
            assert registry.request.backend == "cpp"
            raise KeyError
        assert registry.request.backend == "reference"
    assert registry.request.backend == registry.AUTO


def test_a_choice_holds_for_its_own_thread():
    both_inside = threading.Barrier(2, timeout=60)

    def choose(name):
        with aa.use_backend(name):
            both_inside.wait()
            seen = registry.request.backend
            both_inside.wait()
        return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(choose, ["reference", "cpp"])) == ["reference", "cpp"]


@pytest.mark.parametrize("name", ["auto", "CPP", None])
def test_unknown_backend(name):
    with pytest.raises(ValueError, match=f"backend name .*got {name!r}"), aa.use_backend(name):
        pass


def test_a_forced_backend_refuses_tensors_of_another_device(monkeypatch):
    monkeypatch.setattr(Backend("cpp").kernels, "device_type", "cuda")
    with aa.use_backend("cpp"), pytest.raises(RuntimeError, match=r"takes cuda tensors.* on cpu"):
        aa.blur_pool2d(torch.ones(1, 4, 4))


WITHOUT_LIBRARIES = """
import sys, warnings
import pytest, torch
sys.modules.update(dict.fromkeys(["triton", "aa_kernels._build_info"]))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import aa_kernels as aa
    assert not caught and not torch.cuda.is_initialized()
    assert not {"aa_kernels._backends.triton", "matplotlib"} & set(sys.modules)
    ramp = torch.arange(16.0).view(1, 4, 4)
    assert aa.blur_pool2d(ramp).flatten().tolist() == [2.5, 4, 8.5, 10]
    assert aa.max_blur_pool2d(ramp).flatten().tolist() == [7.5, 8.5, 11.5, 12.5]
for name in ("cpp", "triton"):
    with pytest.raises(RuntimeError, match=f"the '{name}' backend cannot run: .+"):
        aa.use_backend(name).__enter__()
print(*(warning.message for warning in caught), sep="\\n")
"""


def test_without_libraries_results_are_right_and_one_warning_says_why():
    (warning,) = run_python("-c", WITHOUT_LIBRARIES).splitlines()
    assert "'cpp' backend is unavailable: its library is not built" in warning
