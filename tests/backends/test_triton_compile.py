"""The Triton kernels compile for real GPUs, into the machine code that they were designed for."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cases import LAYOUTS

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
OPS = ["blur", "max_blur", "long", "polyphase", "power", "depthwise", "dense"]
# Each GPU gets every kernel. Dtypes and layouts are spread over them, to bound the time.
BUILDS = [
    *((90, op, "bfloat16", "channels_last") for op in [*OPS, "blur_stride_1"]),
    *((80, op, "float32", "contiguous") for op in OPS),
    *((90, op, "float64", "contiguous") for op in ["blur", "power", "pointwise"]),
    (80, "pointwise", "float16", "channels_last"),
]
SMALLEST_SHARED_MEMORY = 99 * 1024  # for one program, among GPUs of capability 8.0 and up


def compiled_environment():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    return environment | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def compiler():
    """Calls a function of triton_machine_code.py in a process without the interpreter."""
    command = [sys.executable, ROOT / "tests/support/triton_machine_code.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=compiled_environment(), **pipes) as process:

        def call(*request):
            print(json.dumps(request), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, "the compiling process failed; its traceback is on stderr"
            return json.loads(answer)

        yield call


def count(kernel, pattern):
    return sum(n for opcode, n in kernel["opcodes"].items() if re.match(pattern, opcode))


@pytest.mark.parametrize(("capability", "op", "dtype", "layout"), BUILDS)
def test_machine_code(compiler, capability, op, dtype, layout):
    for kernel in compiler("machine_code", capability, op, dtype, layout):
        name = kernel["name"]
        assert kernel["spilled_bytes"] == 0, name
        assert kernel["shared_bytes"] <= SMALLEST_SHARED_MEMORY, name
        assert count(kernel, "ATOM|RED\\.") == 0, name
        if name.startswith("dense") and dtype != "float64":
            assert count(kernel, "HGMMA" if capability == 90 else "HMMA"), name
        if name.startswith("power") or (
            layout == "channels_last" and name.startswith(("blur", "max_blur", "dense"))
        ):
            assert count(kernel, r"LDG\.E\.128") and count(kernel, r"STG\.E\.128"), name
        if layout == "channels_last" and name.startswith(("depthwise", "norms")):
            assert count(kernel, r"LDG\.E\.(64|128)") >= 4, name


@pytest.mark.parametrize("capability", [80, 90])
def test_the_builds_cover_every_kernel(compiler, capability):
    sources = "".join(
        path.read_text() for path in (ROOT / "aa_kernels/_backends/triton").glob("*.py")
    )
    builds = [build for build in BUILDS if build[0] == capability]
    compiled = {kernel["name"] for build in builds for kernel in compiler("machine_code", *build)}
    assert compiled == set(re.findall(r"@triton\.jit\ndef (\w+)", sources))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", OPS)
def test_fifty_shapes_need_a_handful_of_compilations(compiler, op, layout):
    draw = random.Random(0).randint
    shapes = [(draw(1, 17), 8 * draw(1, 9), draw(12, 48), draw(12, 48)) for _ in range(50)]
    counts = compiler("compilations", op, layout, shapes)
    assert 0 < max(counts.values()) <= 6, counts


def test_loading_without_a_gpu_says_why_and_leaves_cuda_alone():
    script = (
        "import torch, aa_kernels._backends.triton.backend;"
        "import aa_kernels._backends.registry as backends;"
        "print(backends.load('triton'), torch.cuda.is_initialized())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env=compiled_environment())
    assert re.search("no NVIDIA GPU.*TRITON_INTERPRET=1.* False", output.decode())
