"""The Triton backend. Importing it needs neither Triton nor a GPU, and does not start CUDA."""

import torch

from ..registry import Backend


def load() -> Backend:
    from .compat import INTERPRETED, capability

    if not INTERPRETED and not (torch.version.cuda and torch.cuda.is_available()):
        raise RuntimeError(
            "PyTorch sees no NVIDIA GPU; set TRITON_INTERPRET=1 before starting Python to run "
            "the kernels, slowly, on CPU tensors"
        )
    if not INTERPRETED:
        capability()  # Triton builds its driver with a C compiler, or raises that it found none.
    from .backend import TritonBackend

    return TritonBackend()
