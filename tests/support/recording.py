"""Collects valid calls of the operators, by watching a case run forward and backward."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import aa_kernels as aa


def run_both_passes(case, tensors, module=aa):
    """The output and the gradients, for an output gradient that depends on nothing else."""
    y, _ = case(module, tensors)
    grad = torch.linspace(-1, 2, y.numel(), device=y.device).to(y.dtype).view(y.shape)
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    return y, *torch.autograd.grad(y, leaves, grad)


def named_passes(case, tensors, grad_like=torch.randn_like):
    """The output, the phase, a random output gradient, and the gradients by name."""
    leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    y, phase = case(aa, tensors)
    grad = grad_like(y)
    return y, phase, grad, dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad)))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aa_kernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def operator_calls(case, tensors):
    """`(op, args)` for each call under `torch.ops.aa_kernels`."""
    with _Recorder() as recorder:
        run_both_passes(case, tensors)
    assert recorder.calls
    return [(op, tuple(map(_as_leaf, args))) for op, args in recorder.calls]


def _as_leaf(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().requires_grad_()
    return value
