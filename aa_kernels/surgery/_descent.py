"""Adam, with steps that are measured by their effect on each layer's output.

After a ReLU, a few directions hold most of the energy of a layer's input, and every gradient points
along them. A step that is small for the others would wreck the output along those. So each weight
is moved in coordinates where its strongest input directions are no stronger than the rest, and a
rate of 0.01 changes each output channel by about 1%.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.running import fitted_to

DIRECTIONS = 64
PATCHES = 256  # of each layer, from each call
MOMENTUM, MEMORY = 0.8, 0.98


class Descent:
    def __init__(self, parameters: Sequence[Tensor], patches: dict[Tensor, list[Tensor]]) -> None:
        self.parameters = parameters
        self._metrics = [_Metric(each, patches.get(each)) for each in parameters]
        self.forget()

    def forget(self) -> None:
        self._moments = [(m.zeros(), m.zeros()[:, :1].clone()) for m in self._metrics]
        self._steps = 0

    def step(self, loss: Tensor, rate: float) -> None:
        gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        self._steps += 1
        rate *= math.sqrt(1 - MEMORY**self._steps) / (1 - MOMENTUM**self._steps)
        with torch.no_grad():
            for gradient, metric, (mean, square) in zip(gradients, self._metrics, self._moments):
                if gradient is not None:
                    white = metric.whitened(metric.rows_of(gradient))
                    mean.lerp_(white, 1 - MOMENTUM)
                    square.lerp_(white.square().mean(1, keepdim=True), 1 - MEMORY)
                    metric.move(metric.whitened(mean), -rate / (square.sqrt() + 1e-20))


class _Metric:
    """A parameter as rows, one for each output channel."""

    def __init__(self, parameter: Tensor, patches: list[Tensor] | None) -> None:
        self.parameter, self.directions = parameter, None
        rows = self.rows_of(parameter.detach())
        self.shape = rows.shape
        self.scale = rows.square().mean(1, keepdim=True).sqrt() / math.sqrt(rows.shape[1])
        if parameter.dim() < 2:
            self.scale = rows.square().mean().sqrt()
        if patches:
            inputs = torch.cat(patches)
            count = min(DIRECTIONS, min(inputs.shape) // 2)
            _, strengths, directions = torch.svd_lowrank(inputs.cpu(), count + 1)
            if (weakest := float(strengths[count])) > 1e-6 * strengths[0]:
                self.directions = directions.to(rows.device)
                self.damping = (weakest / strengths - 1).to(rows.device)
                outputs = (inputs @ rows.T).std(0)[:, None]
                self.scale = outputs / self.whitened(inputs).square().sum(1).mean().sqrt()

    @staticmethod
    def rows_of(tensor: Tensor) -> Tensor:
        return tensor.movedim(1, -1).flatten(1) if tensor.dim() > 1 else tensor.reshape(-1, 1)

    def zeros(self) -> Tensor:
        return self.parameter.new_zeros(self.shape)

    def whitened(self, rows: Tensor) -> Tensor:
        if self.directions is None:
            return rows
        return torch.addmm(rows, rows @ self.directions * self.damping, self.directions.T)

    def move(self, rows: Tensor, rates: Tensor) -> None:
        target = self.parameter.movedim(1, -1) if self.parameter.dim() > 1 else self.parameter
        target.add_((rows * (rates * self.scale)).view(target.shape))


def sample_patches(model: nn.Module, batches: Iterable[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For the weight of each dense layer, some of the rows that it multiplies."""
    patches: dict[Tensor, list[Tensor]] = defaultdict(list)

    def sample(layer: Any, inputs: tuple[Any, ...]) -> None:
        weight = layer._parameters.get("weight")
        if weight is not None and inputs and (rows := _patches(weight, inputs[0])) is not None:
            patches[weight].append(rows.to(weight.dtype))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)):
                hooks.enter_context(layer.register_forward_pre_hook(sample))
        for x in batches:
            model(fitted_to(model, x))
    return patches


def _patches(weight: Tensor, x: Tensor) -> Tensor | None:
    kernel = weight.shape[2:]
    maps = x.movedim(1, -1) if kernel else x.reshape(-1, x.shape[-1])
    if maps.dim() != weight.dim() or maps.shape[-1] != weight.shape[1] or not maps.numel():
        return None  # The layer has groups, or a layout of its own.
    maps = F.pad(maps, [0, 0, *(pad for size in reversed(kernel) for pad in [size // 2] * 2)])
    for dim, size in enumerate(kernel, 1):
        maps = maps.unfold(dim, size, 1)
    places = tuple(
        torch.randint(n, (PATCHES,), device="cpu") for n in maps.shape[: len(kernel) + 1]
    )
    return maps[places].movedim(1, -1).flatten(1)
