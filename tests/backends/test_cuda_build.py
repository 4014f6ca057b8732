"""The CUDA library as nvcc built it, and the build's decisions. These need no GPU."""

import importlib.util
import os
import re
import runpy
import shutil
from pathlib import Path

import pytest
import setuptools
import torch
from processes import ROOT, run
from torch.utils import cpp_extension

from aa_kernels._backends import cuda as _cuda
from aa_kernels._backends import native as _native

LIBRARY = importlib.util.find_spec("aa_kernels._cuda_kernels")
needs_library = pytest.mark.skipif(
    LIBRARY is None and os.environ.get("AA_KERNELS_CUDA") != "1", reason="it is not built"
)


def cuobjdump(*arguments):
    """Triton has a copy for toolkits that lack it."""
    triton = importlib.util.find_spec("triton")
    folders = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else []
    path = os.pathsep.join((os.environ["PATH"], *folders))
    program = shutil.which("cuobjdump", path=path) or pytest.skip("needs cuobjdump")
    return run(program, *arguments, LIBRARY.origin, PATH=path)


@pytest.fixture(scope="module")
def stack_bytes():
    """By architecture and kernel."""
    found = {}
    for part in cuobjdump("-res-usage").split("arch = ")[1:]:
        kernels = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", part)
        found.setdefault(part.split()[0], {}).update({name: int(n) for name, n in kernels})
    return found


@needs_library
def test_no_kernel_spills(stack_bytes):
    assert max(map(len, stack_bytes.values())) > 100
    for architecture, kernels in stack_bytes.items():
        assert not {name: size for name, size in kernels.items() if size}, architecture


WIDE = [r"LDG\.E\.128", r"STG\.E\.128"]
STAGED = [r"LDGSTS\S*\.128", r"STG\.E\.128"]
# By a pattern of the mangled name.
INSTRUCTIONS = {
    "BlurWalkINS0_8BFloat16ELi8ENS0_4BandILi1ELi2ELi3E": WIDE,
    "BlurWalkIfLi4ENS0_4BandILi2ELi1ELi2E": WIDE,
    "BlurWalkINS0_8BFloat16ELi1ENS0_4BandILi1ELi2ELi3E": STAGED,
    "PolyphaseWalkINS0_8BFloat16ELi8ELi1E": WIDE,
    "PowerRunsINS0_8BFloat16ELi8ELb1E": WIDE,
    "DepthwiseWalkIfLi4E": WIDE,
    "DenseINS0_8BFloat16ELi3ELb1ELb0E": [*STAGED, r"HG?MMA\S*BF16"],
    "DenseINS0_4HalfELi1E": [*STAGED, "HG?MMA"],
    "DenseInputGradINS0_8BFloat16ELi3E": [*STAGED, r"HG?MMA\S*BF16"],
    "DenseWeightGradINS0_8BFloat16ELi3E": [r"LDSM\S*MT88", r"HMMA\S*BF16"],
}


@needs_library
def test_main_kernels_use_wide_accesses_and_tensor_cores(stack_bytes):
    for architecture, kernels in stack_bytes.items():
        names = [name for name in kernels if any(part in name for part in INSTRUCTIONS)]
        listing = cuobjdump("-sass", "-arch", architecture, "-fun", ",".join(names))
        functions = {text.split()[0]: text for text in listing.split("Function : ")[1:]}
        for part, patterns in INSTRUCTIONS.items() if kernels else ():
            code = next(text for name, text in functions.items() if part in name)
            assert all(re.search(pattern, code) for pattern in patterns), (architecture, part)
            if architecture == "sm_90a" and re.match("Dense(INS|Input)", part):
                # Serialised products would each end their own group.
                assert "HGMMA.64x256x16" in code
                assert len(re.findall(r"HGMMA.*gsb0", code)) == 1, part


@needs_library
def test_the_dense_forward_pass_issues_less_than_its_tensor_cores_take():
    bounds = pytest.importorskip("benchmarks.bounds")
    ratios = [float(line["Ratio"]) for card in bounds.CARDS for line in bounds.dense_lines(card)]
    assert ratios and all(0 < ratio < 1 for ratio in ratios), ratios


@needs_library
def test_the_library_loads_and_refuses_cpu_tensors():
    _native.load_library("_cuda_kernels")
    x = torch.ones(4)
    with pytest.raises(NotImplementedError, match="CPU"):
        torch.ops.aa_kernels_cuda.signed_pow(_native.pack([1, False]), x, x, x)


@pytest.mark.parametrize(
    ("version", "capability", "reason"),
    [
        (None, None, "PyTorch has no CUDA"),
        ("13.0", None, "sees no NVIDIA GPU"),
        ("13.0", (7, 5), "the GPU has 7.5"),
        ("13.0", (9, 0), "was not built.*nvcc matches PyTorch's CUDA 13.0"),
    ],
)
def test_loading_says_why_it_cannot(version, capability, reason, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises((RuntimeError, ImportError), match=reason):
        _cuda.load()


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """The architectures that setup.py would build for, given an nvcc of some release."""

    def plan(release, **environment):
        if release:
            nvcc = tmp_path / "bin" / "nvcc"
            nvcc.parent.mkdir(exist_ok=True)
            nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V1'\n")
            nvcc.chmod(0o755)
        for name, value in (
            {"TORCH_CUDA_ARCH_LIST": "", "AA_KERNELS_CUDA": ""} | environment
        ).items():
            monkeypatch.setenv(name, value)
        names = []
        monkeypatch.setattr(setuptools, "setup", lambda **k: names.extend(k["ext_modules"]))
        runpy.run_path("setup.py")
        assert "aa_kernels._cpu_baseline" in [each.name for each in names]
        return os.environ["TORCH_CUDA_ARCH_LIST"] if "cuda" in names[-1].name else None

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return plan


def test_setup_chooses_architectures(planned):
    assert planned("13.1") == "8.0+PTX;9.0a"
    assert planned("13.0", TORCH_CUDA_ARCH_LIST="7.5 8.6;10.0+PTX") == "8.6;10.0+PTX"


def test_setup_skips_cuda_and_says_why(planned, capsys):
    assert planned(None) is None
    assert planned("12.8") is None
    assert planned("13.0", AA_KERNELS_CUDA="0") is None
    assert planned("13.0", TORCH_CUDA_ARCH_LIST="7.5") is None
    reasons = "not found.*does not match.*AA_KERNELS_CUDA is 0.*capability 8.0"
    assert re.search(reasons, capsys.readouterr().err, re.DOTALL)
    with pytest.raises(SystemExit, match="does not match"):
        planned("12.8", AA_KERNELS_CUDA="1")
