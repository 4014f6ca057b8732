"""The CUDA kernels on inputs that reach each of their paths: emulated, and on a GPU if present."""

import itertools
import math

import pytest
import torch
from backends import BACKENDS, Backend
from cases import (
    CASES,
    DTYPES,
    LAYOUTS,
    SKEWED,
    SKEWED_4,
    TOLERANCE,
    as_float64,
    assert_matches_reference,
    blur,
    conv,
    max_blur,
    polyphase,
    polyphase_conv,
    power,
    unpool,
    with_layout,
)
from cuda_host import emulated_backend
from kernel_cases import every_kernel
from recording import run_both_passes

import aa_kernels as aa

ON_GPU = ["on_gpu"] if "cuda" in BACKENDS else []
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def on(*machines):
    return pytest.mark.parametrize("cuda", [*machines, *ON_GPU], indirect=True)


@pytest.fixture
def cuda(request, monkeypatch):
    on_gpu = request.param == "on_gpu"
    backend = Backend("cuda") if on_gpu else emulated_backend(request.param, monkeypatch)
    backend.force_route("fused", monkeypatch)
    with backend.use():
        yield backend


def check(cuda, case, dtype, layout):
    assert_matches_reference(case, case.inputs(dtype, layout, cuda.device))


def depthwise(name, shape, **options):
    return conv(f"depthwise-{name}", shape, (shape[1], 1, 3, 3), groups=shape[1], **options)


def phased(name, shape, weight, mode, **options):
    groups = shape[1] // weight[1]
    options |= {"given": True, "padding_mode": mode, "groups": groups}
    return polyphase_conv(f"{name}-{mode}", shape, weight, **options)


SKEWED_5 = (0.1, 0.3, 0.4, 0.15, 0.2)
# Tall enough for several strips, and for steps that touch no border.
TALL, TALL_ODD = (2, 8, 38, 22), (2, 8, 37, 23)
WALKS = [
    blur("walk", TALL, taps=SKEWED),
    blur("walk-4", TALL_ODD, taps=SKEWED_4),
    blur("walk-5", TALL, taps=SKEWED_5, padding_mode="circular"),
    blur("walk-stride-1", TALL_ODD, taps=SKEWED, stride=1, padding_mode="replicate"),
    max_blur("walk", TALL, taps=SKEWED),
    max_blur("walk-4", TALL, taps=SKEWED_4),
    max_blur("walk-3", TALL_ODD, kernel_size=3, pool_padding=1, taps=SKEWED, padding_mode="zeros"),
    polyphase("walk", TALL),
    polyphase("walk-taps", TALL_ODD, taps=SKEWED, p=1),
    polyphase("walk-max", TALL, taps=SKEWED, p=math.inf, padding_mode="reflect"),
    unpool("walk", (4, 8, 19, 11)),
    depthwise("walk", TALL),
    depthwise("walk-wide", (1, 136, 5, 21), bias=False),
    phased("depthwise", (4, 8, 20, 12), (8, 1, 3, 3), "circular", exponent=(10, 6)),
    phased("depthwise", (4, 8, 19, 12), (8, 1, 3, 3), "zeros"),
    power("folded-rows", (24, 7, 7), (7, 7)),
    power("long-rows", (1, 3, 40, 136), (3, 1, 1), residual=True),
    power("many-rows", (9000, 2), (2,)),
]
GENERAL = [
    blur("long-taps", (1, 8, 5, 4), taps=aa.gaussian(131, 40.0), padding_mode="zeros"),
    polyphase("many-parts", (2, 24, 40, 42), stride=(3, 1), taps=SKEWED_4),
]
DENSE = [
    conv("tiles", (1, 24, 36, 40), (8, 24, 3, 3)),
    conv("samples", (7, 8, 14, 14), (8, 8, 3, 3), bias=False),
    conv("wide", (1, 40, 5, 6), (136, 40, 3, 3)),
    conv("shared-by-2", (1, 40, 28, 26), (256, 40, 3, 3), bias=False),
    conv("shared-by-4", (5, 24, 14, 13), (504, 24, 3, 3), bias=False),
    conv("ragged", (2, 19, 7, 5), (21, 19, 3, 3), blur_padding_mode="reflect"),
    conv("tiles-1x1", (3, 8, 20, 35), (8, 8, 1, 1)),
    conv("wide-1x1", (1, 136, 5, 6), (136, 136, 1, 1)),
    phased("3x3", (4, 8, 6, 8), (8, 8, 3, 3), "circular", exponent=(8, 3, 4)),
    phased("3x3", (4, 8, 7, 6), (8, 8, 3, 3), "zeros"),
    phased("1x1", (4, 8, 6, 7), (9, 8, 1, 1), "zeros"),
]


@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_shared_table_emulated(case, dtype, layout, monkeypatch):
    backend = emulated_backend("sm_90a", monkeypatch)
    backend.force_route("fused", monkeypatch)
    with backend.use():
        check(backend, case, dtype, layout)


@on("sm_90a-reversed")
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", WALKS + GENERAL, ids=str)
def test_walks_and_long_windows(cuda, case, dtype, layout):
    check(cuda, case, dtype, layout)


TUNINGS = {
    "parts": {"strip": 3, "planar_threads": 32, "stage_kib": 0, "cluster": 0, "power_steps": 1},
    "loops": {"planar_threads": 32, "strip": 1, "planar_strip": 1, "cluster_kib": 1},
    "general": {"walks": 0},
}


