"""Refits one layer in closed form, by ridge regression towards its old weight.

On the converted network's own input, the layer should give what the original's gives. The ridge is
strong, so only the strong directions of the input are corrected. A weak ridge would also undo the
blur, and bring the aliasing back.
"""

import contextlib
import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.running import fitted_to

RIDGE = 0.3  # of the mean energy of an input
MOST_INPUTS = 8192  # of one output, since the Gram matrix is their square
MOST_ROWS = 256  # from one sample


class _Reached(Exception):
    """Ends a forward pass at the layer that is wanted."""


def can_refit(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")
    is_dense = isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d))
    return is_dense and weight is not None and weight[0].numel() <= MOST_INPUTS


def refit(model: nn.Module, original: nn.Module, name: str, batches: Iterable[Tensor]) -> None:
    """Leaves a layer that is not linear in its weight, as under weight standardisation."""
    layer: Any = model.get_submodule(name)
    rows = layer.weight.reshape(int(getattr(layer, "groups", 1)), -1, layer.weight[0].numel())
    gram = moments = None
    for batch in batches:
        x, y = _run_to(model, name, batch)
        _, wanted = _run_to(original, name, batch)
        if x is None or y is None or wanted is None or wanted.shape != y.shape:
            continue
        if gram is None and not _is_linear(layer, x[:1], rows):
            return
        patches = _patches(layer, x)
        kept = torch.randperm(patches.shape[1], device="cpu")[: MOST_ROWS * len(batch)]
        errors = _by_group(layer, wanted.to(y) - y)[:, kept]
        if gram is None or moments is None:
            gram, moments = (rows.new_zeros(len(rows), rows.shape[2], n) for n in rows.shape[:0:-1])
        patches = patches[:, kept]
        gram.baddbmm_(patches.mT, patches)
        moments.baddbmm_(patches.mT, errors)
    if gram is not None and moments is not None:
        gram = gram.cpu().double()
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += RIDGE * diagonal.mean(1, keepdim=True) + torch.finfo(torch.float32).tiny
        change = torch.linalg.solve(gram, moments.cpu().double()).mT
        layer.weight += change.reshape(layer.weight.shape).to(layer.weight)


def _run_to(model: nn.Module, name: str, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The input and the output of the layer's first call."""
    seen: list[Any] = [None, None]

    def stop(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if len(inputs) == 1 and isinstance(output, Tensor):
            seen[:] = inputs[0], output
        raise _Reached

    with model.get_submodule(name).register_forward_hook(stop), contextlib.suppress(_Reached):
        model(fitted_to(model, x).clone())
    return seen[0], seen[1]


def _patches(layer: Any, x: Tensor) -> Tensor:
    """[groups, positions, inputs]. The layer itself picks them, so any blur and padding count."""
    if isinstance(layer, nn.Linear):
        return _by_group(layer, x)
    taps, channels = math.prod(layer.kernel_size), layer.in_channels
    picks = torch.eye(taps, dtype=x.dtype, device=x.device).repeat(channels, 1)
    return _by_group(
        layer, _with(layer, picks.view(-1, 1, *layer.kernel_size), channels).forward(x)
    )


def _is_linear(layer: Any, x: Tensor, rows: Tensor) -> bool:
    if isinstance(layer, nn.Linear):
        return type(layer).forward is nn.Linear.forward
    try:
        expected = _by_group(layer, _with(layer, layer.weight, layer.groups).forward(x))
        return bool((_patches(layer, x) @ rows.mT - expected).norm() <= 1e-2 * expected.norm())
    except (RuntimeError, ValueError, TypeError):  # It has other tensors, one for each output.
        return False


def _with(conv: Any, weight: Tensor, groups: int) -> Any:
    twin = copy.copy(conv)
    twin._parameters = conv._parameters | {"weight": weight, "bias": None}
    twin.groups = groups
    return twin


def _by_group(layer: Any, maps: Tensor) -> Tensor:
    rows = (maps if isinstance(layer, nn.Linear) else maps.movedim(1, -1)).flatten(0, -2)
    return rows.view(len(rows), int(getattr(layer, "groups", 1)), -1).transpose(0, 1)
