"""Ranks seeded random calls of every function and module by speed-up over eager PyTorch."""

import json
import math
import statistics
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from pathlib import Path

from .. import machine, report
from .configurations import OPS, Configuration, draw
from .timing import Timing, measure

TARGET_MEAN = 3  # without a dense convolution. The other target is that no ratio is below 1.

Rows = dict[int, tuple[Configuration, Timing]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=360)
    parser.add_argument("--only", type=int, nargs="+", help="indices, as the ranking shows them")
    parser.add_argument("--op", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--budget", type=float, default=0.03, help="seconds of timing for each")
    parser.add_argument("--worst", type=int, default=20, help="the length of the ranking")
    parser.add_argument("--output", type=Path, help="a JSON file for every measurement")
    parser.add_argument("--least", type=int, default=0, help="skip inputs of fewer values")
    parser.add_argument("--tune", action="store_true", help="run under aa.autotune")


def run(options: Namespace) -> None:
    machine.prepare(warm_bytes=2**28)
    rows: Rows = {}
    for index in options.only or range(options.count):
        configuration = draw(options.seed, index)
        if configuration.op in options.op and math.prod(configuration.shape) >= options.least:
            with machine.running_on("auto", "cpu", options.tune):
                rows[index] = configuration, measure(configuration, options.budget)
            print(_line(index, *rows[index]), flush=True)
    description = machine.describe("cpu", "cpp")
    print(f"\n{description['hardware']}, seed {options.seed}\n\n{summary(rows)}\n\nSlowest:")
    for index in sorted(rows, key=lambda index: rows[index][1].ratio)[: options.worst]:
        print(_line(index, *rows[index]))
    if options.output:
        records = [{"index": i, **vars(c), **timing._asdict()} for i, (c, timing) in rows.items()]
        saved = {**description, "seed": options.seed, "rows": records}
        report.write(options.output, json.dumps(saved))


def _line(index: int, configuration: Configuration, timing: Timing) -> str:
    return f"{index:4} {timing.ratio:6.2f}x {timing.ours * 1e3:8.3f} ms  {configuration}"


def summary(rows: Rows) -> str:
    by_kind, light = defaultdict(list), []
    for configuration, timing in sorted(rows.values(), key=lambda row: row[0].kind):
        by_kind[configuration.kind].append(timing.ratio)
        if not configuration.is_dense:
            light.append(timing.ratio)
    if light:
        by_kind[f"all but dense (target {TARGET_MEAN})"] = light
    lines = ["| Op | Count | Geometric mean | Worst | Below 1 |", "| --- | --- | --- | --- | --- |"]
    for kind, ratios in by_kind.items():
        mean, slower = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
        lines.append(f"| {kind} | {len(ratios)} | {mean:.2f} | {min(ratios):.2f} | {slower} |")
    return "\n".join(lines)
