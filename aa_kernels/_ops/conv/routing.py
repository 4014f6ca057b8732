"""Sends each pass of a blurred convolution to a one-pass kernel, to its pieces, or to PyTorch."""

import torch
from torch import Tensor

from ..._backends.kernels import ConvPass, ConvProblem, Kernels
from ..._core.layout import accumulation_dtype, dense, dense_in_own_layout, empty_maps
from ..power import apply_power
from . import staged
from .border_split import Piece, split

LAUNCHES_PER_PIECE = 5


def forward(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exponent: Tensor | None,
    phase: Tensor | None,
    problem: ConvProblem,
) -> Tensor:
    x = dense(x, problem.channels_last)
    if _fuses(kernels, "forward", problem, x):
        out = empty_maps(x, problem.output_shape, problem.channels_last)
        if exponent is not None:
            exponent = exponent.to(x.device, accumulation_dtype(x.dtype)).expand(out.shape)
        kernels.blur_conv(x, dense_in_own_layout(weight), bias, exponent, phase, out, problem)
        return out
    if pieces := _pieces(kernels, problem):
        out = _sum_pieces(kernels, x, weight, bias, problem, pieces)
    else:
        out = staged.forward(kernels, x, weight, bias, phase, problem)
    if exponent is not None:
        apply_power(kernels, out, exponent, out, False)
    return out


def input_grad(
    kernels: Kernels, grad: Tensor, weight: Tensor, phase: Tensor | None, problem: ConvProblem
) -> Tensor:
    grad = dense(grad, problem.channels_last)
    if _fuses(kernels, "input_grad", problem, grad):
        out = empty_maps(grad, problem.input_shape, problem.channels_last)
        kernels.blur_conv_input_grad(grad, dense_in_own_layout(weight), phase, out, problem)
        return out
    if not (pieces := _pieces(kernels, problem)):
        return staged.input_grad(kernels, grad, weight, phase, problem)
    parts = (input_grad(kernels, _share(grad, p), weight, None, p.problem) for p in pieces)
    total = next(parts)
    for piece, part in zip(pieces[1:], parts, strict=True):
        total[piece.inputs].add_(part)
    return staged.apply_transposes(kernels, staged.inner_blur(problem), total, None, problem)


def weight_grad(
    kernels: Kernels,
    grad: Tensor,
    x: Tensor,
    phase: Tensor | None,
    out: Tensor,
    problem: ConvProblem,
) -> Tensor:
    """Returns the gradient with the strides of `out`, which it may use."""
    grad, x = dense(grad, problem.channels_last), dense(x, problem.channels_last)
    if _fuses(kernels, "weight_grad", problem, x):
        kernels.blur_conv_weight_grad(grad, x, phase, out, problem)
        return out
    if not (pieces := _pieces(kernels, problem)):
        return staged.weight_grad(kernels, grad, x, phase, out, problem)
    x = staged.apply(kernels, staged.inner_blur(problem), x, None, problem)
    total = torch.zeros_like(out, dtype=accumulation_dtype(out.dtype))
    for piece in pieces:
        total += weight_grad(
            kernels, _share(grad, piece), x[piece.inputs], None, out, piece.problem
        )
    return out.copy_(total)


def _fuses(kernels: Kernels, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
    return (problem.outer is None or kernels.takes_outer_blur) and kernels.fuses(step, problem, x)


def _pieces(kernels: Kernels, problem: ConvProblem) -> tuple[Piece, ...]:
    """The pieces of `problem`, if they save more arithmetic than their launches cost."""
    if problem.outer is None:
        return ()
    pieces = split(problem)
    saved = problem.products - sum(piece.problem.products for piece in pieces)
    cost = (len(pieces) - 1) * LAUNCHES_PER_PIECE * kernels.products_per_launch
    return pieces if saved > cost else ()


def _sum_pieces(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    problem: ConvProblem,
    pieces: tuple[Piece, ...],
) -> Tensor:
    x = staged.apply(kernels, staged.inner_blur(problem), x, None, problem)
    parts = (
        _blank(forward(kernels, x[p.inputs], weight, None, None, None, p.problem), p)
        for p in pieces
    )
    total = next(parts)
    for piece, part in zip(pieces[1:], parts, strict=True):
        total[piece.outputs].add_(part)
    if bias is not None:
        ones = x.new_ones((1, 1, *problem.conv.output_size))
        gain = staged.apply(kernels, staged.outer_blur(problem), ones, None, problem)
        total.addcmul_(bias[:, None, None], gain)
    return total


def _blank(result: Tensor, piece: Piece) -> Tensor:
    for region in piece.blanks:
        result[region].zero_()
    return result


def _share(grad: Tensor, piece: Piece) -> Tensor:
    """The part of the output gradient that belongs to `piece`."""
    return _blank(grad[piece.outputs].clone(), piece) if piece.blanks else grad[piece.outputs]
