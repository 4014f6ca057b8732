"""Compiles the Triton kernels for a GPU that need not be present, and reads their machine code.

The public ops run on CPU tensors with launching replaced by compiling, so each kernel gets the
arguments of a real call. Use it in a process without TRITON_INTERPRET.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from unittest import mock

import torch
import triton
from cases import with_layout
from triton.backends.compiler import GPUTarget

import aa_kernels as aa
from aa_kernels._backends import registry
from aa_kernels._backends.triton.backend import TritonBackend
from aa_kernels._backends.triton.launch import Launch
from aa_kernels._core.op import plans


class AbsentGpu:
    """The part of a driver that compiling needs. Triton keeps its caches by device."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling(capability):
    """Yields a list that gains what each launch compiles to. Convolutions are fused if possible."""
    kernels, compiled = TritonBackend(), []
    kernels.device_type, kernels.why_staged = "cpu", lambda *_: None
    triton.runtime.driver.set_active(AbsentGpu(capability))
    plans.clear()
    with (
        mock.patch.object(registry, "load", lambda name: kernels),
        mock.patch.object(Launch, "__call__", lambda *call: compiled.append(Launch.compile(*call))),
        aa.use_backend("triton"),
    ):
        yield compiled


def forward_and_backward(op, *tensors, **options):
    result = op(*tensors, **options)
    y = result[0] if isinstance(result, tuple) else result
    torch.autograd.grad(y, [t for t in tensors if t.requires_grad], torch.empty_like(y))


def disassemble(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def describe(kernel):
    usage = dict(re.findall(r"(REG|STACK):(\d+)", disassemble(kernel, "-res-usage")))
    opcodes = re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z][\w.]*)", disassemble(kernel, "-sass"))
    return {
        "name": kernel.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
        "shared_bytes": kernel.metadata.shared,
        "opcodes": Counter(opcodes),
    }


def tensor(shape, dtype, layout="contiguous"):
    empty = torch.empty(shape, dtype=dtype)
    return (with_layout(empty, layout) if empty.dim() == 4 else empty).requires_grad_()


def run_op(name, dtype, layout, shape=(2, 64, 28, 28)):
    """Runs one of the calls that between them launch every kernel."""
    channels = shape[1]

    def weight(*size):
        return tensor(size, dtype, layout)

    exponent = tensor((channels, 1, 1), torch.promote_types(dtype, torch.float32))
    op, others, options = {
        "blur": (aa.blur_pool2d, [], {}),
        "blur_stride_1": (aa.blur_pool2d, [], {"stride": 1, "padding_mode": "zeros"}),
        "max_blur": (aa.max_blur_pool2d, [], {}),
        "long": (aa.max_blur_pool2d, [], {"kernel_size": 9, "taps": aa.box(131)}),
        "polyphase": (aa.polyphase_pool2d, [], {}),
        "power": (aa.signed_pow, [exponent], {}),
        "depthwise": (
            aa.blur_conv2d,
            [weight(channels, 1, 3, 3)],
            {"stride": 2, "padding": 1, "groups": channels},
        ),
        "pointwise": (aa.blur_conv2d, [weight(128, channels, 1, 1)], {"stride": 2}),
        "dense": (
            aa.polyphase_conv2d,
            [weight(channels, channels, 3, 3), weight(channels)],
            {"exponent": exponent},
        ),
    }[name]
    forward_and_backward(op, tensor(shape, dtype, layout), *others, **options)


def machine_code(capability, name, dtype, layout):
    with compiling(capability) as compiled:
        run_op(name, getattr(torch, dtype), layout)
    return [describe(kernel) for kernel in dict.fromkeys(compiled)]


def compilations(name, layout, shapes):
    """How many times each kernel would be compiled for `shapes`; none is."""
    keys = set()

    def note(function, key, *_):
        keys.add((function.__name__, key))

    with compiling(86), mock.patch.object(triton.JITFunction, "_do_compile", note):
        for shape in shapes:
            run_op(name, torch.bfloat16, layout, shape)
    return Counter(kernel for kernel, _ in keys)


if __name__ == "__main__":  # Answers each line of JSON, [function, *arguments], with one line.
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), flush=True)
