"""The pytest-benchmark test that `python -m benchmarks` runs for each row."""

import math
import statistics
from argparse import Namespace

from pytest_benchmark.fixture import BenchmarkFixture

from . import machine, report
from .contenders import PEERS
from .contest import Contest
from .results import Measurement, Results
from .workloads import Row

SAMPLE_SECONDS = 0.004  # Faster calls repeat within a sample.
MIN_ROUNDS, MAX_ROUNDS = 3, 31
OUTCLASSED = 3.0  # A contender this many times slower than the best peer is timed only once.


def test_row(benchmark: BenchmarkFixture, row: Row, options: Namespace, results: Results) -> None:
    contest = Contest(row, options.contenders)
    contest.warm_up()
    seconds, rounds = _race(benchmark, contest, options.budget)
    if "copy" in seconds:
        seconds["copy"] *= contest.copy_scale
    measurement = Measurement(
        op=row.workload.op,
        variant=row.workload.variant,
        shape=row.workload.shape,
        batch=row.batch,
        dtype=row.dtype,
        layout=row.layout,
        passes=row.passes,
        device=row.device,
        rounds=rounds,
        seconds=seconds,
        minimum_bytes=contest.minimum_bytes,
        flops=contest.flops,
        matmul_peak=machine.matmul_peak(row.device, row.dtype) if contest.flops else 0.0,
    )
    if options.memory:
        for name in filter(None, ("ours", measurement.fastest(PEERS))):
            measurement.peak_bytes[name] = machine.peak_bytes(contest.calls[name], row.device)
    results.record(str(row), measurement)
    print(f"\n{row}: {report.one_line(measurement)} ", end="", flush=True)


def _race(
    benchmark: BenchmarkFixture, contest: Contest, budget: float
) -> tuple[dict[str, float], int]:
    """Median seconds per call, and the number of rounds in which the contenders took turns."""
    first = {name: machine.settled_seconds(call) for name, call in contest.calls.items()}
    repeats = {name: math.ceil(SAMPLE_SECONDS / seconds) for name, seconds in first.items()}
    best_peer = min((first[name] for name in PEERS if name in first), default=math.inf)
    # One timing of a short call is too noisy to rule it out, and repeating it costs little.
    slowest = max(OUTCLASSED * best_peer, 5 * SAMPLE_SECONDS)
    samples: dict[str, list[float]] = {
        name: []
        for name in first
        if name != "ours" and (first[name] <= slowest or name not in (*PEERS, "reference"))
    }
    round_seconds = sum(first[name] * repeats[name] for name in ("ours", *samples))
    rounds = min(max(int(budget / round_seconds), MIN_ROUNDS), MAX_ROUNDS)

    def time_the_others() -> None:
        for name, times in samples.items():
            times.append(machine.seconds_per_call(contest.calls[name], repeats[name]))

    benchmark.pedantic(  # type: ignore[no-untyped-call]
        contest.calls["ours"], teardown=time_the_others, rounds=rounds, iterations=repeats["ours"]
    )
    assert benchmark.stats is not None
    medians = {name: statistics.median(times) for name, times in samples.items()}
    return first | medians | {"ours": benchmark.stats["median"]}, rounds
