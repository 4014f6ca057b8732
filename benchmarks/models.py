"""Whole models, the cost of a module call, and the 1-D and 3-D blur pools, on the CPU.

python -m benchmarks.models
python -m benchmarks.models --only resnet50-gfc --layout channels_last --batch 32
python -m benchmarks.models --only 'aps-*'
"""

import argparse
import copy
import functools
import itertools
import math
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import aa_kernels as aa
from aa_kernels._backends import registry
from aa_kernels._backends.native import NativeKernels

from . import machine, report
from .options import RESULTS
from .report import VERDICTS
from .workloads import LAYOUTS, PASSES

Call = Callable[[], object]
Line = dict[str, str]

# name -> (timm's model, the conversion)
MODELS: dict[str, tuple[str, Callable[[nn.Module], nn.Module]]] = {
    "resnet50-gfc": ("resnet50", aa.antialias),
    "resnetblur50": ("resnetblur50", aa.fuse),
    "densenetblur121d": ("densenetblur121d", aa.fuse),
    "tresnet_m": ("tresnet_m", aa.fuse),
    "mobilenetv4_conv_blur_medium": ("mobilenetv4_conv_blur_medium", aa.fuse),
}
APS_MODELS = {"aps-resnet18": "resnet18", "aps-resnet50": "resnet50"}
# name -> the arguments of `antialias`
RECIPES: dict[str, dict[str, Any]] = {
    **{f"cost-{method}": {"method": method} for method in aa.surgery.recipes.RECIPES},
    "cost-aps-conv": {"method": "aps", "polyphase_conv": True},
}
BLUR_POOLS = {
    "1d-audio": (8, 64, 16000),
    "1d-deep": (32, 512, 250),
    "3d-video": (2, 64, 16, 56, 56),
    "3d-volume": (1, 16, 64, 64, 64),
}
# Inputs are tiny, so that the kernel's own variation does not drown the difference.
MODULES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "call-BlurPool1d": (aa.nn.BlurPool1d, (1, 16, 8)),
    "call-BlurPool2d": (aa.nn.BlurPool2d, (1, 16, 8, 8)),
    "call-BlurPool3d": (aa.nn.BlurPool3d, (1, 16, 4, 4, 4)),
    "call-MaxBlurPool2d": (aa.nn.MaxBlurPool2d, (1, 16, 8, 8)),
    "call-BlurConv2d": (lambda: aa.nn.BlurConv2d(16, 16, 3, 2, 1, bias=False), (1, 16, 8, 8)),
    "call-PolyphasePool2d": (aa.nn.PolyphasePool2d, (1, 16, 8, 8)),
    "call-PolyphaseConv2d": (lambda: aa.nn.PolyphaseConv2d(16, 16, 3, bias=False), (1, 16, 8, 8)),
    "call-LearnablePow": (lambda: aa.nn.LearnablePow((8, 8)), (1, 16, 8, 8)),
}
MODEL_PASSES = {"forward": "inference", "backward": "training step"}
MAX_OVERHEAD = 10e-6
SAMPLE_SECONDS, MIN_ROUNDS = 0.004, 3


def race(first: Call, second: Call, budget: float) -> list[tuple[float, float]]:
    """Seconds per call in each round. The two take turns, and swap places every round."""
    slowest = max(machine.seconds_per_call(first), machine.seconds_per_call(second))
    calls, rounds = math.ceil(SAMPLE_SECONDS / slowest), list[tuple[float, float]]()
    deadline = machine.clock() + budget
    while len(rounds) < MIN_ROUNDS or machine.clock() < deadline:
        order = (second, first) if len(rounds) % 2 else (first, second)
        seconds = {call: machine.seconds_per_call(call, calls) for call in order}
        rounds.append((seconds[first], seconds[second]))
    return rounds


def compare(before: Call, ours: Call, budget: float) -> tuple[Line, float]:
    """The timing columns, and the median of each round's speed-up."""
    rounds = race(before, ours, budget)
    ratios = [theirs / mine for theirs, mine in rounds]
    theirs, mine = (statistics.median(times) for times in zip(*rounds))
    speedup = statistics.median(ratios)
    return {
        "before, ms": f"{theirs * 1e3:.1f}",
        "ours, ms": f"{mine * 1e3:.1f}",
        "speed-up (range)": f"{speedup:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
    }, speedup


