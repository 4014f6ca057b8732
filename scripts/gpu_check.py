"""Builds, tests and times the GPU backends, in stages. Needs no network and installs nothing.

The parts `first`, `second` and `third` each start from a bare machine, and end within 8 minutes.
Arguments after `--` go to the commands of the chosen stages, as in `test-cuda -- -x`.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "results" / "gpu-check"
BUILD = ROOT / "build" / "gpu-check"
ARCHIVE_SECONDS = 2
CORES = os.cpu_count() or 1
PYTHON = shlex.quote(sys.executable)

# These need a network or packages that a bare machine lacks.
OFFLINE = "--ignore=tests/integration --ignore=tests/surgery"
PYTEST = f"{PYTHON} -m pytest -q --tb=short --maxfail=20 -p no:benchmark -p no:cacheprovider"
WORKERS = f"-n {max(1, CORES * 3 // 4)} --dist worksteal"
ON_CUDA = "cuda and not (triton or emulated or sm_ or test_cuda_tools)"
ON_TRITON = "triton and not test_triton_compile"
# Libraries probe the driver with calls that may fail, which is no fault of a kernel.
SANITIZER = "compute-sanitizer --error-exitcode 1 --report-api-errors no"
# The ops that have speed targets, at one shape each.
SINGLE_OPS = (
    *("blur_pool", "max_blur_pool", "polyphase_pool", "signed_pow"),
    *("before_depthwise", "before_3x3", "before_1x1"),
)
OPS = (*SINGLE_OPS, "after_3x3", "polyphase_conv_3x3")
TUNE = f"{PYTHON} -m benchmarks tune-gpu --per-op 1 --batch 128"
BENCH = f"{PYTHON} -m benchmarks --per-op 1 --budget 0.1"


class Step(NamedTuple):
    name: str
    command: str
    environment: tuple[tuple[str, str], ...] = ()
    folder: Path = ROOT
    takes_arguments: bool = True


# Groups run in turn, and the steps of a group side by side.
Stage = list[list[Step]]


def build() -> Stage:
    """Compiles the libraries in place, for the processor and the GPU that are present."""
    # Away from pyproject.toml, whose metadata an older setuptools would refuse.
    BUILD.mkdir(parents=True, exist_ok=True)
    for name in ("setup.py", "csrc", "aa_kernels"):
        if not (BUILD / name).is_symlink():
            (BUILD / name).symlink_to(Path("..", "..", name))
    environment = ("AA_KERNELS_CUDA", "1"), ("AA_KERNELS_CPU", "native")
    return [
        [Step("build", f"{PYTHON} setup.py build_ext --inplace", environment, BUILD)],
        [Step("info", f"{PYTHON} -m aa_kernels info", takes_arguments=False)],
    ]


def test_cuda() -> Stage:
    """The tests of the CUDA backend."""
    return [[Step("test-cuda", f"{PYTEST} {OFFLINE} {WORKERS} -k '{ON_CUDA}'")]]


def test_triton() -> Stage:
    """The tests of the Triton backend."""
    return [[Step("test-triton", f"{PYTEST} {OFFLINE} {WORKERS} -k '{ON_TRITON}'")]]


def test_large() -> Stage:
    """Tensors past 32-bit offsets, on both."""
    command = f"{PYTEST} tests/ops/test_sizes.py -n 2 -m large -k 'cuda or triton'"
    return [[Step("test-large", command)]]


def sanitize() -> Stage:
    """compute-sanitizer's memcheck and racecheck on small cases."""
    own = "tests/backends/test_cuda_kernels.py -k 'on_gpu and"
    selections = {
        "walks": f"{own} long_windows and (bfloat16 or float32)'",
        "tunings": f"{own} any_tuning'",
        "addresses": f"{own} odd_addresses'",
        "tensor-cores": f"{own} tensor_cores'",
        "triton": "tests/ops/test_values.py -k 'triton and tiny and bfloat16 and not unfused'",
    }
    # With PyTorch's cache, an access past one tensor would land in the next.
    environment = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
    steps = []
    for tool in ("memcheck", "racecheck"):
        for name, selection in selections.items():
            only_ours = "" if name == "triton" else "--kernel-name kns=2aa3gpu"
            command = f"{SANITIZER} --tool {tool} {only_ours}"
            steps.append(Step(f"{tool}-{name}", f"{command} {PYTEST} {selection}", environment))
    return [steps]


def routes() -> Stage:
    """Times Triton, CUDA, and the blur of each followed by cuDNN."""
    return [[Step("routes", f"{TUNE} --routes-only --op {' '.join(OPS)} {output('routes')}")]]


def tiles() -> Stage:
    """Times the tile sizes of both backends."""
    rows = f"--op {' '.join(SINGLE_OPS)} --dtype bfloat16"
    return [[Step("tiles", f"{TUNE} {rows} {output('tiles')}")]]


def bench() -> Stage:
    """Each backend against eager PyTorch."""
    command = f"{BENCH} --op {' '.join(OPS)} --without 'compile*' reference"
    return [
        [Step(f"bench-{name}", f"{command} --backend {name} {output(name)}")]
        for name in ("cuda", "triton")
    ]


def bench_compiled() -> Stage:
    """The defaults against torch.compile too."""
    command = f"{BENCH} --batch 128 --dtype bfloat16 --without reference"
    threads = (("TORCHINDUCTOR_COMPILE_THREADS", "2"),)
    return [
        [Step(f"compile-{op}", f"{command} --compile-only --op {op}", threads) for op in OPS],
        [Step("bench-compiled", f"{command} --op {' '.join(OPS)} {output('compiled')}")],
    ]


