"""Long, thin maps and arguments near the limits give the reference's values, in little memory."""

import sys

import pytest
import torch
from backends import Backend
from cases import (
    LAYOUTS,
    MODES,
    SKEWED,
    SKEWED_4,
    assert_matches_reference,
    blur,
    conv,
    max_blur,
    polyphase,
    polyphase_conv,
    unpool,
)
from processes import run_python

from aa_kernels._backends import segments


def thin_cases(size, mode):
    shape, border = (2, 2, *size), {"padding_mode": mode}
    both = border | {"blur_padding_mode": mode}
    return [
        blur("blur", shape, taps=SKEWED_4, stride=3, padding=(5, 2, 1, 9), **border),
        max_blur("max", shape, kernel_size=3, pool_padding=1, taps=SKEWED_4, **border),
        polyphase("chosen", shape, taps=SKEWED, **border),
        polyphase("given", shape, given=True, stride=3, **border),
        unpool("unpool", shape),
        conv("dilated", shape, (3, 2, 3, 3), dilation=2, padding=4, **both),
        conv("both", shape, (2, 1, 3, 3), groups=2, placement="both", stride=3, **both),
        conv("erf", shape, (3, 2, 1, 1), placement="erf", **both),
        polyphase_conv("power", shape, (3, 2, 3, 3), [(n + 1) // 2 for n in size], **border),
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(3, 8401), (8402, 2)], ids=str)
def test_segments_join_up(size, mode, layout, monkeypatch):
    Backend("cpp").force_route("fused", monkeypatch)
    cuts, batches = [], segments.batches
    monkeypatch.setattr(segments, "batches", lambda cut: cuts.append(cut) or batches(cut))
    monkeypatch.setattr(segments, "BATCH_VALUES", 2**15)
    for case in thin_cases(size, mode):
        cuts.clear()
        assert_matches_reference(case, case.inputs(torch.float64, layout))
        assert cuts or (case.name == "blur" and size[0] == 3), case  # That needs no table.


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size, padding", [(9, 0), (11, 5), ((1, 70), (0, 35))], ids=str)
def test_large_max_windows(size, padding, layout):
    case = max_blur("large", (2, 3, 90, 37), kernel_size=size, pool_padding=padding, taps=SKEWED)
    assert_matches_reference(case, case.inputs(torch.float32, layout))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "shape, call",
    [
        ((1, 1, 4, 10**6), "aa.polyphase_pool2d(x, taps=aa.binomial(3))[0]"),
        ((1, 1, 1, 4 * 10**6), "aa.blur_conv2d(x, w, None, 2, 1)"),
        ((1, 1, 4 * 10**6, 1), "aa.polyphase_conv2d(x, w)[0]"),
        ((1, 1, 2, 2 * 10**6), "aa.max_blur_pool2d(x)"),
        ((1, 16, 64, 64), "aa.blur_conv2d(x, w, None, 1024, 4096, 1024, 16, padding_mode=MODE)"),
        ((1, 16, 64, 64), "aa.blur_conv2d(x, w, None, 1024, 4096, 1023, 16, padding_mode=MODE)"),
    ],
)
def test_both_passes_take_a_few_times_the_memory_of_the_input(shape, call):
    script = f"""
import re, torch, aa_kernels as aa
MODE = "circular"
def megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
x = torch.randn({shape}, requires_grad=True)
w = torch.randn({shape[1]}, 1, 3, 3, requires_grad=True)
small = aa.blur_pool2d(w)
small.backward(small.detach())
before = megabytes("VmRSS")
y = {call}
y.backward(y.detach())
print(megabytes("VmHWM") - before)
"""
    assert float(run_python("-c", script)) < 80  # The largest input takes 16.
