"""The routes of a blurred convolution, and the one function that picks a default among them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from ..._backends.registry import Backend, Run
from ..._core.layout import accumulation_dtype, conv_layouts
from ..._core.op import allocating
from ..._core.problems import ConvPass, ConvProblem
from ..power import Broadcast, on_device_of, power_kernel
from .border_split import BorderSplit, split
from .staged import Staged

LAUNCHES_PER_PIECE = 5


class Passes(Protocol):
    """Each method builds one pass, or raises `Declined`. A forward pass leaves out the power."""

    def blur_conv(self) -> Run: ...
    def blur_conv_input_grad(self) -> Run: ...
    def blur_conv_weight_grad(self) -> Run: ...


def default_route(backend: Backend, step: ConvPass, problem: ConvProblem) -> tuple[str, str]:
    reason = backend.why_staged(step, problem)
    if not backend.takes(step, problem):
        reason = "the backend has no one-pass kernel for it"
    if reason is None:
        return "one-pass", "the kernel blurs as it convolves"
    if pieces := split(problem):
        saved = problem.products - sum(piece.problem.products for piece in pieces)
        if saved > (len(pieces) - 1) * LAUNCHES_PER_PIECE * backend.products_per_launch:
            return "border-split", f"{reason}, and blurring first saves arithmetic"
    has_own = backend.beats_pytorch(step, Staged(backend, problem).bare)
    return "staged-own" if has_own else "staged", reason


def build(backend: Backend, step: ConvPass, problem: ConvProblem, route: str | None = None) -> Run:
    """One pass, on tensors that are laid out as `problem` says."""
    route = route or default_route(backend, step, problem)[0]
    make = ROUTES[route]
    if make is None:
        return _one_pass(backend, step, problem)
    run: Run = getattr(make(backend, problem), step)()
    return _then_power(backend, problem, run) if step == "blur_conv" else run


def _one_pass(backend: Backend, step: ConvPass, problem: ConvProblem) -> Run:
    (x, weight, y), kernel = conv_layouts(problem), backend.kernel(step, problem)
    if step != "blur_conv":
        return allocating(kernel, x if step == "blur_conv_input_grad" else weight)
    shape, strides, _ = y

    def run(x: Tensor, weight: Tensor, bias: Any, exponent: Any, phase: Any) -> Tensor:
        out = x.new_empty_strided(shape, strides)
        if exponent is not None:
            exponent = on_device_of(x, exponent).to(accumulation_dtype(x.dtype)).expand(shape)
        kernel(x, weight, bias, exponent, phase, out)
        return out

    return run


def _then_power(backend: Backend, problem: ConvProblem, convolve: Run) -> Run:
    kernels: dict[tuple[int, ...], Run] = {}  # A plan only ever sees one shape.

    def run(x: Tensor, weight: Tensor, bias: Any, exponent: Any, phase: Any) -> Any:
        y = convolve(x, weight, bias, phase)
        if exponent is not None:
            if (shape := tuple(exponent.shape)) not in kernels:
                broadcast = Broadcast(conv_layouts(problem)[2], problem.dtype, shape, False)
                kernels[shape] = power_kernel(backend, broadcast)
            kernels[shape](y, exponent, y)
        return y

    return run


# One kernel; our blur and PyTorch's convolution; our blur and our own; the blur moved ahead.
ROUTES: dict[str, Callable[[Backend, ConvProblem], Passes] | None] = {
    "one-pass": None,
    "staged": Staged,
    "staged-own": partial(Staged, convolves=True),
    "border-split": partial(BorderSplit, build=build),
}
