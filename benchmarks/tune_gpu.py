"""Times the routes and tile sizes of both GPU backends, changing one choice at a time.

Takes the row options of `python -m benchmarks`. Times are of the GPU alone, from CUDA graphs.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, get_args
from unittest import mock

import torch
from torch import Tensor

import aa_kernels as aa
from aa_kernels._backends import registry
from aa_kernels._backends.kernels import ConvPass, ConvProblem

from . import machine
from .contest import AGREEMENT, Call, Contest
from .options import RESULTS, parse, select_rows
from .workloads import CONV_FAMILIES, Row

BACKENDS = ("cuda", "triton")
STEPS = get_args(ConvPass)
# The passes of a convolution that take one-pass kernels. The others blur and then call cuDNN.
ROUTES = {"cudnn": (), "one-pass": STEPS} | {f"one-pass {step}": (step,) for step in STEPS}
ROTATED_BYTES = 200e6  # Calls take turns on enough inputs to leave the cache cold.

# Values to try for the fields of `Tuning` in csrc/cuda/base/context.h.
WALK = {
    "channels_last": {"threads": (64, 256), "strip": (2, 4, 16, 32)},
    "contiguous": {"planar_threads": (64, 128), "planar_strip": (4, 8, 32), "stage_kib": (0,)},
}
CLUSTER = {"cluster": (0,), "cluster_kib": (16, 128, 224)}
POWER = {"power_steps": (1, 2, 4, 16, 32)}
DENSE = {"tile_cells": (128, 192), "waves": (2, 4)}


class Variant(NamedTuple):
    backend: str
    route: str
    change: str = ""
    apply: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext

    def __str__(self) -> str:
        return " ".join(filter(None, (self.backend, self.route, self.change)))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        kernels = registry._require(self.backend)

        def fuses(step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
            return step in ROUTES[self.route] and kernels.can_fuse(step, problem, x)

        with aa.use_backend(self.backend), mock.patch.object(kernels, "fuses", fuses), self.apply():
            yield


def variants(row: Row, backend: str, call: Call, routes_only: bool) -> Iterator[Variant]:
    """The first is the one that the others must agree with."""
    routes = ["cudnn", "one-pass"] if row.workload.family in CONV_FAMILIES else [""]
    for route in routes:
        base = Variant(backend, route)
        yield base
        if not routes_only:
            is_triton = backend == "triton"
            yield from _tile_variants(base, call) if is_triton else _cuda_variants(base, row)
    if routes != [""] and row.passes == "backward":
        yield from (Variant(backend, f"one-pass {step}") for step in STEPS)


def _cuda_variants(base: Variant, row: Row) -> Iterator[Variant]:
    family, is_dense = row.workload.family, row.workload.layer.groups == 1
    knobs: dict[str, Sequence[int]] = dict(WALK[row.layout])
    if family == "signed_pow":
        knobs = dict(POWER)
    elif base.route == "one-pass" and is_dense:
        knobs = dict(DENSE)
    if "polyphase" in family:
        knobs |= CLUSTER
    kernels: Any = registry._require(base.backend)
    for name, values in knobs.items():
        for value in values:
            apply = partial(kernels.tuned, **{name: value})
            yield base._replace(change=f"{name}={value}", apply=apply)


def _tile_variants(base: Variant, call: Call) -> Iterator[Variant]:
    """Each field of each tile that the call uses, halved and doubled."""
    from aa_kernels._backends.triton import tiles

    used: dict[str, tiles.Tile] = {}

    class Pair(tuple[tiles.Tile, ...]):
        name: str

        def __getitem__(self, channels_last: Any) -> Any:
            return used.setdefault(self.name, super().__getitem__(channels_last))

    watched = {name: Pair(pair) for name, pair in tiles.TILES.items()}
    for name, pair in watched.items():
        pair.name = name
    with mock.patch.object(tiles, "TILES", watched), tiles.override({}), base.active():
        call()
    for name, tile in used.items():
        for field, value in tile._asdict().items():
            least = 16 if tile.products and field in ("channels", "pixels", "products") else 1
            for other in (value // 2, value * 2):
                if other >= least and (field != "run" or value > 1):
                    apply = partial(tiles.override, {name: tile._replace(**{field: other})})
                    yield base._replace(change=f"{name}.{field}={other}", apply=apply)


def seconds_per_call(calls: Sequence[Call], device: str) -> float:
    if device != "cuda":
        return machine.seconds_per_call(calls[0])
    torch.cuda.empty_cache()  # Frees the memory of earlier graphs, which a capture cannot.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # `torch.cuda.graph` would collect garbage each time, which is slow.
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
    return float(milliseconds) / 1e3 / len(calls)


def sweep(row: Row, backends: Sequence[str], routes_only: bool) -> dict[str, float | str]:
    """Seconds for each variant and for the yardsticks, or why a variant has none."""
    contests = [Contest(row, ("plain", "copy"))]
    count = (
        min(8, 1 + int(ROTATED_BYTES / contests[0].minimum_bytes)) if row.device == "cuda" else 1
    )
    contests += [Contest(row, ("plain", "copy")) for _ in range(count - 1)]

    def timed(name: str) -> float:
        return seconds_per_call([contest.calls[name] for contest in contests], row.device)

    seconds: dict[str, float | str] = {}
    for name in contests[0].calls.keys() - {"ours"}:
        contests[0].calls[name]()
        seconds[name] = timed(name) * (contests[0].copy_scale if name == "copy" else 1)
    call, expected = contests[0].calls["ours"], None
    for backend in backends:
        for variant in variants(row, backend, call, routes_only):
            try:
                with variant.active():
                    results = [result.detach().float() for result in call()]
                    expected = expected or results
                    seconds[str(variant)] = _mismatch(row, results, expected) or timed("ours")
            except Exception as error:  # A tile may not compile, or not fit shared memory.
                seconds[str(variant)] = f"{type(error).__name__}: {str(error)[-200:]}"
    return seconds


def _mismatch(row: Row, results: list[Tensor], expected: list[Tensor]) -> str:
    bound = AGREEMENT["tf32" if row.dtype == "float32" else row.dtype]
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(results, expected, strict=True)]
    return "" if all(error <= bound for error in errors) else f"WRONG: relative errors {errors}"


def describe(seconds: dict[str, float | str]) -> str:
    """Microseconds of each route as it stands, then the best changes, then any wrong results."""
    times = {name: value for name, value in seconds.items() if isinstance(value, float)}
    changes = sorted((name for name in times if "=" in name), key=times.__getitem__)
    shown = [name for name in times if "=" not in name]
    for backend in dict.fromkeys(name.split()[0] for name in changes):
        shown += [name for name in changes if name.startswith(backend)][:2]
    failed = [name for name in seconds if name not in times]
    notable = [name for name in failed if "=" not in name or "WRONG" in str(seconds[name])]
    parts = [f"{name} {times[name] * 1e6:.0f}" for name in shown]
    return "; ".join(parts + [f"{name} {seconds[name]}" for name in notable])


def compile_share(rows: Sequence[Row], share: int, shares: int, routes_only: bool) -> None:
    """Fills Triton's cache on disk with every `shares`-th variant."""
    turn = 0
    for row in rows:
        call = Contest(row, ()).calls["ours"]
        for variant in variants(row, "triton", call, routes_only):
            turn += 1
            if turn % shares == share:
                with contextlib.suppress(Exception), variant.active():  # `sweep` reports it.
                    call()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--routes-only", action="store_true", help="leave tile sizes as they are")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    own, rest = parser.parse_known_args()
    options = parse(rest)
    rows = select_rows(options)
    backends = BACKENDS if options.backend == "auto" else (options.backend,)
    for backend in backends:
        registry._require(backend)
    if own.share is not None:
        return compile_share(rows, own.share, own.jobs, own.routes_only)
    if "triton" in backends and own.jobs > 1:
        command = [sys.executable, "-m", "benchmarks.tune_gpu", *sys.argv[1:], "--share"]
        for process in [subprocess.Popen([*command, str(share)]) for share in range(own.jobs)]:
            process.wait()
    machine.prepare()
    if options.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    path = options.output or RESULTS / "tune.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    measured: dict[str, object] = {}
    report = {"machine": machine.describe(options.device, " and ".join(backends)), "rows": measured}
    for row in rows:
        seconds = measured[str(row)] = sweep(row, backends, own.routes_only)
        path.write_text(json.dumps(report, indent=1))
        print(f"{row}: {describe(seconds)}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
