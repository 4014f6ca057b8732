"""Times a training step of ResNet-50, with and without a blur before its strided convolutions."""

import argparse
import contextlib
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torch.nn.functional as F

import aa_kernels as aa

from . import machine
from .options import RESULTS

BACKENDS = {"cuda": ["triton", "cuda", "reference"], "cpu": ["cpp", "reference"]}
NO_BLUR = "no blur"


def make_step(backend: str, options: argparse.Namespace) -> Callable[[], None]:
    """One step of SGD in channels_last, under bfloat16 autocast on a GPU."""
    device, layout = options.device, torch.channels_last
    model = timm.create_model("resnet50")
    if backend != NO_BLUR:
        aa.antialias(model)
    model.to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    images = torch.randn(options.batch, 3, options.size, options.size, device=device)
    images = images.contiguous(memory_format=layout)
    labels = torch.randint(1000, (options.batch,), device=device)

    def step() -> None:
        with (
            contextlib.nullcontext() if backend == NO_BLUR else aa.use_backend(backend),
            torch.autocast(device, torch.bfloat16, enabled=device == "cuda"),
        ):
            loss = F.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    steps = {name: make_step(name, options) for name in (NO_BLUR, *options.backend)}
    for step in steps.values():
        machine.seconds_per_call(step, 2)  # Compiles kernels, and lets cuDNN choose its own.
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(options.rounds):
        for name, step in steps.items():
            samples[name].append(machine.seconds_per_call(step, options.steps))
    return {
        name: {
            "seconds": statistics.median(samples[name]),
            "peak_bytes": machine.peak_bytes(step, options.device),
        }
        for name, step in steps.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=BACKENDS, default=default_device)
    parser.add_argument("--backend", nargs="+", help="default: all that the device has")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=5, help="in a round")
    parser.add_argument("--output", type=Path, default=RESULTS / "training-step.json")
    options = parser.parse_args()
    options.backend = options.backend or BACKENDS[options.device]
    machine.prepare()
    rows = measure(options)
    description = machine.describe(options.device, ", ".join(options.backend))
    report = {"machine": description, "batch": options.batch, "size": options.size, "rows": rows}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(report, indent=1))
    for name, row in rows.items():
        time, memory = (row[key] / rows[NO_BLUR][key] - 1 for key in ("seconds", "peak_bytes"))
        print(
            f"{name:10} {row['seconds'] * 1e3:8.2f} ms ({time:+.1%})"
            f" {row['peak_bytes'] / 1e6:8.0f} MB at the peak ({memory:+.1%})"
        )


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