def random_input(shape: tuple[int, ...], layout: str) -> Tensor:
    x = torch.randn(shape)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "channels_last" else x


def model_call(model: nn.Module, x: Tensor, passes: str) -> Call:
    model.train(passes == "backward")
    if passes == "forward":
        return torch.inference_mode()(functools.partial(model, x))
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)
    labels = torch.arange(len(x)) % 1000

    def training_step() -> None:
        F.cross_entropy(model(x), labels).backward()
        optimiser.step()
        optimiser.zero_grad()

    return training_step


def model_calls(
    first: nn.Module, second: nn.Module, options: argparse.Namespace
) -> Iterator[tuple[Line, Call, Call]]:
    """For each layout and pass, its labels and a call of each model."""
    for layout, passes in itertools.product(options.layout, options.passes):
        x = random_input((options.batch, 3, options.size, options.size), layout)
        layouts = {"channels_last": torch.channels_last}
        memory_format = layouts.get(layout, torch.contiguous_format)
        arranged: list[Any] = [first, second]
        one, other = (model_call(m.to(memory_format=memory_format), x, passes) for m in arranged)
        yield {"layout": layout, "pass": MODEL_PASSES[passes]}, one, other


def model_lines(name: str, options: argparse.Namespace) -> Iterator[Line]:
    source, convert = MODELS[name]
    model = timm.create_model(source)
    for labels, before, ours in model_calls(model, convert(copy.deepcopy(model)), options):
        columns, speedup = compare(before, ours, options.budget)
        line = {"model": name} | labels | columns
        line["time target"] = VERDICTS[speedup >= 1]
        line["peak MB, before / ours"] = line["memory target"] = "-"
        if convert is aa.antialias:
            theirs, mine = (machine.peak_bytes(call, "cpu") for call in (before, ours))
            line["peak MB, before / ours"] = f"{theirs / 1e6:.1f} / {mine / 1e6:.1f}"
            line["memory target"] = VERDICTS[mine <= theirs]
        yield line


def aps_lines(name: str, options: argparse.Namespace) -> Iterator[Line]:
    model = timm.create_model(APS_MODELS[name])
    original = aa.antialias(copy.deepcopy(model), "aps")
    aa.antialias(model, "aps", polyphase_conv=True)
    for labels, before, ours in model_calls(original, model, options):
        columns, speedup = compare(before, ours, options.budget)
        yield {"model": name} | labels | columns | {"target": VERDICTS[speedup > 1]}


def recipe_lines(name: str, options: argparse.Namespace) -> Iterator[Line]:
    plain = timm.create_model("resnet18")
    converted = aa.antialias(copy.deepcopy(plain), **RECIPES[name])
    for labels, before, ours in model_calls(plain, converted, options):
        columns, speedup = compare(before, ours, options.budget)
        del columns["speed-up (range)"]
        yield {"recipe": name} | labels | columns | {"relative time": f"{1 / speedup:.2f}"}


def depthwise_blur_pool(x: Tensor) -> Callable[[Tensor], Tensor]:
    rank, channels, taps = x.dim() - 2, x.shape[1], torch.tensor(aa.binomial(3))
    kernel = taps if rank == 1 else torch.einsum("i,j,k->ijk", taps, taps, taps)
    weight = kernel.expand(channels, 1, *kernel.shape).contiguous()
    convolve = F.conv1d if rank == 1 else F.conv3d
    return lambda v: convolve(F.pad(v, (1, 1) * rank, "reflect"), weight, None, 2, 0, 1, channels)


