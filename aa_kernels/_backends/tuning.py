"""Chooses a call's route by measurement: the fastest of those that give the right values."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _plain as plain
from .._core.timing import race
from . import registry, tuning_cache
from .registry import AUTO, PORTABLE, TUNED, Route

if TYPE_CHECKING:
    from .._core.op import Call, Op

POSTPONED = "nothing is timed during graph capture"
BUDGET = 0.02  # seconds of turns, beyond the first three
HOPELESS = 3  # A route this many times slower than another is timed only once.
MARGIN = 1.03  # Another route must beat the default by this much.
# On the largest error, relative to the largest value. TF32 rounds as float16 does.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class Settings(NamedTuple):
    """All that decides a call's route, apart from its arguments."""

    backend: str
    tunes: bool
    threads: int
    tf32: bool


class Trial(NamedTuple):
    route: Route
    seconds: float  # infinite for a route that was dropped
    fault: str


_lock = threading.RLock()  # Two measurements at once would spoil each other.
observers: list[Callable[[str, list[Trial]], None]] = []  # With any, stored results are ignored.


def autotune() -> contextlib.AbstractContextManager[None]:
    """In this block and its backward passes, each new problem takes its fastest right route.

    The first call of each problem times the candidates on random data, and checks them against the
    reference. Results are kept on disk. On a GPU, `torch.backends.cudnn.benchmark` does the same.
    """
    return registry.requesting(registry.request.backend.removesuffix(TUNED) + TUNED)


def settings(backend: str, x: Tensor) -> Settings:
    cudnn: Any = torch.backends.cudnn
    tunes = backend.endswith(TUNED) or (x.is_cuda and cudnn.benchmark)
    tunes = tunes and not torch.are_deterministic_algorithms_enabled()
    tunes = tunes and not (x.is_cuda and cudnn.deterministic)
    tf32 = x.is_cuda and x.dtype == torch.float32 and cudnn.conv.fp32_precision == "tf32"
    threads = torch.get_num_threads() if tunes and x.is_cpu else 0
    return Settings(backend.removesuffix(TUNED), tunes, threads, tf32)


def fastest(
    op: "Op[Any]", call: "Call", tensors: Any, options: Any, default: Route, setting: Settings
) -> Route:
    device = tensors[0].device
    routes = {_label(route): route for route in _candidates(op, call, options, setting, device)}
    layouts = [t if t is None else (tuple(t.shape), t.dtype) for t in tensors]
    problem = repr((op.name, layouts, call.problem, options, setting))
    with _lock:
        label, reason = (None, "") if observers else tuning_cache.read(device, problem)
        if label in routes:
            return routes[label]._replace(reason=reason)
        if is_capturing(device):
            return default._replace(reason=POSTPONED)
        try:
            with _unobserved(device):
                trials = _try_out(op, call, tensors, options, list(routes.values()), setting.tf32)
        except torch.OutOfMemoryError:
            return default._replace(reason=f"{default.reason}; too little memory to tune")
        for observer in observers:
            observer(op.name, trials)
        best = _winner(trials, default, op.portable_is_exact(call.problem))
        route = best._replace(reason=_account(trials))
        tuning_cache.write(device, problem, _label(route), route.reason)
        return route


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _candidates(
    op: "Op[Any]", call: "Call", options: Any, setting: Settings, device: torch.device
) -> Iterator[Route]:
    backends, _ = registry.backends_for(setting.backend, device.type)
    if setting.backend == AUTO:
        backends += registry.available(registry.ALTERNATIVES.get(device.type, ()), device.type)
    for backend in backends:
        yield from filter(None, (op.route_on(backend, call, name) for name in op.routes))
    if setting.backend == AUTO:
        yield op.portable_route(options, call)


@contextlib.contextmanager
def _unobserved(device: torch.device) -> Iterator[None]:
    """Out of reach of the caller's autograd, autocast and activation checkpointing."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
    ):
        yield


def _try_out(
    op: "Op[Any]", call: "Call", tensors: Any, options: Any, routes: list[Route], tf32: bool
) -> list[Trial]:
    inputs = list(_random_like(op, call, tensors))
    wide = (plain.widen(t) if t is not None and t.is_floating_point() else t for t in inputs)
    expected = op.define(plain, options, *wide)
    tolerance = TOLERANCES[torch.float16 if tf32 else tensors[0].dtype]
    faults = [_fault(partial(route.run, *inputs), expected, tolerance) for route in routes]
    calls = {i: partial(route.run, *inputs) for i, route in enumerate(routes) if not faults[i]}
    seconds = race(
        calls,
        BUDGET,
        sample=5e-4,
        hopeless=lambda i, first: first[i] > HOPELESS * min(first.values()),
    )
    return [Trial(route, seconds.get(i, math.inf), faults[i]) for i, route in enumerate(routes)]


def _random_like(op: "Op[Any]", call: "Call", tensors: Any) -> Iterator[Tensor | None]:
    """A user's values could be zeros or NaN, on which a wrong route looks right."""
    for seed, (name, tensor, layout) in enumerate(zip(op.schema.tensors, tensors, call.inputs)):
        if tensor is None:
            yield None
            continue
        generator = torch.Generator(tensor.device).manual_seed(seed)
        fresh = layout.empty(tensor) if layout else tensor.new_empty(tensor.shape)
        if name == "phase":
            yield fresh.random_(0, 12, generator=generator)
        elif name == "exponent":  # Below 1, it would magnify the rounding near 0 without bound.
            yield fresh.uniform_(1.5, 2, generator=generator)
        else:
            scale = math.prod(tensor.shape[1:]) ** -0.5 if name == "weight" else 1
            yield fresh.normal_(0, scale, generator=generator)


def _fault(run: Callable[[], Any], expected: Any, tolerance: float) -> str:
    try:
        results = run()
    except Exception as error:  # A kernel may fail to compile, or to fit the device.
        return f"raised {type(error).__name__}: {str(error).strip()[-120:]}"
    pairs = zip(results, expected) if isinstance(results, tuple) else [(results, expected)]
    for result, wanted in pairs:
        gap = float((result - wanted).abs().max() / wanted.abs().max().clamp(min=1))
        if not gap <= (tolerance if result.is_floating_point() else 0):
            return f"wrong by {gap:.2g}"
    return ""


def _winner(trials: list[Trial], default: Route, portable_is_exact: bool) -> Route:
    def cost(trial: Trial) -> tuple[bool, bool, float]:
        is_last_resort = trial.route.backend == PORTABLE and not portable_is_exact
        handicap = 1 if _label(trial.route) == _label(default) else MARGIN
        return bool(trial.fault), is_last_resort, trial.seconds * handicap

    best = min(trials, key=cost)
    return default if best.fault else best.route


def _account(trials: list[Trial]) -> str:
    ranked = sorted(trials, key=lambda trial: trial.seconds)
    parts = (f"{_label(t.route)} {t.fault or f'{t.seconds * 1e6:.0f} us'}" for t in ranked)
    return f"measured: {', '.join(parts)}"


def _label(route: Route) -> str:
    return f"{route.backend} {route.name}"
