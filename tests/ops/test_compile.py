"""`torch.compile` captures every op in one graph, and runs our kernels."""

import functools
import re

import pytest
import torch
from cases import (
    TINY,
    TOLERANCE,
    assert_close,
    blur,
    conv,
    max_blur,
    polyphase,
    polyphase_conv,
    power,
    unpool,
)
from recording import run_both_passes
from torch._inductor.utils import run_and_get_code

import aa_kernels as aa


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compile_op(case, **options):
    """Stands in for `case`, with its op compiled."""
    op = functools.partial(getattr(aa, case.op), **case.options)
    compiled = torch.compile(op, fullgraph=True, **options)

    def call(_, tensors):
        result = compiled(**tensors)
        return result if isinstance(result, tuple) else (result, None)

    return call


def assert_same_as_eager(case, compiled, tensors):
    results = run_both_passes(compiled, tensors)
    for actual, expected in zip(results, run_both_passes(case, tensors), strict=True):
        assert_close(actual, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("case", TINY, ids=str)
def test_graph_holds_our_operators(case):
    namespaces = set()

    def trace(graph, inputs):
        namespaces.update(getattr(node.target, "namespace", None) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    assert_same_as_eager(case, compile_op(case, backend=trace), case.inputs(torch.float32))
    assert "aa_kernels" in namespaces


def test_inductor_keeps_values_and_channels_last():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape, circular = (2, 8, 6, 6), {"padding_mode": "circular"}
    cases = [
        blur("circular", shape, **circular),
        max_blur("circular", shape, **circular),
        polyphase("circular", shape, **circular),
        unpool("circular", shape),
        power("circular", shape, (8, 1, 1)),
        conv("circular", shape, (8, 8, 3, 3), blur_padding_mode="circular", **circular),
        polyphase_conv("circular", shape, (8, 8, 3, 3), exponent=(8, 1, 1)),
    ]
    inputs = [case.inputs(torch.float32, "channels_last", device) for case in cases]
    leaves = [next(iter(tensors.values())) for tensors in inputs]

    def every_op(inputs):  # One graph compiles much sooner than seven.
        return [case(aa, tensors)[0] for case, tensors in zip(cases, inputs)]

    def both_passes(function):
        outputs = function(inputs)
        return *outputs, *torch.autograd.grad(outputs, leaves, [y.detach() for y in outputs])

    compiled = torch.compile(every_op, fullgraph=True)
    for actual, expected in zip(both_passes(compiled), both_passes(every_op), strict=True):
        assert_close(actual, expected, TOLERANCE[torch.float32])
        assert actual.is_contiguous(memory_format=torch.channels_last)


def test_one_graph_serves_many_sizes():
    def network(x, weight):
        x = aa.max_blur_pool2d(aa.blur_conv2d(x, weight, None, 2, 1))
        return aa.polyphase_unpool2d(*aa.polyphase_pool2d(aa.blur_pool2d(x, stride=1)))

    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    weight = torch.randn(4, 5, 3, 3)
    compiled(torch.randn(2, 5, 24, 28), weight)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((3, 5, 33, 26), (7, 5, 20, 41)):
            x = torch.randn(shape)
            assert torch.equal(compiled(x, weight), network(x, weight))


class Downsampler(torch.nn.Sequential):
    def __init__(self):
        conv = functools.partial(torch.nn.Conv2d, 80, 80, 3, padding=1, bias=False)
        ours = aa.nn.BlurConv2d(80, 80, 3, 2, 1, bias=False)
        super().__init__(
            conv(), aa.nn.BlurPool2d(), conv(), ours, conv(), aa.nn.MaxBlurPool2d(), conv()
        )


def test_inductor_copies_nothing_around_our_operators():
    model, x = Downsampler(), torch.randn(2, 80, 24, 24)
    compiled = torch.compile(model, fullgraph=True, options={"force_layout_optimization": True})
    with torch.no_grad():
        y, (code,) = run_and_get_code(compiled, x)
    assert_close(y, model(x), TOLERANCE[torch.float32])
    assert len(re.findall(r"= torch.ops.aa_kernels.\w+.default\(buf\d+", code)) == 3
    for source in re.findall(r"= torch.ops.aa_kernels.\w+.default\((buf\d+)", code):
        assert f"{source} = extern_kernels.convolution" in code
    leaves = [x.requires_grad_(), *model.parameters()]
    grads, expected = (torch.autograd.grad(f(x).square().sum(), leaves) for f in (compiled, model))
    for actual, wanted in zip(grads, expected, strict=True):
        assert_close(actual, wanted, TOLERANCE[torch.float32])
