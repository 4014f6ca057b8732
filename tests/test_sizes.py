"""Sizes at which kernels go wrong: tiny, odd, indivisible, very long and very large."""

import math

import pytest
import torch
from cases import (
    LAYOUTS,
    MODES,
    TOLERANCE,
    assert_close,
    assert_matches_reference,
    blur,
    conv,
    max_blur,
    memory_format,
    polyphase,
    polyphase_conv,
)
from implementations import skip_if_interpreted
from kernel_cases import every_kernel
from torch._subclasses import FakeTensorMode

import aa_kernels as aa

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture
def check(backend, monkeypatch):
    """Compares a case with the reference, on the one-pass kernels where they exist."""
    backend.force_route("fused", monkeypatch)

    def run(case, layout, dtype=torch.float32):
        with backend.use():
            return assert_matches_reference(case, case.inputs(dtype, layout, backend.device))

    return run


@pytest.mark.parametrize("stride", range(1, 5))
@pytest.mark.parametrize("taps", range(1, 8))
def test_output_size_real_and_fake(taps, stride, check):
    case = blur("sizes", (1, 2, 7, 8), taps=aa.binomial(taps), stride=stride)
    y, _ = check(case, LAYOUTS[taps % 2])
    with FakeTensorMode():
        fake, _ = case(aa, {"x": torch.empty(case.shape)})
    assert y.shape == fake.shape == (1, 2, math.ceil(7 / stride), math.ceil(8 / stride))


@each_layout
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 2)], ids=str)
def test_maps_smaller_than_the_padding(size, mode, layout, check, backend):
    if (size, layout) != ((2, 2), LAYOUTS[MODES.index(mode) % 2]):
        skip_if_interpreted(backend)
    shape, options = (2, 2, *size), {"taps": (0.1, 0.3, 0.4, 0.15, 0.2), "padding_mode": mode}
    for case in (
        blur("small", shape, **options),
        max_blur("small", shape, kernel_size=3, pool_padding=1, **options),
        polyphase("small", shape, given=True, stride=3, **options),
        conv("small", shape, (3, 2, 5, 5), blur_padding_mode=mode, **options),
        conv("small", shape, (3, 2, 3, 3), blur_padding_mode=mode, placement="both", **options),
        polyphase_conv("small", shape, (2, 1, 3, 3), given=True, groups=2, **options),
    ):
        check(case, layout, torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "case", [case for count in (1, 3, 7, 33) for case in every_kernel((2, count, 5, 6))], ids=str
)
def test_channel_counts_that_no_vector_divides(case, dtype, check, backend):
    if dtype != torch.float32 or case.shape[1] not in (1, 7):
        skip_if_interpreted(backend)
    check(case, "channels_last", dtype)


LONG = [(65536, 1, 4, 4), (1, 65536, 4, 4), (1, 2, 262145, 2)]


@pytest.mark.parametrize("case", [case for shape in LONG for case in every_kernel(shape)], ids=str)
def test_sizes_past_launch_grid_limits(case, check, backend):
    skip_if_interpreted(backend)
    for layout in LAYOUTS[: 1 + (case.shape[1] > 1)]:
        check(case, layout, torch.float64)


HUGE = (129, 64, 512, 512)


@pytest.mark.large
@each_layout
@pytest.mark.parametrize("case", every_kernel((1, *HUGE[1:])), ids=str)
def test_offsets_past_32_bits(case, layout, backend, monkeypatch):
    """Needs about 14 GB."""
    skip_if_interpreted(backend)
    backend.force_route("fused", monkeypatch)
    torch.use_deterministic_algorithms(False)  # Filling every buffer would double the time.
    alone = {k: v.detach() for k, v in case.inputs(torch.bfloat16, layout, backend.device).items()}
    name, sample = next(iter(alone.items()))
    if case.op == "polyphase_unpool2d":  # Here the output is the large tensor.
        alone[name] = sample = sample[:, :, :256, :256].clone()
    like = {"dtype": sample.dtype, "device": sample.device, "memory_format": memory_format(layout)}
    whole = alone | {name: torch.empty(HUGE[0], *sample.shape[1:], **like).zero_()}
    whole[name][-1:] = sample
    if "phase" in alone:
        whole["phase"] = alone["phase"].repeat(HUGE[0], 1)

    def last_sample(tensors):
        x = tensors[name].requires_grad_()
        with backend.use():
            y, _ = case(aa, tensors)
        return y[-1].detach().double(), torch.autograd.grad(y, x, y.detach())[0][-1].double()

    for actual, expected in zip(last_sample(whole), last_sample(alone)):
        # PyTorch's convolution, where it is used, may round differently at another batch size.
        assert_close(actual, expected, TOLERANCE[torch.bfloat16] if case.is_conv else 0)
