"""Repeats a small inference call on the CPU without its Python checks, which outlast its kernel.

The checks and the choice of kernels depend only on the options and on each tensor's shape,
strides and dtype. So the first call with these is recorded, and later calls just allocate the
outputs and launch the same kernels. No values are kept. A call that does anything else, such as
copying a slice or using PyTorch's convolution, cannot be recorded and always runs in full.
"""

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends.native import NativeKernels
from .._backends.registry import AUTO, requested_backend, select, use_kernels
from .._core.torch_compat import is_observed, needs_plain_ops

MAX_ELEMENTS = 2**20  # Above this, the checks are a negligible part of a call.
MAX_RECORDINGS = 4096

Result = TypeVar("Result")


class _Step(NamedTuple):
    """Calls `function`, and appends its result to the values, which start as the inputs."""

    function: Callable[..., Any]
    arguments: list[Any]
    slots: tuple[tuple[int, int], ...]  # (position in arguments, index in values)


class _Recording(NamedTuple):
    steps: list[_Step]
    result: int | tuple[int, ...]  # indices in the values


_recordings: dict[tuple[Any, ...], _Recording | None] = {}


def replay(function: Callable[..., Result], *tensors: Tensor | None, **options: Any) -> Result:
    """`function(*tensors, **options)`. Each caller passes its options in a fixed order."""
    if (
        is_compiling()
        or needs_plain_ops()
        or is_observed(tensors)
        or requested_backend() is not AUTO  # Kernels of `use_kernels` go by an equal name.
        or torch.is_autocast_enabled("cpu")
    ):
        return function(*tensors, **options)
    key, tracks_grad = [function, *options.values()], torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        elif not tensor.is_cpu or (tracks_grad and tensor.requires_grad):
            return function(*tensors, **options)
        else:
            key += tensor.shape, tensor.stride(), tensor.dtype
    try:
        recording = _recordings[tuple(key)]
    except KeyError:
        return _record(tuple(key), function, tensors, options)
    except TypeError:  # An option is a list.
        recording = None
    if recording is None:
        return function(*tensors, **options)
    values: list[Any] = [*tensors]
    for launch, arguments, slots in recording.steps:
        if slots:
            arguments = arguments.copy()
            for position, index in slots:
                arguments[position] = values[index]
        values.append(launch(*arguments))
    found = recording.result
    result: Any = values[found] if isinstance(found, int) else tuple(map(values.__getitem__, found))
    return result  # type: ignore[no-any-return]


def _record(
    key: tuple[Any, ...],
    function: Callable[..., Result],
    tensors: tuple[Tensor | None, ...],
    options: dict[str, Any],
) -> Result:
    x = tensors[0]
    kernels = select(AUTO, x) if x is not None and 0 < x.numel() <= MAX_ELEMENTS else None
    if not isinstance(kernels, NativeKernels):
        return function(*tensors, **options)
    recorder, recording_kernels = _Recorder(kernels.ops, tensors), copy.copy(kernels)
    recording_kernels.ops = recorder
    # Inference mode would hide the version counters, which show writes by anything but a kernel.
    with use_kernels(recording_kernels), torch.inference_mode(False), torch.no_grad():
        result = function(*tensors, **options)
    if len(_recordings) >= MAX_RECORDINGS:
        _recordings.clear()
    _recordings[key] = recorder.finish(result)
    return result


class _Recorder:
    """Stands for a library's operators: runs each, and notes where its tensors came from."""

    def __init__(self, ops: Any, inputs: tuple[Tensor | None, ...]) -> None:
        self._ops, self._steps, self._inputs = ops, list[_Step](), len(inputs)
        # By address. Holding each tensor keeps its address from being used again.
        self._known = {t.data_ptr(): (i, t) for i, t in enumerate(inputs) if t is not None}
        self._versions: dict[int, int] = {}
        self._repeatable = len(self._known) == sum(t is not None for t in inputs)

    def __getattr__(self, name: str) -> SimpleNamespace:
        return SimpleNamespace(
            default=functools.partial(self._run, getattr(self._ops, name).default)
        )

    def finish(self, result: Any) -> _Recording | None:
        found = self._find(result) if isinstance(result, Tensor) else (*map(self._find, result),)
        return _Recording(self._steps, found) if self._repeatable else None

    def _run(self, op: Any, *arguments: Any) -> None:
        slots, written = [], []
        for position, (value, formal) in enumerate(zip(arguments, op._schema.arguments)):
            if isinstance(value, Tensor):
                if formal.is_write:
                    self._allocate(value)
                    written.append(value)
                slots.append((position, self._find(value)))
        op(*arguments)
        self._versions |= {tensor.data_ptr(): tensor._version for tensor in written}
        self._add(op, [None if isinstance(a, Tensor) else a for a in arguments], *slots)

    def _allocate(self, out: Tensor) -> None:
        """A kernel fills the whole of an output, so what a new one held before cannot matter."""
        whole = out if out._base is None else out._base
        if out.data_ptr() not in self._known and whole.numel() == out.numel():
            new = out.new_empty(0).new_empty_strided
            index = self._add(new, [tuple(whole.shape), whole.stride()])
            self._known[out.data_ptr()] = index, whole

    def _find(self, tensor: Tensor) -> int:
        """The index of a value equal to `tensor`, which must be an input or a kernel's output."""
        address = tensor.data_ptr()
        index, source = self._known.get(address, (0, None))
        edited = address in self._versions and self._versions[address] != tensor._version
        if source is None or edited or source.dtype != tensor.dtype:
            self._repeatable = False
        elif (source.shape, source.stride()) != (tensor.shape, tensor.stride()):
            return self._add(
                Tensor.as_strided, [None, tuple(tensor.shape), tensor.stride()], (0, index)
            )
        return index

    def _add(self, function: Callable[..., Any], arguments: list[Any], *slots: Any) -> int:
        self._steps.append(_Step(function, arguments, slots))
        return self._inputs + len(self._steps) - 1
