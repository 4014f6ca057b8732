"""Times one configuration."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..contenders import random_maps
from ..machine import against_peers, thread_count
from .configurations import Configuration
from .contenders import Contenders, Function

Call = Callable[[], tuple[Tensor, ...]]

CLOSE = 1.25  # A ratio below this gets ten times the budget.


class Timing(NamedTuple):
    ours: float
    eager: float
    peer: str

    @property
    def ratio(self) -> float:
        return self.eager / self.ours


def make_calls(c: Configuration, with_peers: bool = True) -> dict[str, Call]:
    """Ours, then the peers. Each returns the output and, with a backward pass, every gradient."""
    contenders = Contenders(c)
    x, ours = contenders.x, contenders.ours()
    inputs = (x, *contenders.parameters.values())
    grad = random_maps(ours(x).shape, x.dtype, c.channels_last, "cpu")

    def call(function: Function) -> Call:
        def with_backward() -> tuple[Tensor, ...]:
            y = function(x)
            return y, *torch.autograd.grad(y, inputs, grad)

        return with_backward if c.backward else lambda: (function(x),)

    functions = {"ours": ours} | (contenders.eager() if with_peers else {})
    return {name: call(function) for name, function in functions.items()}


def measure(c: Configuration, budget: float) -> Timing:
    """Ours against the fastest peer, as medians over turns that take `budget` seconds in all."""
    with thread_count(1 if c.one_thread else torch.get_num_threads()):
        calls = make_calls(c)
        peers = calls.keys() - {"ours"}
        seconds = against_peers(calls, peers, budget)
        if min(seconds[name] for name in peers) < CLOSE * seconds["ours"]:
            peers = {name for name in peers if seconds[name] < 2 * seconds["ours"]}
            seconds = against_peers({n: calls[n] for n in ("ours", *peers)}, peers, 10 * budget)
    peer = min(peers, key=seconds.__getitem__)
    return Timing(seconds["ours"], seconds[peer], peer)