def op_call(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Call:
    if not x.requires_grad:
        return lambda: function(x)
    return lambda: torch.autograd.grad(function(x), x, grad)


def blur_pool_lines(name: str, options: argparse.Namespace) -> Iterator[Line]:
    shape = BLUR_POOLS[name]
    ours = aa.blur_pool1d if len(shape) == 3 else aa.blur_pool3d
    for layout, passes in itertools.product(options.layout, options.passes):
        x = random_input(shape, layout)
        peer, y = depthwise_blur_pool(x), ours(x)
        torch.testing.assert_close(y, peer(x))
        x.requires_grad_(passes == "backward")
        columns, speedup = compare(op_call(peer, x, y), op_call(ours, x, y), options.budget / 8)
        labels = {"input": f"{name} {list(shape)}", "layout": layout}
        yield (
            labels
            | {"pass": report.PASS_NAMES[passes]}
            | columns
            | {"target": VERDICTS[speedup > 1]}
        )


class Bare(nn.Module):
    """The least that any module does: fetch its parameters, allocate its output, and launch."""

    def __init__(self, module: nn.Module, y: Tensor, launch: Call) -> None:
        super().__init__()
        self._parameters.update(module._parameters)
        self.y, self.launch = y, launch

    def forward(self, x: Tensor) -> Tensor:
        for name in self._parameters:
            getattr(self, name)
        y = torch.empty_like(self.y)
        self.launch()
        return y


def module_lines(name: str, options: argparse.Namespace) -> Iterator[Line]:
    build, shape = MODULES[name]
    module, x = build(), torch.randn(shape)
    with torch.inference_mode():
        launches = kernel_launches(module, x)

        def launch() -> None:
            for op, arguments in launches:
                op(*arguments)

        callers = (module, Bare(module, module(x), launch))
        races = [race(launch, functools.partial(c, x), options.budget / 8) for c in callers]
    ours, least = (statistics.median(whole - alone for alone, whole in each) for each in races)
    yield {
        "module": type(module).__name__,
        "kernels, µs": f"{statistics.median(alone for alone, _ in races[0]) * 1e6:.1f}",
        "our module adds, µs": f"{ours * 1e6:.1f}",
        "a bare module adds, µs": f"{least * 1e6:.1f}",
        "target": VERDICTS[ours < MAX_OVERHEAD],
    }


def kernel_launches(module: nn.Module, x: Tensor) -> list[tuple[Any, tuple[Any, ...]]]:
    """The compiled operators that a call runs, with their arguments and outputs."""
    launches: list[tuple[Any, tuple[Any, ...]]] = []
    kernels = copy.copy(registry.select("cpp", x))
    assert isinstance(kernels, NativeKernels)
    ops = kernels.ops

    def run(op: Any, *arguments: Any) -> None:
        launches.append((op, arguments))
        op(*arguments)

    class Listener:
        def __getattr__(self, name: str) -> SimpleNamespace:
            return SimpleNamespace(default=functools.partial(run, getattr(ops, name).default))

    kernels.ops = Listener()
    with registry.use_kernels(kernels):
        module(x)
    assert launches
    return launches


SECTIONS = (
    ("Whole models", MODELS, model_lines),
    ("APS through polyphase_conv2d, against its original form", APS_MODELS, aps_lines),
    ("ResNet-18 with each recipe, against the plain model", RECIPES, recipe_lines),
    ("Against the padded depthwise convolution", BLUR_POOLS, blur_pool_lines),
    ("A module call in inference at batch 1", MODULES, module_lines),
)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    names = [name for _, table, _ in SECTIONS for name in table]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.models",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help=", ".join(names))
    add("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    add("--pass", nargs="+", choices=PASSES, default=PASSES, dest="passes")
    add("--batch", type=int, default=4, help="of the whole models; default: 4")
    add("--size", type=int, default=224, help="of their images; default: 224")
    add("--budget", type=float, default=4, help="seconds a model row; three rounds run regardless")
    add("--output", type=Path, default=RESULTS / "models.md", help="default: %(default)s")
    options = parser.parse_args(arguments)
    for pattern in options.only:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"{pattern!r} matches none of {', '.join(names)}")
    if (options.batch < 2 and "backward" in options.passes) or min(options.batch, options.size) < 1:
        parser.error("--batch and --size must be positive, and training needs a batch of 2")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    machine.prepare()
    registry.select("cpp", torch.empty(0))  # Raises with the reason if the kernels do not load.
    setting = machine.describe("cpu", "cpp") | {"batch": options.batch, "size": options.size}
    parts = ["float32; " + "; ".join(f"{key} {value}" for key, value in setting.items())]
    for title, names, measure in SECTIONS:
        lines = []
        for name in names:
            if any(fnmatch(name, pattern) for pattern in options.only):
                for line in measure(name, options):
                    print(*line.values(), sep=" | ", flush=True)
                    lines.append(line)
        if lines:
            parts += f"## {title}", report.markdown_table(lines).strip()
    text = "\n\n".join(parts) + "\n"
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(text, encoding="utf-8")
    print(f"\n{text}\nWrote {options.output}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
