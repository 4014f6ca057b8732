"""The command line: `python -m aa_kernels info` and `python -m aa_kernels demo`."""

import argparse
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from . import __version__
from ._backends import registry


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m aa_kernels")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show which backends load, and why the others do not")
    demo = commands.add_parser("demo", help="run the ops on a photograph and picture the aliasing")
    demo.add_argument("image", nargs="?", type=Path, help="default: a sample photograph")
    demo.add_argument(
        "-o", "--output", type=Path, default=Path("aa_demo.png"), help="default: %(default)s"
    )
    options = parser.parse_args(arguments)
    if options.command == "info":
        print_info()
    else:
        run_demo(options.image, options.output)


def print_info() -> None:
    print(
        f"aa_kernels {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    )
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"CPU: {platform.machine()}, {torch.get_num_threads()} threads")
    print(f"GPU: {', '.join(gpus) or 'none'}")
    print(f"{registry.REFERENCE:<10} available on every device: plain PyTorch")
    for name in registry.MODULES:
        kernels = registry.load(name)
        if isinstance(kernels, str):
            print(f"{name:<10} unavailable: {kernels}")
            continue
        device = kernels.device_type
        status = "default" if registry.DEFAULTS.get(device) == name else "available"
        print(f"{name:<10} {status} on {device}: {kernels.description}")


def run_demo(image: Path | None, output: Path) -> None:
    try:
        from ._cli import demo
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: the demo needs the `demo` extra ({error}). "
            'Run pip install ".[demo]" in the checkout, or pip install matplotlib pillow.'
        )
    try:
        demo.run(image, output)
    except demo.FileError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
