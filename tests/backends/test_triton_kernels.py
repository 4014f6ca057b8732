"""What the shared cases leave out of the Triton kernels: many tiles, long windows, hard phases."""

import itertools
import math

import cases
import pytest
import torch
from backends import Backend
from cases import LAYOUTS, MODES, SKEWED, assert_matches_reference

import aa_kernels as aa

pytest.importorskip("triton")

import triton.language as tl

from aa_kernels._backends.triton import conv_dense, launch, maps, polyphase, power, sums, tiles

LONG = tuple(torch.linspace(-0.05, 0.1, 67).tolist())


@pytest.fixture
def triton_backend(monkeypatch):
    backend = Backend("triton")
    backend.force_route("fused", monkeypatch)
    with backend.use():
        yield backend


@pytest.fixture
def small_tiles_and_wide_offsets(monkeypatch):
    """Gives small inputs the many programs, steps and 64-bit offsets of huge ones."""
    monkeypatch.setattr(maps, "MIN_WARPS", 1)
    for module in (maps, power):
        monkeypatch.setattr(module, "index_type", lambda elements: launch.index_type(2**31))
    small = {
        name: tiles.Tile(16, 16, products=16)
        if tile.products
        else tile._replace(channels=2, pixels=16, steps=2, warps=1)
        for name, (tile, _) in tiles.TILES.items()
    }
    with tiles.override(small):
        yield


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "case",
    [
        cases.blur("tiles", (2, 5, 9, 7), taps=SKEWED),
        cases.max_blur("tiles", (2, 5, 5, 6), taps=SKEWED),
        cases.polyphase("tiles", (2, 5, 9, 8)),
        cases.power("tiles", (5, 3, 4, 5), (3, 1, 1)),
        cases.conv("tiles-1x1", (2, 17, 5, 5), (18, 17, 1, 1), taps=(0.3, 0.6)),
        cases.polyphase_conv("tiles-depthwise", (3, 3, 6, 6), (3, 1, 3, 3), given=True, groups=3),
    ],
    ids=str,
)
def test_many_tiles(case, layout, triton_backend, small_tiles_and_wide_offsets):
    assert_matches_reference(case, case.inputs(torch.float64, layout, triton_backend.device))


@pytest.mark.parametrize(
    "case",
    [
        *(cases.blur(mode, (1, 2, 5, 70), taps=LONG, padding_mode=mode) for mode in MODES),
        cases.max_blur("wide-pool", (1, 2, 11, 12), kernel_size=(9, 5), pool_padding=(3, 2)),
        cases.polyphase("long", (3, 2, 7, 9), taps=LONG[:9], stride=(3, 2), padding_mode="reflect"),
    ],
    ids=str,
)
def test_long_windows(case, triton_backend):
    assert_matches_reference(case, case.inputs(torch.float64, device=triton_backend.device))


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_phase_is_that_of_float64(p, triton_backend):
    x = (torch.rand(1, 3, 4, 4) + 1).repeat_interleave(2, 2).repeat_interleave(2, 3)
    x = x.repeat(6, 1, 1, 1)
    x[:3, :, 1::2, ::2] *= 1 + 2e-6
    x[1] *= 1e37
    x[2] *= 1e-37
    x[4:, 0, 0, 0] = math.inf
    x[4, 1, 0, 1] = x[4, 1, 1, 1] = math.nan
    _, phase = aa.polyphase_pool2d(x.to(triton_backend.device), p=p)
    assert phase.tolist() == [[1, 0], [1, 0], [1, 0], [0, 0], [0, 1], [0, 0]]


