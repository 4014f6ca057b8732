"""No default route hands PyTorch a convolution that it gets wrong."""

import pytest
import torch
from backends import Backend
from cases import LAYOUTS, assert_matches_reference, conv
from torch.utils._python_dispatch import TorchDispatchMode

import aa_kernels as aa
from aa_kernels._ops.conv import staged
from aa_kernels.nn.circular import CircularConv2d

DILATED = {"dilation": 2, "padding": 2, "bias": False}
# On a CPU with avx512_bf16, oneDNN fails each of these in bfloat16: in the weight gradient,
WEIGHT_GRADIENTS = [
    conv("grouped", (3, 128, 33, 33), (128, 4, 3, 3), groups=32, placement="after", **DILATED),
    conv("odd-channels", (3, 33, 17, 17), (17, 33, 3, 3), **DILATED),
    conv("one-column", (8, 256, 16, 1), (64, 256, 3, 3)),
    conv("one-row", (2, 1024, 1, 14), (128, 256, 7, 7), groups=4, stride=1),
    conv("stride-4", (8, 33, 28, 33), (128, 33, 3, 3), stride=4),
]
# and in the forward pass.
OUTPUTS = [
    conv("narrow", (1, 58, 3, 2), (116, 1, 3, 3), groups=58, stride=(1, 2)),
    conv("one-window", (1, 58, 17, 5), (116, 1, 4, 4), groups=58, stride=(1, 2), padding=0),
]


@pytest.fixture(params=["avx512", "baseline"])
def handed_over(request, monkeypatch):
    """Claims bfloat16 instructions, and collects the passes that PyTorch gets in bfloat16."""
    kernels, seen = Backend("cpp").kernels, set()
    monkeypatch.setattr(kernels, "matrix_dtypes", {torch.bfloat16})
    monkeypatch.setattr(kernels, "instruction_set", request.param)
    in_pytorch = staged._in_pytorch

    def spy(step, problem, dtype, result):
        seen.add((step.removeprefix("blur_conv").strip("_") or "forward", dtype))
        return in_pytorch(step, problem, dtype, result)

    monkeypatch.setattr(staged, "_in_pytorch", spy)
    return lambda: {step for step, dtype in seen if dtype == torch.bfloat16}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", WEIGHT_GRADIENTS + OUTPUTS, ids=str)
def test_known_faults_are_avoided(case, layout, handed_over):
    assert_matches_reference(case, case.inputs(torch.bfloat16, layout))
    assert handed_over() <= (set() if case in OUTPUTS else {"forward", "input_grad"})


def test_ordinary_passes_still_use_the_instructions(handed_over):
    case = conv("shortcut", (2, 16, 8, 8), (16, 16, 1, 1))
    case(aa, case.inputs(torch.bfloat16))[0].sum().backward()
    assert handed_over() == {"forward", "input_grad", "weight_grad"}


class ConvolutionDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "convolution" in op.__name__:
            self.seen.add(args[0].dtype)
        return op(*args, **(kwargs or {}))


def test_the_plain_definition_convolves_in_float32():
    case = WEIGHT_GRADIENTS[0]
    tensors = case.inputs(torch.bfloat16, "channels_last")
    with aa.use_backend("reference"), torch.autocast("cpu"), ConvolutionDtypes() as mode:
        y, _ = case(aa, tensors)
        y.sum().backward()
    assert (y.dtype, mode.seen) == (torch.bfloat16, {torch.float32})


def test_the_circular_convolutions_of_aps():
    layer = CircularConv2d(33, 17, 3, 1, 2, 2, padding_mode="circular").bfloat16()
    x = torch.randn(3, 33, 17, 17).bfloat16().contiguous(memory_format=torch.channels_last)
    layer(x).float().square().sum().backward()
    exact = torch.nn.Conv2d(33, 17, 3, 1, 2, 2, padding_mode="circular").double()
    exact.load_state_dict(layer.state_dict())
    exact(x.double()).square().sum().backward()
    assert (
        layer.weight.grad - exact.weight.grad
    ).abs().max() < 0.02 * exact.weight.grad.abs().max()


@pytest.mark.parametrize("shape, groups", [((8, 16, 1, 1), 1), ((16, 1, 3, 3), 16)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_have_the_strides_of_their_parameters(shape, groups, layout):
    weight, exponent = (
        torch.rand(size).to(memory_format=torch.channels_last).requires_grad_()
        for size in (shape, (1, shape[0], 1, 1))
    )
    x = torch.randn(2, 16, 8, 8).to(memory_format=layout)
    y, _ = aa.polyphase_conv2d(x, weight, groups=groups, exponent=exponent)
    for result, leaves in (
        (y, (weight, exponent)),
        (aa.signed_pow(y.detach(), exponent), (exponent,)),
    ):
        grads = torch.autograd.grad(result.sum(), leaves)
        assert [grad.stride() for grad in grads] == [leaf.stride() for leaf in leaves]
