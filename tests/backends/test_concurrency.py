"""Calls from many Python threads, and from forked data-loader workers."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import LAYOUTS, TINY, TOLERANCE, assert_close
from kernel_cases import every_kernel
from module_cases import MODULES, trained
from processes import ROOT, run_python
from recording import run_both_passes

import aa_kernels as aa
from aa_kernels._core import op

THREADS = 6
BUSY = every_kernel((3, 24, 30, 34))  # Large enough for each call to use the thread pool too.


def at_once(work):
    """`work(index)` of threads that start together and are switched as often as possible."""
    start, interval = threading.Barrier(THREADS, timeout=60), sys.getswitchinterval()

    def run(index):
        start.wait()
        return work(index)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def calls_of(cases):
    return [(case, case.inputs(torch.float32, layout)) for case in cases for layout in LAYOUTS]


def results_of(calls):
    return [result.detach() for call in calls for result in run_both_passes(*call)]


def assert_all_close(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, TOLERANCE[torch.float32])


def test_functions_on_different_backends():
    calls = [calls_of(BUSY + TINY) for _ in range(THREADS)]

    def work(index):
        with aa.use_backend("reference" if index == 0 else "cpp"):
            return results_of(calls[index])

    for index, results in enumerate(at_once(work)):
        assert all(map(torch.equal, results, work(index)))


@pytest.mark.parametrize("most_plans", [2, 4096])
def test_shared_modules_in_inference(most_plans, monkeypatch):
    monkeypatch.setattr(op, "MAX_PLANS", most_plans)
    modules = [(trained(build()), shape) for build, shape, _ in MODULES.values()]
    calls = [
        [(module, torch.randn(shape)) for module, shape in modules for _ in range(5)]
        for _ in range(THREADS)
    ]

    def work(index):
        with torch.inference_mode() if index % 2 else torch.no_grad():
            return [module(x) for module, x in calls[index]]

    for own, results in zip(calls, at_once(work)):
        with aa.use_backend("cpp"):  # which has plans of its own
            assert all(torch.equal(y, module(x)) for (module, x), y in zip(own, results))


def test_another_thread_may_be_compiling(monkeypatch):
    monkeypatch.setattr(op, "is_compiling", lambda: True)  # PyTorch's flag is global.
    for x in torch.randn(2, 1, 2, 6, 6):
        assert_all_close([aa.nn.BlurPool2d()(x)], [aa.reference.blur_pool2d(x)])


def race_to_the_first_call():
    assert not any("_cpu_" in path for path in torch.ops.loaded_libraries)
    calls = calls_of(TINY)
    for results in at_once(lambda _: results_of(calls)):
        assert all(map(torch.equal, results, results_of(calls)))


def load_in_forked_workers():
    """A forked child has lost its parent's OpenMP threads, and would wait for them for ever."""
    torch.set_num_threads(3)
    calls = calls_of(BUSY)
    expected = results_of(calls)
    loader = torch.utils.data.DataLoader(
        range(2),
        batch_size=None,
        collate_fn=lambda _: [result.numpy() for result in results_of(calls)],
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    batches = list(loader)
    assert len(batches) == 2
    for results in batches:
        assert_all_close(map(torch.from_numpy, results), expected)


def test_first_calls_and_forked_workers_in_a_fresh_process():
    script = "import test_concurrency as t; t.race_to_the_first_call(); t.load_in_forked_workers()"
    run_python(
        "-W",
        "error::RuntimeWarning",
        "-c",
        script,
        PYTHONPATH=f"{ROOT}/tests/support:{ROOT}/tests/backends",
    )
