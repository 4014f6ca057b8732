"""An outlier, infinity or NaN reaches only the results that read it."""

import math

import pytest
import torch
from backends import Backend
from cases import LAYOUTS, as_float64, conv, polyphase_conv

import aa_kernels as aa

VALUES = [1e4, 1e8, 9.97e36, -math.inf, math.nan]
WINOGRAD = [
    conv("stride-2", (4, 64, 32, 32), (64, 64, 3, 3), taps=aa.gaussian()),
    conv("no-blur", (4, 48, 19, 21), (48, 48, 3, 3), stride=1, taps=(1.0,)),
    conv("after", (5, 48, 29, 30), (48, 48, 3, 3), placement="after"),
    conv("grouped-5x5", (5, 96, 30, 30), (96, 48, 5, 5), groups=2),
    conv("bands", (1, 33, 150, 70), (64, 33, 3, 3), padding_mode="circular"),
    conv("tiny-maps", (260, 48, 3, 4), (48, 48, 3, 3), taps=(1.0,)),
    polyphase_conv("phase", (6, 48, 27, 28), (48, 48, 3, 3), given=True),
]
SMALL = [
    conv("dense", (2, 16, 9, 10), (16, 16, 3, 3)),
    conv("depthwise", (2, 5, 9, 10), (5, 1, 3, 3), groups=5),
    conv("both", (2, 3, 11, 10), (4, 3, 3, 3), placement="both"),
]


def results(case, module, tensors, grad):
    y, _ = case(module, tensors)
    return y, *torch.autograd.grad(y, (tensors["x"], tensors["weight"]), grad.to(y))


def assert_stays_local(case, tensors, spoil):
    """Spoils the input and then the output's gradient. What that leaves unchanged in float64 must
    be as accurate as ever, and what it makes non-finite must be so here too."""
    grad = torch.randn_like(case(aa, tensors)[0])
    clean = results(case, aa.reference, as_float64(tensors), grad)
    for target in (tensors["x"].detach(), grad):
        before = target.clone()
        spoil(target)
        exact = results(case, aa.reference, as_float64(tensors), grad)
        for actual, wanted, usual in zip(results(case, aa, tensors, grad), exact, clean):
            actual, unread = actual.cpu(), wanted == usual
            if unread.any():
                assert (actual - wanted)[unread].abs().max() <= 2e-5 * usual.abs().max()
            if actual.shape != tensors["weight"].shape:  # There, padding may multiply a NaN by 0.
                assert not actual[~wanted.isfinite()].isfinite().any()
        target.copy_(before)


def one_value(value, row=None):
    def spoil(maps):
        height, width = maps.shape[2:]
        maps[len(maps) // 2, -2, height // 2 if row is None else row, width // 2] = value

    return spoil


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", WINOGRAD, ids=str)
def test_through_winograd_tiles(case, layout):
    tensors = case.inputs(torch.float32, layout)
    for value, row in zip(VALUES, (None, 0, -1, None, 1)):
        assert_stays_local(case, tensors, one_value(value, row))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fill_value_over_most_of_the_map(layout):
    def spoil(maps):
        maps[:, :, :, 5:] = 1e20

    assert_stays_local(WINOGRAD[0], WINOGRAD[0].inputs(torch.float32, layout), spoil)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_samples_keep_their_bits(dtype, layout, monkeypatch):
    Backend("cpp").force_route("fused", monkeypatch)
    case, tensors = WINOGRAD[0], WINOGRAD[0].inputs(dtype, layout)
    clean, _ = case(aa, tensors)
    tensors["x"].detach()[1, 7, 16, 16] = math.nan
    y, _ = case(aa, tensors)
    assert torch.equal(y[[0, 2, 3]], clean[[0, 2, 3]])
    assert y[1, 0].isnan().nonzero().tolist() == [[r, c] for r in (7, 8, 9) for c in (7, 8, 9)]


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_on_every_backend_and_route(case, backend, route):
    with backend.use():
        tensors = case.inputs(torch.float32, "channels_last", backend.device)
        assert_stays_local(case, tensors, one_value(math.nan))
