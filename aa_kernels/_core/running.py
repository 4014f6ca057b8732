"""Running a user's model on a user's batches, and leaving the model as it was."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


def require_module(name: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(model).__name__}")


@contextmanager
def evaluating(model: nn.Module, seed: int) -> Iterator[None]:
    # Parents come first, so that a child's own mode is restored last.
    modes = [(layer, layer.training) for _, layer in model.named_modules(remove_duplicate=False)]
    try:
        model.eval()
        # A DataLoader draws from the global generator, even when it does not shuffle.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        for layer, training in modes:
            layer.train(training)


def with_progress_bar(loader: Iterable[Any], progress: bool) -> Iterator[Any]:
    from tqdm.auto import tqdm

    yield from tqdm(loader, desc="evaluating", unit="batch", leave=False, disable=not progress)


def inputs_of(batch: Any, name: str) -> Tensor:
    """The tensor that a batch is, or starts with."""
    first = batch[0] if isinstance(batch, (tuple, list)) and batch else batch
    if not isinstance(first, Tensor):
        raise TypeError(
            f"{name} must give tensors, or tuples that start with one, got {batch!r:.60}"
        )
    return first


def fitted_to(model: nn.Module, inputs: Tensor) -> Tensor:
    """On the model's device, and in its dtype."""
    state = chain(model.parameters(), model.buffers())
    like = next((each for each in state if each.is_floating_point()), inputs)
    return inputs.to(like.device, like.dtype if inputs.is_floating_point() else inputs.dtype)


def tensors_in(output: Any) -> Iterator[Tensor]:
    """The floating-point tensors of an output, however nested, with any `logits` first."""
    if isinstance(output, Tensor):
        yield from [output] * output.is_floating_point()
    elif isinstance(output, Mapping):  # as transformers' and diffusers' outputs are
        for name in sorted(output, key=lambda name: name != "logits"):
            yield from tensors_in(output[name])
    elif isinstance(output, (tuple, list)):
        for each in output:
            yield from tensors_in(each)
    elif hasattr(output, "logits"):
        yield from tensors_in(output.logits)