def test_second_stages_add_up_more_parts_than_one_step_takes(triton_backend):
    """Only inputs too large for the interpreter have this many parts."""
    parts, device = 2 * polyphase.PARTS_PER_STEP.value + 1, triton_backend.device
    partial = torch.ones(3, 4, parts, dtype=torch.float64, device=device)
    partial[0, 3, 0] = partial[1, 2, parts // 2] = partial[2, 1, -1] = 2
    phase = torch.empty(3, 2, dtype=torch.int64, device=device)
    arguments = parts, 4, 4, 2, (0.0, 0.0), tl.constexpr(1)
    launch.Launch(polyphase.best_phase_kernel, 3, 1, *arguments)(partial, None, phase)
    assert phase.tolist() == [[1, 1], [1, 0], [0, 1]]
    total = partial.new_empty(12)
    sums.sum_parts(parts, 12)(partial.view(12, parts).T.contiguous(), total)
    assert torch.equal(total, partial.sum(2).flatten())


def test_a_blurred_constant_ties(triton_backend):
    x = torch.full((1, 3, 7, 10), 0.1, device=triton_backend.device)
    assert aa.polyphase_pool2d(x, taps=SKEWED)[1].tolist() == [[0, 0]]


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_the_setting_for_convolutions(allowed):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        assert conv_dense.uses_tf32(torch.float32) == allowed
        assert not conv_dense.uses_tf32(torch.float64)


def test_tf32_values(triton_backend):
    case = cases.conv("tf32", (2, 40, 10, 12), (64, 40, 1, 1), bias=False)
    tensors = case.inputs(torch.float32, "channels_last", triton_backend.device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        y = case(aa, tensors)[0].double().cpu()
    expected = case(aa.reference, cases.as_float64(tensors))[0]
    cases.assert_close(y, expected, cases.TOLERANCE[torch.float16])  # Both have 11 bits.
    # Truncating the operands would shrink the result by 7e-4.
    assert abs((y * expected).sum() / expected.square().sum() - 1) < 5e-5


def test_no_tf32_before_sm_80(monkeypatch):
    monkeypatch.setattr(conv_dense, "capability", lambda: 75)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert not conv_dense.uses_tf32(torch.float32)


def test_a_blur_that_cancels_is_judged_in_float64(triton_backend):
    """The blur removes the stripes, whose rounding in float32 is larger than what is left."""
    stripes = torch.tensor([1e4, -1e4]).repeat(4).expand(12, 2, 8, 8)
    x, options = stripes + torch.randn(12, 2, 8, 8) / 500, {"taps": (0.3, 0.6, 0.3)}
    _, phase = aa.polyphase_pool2d(x.to(triton_backend.device), **options)
    assert torch.equal(phase.cpu(), aa.reference.polyphase_pool2d(x.double(), **options)[1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(17, 20), (28, 15)], ids=str)
def test_the_cells_of_a_gpu(size, layout, triton_backend):
    """The interpreter's own are smaller."""
    shape, usual = (
        (2, 4, *size),
        {name: pair[layout != "contiguous"] for name, pair in tiles.GPU_TILES.items()},
    )
    with tiles.override(
        {name: t._replace(channels=4, pixels=64) for name, t in usual.items() if not t.products}
    ):
        for case in (
            cases.blur("cells", shape, taps=SKEWED),
            cases.max_blur("cells", shape, taps=SKEWED, kernel_size=3, pool_padding=1),
            cases.max_blur("stride-1", shape, stride=1),
            cases.blur("signal", (2, 4, 1, 4 * size[0]), taps=SKEWED),
            cases.polyphase("cells", shape, taps=SKEWED),
            cases.conv("cells", shape, (4, 1, 3, 3), groups=4),
            cases.conv("one-column", shape, (4, 1, 3, 1), groups=4),
        ):
            assert_matches_reference(
                case, case.inputs(torch.float32, layout, triton_backend.device)
            )


def test_cells_cover_an_axis_and_stay_within_their_overhang():
    for size, length, align in itertools.product(range(1, 40), range(1, 17), range(1, 9)):
        cells = maps.cells_of(size, length, align)
        starts = [min(index * cells.length.value, cells.last) for index in range(cells.number)]
        covered = {start + k for start in starts for k in range(cells.length.value)}
        assert set(range(size)) <= covered <= set(range(size + cells.overhang.value))
