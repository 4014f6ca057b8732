"""Each CPU library loads when PyTorch's capability says so, and gives the right values."""

import pytest
import torch
from processes import run_python

CAPABILITIES = {"default": "baseline", "avx2": "avx2", "avx512": "avx512"}  # narrowest first

LOAD = "from aa_kernels._backends import registry; print(registry.load('cpp').instruction_set)"
CHECK_VALUES = """
import pytest
files = ["tests/ops/test_values.py", "tests/backends/test_cpu_paths.py"]
raise SystemExit(pytest.main(["-qx", *files, "-k", "not (triton or cuda or unfused or pieces)"]))
"""


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_instruction_set(capability):
    order, native = list(CAPABILITIES), torch.backends.cpu.get_cpu_capability().lower()
    if order.index(capability) > (order.index(native) if native in order else 0):
        pytest.skip(f"this processor lacks {capability}")
    # The rest of the suite checks the values of the native one.
    script = LOAD if capability == native else LOAD + CHECK_VALUES
    output = run_python("-c", script, ATEN_CPU_CAPABILITY=capability)
    assert output.splitlines()[0] == CAPABILITIES[capability]
