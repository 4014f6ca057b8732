"""Where a converted model parts from its original, and how far apart the two are."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.running import fitted_to, tensors_in
from ._plan import ORIGIN
from ._refit import can_refit

Features = dict[tuple[str, int], Tensor]  # by module, and by place among all that it returns

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Pairing:
    """What one input shows of the two models. Modules correspond by name, and "" is the model."""

    def __init__(self, model: nn.Module, original: nn.Module, x: Tensor) -> None:
        self.model, self.original = model, original
        layers, theirs = dict(model.named_modules()), dict(original.named_modules())
        started: list[str] = []
        with ExitStack() as hooks:
            for name, layer in layers.items():
                note = partial(lambda name, *_: started.append(name), name)
                hooks.enter_context(layer.register_forward_pre_hook(note))
            ours = _features(model, layers, x)
        wanted = _features(original, layers.keys() & theirs.keys(), x)
        differing = list(
            dict.fromkeys(key[0] for key in alike(ours, wanted) if _differs(ours[key], wanted[key]))
        )
        order = list(dict.fromkeys(started))
        converted = [name for name in order if _is_converted(layers[name], theirs.get(name))]
        later = order[order.index(converted[0]) :] if converted else order
        self.movable = [layers[name] for name in later] if differing else []
        self.refitted = [
            name for name in _first_readers(later, converted, layers) if name in differing
        ]
        # Blocks, or in a network without any, the layers of its chain.
        chained = [name for name in differing if name and _is_chained(name, layers)]
        self.inner = [name for name in chained if layers[name]._modules] or chained or differing
        # Only the output of a convolution is known to have its channels first.
        self._grids = {y.shape[2:] for (n, _), y in ours.items() if isinstance(layers[n], _CONVS)}
        self._grids.add(x.shape[2:])

    def features(self, x: Tensor) -> Features:
        return _features(self.model, ["", *self.inner], x)

    def error(self, x: Tensor, offsets: Sequence[int] = (), inner: bool = True) -> Tensor | None:
        """With `offsets`, the model sees `x` moved, and only the outputs are compared."""
        names = {"", *(self.inner if inner and not any(offsets) else ())}
        with torch.no_grad():
            wanted = _features(self.original, names, x)
        ours = _features(self.model, names, _moved(x, offsets, x))
        errors: dict[bool, list[Tensor]] = {}
        for key in alike(ours, wanted):
            y, target = ours[key], wanted[key].to(ours[key])
            if any(offsets) and y.dim() > 2:
                if y.shape[2:] not in self._grids or y.dim() != x.dim():
                    continue
                target = _moved(target, offsets, x)
            errors.setdefault(key[0] == "", []).append(_error(y, target, key[0] == ""))
        means = [torch.stack(each).mean() for each in errors.values()]
        return torch.stack(means).sum() if means else None


def _features(model: nn.Module, names: Iterable[str], x: Tensor) -> Features:
    found: Features = {}
    counts = dict.fromkeys(names, 0)

    def keep(name: str, _: nn.Module, __: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            counts[name] += 1
            # A detector's proposals differ between the models, and are not one to an input.
            if tensor.dim() > 0 and len(tensor) == len(x) and tensor.numel():
                found[name, counts[name]] = tensor.clone()  # An activation may overwrite it.

    with ExitStack() as hooks:
        for name in counts:
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(partial(keep, name))
            )
        model(fitted_to(model, x).clone())
    return found


def alike(ours: Features, wanted: Features) -> list[tuple[str, int]]:
    return [key for key, y in ours.items() if key in wanted and wanted[key].shape == y.shape]


def _differs(ours: Tensor, theirs: Tensor) -> bool:
    rounding = max(1e-4, 4 * torch.finfo(theirs.dtype).eps)
    return not (ours - theirs.to(ours)).norm() <= rounding * ours.norm()


def _is_converted(layer: nn.Module, twin: nn.Module | None) -> bool:
    return type(layer).__name__ != type(twin).__name__ or vars(layer).get(ORIGIN) != vars(twin).get(
        ORIGIN
    )


def _first_readers(
    order: list[str], converted: list[str], layers: dict[str, nn.Module]
) -> list[str]:
    """Each converted layer that can be refitted, or else the next to run that can."""
    found, is_due = [], False
    for name in order:
        is_due |= name in converted
        if is_due and can_refit(layers[name]):
            found.append(name)
            is_due = False
    return found


def _is_chained(name: str, layers: dict[str, nn.Module]) -> bool:
    return isinstance(layers[name.rpartition(".")[0]], (nn.Sequential, nn.ModuleList))


def _error(y: Tensor, target: Tensor, is_output: bool) -> Tensor:
    error = F.mse_loss(y, target) / (target.square().mean() + 1e-30)
    if is_output and y.dim() == 2:  # If these are logits, the few that win matter most.
        error = error + F.kl_div(y.log_softmax(1), target.softmax(1), reduction="batchmean")
    return error


def _moved(maps: Tensor, offsets: Sequence[int], x: Tensor) -> Tensor:
    """By `offsets` samples of `x`, which are fractions of a sample in a coarser map."""
    if not any(offsets):
        return maps
    moved = maps
    for dim, offset in enumerate(offsets, 2):
        size = maps.shape[dim]
        distance = offset * size / x.shape[dim]
        index = torch.arange(size, device=maps.device) - math.floor(distance)
        part = distance % 1
        # Cubic, since a linear mean of two samples would ask the model for more blur.
        weights = {
            by: math.prod((part - other) / (by - other) for other in range(-1, 3) if other != by)
            for by in range(-1, 3)
        }
        taken = (
            w * moved.index_select(dim, (index - by).clamp(0, size - 1))
            for by, w in weights.items()
            if w
        )
        moved = sum(taken, next(taken))
    return torch.empty_like(maps).copy_(moved)  # in its layout
