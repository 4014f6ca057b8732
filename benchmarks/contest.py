"""One row made ready to time: each contender is a call without arguments, checked against ours."""

import functools
import itertools
from collections.abc import Callable, Collection

import torch
from torch import Tensor

import aa_kernels as aa

from . import contenders, machine
from .contenders import COMPILED_PEERS, PEERS, SAME_RESULT, Function
from .workloads import CONV_FAMILIES, Row

Call = Callable[[], tuple[Tensor, ...]]

# On the relative 2-norm of the difference. Half-precision peers round their taps and each step.
AGREEMENT = {"float32": 1e-4, "tf32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}
# On a GPU, calls take turns on enough copies of the tensors to leave its cache cold.
ROTATED_BYTES, MOST_TURNS = 400e6, 16


class Contest:
    def __init__(self, row: Row, names: Collection[str]) -> None:
        self.row = row
        self.inputs = contenders.inputs(row)
        x = self.inputs[0].detach()
        functions = contenders.functions(row.workload, x)
        with aa.use_backend("reference"):
            shape = functions["ours"](*(t.detach().to("meta") for t in self.inputs)).shape
        self.grad = contenders.row_maps(row, shape)
        self.turns = [(*self.inputs, self.grad)]
        for _ in range(min(MOST_TURNS - 1, int(ROTATED_BYTES / self.minimum_bytes)) * x.is_cuda):
            copies = (t.detach().clone().requires_grad_(t.requires_grad) for t in self.turns[0])
            self.turns.append(tuple(copies))
        self.calls: dict[str, Call] = {}
        if any(name in names for name in COMPILED_PEERS):
            torch.compiler.reset()  # Rows share code objects, and would reach the recompile limit.
        for name, function in functions.items():
            if name == "ours" or name in names:
                if name in COMPILED_PEERS:
                    # With fullgraph, anything that would fall back to eager mode raises instead.
                    function = torch.compile(function, fullgraph=True, dynamic=False)
                self.calls[name] = self._call(function)
        if "copy" in names:
            pairs = itertools.cycle(
                [(torch.empty_like(x), turn[0].detach()) for turn in self.turns]
            )
            self.calls["copy"] = lambda: (Tensor.copy_(*next(pairs)),)

    def _call(self, function: Function) -> Call:
        turns = itertools.cycle(self.turns)

        def forward() -> tuple[Tensor, ...]:
            return (function(*next(turns)[:-1]),)

        def with_backward() -> tuple[Tensor, ...]:
            *inputs, grad = next(turns)
            y = function(*inputs)
            return y.detach(), *torch.autograd.grad(y, inputs, grad, allow_unused=True)

        return with_backward if self.row.passes == "backward" else forward

    def seconds(self, names: Collection[str], budget: float, graphs: bool) -> dict[str, float]:
        """Of contenders that have run before. With `graphs`, the GPU's time without the host's."""
        count = len(self.turns) if graphs else 1
        calls = {
            name: machine.as_graph(call, count) if graphs else call
            for name, call in self.calls.items()
            if name in names
        }
        return {
            name: seconds / count * (self.copy_scale if name == "copy" else 1)
            for name, seconds in machine.against_peers(calls, PEERS, budget).items()
        }

    def warm_up(self) -> None:
        """Runs each contender once, and raises if its output or gradients differ from ours."""
        ours = self.calls["ours"]()
        for name, call in self.calls.items():
            if name != "ours":
                results = call()
                if name in SAME_RESULT:
                    self._compare(name, results, ours)

    def _compare(self, name: str, results: tuple[Tensor, ...], ours: tuple[Tensor, ...]) -> None:
        uses_tf32 = self.row.device == "cuda" and self.row.dtype == "float32"
        bound = AGREEMENT["tf32" if uses_tf32 else self.row.dtype]
        for index, (theirs, mine) in enumerate(zip(results, ours, strict=True)):
            # Of the large tensors, which come first, four samples cover every phase.
            first, second = ((t[-4:] if index < 2 else t).detach().float() for t in (theirs, mine))
            error = float((first - second).norm() / second.norm())
            if theirs.shape != mine.shape or not error <= bound:
                what = f"gradient {index - 1}" if index else "output"
                raise AssertionError(f"{self.row}: {name}'s {what} is {error:.2g} away from ours")

    @functools.cached_property
    def minimum_bytes(self) -> int:
        """Each input read once and each output written once, in each pass that needs it."""
        inputs = sum(tensor.nbytes for tensor in self.inputs)
        if self.row.passes == "forward":
            return inputs + self.grad.nbytes
        family = self.row.workload.family
        backward_reads_inputs = not family.startswith(("blur_pool", "polyphase_pool"))
        return (2 + backward_reads_inputs) * inputs + 2 * self.grad.nbytes

    @property
    def copy_scale(self) -> float:
        """How many copies of the input move the minimum bytes."""
        return self.minimum_bytes / (2 * self.inputs[0].nbytes)

    @property
    def flops(self) -> int:
        """The arithmetic of the plain strided convolution, whatever algorithm runs."""
        if self.row.workload.family not in CONV_FAMILIES:
            return 0
        products = self.grad.numel() * self.inputs[1][0].numel()
        return 2 * products * (3 if self.row.passes == "backward" else 1)
