"""Backends may serve some ops and problems and not others, and an op needs only its definition."""

from typing import NamedTuple

import pytest
import torch
from cases import TINY, assert_matches_reference
from recording import run_both_passes

import aa_kernels as aa
from aa_kernels._backends import registry
from aa_kernels._core.op import Op


@pytest.fixture
def offer(monkeypatch):
    """Makes the CPU's defaults a list of backends, each with the given C++ kernels."""
    cpp = registry.require("cpp").planners

    def install(**served):
        backends = {name: registry.Backend(name, "cpu", "") for name in served}
        for name, ops in served.items():
            backends[name].planners = {op: cpp[op] for op in ops}
        monkeypatch.setattr(registry, "MODULES", backends)
        monkeypatch.setattr(registry, "load", backends.get)
        monkeypatch.setitem(registry.DEFAULTS, "cpu", tuple(served))
        return backends

    return install


def backends_of(case, dtype=torch.float32):
    tensors = case.inputs(dtype)
    assert_matches_reference(case, tensors)
    return [entry.backend for entry in aa.explain(run_both_passes, case, tensors)]


def test_each_op_goes_to_the_first_backend_that_has_it(offer):
    offer(first=["blur"], second=["blur", "blur_transpose"])
    assert backends_of(TINY[0]) == ["first", "second"]


def test_a_backend_may_decline_a_problem(offer):
    first = offer(first=["blur"], second=["blur", "blur_transpose"])["first"]
    plan = first.planners["blur"]
    first.planners["blur"] = lambda problem: plan(problem) if problem.dtype.itemsize < 8 else None
    assert backends_of(TINY[0], torch.float64) == ["second", "second"]
    assert backends_of(TINY[0]) == ["first", "second"]


@pytest.mark.parametrize("case", TINY, ids=str)
def test_a_backend_with_only_forward_kernels_still_trains(case, offer):
    offer(forward=["blur", "max_blur", "choose_phase", "signed_pow", "blur_conv"])
    assert set(backends_of(case)) <= {"forward", "portable"}


class ScaleOptions(NamedTuple):
    factor: float


class ScaledSine(Op):
    signature = "scaled_sine(Tensor x, float factor) -> Tensor"
    options = ScaleOptions

    def define(self, steps, options, x):
        return (options.factor * x).sin()


@pytest.fixture
def sine(monkeypatch):
    library = torch.library.Library("aa_kernels", "FRAGMENT")
    monkeypatch.setattr("aa_kernels._core.op._library", library)
    scaled_sine = ScaledSine()

    class Sine(torch.nn.Module):
        def forward(self, x):
            return scaled_sine((x,), ScaleOptions(3.0))

    yield Sine()
    library._destroy()


def test_an_op_works_everywhere_from_its_definition(sine):
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(sine, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(sine, x)
    program = torch.export.export(sine, (x,)).module()
    compiled = torch.compile(sine, fullgraph=True, backend="aot_eager")
    for function in (sine, torch.func.vmap(sine), program, compiled):
        y = function(x)
        torch.testing.assert_close(y, (3 * x).sin())
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 3 * (3 * x).cos())
    assert sine(x.to("meta")).shape == x.shape
