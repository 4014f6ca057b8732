"""Sizes at which kernels go wrong: tiny, odd, indivisible, very long and very large."""

import dataclasses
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
    unpool,
)
from implementations import skip_if_interpreted
from kernel_cases import every_kernel
from torch._subclasses import FakeTensorMode

import aa_kernels as aa
from aa_kernels._core.arguments import PLACEMENTS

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


@pytest.mark.parametrize("stride", range(1, 5))
@pytest.mark.parametrize("taps", range(1, 8))
def test_every_other_op_has_that_output_size(taps, stride):
    options = {"taps": aa.binomial(taps), "stride": stride}

    def sizes():
        x, weight = torch.ones(1, 2, 7, 8), torch.ones(2, 2, 3, 3)
        results = [
            aa.max_blur_pool2d(x, 3, pool_padding=1, **options),
            aa.polyphase_pool2d(x, **options)[0],
            aa.polyphase_conv2d(x, weight, **options)[0],
            *(aa.blur_conv2d(x, weight, padding=1, placement=at, **options) for at in PLACEMENTS),
            aa.blur_pool3d(x[None], **options),
        ]
        lengths = (aa.blur_pool1d(v, **options).shape[-1] for v in (x[0].mT, x[0]))
        return {tuple(lengths), *(tuple(y.shape[-2:]) for y in results)}

    with FakeTensorMode():
        fake = sizes()
    assert sizes() == fake == {(math.ceil(7 / stride), math.ceil(8 / stride))}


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
    if case.op == "polyphase_conv2d" and dtype == torch.bfloat16:
        # A channel's exponent gradient cancels to below the rounding of its bases, in the reference
        # too. With an exponent for each position, every term is compared nearly on its own.
        case = dataclasses.replace(case, tensors=case.tensors | {"exponent": (3, 3, 3)})
    check(case, "channels_last", dtype)


LONG = [(65536, 1, 4, 4), (1, 65536, 4, 4), (1, 2, 262145, 2)]


@pytest.mark.parametrize("case", [case for shape in LONG for case in every_kernel(shape)], ids=str)
def test_sizes_past_launch_grid_limits(case, check, backend):
    skip_if_interpreted(backend)
    for layout in LAYOUTS[: 1 + (case.shape[1] > 1)]:
        check(case, layout, torch.float64)


@pytest.fixture
def last_values(backend, monkeypatch):
    """Compares the end of the output and input gradient, for `case` and a huge form of it.

    The huge input is the small one, after zeros along `dim`. It needs about 14 GB.
    """
    skip_if_interpreted(backend)
    backend.force_route("fused", monkeypatch)
    torch.use_deterministic_algorithms(False)  # Filling every buffer would double the time.

    def compare(case, layout, dim, length, kept):
        small = {
            name: tensor.detach()
            for name, tensor in case.inputs(torch.bfloat16, layout, backend.device).items()
        }
        name, x = next(iter(small.items()))
        x.narrow(dim, 0, x.shape[dim] // 2).zero_()
        shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
        like = {"dtype": x.dtype, "device": x.device, "memory_format": memory_format(layout)}
        huge = small | {name: torch.empty(shape, **like).zero_()}
        huge[name].narrow(dim, -x.shape[dim], x.shape[dim]).copy_(x)
        if "phase" in small:
            huge["phase"] = small["phase"].repeat(shape[0], 1)

        def ends(tensors):
            x = tensors[name].requires_grad_()
            with backend.use():
                y, _ = case(aa, tensors)
            results = y.detach(), *torch.autograd.grad(y, x, y.detach())
            return [result.narrow(dim, -kept, kept).double() for result in results]

        for actual, expected in zip(ends(huge), ends(small)):
            # A convolution may round differently at another size.
            assert_close(actual, expected, TOLERANCE[torch.bfloat16] if case.is_conv else 0)

    return compare


def with_large_output(shape):
    """`every_kernel`, where unpooling has `shape` as its output."""
    halved = unpool("halved", (*shape[:2], shape[2] // 2, shape[3] // 2))
    return [halved if case.op == halved.op else case for case in every_kernel(shape)]


@pytest.mark.large
@each_layout
@pytest.mark.parametrize("case", with_large_output((1, 64, 512, 512)), ids=str)
def test_a_batch_past_32_bit_offsets(case, layout, last_values):
    last_values(case, layout, dim=0, length=129, kept=1)


@pytest.mark.large
@each_layout
@pytest.mark.parametrize("case", with_large_output((1, 8, 32, 4096)), ids=str)
def test_one_sample_past_32_bit_offsets(case, layout, last_values):
    last_values(case, layout, dim=2, length=2080 * case.shape[2], kept=4)
