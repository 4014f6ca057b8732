"""The machine: its allocator, its limits and its description."""

import contextlib
import ctypes
import functools
import importlib.metadata
import itertools
import os
import platform
import resource
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch

from aa_kernels._backends import registry, tuning_cache
from aa_kernels._core.timing import Call, race, seconds_per_call

OUTCLASSED = 3  # A peer this many times slower than another is timed only once,
NOISY = 0.02  # unless it takes fewer seconds than this.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare(warm_bytes: int = 0) -> None:
    """`warm_bytes` of the heap are touched in advance."""
    torch.backends.cudnn.benchmark = True
    if torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory: page faults on fresh blocks would swamp the kernels' own time.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        torch.ones(warm_bytes, dtype=torch.uint8)


@contextlib.contextmanager
def thread_count(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextlib.contextmanager
def running_on(backend: str, device: str, tune: bool = False) -> Iterator[None]:
    """Raises with the reason if the kernels do not load."""
    if backend == "auto":
        registry.require(registry.DEFAULTS[device][0])
    else:
        registry.backends_for(backend, device)
    with registry.requesting(backend + registry.TUNED * tune):
        yield


def against_peers(
    calls: Mapping[str, Call], peers: Collection[str], budget: float
) -> dict[str, float]:
    """The median seconds of each call."""

    def hopeless(name: str, first: dict[str, float]) -> bool:
        best = min((first[peer] for peer in peers if peer in first), default=first[name])
        return name in (*peers, "reference") and first[name] > max(OUTCLASSED * best, NOISY)

    for call in calls.values():
        for _ in range(6):  # while a growing heap makes it fault in pages
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            call()
            if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 256:
                break
    return race(calls, budget, hopeless=hopeless)


def as_graph(call: Call, count: int) -> Call:
    """`count` calls as one CUDA graph, each with results of its own."""
    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()  # Frees the memory of earlier graphs, which a capture cannot.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # `torch.cuda.graph` would collect garbage each time, which is slow.
    try:
        _ = [call() for _ in range(count)]
    finally:
        graph.capture_end()
    return graph.replay


def peak_bytes(call: Call, device: str) -> int:
    """The most memory that a call takes from PyTorch's allocator, its results included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def peak_resident_bytes(call: Call) -> int:
    """The most memory that a call adds to the process, whichever allocator it uses. Linux only."""

    def peak() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    call()
    return peak() - before


@functools.cache
def matmul_peak(device: str, dtype: str) -> float:
    """FLOP/s of a large matrix product: float32 on a CPU, the convolutions' precision on a GPU."""
    size, dtype = (8192, dtype) if device == "cuda" else (1536, "float32")
    matrix = torch.randn(size, size, device=device, dtype=getattr(torch, dtype))
    previous = torch.backends.cuda.matmul.allow_tf32
    if device == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32
    best = min(seconds_per_call(lambda: matrix @ matrix) for _ in range(8))
    if device == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = previous
    return 2 * size**3 / best


def describe(device: str, backend: str) -> dict[str, str]:
    if device == "cuda":
        cudnn = torch.backends.cudnn
        libraries = f"CUDA {torch.version.cuda}, cuDNN {cudnn.version()}, TF32 {cudnn.allow_tf32}"
        hardware = f"{torch.cuda.get_device_name()} ({libraries})"
    else:
        capability = torch.backends.cpu.get_cpu_capability()
        hardware = f"{tuning_cache.processor()} ({capability}, {torch.get_num_threads()} threads)"
    description = {"hardware": hardware, "backend": backend, "python": platform.python_version()}
    for package in ("torch", "triton", "timm", "kornia"):
        for distribution in importlib.metadata.distributions(name=package):
            description[package] = distribution.version
    return description