def train() -> Stage:
    """A training step of ResNet-50, with and without the blur."""
    rows = "--only resnet50-gfc --pass backward --layout channels_last --batch 128 --dtype bfloat16"
    command = f"{PYTHON} -m benchmarks models {rows}"
    return [
        [Step(f"train-{name}", f"{command} --backend {name} {output(f'train-{name}', 'md')}")]
        for name in ("auto", "triton", "cuda")
    ]


STAGES: dict[str, Callable[[], Stage]] = {
    stage.__name__.replace("_", "-"): stage
    for stage in (
        *(build, test_cuda, test_triton, test_large, sanitize),
        *(routes, tiles, train, bench, bench_compiled),
    )
}


# The second by which each stage must end. One that ends early leaves its time to the next.
PARTS = {
    "first": {"build": 200, "test-cuda": 330, "routes": 460},
    "second": {"build": 200, "test-triton": 370, "train": 460},
    "third": {"build": 200, "sanitize": 290, "test-large": 330, "bench-compiled": 460},
}
# Runs a command, and kills its process group when the pipe from this script closes.
# That happens even if this script is killed, and a hung kernel must not outlive it.
GUARD = '(read _ <&3; kill -9 0) & "$@" 3<&- </dev/null'


def output(name: str, suffix: str = "json") -> str:
    return f"--output {shlex.quote(str(RESULTS / f'{name}.{suffix}'))}"


def run_step(step: Step, arguments: list[str], deadline: float, dry_run: bool) -> bool:
    command = shlex.split(step.command) + (arguments if step.takes_arguments else [])
    if dry_run:
        print(f"{step.name}:", *("=".join(pair) for pair in step.environment), shlex.join(command))
        return True
    log, start = RESULTS / f"{step.name}.log", time.monotonic()
    # PyTorch looks for ninja on the PATH.
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PATH": path} | dict(step.environment)
    if shutil.which(command[0], path=path) is None:
        print(f"== {step.name}: FAILED, {command[0]} is not on the PATH")
        return False
    with log.open("w") as file:
        process = subprocess.Popen(
            ["sh", "-c", f"exec 3<&0; {GUARD}", "sh", *command],
            cwd=step.folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    with process:  # closes the pipe
        try:
            verdict = "FAILED" if process.wait(deadline - start) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "RAN OUT OF TIME"
    lines = log.read_text(errors="replace").splitlines()[-(4 if verdict == "passed" else 25) :]
    summary = f"== {step.name}: {verdict} in {time.monotonic() - start:.0f} s"
    print("\n".join([*(line[:200] for line in lines), summary]), flush=True)
    return verdict == "passed"


def run_stage(name: str, arguments: list[str], deadline: float, dry_run: bool) -> bool:
    passed = True
    for group in STAGES[name]():
        with ThreadPoolExecutor(1 if dry_run else len(group)) as pool:
            runs = [pool.submit(run_step, step, arguments, deadline, dry_run) for step in group]
        passed &= all(run.result() for run in runs)
    return passed


def archive(path: Path) -> None:
    """Replaced whole, so that being cut off leaves the last one."""
    draft = path.with_name(f"{path.name}.{threading.get_ident()}")
    with contextlib.suppress(OSError):  # A step may be replacing a file.
        with tarfile.open(draft, "w:gz") as file:
            file.add(RESULTS, RESULTS.name)
        draft.replace(path)
    draft.unlink(missing_ok=True)


def keep_archiving(path: Path) -> None:
    while True:
        archive(path)
        time.sleep(ARCHIVE_SECONDS)


def missing_gpu_backend() -> str:
    """Tests select only the backends that are present, and would pass without a GPU."""
    check = "import aa_kernels as aa\nwith aa.use_backend('cuda'), aa.use_backend('triton'): pass"
    done = subprocess.run([sys.executable, "-c", check], cwd=ROOT, capture_output=True, text=True)
    return done.stderr.strip().splitlines()[-1] if done.returncode else ""


def schedule(names: list[str], limit: float) -> Iterator[tuple[str, float]]:
    """Each stage with its deadline, counted from when its turn, or that of its part, comes."""
    for name in names:
        start = time.monotonic()
        for stage, end in PARTS.get(name, {name: limit}).items():
            yield stage, start + end


def main() -> int:
    own, arguments = sys.argv[1:], []
    if "--" in own:
        own, arguments = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"  {name:16}{stage.__doc__}" for name, stage in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"or {', '.join(PARTS)}; default: every stage"
    )
    parser.add_argument("--limit", type=float, default=300, help="seconds that a stage may take")
    parser.add_argument("--archive", type=Path, help="keep the logs and results in this .tar.gz")
    parser.add_argument("--dry-run", action="store_true", help="print the commands")
    options = parser.parse_args(own)
    if unknown := set(options.stages) - {*STAGES, *PARTS}:
        parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join((*PARTS, *STAGES))}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Otherwise Ctrl-C would wait for the steps.
    if options.archive:
        options.archive.parent.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=keep_archiving, args=[options.archive], daemon=True).start()
    verdicts: dict[str, bool] = {}
    for name, deadline in schedule(options.stages or list(STAGES), options.limit):
        if name in verdicts:
            continue
        is_first_use = name != "build" and not set(verdicts) - {"build"}
        if is_first_use and not options.dry_run and (reason := missing_gpu_backend()):
            print(f"error: {name} needs both GPU backends: {reason}")
            return 1
        verdicts[name] = run_stage(name, arguments, deadline, options.dry_run)
        if options.archive:
            archive(options.archive)
        if name == "build" and not verdicts[name]:
            break
    if not options.dry_run:
        print(
            *(f"{name}: {'passed' if ok else 'FAILED'}" for name, ok in verdicts.items()), sep="\n"
        )
        print(f"Logs and results are in {RESULTS}")
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
