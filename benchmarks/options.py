"""The command line, and the rows that it selects."""

import argparse
import itertools
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import torch

from .contenders import CONTENDERS
from .workloads import DTYPES, LAYOUTS, OPS, PASSES, Row, Workload, workloads

RESULTS = Path("results")
BATCHES = {"cpu": [32, 1], "cuda": [128, 1]}


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times aa_kernels against PyTorch. Runs add up in one JSON file, beside which "
        "go a summary, a table of every row and a chart. Patterns take * and ?.",
    )
    add = parser.add_argument_group("rows").add_argument
    add("--op", nargs="+", default=["*"], metavar="PATTERN", help=", ".join(OPS))
    add("--shape", nargs="+", default=["*"], metavar="PATTERN", help="such as resnet50 or 128x56")
    add("--per-op", type=int, metavar="N", help="keep N shapes of each op, evenly spread")
    add("--batch", nargs="+", type=int, help="default: 32 and 1 on a CPU, 128 and 1 on a GPU")
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES[:2])
    add("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    add("--pass", nargs="+", choices=PASSES, default=PASSES, dest="passes",
        help="backward includes the forward pass")  # fmt: skip
    add("--taps", nargs="+", type=int, choices=(3, 5, 7), default=[3])
    add("--odd", action="store_true", help="maps one sample smaller")
    add("--resume", action="store_true", help="skip the rows that the output already holds")
    add = parser.add_argument_group("measurement").add_argument
    add("--device", choices=BATCHES, help="default: cuda if there is a GPU")
    add("--backend", choices=("auto", "cpp", "triton", "cuda", "reference"), default="auto")
    add("--without", nargs="+", default=[], metavar="PATTERN", help=", ".join(CONTENDERS))
    add("--no-memory", action="store_false", dest="memory", help="do not measure peak memory")
    add("--budget", type=float, default=0.5, help="seconds of rounds a row; three run regardless")
    add("--output", type=Path, help="default: results/DEVICE-BACKEND.json")
    add = parser.add_argument_group("instead of measuring").add_argument
    add("--list", action="store_true", help="print the selected rows")
    add("--compile-only", action="store_true", help="fill torch.compile's cache for these rows")
    add("--report", nargs="+", type=Path, metavar="JSON", help="report on these files, merged")
    options = parser.parse_args(arguments)
    for patterns, names in ((options.op, OPS), (options.without, CONTENDERS)):
        for pattern in patterns:
            if not any(fnmatch(name, pattern) for name in names):
                parser.error(f"{pattern!r} matches none of {', '.join(names)}")
    if options.device is None:
        has_gpu = options.backend != "cpp" and torch.cuda.is_available()
        options.device = "cuda" if has_gpu else "cpu"
    options.batch = options.batch or BATCHES[options.device]
    options.contenders = [name for name in CONTENDERS if not _matches(name, options.without)]
    return options


def select_rows(options: argparse.Namespace) -> list[Row]:
    shapes = [f"*{pattern}*" for pattern in options.shape]
    chosen: list[Workload] = []
    for taps in options.taps:
        for op, group in itertools.groupby(workloads(taps, options.odd), lambda work: work.op):
            if _matches(op, options.op):
                chosen += _spread([w for w in group if _matches(w.shape, shapes)], options.per_op)
    settings = (options.batch, options.dtype, chosen, options.layout, options.passes)
    return [
        Row(workload, batch, dtype, layout, passes, options.device)
        for batch, dtype, workload, layout, passes in itertools.product(*settings)
    ]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _spread(items: list[Workload], count: int | None) -> list[Workload]:
    if count is None or count >= len(items):
        return items
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
