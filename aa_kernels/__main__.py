"""The command line: `python -m aa_kernels info`, `check` and `demo`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ._cli import check, info


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m aa_kernels")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show which backends load, and why the others do not")
    checks = commands.add_parser("check", help="check and time every kernel, and write a report")
    demo = commands.add_parser("demo", help="run the ops on a photograph and picture the aliasing")
    demo.add_argument("image", nargs="?", type=Path, help="default: a sample photograph")
    for command, name in ((checks, "aa_check.txt"), (demo, "aa_demo.png")):
        command.add_argument("-o", "--output", type=Path, default=name, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.command == "info":
        print(*info.lines(), sep="\n")
    elif options.command == "check":
        run_check(options.output)
    else:
        run_demo(options.image, options.output)


def run_check(output: Path) -> None:
    try:
        if not check.run(output):
            sys.exit(1)
    except OSError as error:
        sys.exit(f"error: cannot write {output}: {error.strerror}")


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
