"""`pytest benchmarks`: each op beside its reference and its fastest eager peer."""

import functools
import itertools

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from aa_kernels._core.timing import clock

from . import machine
from .__main__ import parse
from .contenders import EAGER_PEERS
from .contest import Call, Contest
from .options import select_rows
from .workloads import Row

ROWS = select_rows(parse(["--per-op=1", "--batch=8", "--dtype=float32"]))


@functools.lru_cache(maxsize=1)
def contenders(row: Row) -> dict[str, tuple[str, Call]]:
    machine.prepare()
    contest = Contest(row, (*EAGER_PEERS, "reference"))
    contest.warm_up()  # Raises unless all agree.
    peers = {name: contest.calls[name] for name in EAGER_PEERS if name in contest.calls}
    seconds = machine.against_peers(peers, peers, 0)
    names = {"ours": "ours", "reference": "reference", "peer": min(peers, key=seconds.__getitem__)}
    return {role: (name, contest.calls[name]) for role, name in names.items()}


@pytest.mark.benchmark(max_time=0.1, min_rounds=3, timer=clock)
@pytest.mark.parametrize(
    ("row", "role"), list(itertools.product(ROWS, ("ours", "peer", "reference"))), ids=str
)
def test_op(benchmark: BenchmarkFixture, row: Row, role: str) -> None:
    benchmark.extra_info["contender"], call = contenders(row)[role]
    benchmark.group, benchmark.name = str(row), role
    benchmark(call)
