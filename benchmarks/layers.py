"""Times each op against its peers, on the layers of well-known networks. Runs add up in one JSON
file, beside which go a summary, a table of every row and a chart. Patterns take * and ?."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from . import chart, machine, report
from .contenders import COMPILED_PEERS, CONTENDERS, PEERS
from .contest import Contest
from .options import RESULTS, add_backend_options, add_row_options, matching, select_rows
from .results import Measurement, Results
from .workloads import Row


def add_arguments(parser: ArgumentParser) -> None:
    add_row_options(parser)
    add_backend_options(parser)
    add = parser.add_argument
    add("--without", nargs="+", default=[], metavar="PATTERN", help=", ".join(CONTENDERS))
    add("--no-memory", action="store_false", dest="memory", help="do not measure peak memory")
    add("--budget", type=float, default=0.5, help="seconds of rounds a row; three run regardless")
    add("--with-host", action="store_true", help="on a GPU, time calls and not CUDA graphs")
    add("--output", type=Path, help="default: results/DEVICE-BACKEND.json")
    add("--resume", action="store_true", help="skip the rows that the output already holds")
    add = parser.add_argument_group("instead of measuring").add_argument
    add("--list", action="store_true", help="print the selected rows")
    add("--compile-only", action="store_true", help="fill torch.compile's cache for these rows")
    add("--report", nargs="+", type=Path, metavar="JSON", help="report on these files, merged")


def run(options: Namespace) -> None:
    if options.report:
        results, *others = map(Results.read, options.report)
        for other in others:
            results.merge(other)
        return write_reports(results, options.output or results.path)
    rows, names = select_rows(options), set(CONTENDERS) - set(matching(CONTENDERS, options.without))
    if options.list:
        return print(*rows, f"{len(rows)} rows", sep="\n")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str((RESULTS / "inductor").resolve()))
    machine.prepare(warm_bytes=min(max(row.batch for row in rows), 32) * 2**26)
    if options.compile_only:
        for number, row in enumerate(rows, 1):
            Contest(row, names & set(COMPILED_PEERS)).warm_up()
            print(f"compiled {number} of {len(rows)}: {row}", flush=True)
        return None
    device, backend = (
        rows[0].device,
        options.backend + "-tuned" * options.tune + "-with-host" * options.with_host,
    )
    path = options.output or RESULTS / f"{device}-{backend}.json"
    results = Results(path, machine.describe(device, backend))
    if path.exists():
        results.merge(Results.read(path))
    with machine.running_on(options.backend, device, options.tune):
        for row in rows:
            if not (options.resume and str(row) in results.rows):
                results.record(str(row), measure(row, names, options))
                print(f"{row}: {report.one_line(results.rows[str(row)])}", flush=True)
    return write_reports(results, path)


def measure(row: Row, names: set[str], options: Namespace) -> Measurement:
    contest, work = Contest(row, names), row.workload
    contest.warm_up()
    graphs = row.device == "cuda" and not options.with_host
    seconds = contest.seconds(contest.calls, options.budget, graphs)
    peak = machine.matmul_peak(row.device, row.dtype) if contest.flops else 0.0
    labels = work.op, work.variant, work.shape, *row[1:]
    measurement = Measurement(*labels, seconds, contest.minimum_bytes, contest.flops, peak)
    for name in filter(None, ("ours", measurement.fastest(PEERS)) if options.memory else ()):
        measurement.peak_bytes[name] = machine.peak_bytes(contest.calls[name], row.device)
    return measurement


def write_reports(results: Results, path: Path) -> None:
    summary, picture = report.summary(results), path.with_suffix(".png")
    written = [path.with_suffix(".md"), path.with_suffix(".rows.md")]
    for target, text in zip(written, (summary, report.details(results))):
        report.write(target, text)
    print(f"\n{summary}\nWrote", *written, *([picture] if chart.draw(results, picture) else []))
