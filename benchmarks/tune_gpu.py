"""Times the routes and tile sizes of both GPU backends, changing one choice at a time. Times are
of the GPU alone, from CUDA graphs. A wrong value fails the run."""

import contextlib
import json
import os
import subprocess
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args
from unittest import mock

import torch
from torch import Tensor

import aa_kernels as aa
from aa_kernels._backends import registry, tuning
from aa_kernels._core import op
from aa_kernels._core.problems import ConvPass

from . import machine, report
from .contest import AGREEMENT, Call, Contest
from .options import RESULTS, add_backend_options, add_row_options, select_rows
from .workloads import CONV_FAMILIES, Row

BACKENDS = ("cuda", "triton")
STEPS = get_args(ConvPass)
# The passes of a convolution that take one-pass kernels. The others blur and then call cuDNN.
ROUTES = {"cudnn": (), "one-pass": STEPS} | {f"one-pass {step}": (step,) for step in STEPS}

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
        def why_staged(step: ConvPass, _: object) -> str | None:
            return None if step in ROUTES[self.route] else "this variant says so"

        with (
            aa.use_backend(self.backend),
            mock.patch.object(registry.require(self.backend), "why_staged", why_staged),
            mock.patch.object(op, "plans", {}),
            mock.patch.object(tuning, "fastest", lambda *call: call[4]),  # the default route
            self.apply(),
        ):
            yield


def variants(row: Row, backend: str, call: Call, routes_only: bool) -> Iterator[Variant]:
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
    kernels: Any = registry.require(base.backend)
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


def sweep(row: Row, backends: Sequence[str], routes_only: bool) -> dict[str, float | str]:
    """Seconds for each variant and for the yardsticks, or why a variant has none."""
    contest, graphs = Contest(row, ("plain", "copy")), row.device == "cuda"

    def timed(name: str) -> float:
        return contest.seconds([name], 0, graphs)[name]

    seconds: dict[str, float | str] = {}
    for name in contest.calls.keys() - {"ours"}:
        contest.calls[name]()
        seconds[name] = timed(name)
    call = contest.calls["ours"]
    with aa.use_backend("portable"), torch.backends.cudnn.flags(True, deterministic=True):
        expected = [result.detach().float() for result in call()]
    for backend in backends:
        for variant in variants(row, backend, call, routes_only):
            try:
                with variant.active():
                    results = [result.detach().float() for result in call()]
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
    """Fills Triton's cache on disk, with every `shares`-th row or variant."""
    turn = 0
    for row in rows[share::shares] if routes_only else rows:
        call = Contest(row, ()).calls["ours"]
        for variant in variants(row, "triton", call, routes_only):
            turn += 1
            if routes_only or turn % shares == share:
                with contextlib.suppress(Exception), variant.active():  # `sweep` reports it.
                    call()


def add_arguments(parser: ArgumentParser) -> None:
    add_row_options(parser)
    add_backend_options(parser)
    parser.add_argument("--routes-only", action="store_true", help="leave tile sizes as they are")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    parser.add_argument("--share", type=int, help=SUPPRESS)
    parser.add_argument("--output", type=Path, default=RESULTS / "tune.json")


def run(options: Namespace) -> None:
    rows = select_rows(options)
    backends = BACKENDS if options.backend == "auto" else (options.backend,)
    for backend in backends:
        registry.require(backend)
    if options.share is not None:
        return compile_share(rows, options.share, options.jobs, options.routes_only)
    if "triton" in backends and options.jobs > 1:
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--share"]
        for process in [subprocess.Popen([*command, str(share)]) for share in range(options.jobs)]:
            process.wait()
    machine.prepare()
    measured: dict[str, object] = {}
    saved = {"machine": machine.describe(rows[0].device, " and ".join(backends)), "rows": measured}
    for row in rows:
        seconds = measured[str(row)] = sweep(row, backends, options.routes_only)
        report.write(options.output, json.dumps(saved, indent=1))
        print(f"{row}: {describe(seconds)}", flush=True)
    if "WRONG" in json.dumps(measured):
        raise RuntimeError(f"a variant gave wrong values; see {options.output}")