@on("sm_90a", "sm_90a-slice", "sm_86-reversed")
@each_layout
@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("case", WALKS, ids=str)
def test_any_tuning(cuda, case, tuning, layout):
    with cuda.kernels.tuned(**TUNINGS[tuning]):
        check(cuda, case, torch.float32, layout)


@pytest.mark.parametrize(
    ("cuda", "dtype", "layout"),
    [
        ("sm_90a", torch.float16, "channels_last"),
        ("sm_90a-reversed", torch.bfloat16, "contiguous"),
        ("sm_80", torch.float16, "contiguous"),
        ("sm_86-reversed", torch.bfloat16, "channels_last"),
        ("sm_90a-reversed", torch.bfloat16, "channels_last"),
        ("sm_90a-slice", torch.bfloat16, "channels_last"),
        ("sm_120", torch.float16, "channels_last"),
        *itertools.product(ON_GPU, (torch.float16, torch.bfloat16), LAYOUTS),
    ],
    indirect=["cuda"],
    ids=str,
)
@pytest.mark.parametrize("case", DENSE, ids=str)
def test_tensor_cores(cuda, case, dtype, layout):
    check(cuda, case, dtype, layout)


@on("sm_90a")
@each_layout
@pytest.mark.parametrize("case", [*WALKS, DENSE[1]], ids=str)
def test_inputs_at_odd_addresses(cuda, case, layout):
    tensors = case.inputs(torch.float16, layout, cuda.device)
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            shifted = tensor.new_empty(tensor.numel() + 3).as_strided(
                tensor.shape, tensor.stride(), 3
            )
            tensors[name] = shifted.copy_(tensor.detach()).requires_grad_()
    assert_matches_reference(case, tensors)


@on("sm_90a")
@each_layout
@pytest.mark.parametrize("case", [case for case in WALKS if "blur_pool" in case.op], ids=str)
def test_ties_and_non_finite_values_stay_in_their_windows(cuda, case, layout):
    x = torch.randint(0, 3, case.shape).float()
    x[0, 0] = -math.inf
    x[1].view(-1)[::97], x[1].view(-1)[::101] = math.nan, math.inf
    tensors = {"x": with_layout(x, layout).to(cuda.device).requires_grad_()}
    expected = run_both_passes(case, as_float64(tensors), aa.reference)
    bound = TOLERANCE[torch.float32]
    for actual, wanted in zip(run_both_passes(case, tensors), expected):
        # Taps of both signs can meet an infinity in one weight here, and one by one there.
        assert torch.equal(actual.isfinite().cpu(), wanted.isfinite())
        finite = (t.cpu().double().nan_to_num(0, 0, 0) for t in (actual, wanted))
        torch.testing.assert_close(*finite, rtol=bound, atol=bound)


LONG = [(65536, 1, 4, 4), (1, 65536, 4, 4), (1, 2, 262145, 2)]


@pytest.mark.gpu
@on()  # too slow to emulate
@each_layout
@pytest.mark.parametrize(
    "case", [case for shape in LONG for case in every_kernel(shape)[:-1]], ids=str
)
def test_fast_kernels_past_launch_grid_limits(cuda, case, layout):
    """The shared test of these shapes is in float64, which takes the general kernels."""
    check(cuda, case, torch.bfloat16, layout)


@pytest.mark.gpu
@on()
@each_layout
def test_a_block_takes_several_tiles_on_any_gpu(cuda, layout):
    count = torch.cuda.get_device_properties(0).multi_processor_count
    check(cuda, conv("tiles", (3 * count, 16, 28, 28), (16, 16, 3, 3)), torch.bfloat16, layout)


def test_dense_gradients_default_to_cudnn_emulated(monkeypatch):
    with emulated_backend("sm_90a", monkeypatch).use():
        entries = aa.explain(run_both_passes, DENSE[1], DENSE[1].inputs(torch.bfloat16))
    assert [entry.route for entry in entries] == ["one-pass", "staged", "staged"]


@on("sm_90a")
def test_tuning_is_checked_and_restored(cuda):
    refusal = pytest.raises(RuntimeError, match="threads must be a multiple of 32")
    with refusal, cuda.kernels.tuned(strip=5, threads=33):
        pass
    with pytest.raises(RuntimeError, match="no tuning option other"):
        cuda.kernels.ops.tune("other", 1)
    assert cuda.kernels.ops.tune("strip", 8) == 8


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (WALKS[0], ["BlurWalk"]),
        (WALKS[1], ["BlurWalk"]),
        (WALKS[4], ["MaxBlurWalk", "MaxBlurBackwardWalk"]),
        (WALKS[5], ["MaxBlurWalk", "MaxBlurBackwardWalk"]),
        (WALKS[6], ["MaxBlurWalk", "MaxBlurBackwardWalk"]),
        (WALKS[7], ["PolyphaseWalk"]),
        (WALKS[11], ["DepthwiseWalk", "DepthwiseInputGradWalk", "DepthwiseWeightGradWalk"]),
        (DENSE[8], ["Dense<", "DenseInputGrad", "DenseWeightGrad"]),
    ],
    ids=str,
)
@each_layout
def test_common_calls_take_the_fast_kernels_emulated(case, kernels, layout, monkeypatch):
    backend = emulated_backend("sm_90a", monkeypatch)
    backend.force_route("fused", monkeypatch)
    backend.kernels.ops.take_launched()
    with backend.use():
        run_both_passes(case, case.inputs(torch.bfloat16, layout))
    launched = backend.kernels.ops.take_launched()
    assert all(name in launched for name in kernels), launched
    assert "General<" not in launched and "ChoosePhase" not in launched
