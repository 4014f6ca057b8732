"""Graphs, streams and devices, on both GPU backends. These need a GPU."""

import pytest
import torch
from backends import BACKENDS, Backend
from cases import LAYOUTS, blur
from kernel_cases import every_kernel
from recording import run_both_passes

import aa_kernels as aa

CASES = [*every_kernel((3, 16, 12, 10)), blur("long", (2, 8, 6, 6), taps=aa.gaussian(41, 9.0))]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("layout", LAYOUTS),
    pytest.mark.parametrize("case", CASES, ids=str),
]


@pytest.fixture(params=[name for name in BACKENDS if name != "cpp"], autouse=True)
def on_backend(request, monkeypatch):
    backend = Backend(request.param)
    backend.force_route("fused", monkeypatch)
    with backend.use():
        yield


def inputs(case, layout, device="cuda"):
    return case.inputs(torch.bfloat16, layout, device)


def results_of(case, tensors):
    """Detached, since a live autograd graph would tie the inputs to its stream."""
    return [result.detach() for result in run_both_passes(case, tensors)]


def overwrite(tensors, others):
    for name, tensor in tensors.items():
        tensor.detach().copy_(others[name].detach())


def assert_same(results, expected):
    torch.cuda.synchronize()
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(results, expected, strict=True))


def test_a_graph_replays_on_new_input(case, layout):
    tensors, others = inputs(case, layout), inputs(case, layout)
    expected = results_of(case, others)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = results_of(case, tensors)
    overwrite(tensors, others)
    graph.replay()
    assert_same(results, expected)


def test_kernels_wait_for_a_side_stream(case, layout):
    tensors, others = inputs(case, layout), inputs(case, layout)
    expected = results_of(case, others)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on another stream would meanwhile read the old input.
        overwrite(tensors, others)
        results = results_of(case, tensors)
    assert_same(results, expected)


def test_the_host_does_not_wait(case, layout):
    tensors = inputs(case, layout)
    results_of(case, tensors)  # Compiles, loads and allocates, all of which may wait.
    torch.cuda.synchronize()
    torch.cuda._sleep(4 * 10**8)
    asleep = torch.cuda.current_stream().record_event()
    results_of(case, tensors)
    assert not asleep.query()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(case, layout):
    tensors, others = inputs(case, layout, "cuda:1"), inputs(case, layout, "cuda:0")
    overwrite(tensors, others)
    with torch.cuda.device(0):
        results = results_of(case, tensors)
        assert torch.cuda.current_device() == 0
    assert all(result.device.index == 1 for result in results)
    assert_same(results, results_of(case, others))


def test_a_graph_takes_a_scalar_exponent_from_the_cpu(case, layout):
    if "exponent" not in case.tensors:
        pytest.skip("it has no exponent")
    tensors = inputs(case, layout) | {"exponent": torch.tensor(2.5)}
    expected, graph = results_of(case, tensors), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = results_of(case, tensors)
    graph.replay()
    assert_same(results, expected)
