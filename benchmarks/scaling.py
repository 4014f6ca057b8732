"""Shows how each op uses threads, and how it grows with its input."""

import math
from argparse import ArgumentParser, Namespace
from typing import Any

from . import machine
from .options import matching
from .sweep.configurations import PHOTOGRAPH, Configuration
from .sweep.timing import make_calls

USUAL = (8, 64, 56, 56)
TENFOLD = {"batch": (80, 64, 56, 56), "area": (8, 64, 176, 178)}

_BLUR = {"stride": 2, "taps": 3, "mode": "reflect"}
_CONV = {**_BLUR, "kernel": 3}
# A convolution without `groups` is depthwise.
OPTIONS: dict[str, dict[str, Any]] = {
    "blur_pool1d": _BLUR,
    "blur_pool2d": _BLUR,
    "blur_pool3d": _BLUR,
    "max_blur_pool2d": {**_BLUR, "kernel": 2},
    "polyphase_pool2d": {"stride": 2, "mode": "circular", "p": 2},
    "polyphase_unpool2d": {"stride": 2},
    "signed_pow": {"exponent": ()},
    "blur_conv2d, depthwise": {**_CONV, "placement": "before"},
    "blur_conv2d, dense": {**_CONV, "placement": "before", "groups": 1, "outputs": 32},
    "polyphase_conv2d, dense": {**_CONV, "p": 2, "groups": 1, "outputs": 32},
}


def configure(kind: str, shape: tuple[int, ...], channels_last: bool) -> Configuration:
    op, options, (batch, channels, height, width) = kind.split(",")[0], OPTIONS[kind], shape
    if "conv" in op:
        options = {"groups": channels, "outputs": channels} | options
    reshaped = {
        "blur_pool1d": (batch, channels, height * width),
        "blur_pool3d": (batch, channels, 8, height // 4, width // 2),
        "polyphase_unpool2d": (batch, channels, height // 2, width // 2),
    }
    shape = reshaped.get(op, shape)
    return Configuration(op, False, shape, "float32", channels_last, True, False, **options)


def thread_gain(c: Configuration) -> float:
    """The speed-up of all threads over one."""
    call = make_calls(c, with_peers=False)["ours"]
    calls = {"one": machine.thread_count(1)(call), "all": call}
    seconds = machine.against_peers(calls, (), 0.1)
    return seconds["one"] / seconds["all"]


def cost_per_value(c: Configuration) -> tuple[float, float]:
    """Seconds, and bytes of resident memory at the peak, which counts the kernels' scratch."""
    calls, values = make_calls(c, with_peers=False), math.prod(c.shape)
    seconds = machine.against_peers(calls, (), 0.1)["ours"]
    return seconds / values, machine.peak_resident_bytes(calls["ours"]) / values


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--op", nargs="+", default=["*"], metavar="PATTERN", help="; ".join(OPTIONS)
    )


def run(options: Namespace) -> None:
    machine.prepare()
    print(
        machine.describe("cpu", "cpp")["hardware"], "float32, with backward", sep=", ", end="\n\n"
    )
    growths = [f"{what} per value, 10x {name}" for name in TENFOLD for what in ("Time", "Memory")]
    print("| Op | Gain from threads |", " | ".join(growths), "|\n" + "| --- " * 6 + "|")
    for kind in matching(OPTIONS, options.op):
        by_layout = []
        for channels_last in (False, True):
            figures = [thread_gain(configure(kind, (1, 3, *PHOTOGRAPH), channels_last))]
            base = cost_per_value(configure(kind, USUAL, channels_last))
            for shape in TENFOLD.values():
                grown = cost_per_value(configure(kind, shape, channels_last))
                figures += [cost / first for cost, first in zip(grown, base)]
            by_layout.append(figures)
        cells = (f"{planar:.2f} / {last:.2f}" for planar, last in zip(*by_layout))
        print(f"| {kind} |", " | ".join(cells), "|", flush=True)
