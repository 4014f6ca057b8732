"""Lets one test cover both a backend's kernels and the reference."""

import functools

import pytest
from backends import BACKENDS, Backend

import aa_kernels as aa


class Implementation:
    """Has the public ops. They take and return CPU tensors, whichever device they run on."""

    def __init__(self, name):
        self.name = name

    def __getattr__(self, op):
        if op not in aa.reference.__all__:
            raise AttributeError(op)
        if self.name == "reference":
            return getattr(aa.reference, op)
        return functools.partial(_call, Backend(self.name), getattr(aa, op))


def _call(backend, op, *args, **kwargs):
    def move(value):
        return value.to(backend.device) if getattr(value, "is_cpu", False) else value

    with backend.use():
        result = op(*map(move, args), **{name: move(value) for name, value in kwargs.items()})
    return tuple(tensor.cpu() for tensor in result) if isinstance(result, tuple) else result.cpu()


IMPLEMENTATIONS = [Implementation(name) for name in ("reference", *BACKENDS)]
each_implementation = pytest.mark.parametrize("ops", IMPLEMENTATIONS, ids=lambda ops: ops.name)


def skip_if_interpreted(backend):
    if backend.interpreted:
        pytest.skip("too slow in Triton's interpreter")
