"""The signed power. Kernels see any broadcast as [outer, exponents, inner] in memory order.

With exponents [C, 1, 1], contiguous maps are [N, C, H * W], and channels_last ones are
[N * H * W, C, 1]. Exponents [C, 1, W] leave a gap, so they are first expanded to a table [C, H, W].
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends.registry import Backend, Launch, Run
from .._core import checks as check
from .._core.layout import Layout, accumulation_dtype, dense_like, same_order
from .._core.op import Call, Gradients, Op, allocating, strided_as
from .._core.problems import PowerProblem
from .._core.torch_compat import is_watched


class PowerOptions(NamedTuple):
    residual: bool


class Broadcast(NamedTuple):
    """An exponent of some shape over a dense tensor."""

    base: Layout
    dtype: torch.dtype
    exponent_shape: tuple[int, ...]
    residual: bool

    def table(self) -> tuple[Layout, PowerProblem]:
        """One exponent for each position from the first to the last dimension that has any."""
        shape, strides, _ = self.base
        sizes = (1,) * (len(shape) - len(self.exponent_shape)) + self.exponent_shape
        varying = [stride for stride, size in zip(strides, sizes, strict=True) if size != 1]
        inner, outermost = min(varying, default=math.prod(shape)), max(varying, default=0)
        inside = [inner <= stride <= outermost for stride in strides]
        table = Layout(
            tuple(size if keep else 1 for size, keep in zip(shape, inside)),
            tuple(step // inner if keep else 1 for step, keep in zip(strides, inside)),
            accumulation_dtype(self.dtype),
        )
        count = math.prod(table.shape)
        outer = math.prod(shape) // (count * inner)
        return table, PowerProblem(outer, count, inner, self.dtype, self.residual)


class SignedPow(Op[PowerOptions]):
    """A kernel takes the table, in the accumulation dtype. Its output may be its input."""

    signature = "signed_pow(Tensor x, Tensor exponent, bool residual) -> Tensor"
    options = PowerOptions

    def define(self, steps: Any, options: PowerOptions, x: Tensor, exponent: Tensor) -> Any:
        return steps.signed_pow(x, exponent, options.residual)

    def check(self, options: PowerOptions, x: Tensor, exponent: Tensor) -> Call:
        check.floating("x", x)
        check.exponent(exponent, x, x.shape)
        base = dense_like(x)
        problem = Broadcast(base, x.dtype, tuple(exponent.shape), options.residual)
        return Call(problem, (base, None), (base,))

    def build(self, backend: Backend, route: str, call: Call) -> Run:
        return allocating(power_kernel(backend, call.problem), *call.outputs)

    def backward(self, ctx: Any, options: PowerOptions, grad: Tensor) -> Gradients:
        x, exponent = ctx.saved_tensors
        return power_gradients(grad, x, exponent, options, ctx.backend, ctx.needs[1])


class SignedPowBackward(Op[PowerOptions]):
    signature = (
        "signed_pow_backward(Tensor grad, Tensor x, Tensor exponent, bool residual)"
        " -> (Tensor, Tensor)"
    )
    options = PowerOptions

    def define(
        self, steps: Any, options: PowerOptions, grad: Tensor, x: Tensor, exponent: Tensor
    ) -> Any:
        _, pullback, *_ = torch.func.vjp(lambda *t: steps.signed_pow(*t, *options), x, exponent)
        return tuple(pullback(grad))

    def check(self, options: PowerOptions, grad: Tensor, x: Tensor, exponent: Tensor) -> Call:
        problem, _, (base,) = signed_pow.check(options, x, exponent)
        check.matches("grad", grad, x, x.shape)
        sums = Layout.contiguous(exponent.shape)._replace(dtype=exponent.dtype)
        return Call(problem, (base, base, None), (base, sums))

    def build(self, backend: Backend, route: str, call: Call) -> Run:
        table, problem = call.problem.table()
        kernel, to_table = backend.kernel(self.name, problem), _tabulator(table, call.problem)
        shape = call.problem.exponent_shape
        has_gap = math.prod(table.shape) != math.prod(shape)

        def run(grad: Tensor, x: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
            exponents, grad_x = to_table(exponent, x), call.outputs[0].empty(x)
            is_direct = exponents is exponent and exponent.is_contiguous()
            sums = exponent.new_empty(shape) if is_direct else table.empty(x)
            kernel(grad, x, exponents, grad_x, sums)
            if is_direct:
                return grad_x, sums
            sums = sums.sum_to_size(shape) if has_gap else sums
            return grad_x, exponent.new_empty(shape).copy_(sums.reshape(shape))

        return run


def power_gradients(
    grad: Tensor,
    x: Tensor,
    exponent: Tensor,
    options: PowerOptions,
    backend: str,
    of_exponent: bool,
) -> tuple[Tensor, Tensor | None]:
    if not (of_exponent or is_compiling() or is_watched((x, exponent))):
        exponent = on_device_of(x, exponent)  # Its gradient then need not come back to the host.
    grad_x, grad_exponent = signed_pow_backward((grad, x, exponent), options, backend)
    return grad_x, strided_as(grad_exponent, exponent) if of_exponent else None


def power_kernel(backend: Backend, broadcast: Broadcast) -> Launch:
    table, problem = broadcast.table()
    kernel, to_table = backend.kernel("signed_pow", problem), _tabulator(table, broadcast)
    return lambda x, exponent, out: kernel(x, to_table(exponent, x), out)


def on_device_of(x: Tensor, exponent: Tensor) -> Tensor:
    """A scalar may be on the CPU. Copying it would make the host wait, and break a CUDA graph."""
    is_there = exponent.device == x.device
    return exponent if is_there else x.new_full((), exponent.item(), dtype=exponent.dtype)


def _tabulator(table: Layout, broadcast: Broadcast) -> Callable[[Tensor, Tensor], Tensor]:
    shape = broadcast.exponent_shape
    strides = table.strides[len(table.strides) - len(shape) :]
    fills = math.prod(shape) == math.prod(table.shape)

    def to_table(exponent: Tensor, x: Tensor) -> Tensor:
        is_ready = fills and exponent.dtype == table.dtype and exponent.device == x.device
        if is_ready and same_order(shape, exponent.stride(), strides):
            return exponent
        return table.empty(x).copy_(on_device_of(x, exponent))

    return to_table


signed_pow = SignedPow()
signed_pow_backward = SignedPowBackward()
