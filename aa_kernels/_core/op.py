"""Registers a primitive as a custom op, and routes each call to a kernel or to plain PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends.kernels import Kernels
from .._backends.registry import REFERENCE, select
from .layout import same_order
from .schema import Schema
from .torch_compat import below_autograd, brief_flop_counters, is_observed, needs_plain_ops

_library = torch.library.Library("aa_kernels", "DEF")

Gradients = tuple[Tensor | None, ...]


class Op(ABC):
    """One custom op. Instances are called with the arguments of `signature` and a backend name."""

    signature: ClassVar[str]

    @abstractmethod
    def run(self, kernels: Kernels | None, *args: Any, **kwargs: Any) -> Any:
        """Check the arguments, allocate the outputs and, given `kernels`, fill them."""

    @abstractmethod
    def plain(self, *args: Any, **kwargs: Any) -> Any:
        """The same result from differentiable PyTorch ops."""

    def save(self, ctx: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        """Keep what `backward` needs. `ctx.options` already holds the non-tensor arguments."""
        ctx.save_for_backward(*args[: self.schema.tensor_count])

    def backward(self, ctx: Any, *grads: Any, **kwargs: Any) -> Gradients:
        """The gradients of the leading tensors; by default, from differentiating `plain`."""
        output, pullback, *_ = torch.func.vjp(
            lambda *tensors: self.plain(*tensors, *ctx.options[:-1]), *ctx.saved_tensors
        )
        return tuple(pullback(grads if isinstance(output, tuple) else grads[0]))

    def __init__(self) -> None:
        self.schema = Schema(self.signature)
        name = self.schema.name
        self._differentiable = _autograd_function(self).apply
        _library.define(self.schema.text, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.aa_kernels, name).default
        _library.impl(name, self._op_autograd, "Autograd")
        _library.impl(name, self._op_kernel, "CompositeExplicitAutograd")
        _library.impl(name, self._op_plain, "FuncTorchBatchedDecomposition")
        torch.library.register_fake(self.op, self._op_fake, lib=_library)

    def __call__(self, *args: Any) -> Any:
        if is_compiling():
            if args[-1] == REFERENCE or torch.onnx.is_in_onnx_export():
                return self._checked_plain(*args)
            return self.op(*self.schema.flatten(args))
        tensors = args[: self.schema.tensor_count]
        kernels = None if needs_plain_ops() else select(args[-1], args[0])
        if kernels is None:
            return self._checked_plain(*args)
        if is_observed(tensors):
            return self._dispatch(*args)
        # Nothing is watching, so skip the dispatcher, which costs more than a small kernel.
        if _needs_grad(tensors):
            return self._differentiable(kernels, *args)
        return self.run(kernels, *args[:-1])

    def _dispatch(self, *args: Any) -> Any:
        brief_flop_counters()
        return self.op(*self.schema.flatten(args))

    def dispatch_below_autograd(self, *args: Any) -> Any:
        with below_autograd():
            return self._dispatch(*args)

    def _checked_plain(self, *args: Any) -> Any:
        self.run(None, *args[:-1])
        return self.plain(*args[:-1])

    def _op_autograd(self, *flat: Any) -> Any:
        args = self.schema.unflatten(flat)
        if needs_plain_ops():
            return self._checked_plain(*args)
        if _needs_grad(args[: self.schema.tensor_count]):
            return self._differentiable(None, *args)
        return self.dispatch_below_autograd(*args)

    def _op_kernel(self, *flat: Any) -> Any:
        *args, backend = self.schema.unflatten(flat)
        kernels = select(backend, args[0])
        outputs = self.run(kernels, *args)
        if kernels is None:  # Copying gives the strides that the fake kernel promised.
            results = self.plain(*args)
            if isinstance(outputs, Tensor):
                return outputs.copy_(results)
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result)
        return outputs

    def _op_plain(self, *flat: Any) -> Any:
        return self._checked_plain(*self.schema.unflatten(flat))

    def _op_fake(self, *flat: Any) -> Any:
        return self.run(None, *self.schema.unflatten(flat)[:-1])


def adjoint(function: Callable[[Tensor], Tensor], at: Tensor, grad: Tensor) -> Tensor:
    """The gradient of a plain `function` at `at`, itself differentiable."""
    gradient: Tensor = torch.func.vjp(function, at)[1](grad)[0]
    return gradient


def strided_as(gradient: Tensor, parameter: Tensor) -> Tensor:
    """DDP expects the parameter's strides even where a dimension has size 1, and so no order."""
    if is_compiling() or needs_plain_ops() or is_observed((gradient, parameter)):
        return gradient
    own, wanted = gradient.stride(), parameter.stride()
    if own == wanted or not same_order(gradient.shape, own, wanted):
        return gradient
    return gradient.as_strided(gradient.shape, wanted)


def _needs_grad(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _autograd_function(primitive: Op) -> Any:
    tensor_count, argument_count = primitive.schema.tensor_count, len(primitive.schema.types)

    def forward(ctx: Any, kernels: Kernels | None, *args: Any) -> Any:
        """Without `kernels`, the call goes on through the dispatcher."""
        inputs = args[:-1]
        if kernels is None:
            output = primitive.dispatch_below_autograd(*args)
        else:
            output = primitive.run(kernels, *inputs)
        ctx.options = args[tensor_count:]
        primitive.save(ctx, output, *inputs)
        return output

    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        ctx.needs = ctx.needs_input_grad[1 : 1 + tensor_count]
        gradients = primitive.backward(ctx, *grads)
        return (None, *gradients) + (None,) * (argument_count - len(gradients))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(type(primitive).__name__, (torch.autograd.Function,), methods)
