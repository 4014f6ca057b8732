"""The reference, which judges every backend, is itself judged by an independent oracle."""

import inspect

import oracle
import pytest
import torch
from cases import CASES, MODES, SKEWED_4, assert_close, blur, conv, polyphase

import aa_kernels as aa

WIDE_PADDING = [
    case
    for mode in MODES
    for case in (
        blur(f"wide-{mode}", (1, 1, 1, 3), taps=SKEWED_4, padding=(7, 9, 3, 8), padding_mode=mode),
        polyphase(f"wide-{mode}", (4, 1, 2, 3), given=True, stride=(7, 9), padding_mode=mode),
        conv(f"wide-{mode}", (1, 2, 2, 3), (2, 2, 3, 3), padding=(5, 7), padding_mode=mode),
    )
]


@pytest.mark.parametrize("case", [*CASES, *WIDE_PADDING], ids=str)
def test_reference_matches_the_oracle(case):
    tensors = case.inputs(torch.float64)
    y, phase = case(aa.reference, tensors)
    arrays = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    expected, expected_phase = case(oracle, arrays)
    assert_close(y, torch.tensor(expected), 1e-12)
    if expected_phase is not None:
        assert phase.tolist() == expected_phase.tolist()


@pytest.mark.parametrize("op", aa.reference.__all__)
def test_twins_share_a_signature(op):
    assert inspect.signature(getattr(aa.reference, op)) == inspect.signature(getattr(aa, op))
