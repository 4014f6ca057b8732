"""Runs the selected rows through pytest-benchmark, then writes the reports."""

import contextlib
import os
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

import aa_kernels as aa
from aa_kernels._backends import registry

from . import chart, machine, report
from .contenders import COMPILED_PEERS
from .contest import Contest
from .options import RESULTS, parse, select_rows
from .results import Results
from .workloads import Row


class Session:
    """A pytest plugin that hands the rows, options and results to `bench_rows`."""

    def __init__(self, rows: list[Row], options: Namespace, results: Results) -> None:
        self.rows, self.shared = rows, {"options": options, "results": results}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("row", self.rows, ids=str)
        for name, value in self.shared.items():
            metafunc.parametrize(name, [value], ids=[name])


def main() -> int:
    options = parse()
    if options.report:
        results, *others = map(Results.read, options.report)
        for other in others:
            results.merge(other)
        write_reports(results, options.output or results.path)
        return 0
    rows = select_rows(options)
    if not rows:
        raise ValueError("no row matches these options")
    if options.list:
        print(*rows, f"{len(rows)} rows", sep="\n")
        return 0
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str((RESULTS / "inductor").resolve()))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    machine.prepare(warm_bytes=min(max(row.batch for row in rows), 32) * 2**26)
    if options.compile_only:
        compile_peers(rows, options)
        return 0
    return measure(rows, options)


def compile_peers(rows: list[Row], options: Namespace) -> None:
    names = [name for name in COMPILED_PEERS if name in options.contenders]
    for number, row in enumerate(rows, 1):
        contest = Contest(row, names)
        for name in names:
            contest.calls[name]()
        print(f"compiled {number} of {len(rows)}: {row}", flush=True)


def measure(rows: list[Row], options: Namespace) -> int:
    path = options.output or RESULTS / f"{options.device}-{options.backend}.json"
    results = Results(path, machine.describe(options.device, options.backend))
    if path.exists():
        results.merge(Results.read(path))
    if options.resume:
        rows = [row for row in rows if str(row) not in results.rows]
    kernels = registry.select(options.backend, torch.empty(0, device=options.device))
    if kernels is None and options.backend != "reference":
        raise RuntimeError("the kernels do not load; `python -m aa_kernels info` says why")
    arguments = [
        str(Path(__file__).with_name("bench_rows.py")),
        *("-qs", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"),
        *("--benchmark-quiet", f"--benchmark-timer={machine.__name__}.clock"),
    ]
    is_forced = options.backend != "auto"
    with aa.use_backend(options.backend) if is_forced else contextlib.nullcontext():
        status = pytest.main(arguments, plugins=[Session(rows, options, results)]) if rows else 0
    if results.rows:
        write_reports(results, path)
    return status


def write_reports(results: Results, path: Path) -> None:
    summary = report.summary(results)
    written = {path.with_suffix(".md"): summary}
    written[path.with_suffix(".rows.md")] = report.details(results)
    path.parent.mkdir(parents=True, exist_ok=True)
    for target, text in written.items():
        target.write_text(text, encoding="utf-8")
    picture = path.with_suffix(".png")
    print(f"\n{summary}\nWrote", *written, *([picture] if chart.draw(results, picture) else []))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
