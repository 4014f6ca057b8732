"""Measure the Fashion-MNIST results of docs/training.md, on one CPU thread.

Finished parts are kept in the output folder, so the same command resumes.
"""

import argparse
import copy
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

# Finds the package built in this clone, where none is installed.
sys.path.append(str(Path(__file__).resolve().parents[1]))

import torch
from evidence_report import METHODS, SEEDS, write_report
from torch.utils.data import DataLoader
from tqdm import tqdm
from train import train
from training.classifiers import build_classifier
from training.command_line import parse_command_line
from training.image_sets import DEBIAN_FASHION_MNIST, load_data
from training.settings import Settings
from training.trainer import Trainer
from training.usage_errors import errors_as_messages

import aa_kernels as aa

PARTS = ("compare", "curves", "arsenic", "timing", "adapt")
COMPARISON = ("--epochs=2",)
ARSENIC = Settings(
    model="arsenicnet_plus50", method="none", epochs=1, train_images=3200, batch_size=32
)
ARSENIC_TEST_IMAGES = 1000
CURVES = Settings(epochs=1, train_images=150 * Settings.batch_size)
TIMING_ROUNDS = 30


def compare(data: Path, output: Path, method: str, seed: int) -> dict[str, Any]:
    output /= f"{method}-{seed}"
    options = f"--method={method}", f"--seed={seed}", "--shift=circular", f"--output={output}"
    arguments = ["fashion-mnist", str(data), "--device=cpu", *COMPARISON, *options]
    model = train(*parse_command_line(arguments))
    circular = json.loads((output / "metrics.json").read_text())
    return {
        "circular": [circular[name] for name in aa.metrics.Scores._fields],
        "zeros": aa.metrics.sweep(model, _test_batches(data), [1, 2, 3, 4]),
    }


def adapt(data: Path, output: Path, seed: int) -> dict[str, Any]:
    """The baseline that `compare` trained, converted, and then adapted without labels."""
    arguments = "--device=cpu", "--method=none", f"--seed={seed}", "--shift=circular"
    output /= f"none-{seed}"
    original = train(
        *parse_command_line(
            ["fashion-mnist", str(data), *COMPARISON, *arguments, f"--output={output}"]
        )
    )
    model, images = (
        aa.antialias(copy.deepcopy(original)),
        load_data(Settings(), data, "zeros").train,
    )
    scores = {"baseline": aa.metrics.evaluate(original, _test_batches(data))}
    scores["converted"] = aa.metrics.evaluate(model, _test_batches(data))
    aa.adapt(model, original, list(DataLoader(images, Settings.batch_size)))
    return scores | {"adapted": aa.metrics.evaluate(model, _test_batches(data))}


def curves(data: Path, settings: Settings = CURVES) -> dict[str, list[float]]:
    """The control shows how far rounding alone parts two float32 runs."""

    def losses(backend: str, dtype: torch.dtype, nudged: bool = False) -> list[float]:
        trainer = _trainer(data, settings)
        trainer.model.to(dtype)
        if nudged:
            weight = trainer.model.get_parameter("conv1.weight").detach()
            weight.copy_(weight.nextafter(weight + 1))
        with aa.use_backend(backend):
            _run_through(trainer, dtype)
        return trainer.losses

    return {
        "reference64": losses("reference", torch.float64),
        "fused64": losses("cpp", torch.float64),
        "reference32": losses("reference", torch.float32),
        "fused32": losses("cpp", torch.float32),
        "nudged32": losses("reference", torch.float32, nudged=True),
    }


def arsenic(data: Path) -> dict[str, Any]:
    trainer = _trainer(data, ARSENIC)
    _run_through(trainer)
    (power,) = (each for each in trainer.model.modules() if isinstance(each, aa.nn.LearnablePow))
    return {
        "scores": aa.metrics.evaluate(trainer.model, _test_batches(data, ARSENIC_TEST_IMAGES)),
        "loss": [fmean(trainer.losses[:10]), fmean(trainer.losses[-10:])],
        "exponent": power.exponent.flatten().tolist(),
    }


def timing(data: Path) -> dict[str, float]:
    """Median milliseconds a step. The methods take turns, so that drift hits all alike."""
    trainers = {method: _trainer(data, Settings(method=method)) for method in METHODS}
    seconds: dict[str, list[float]] = {method: [] for method in METHODS}
    for _, batch in zip(range(TIMING_ROUNDS), trainers["none"].remaining_batches()):
        for method, trainer in trainers.items():
            start = time.perf_counter()
            trainer.step(*batch)
            seconds[method].append(time.perf_counter() - start)
    return {method: 1000 * median(each) for method, each in seconds.items()}


def _trainer(data: Path, settings: Settings) -> Trainer:
    loaded = load_data(settings, data, "zeros")
    model = build_classifier(settings, len(loaded.classes))
    return Trainer(model, loaded.train, settings, torch.device("cpu"))


def _run_through(trainer: Trainer, dtype: torch.dtype = torch.float32) -> None:
    for images, labels in tqdm(trainer.remaining_batches(), total=trainer.total_steps, unit="step"):
        trainer.step(images.to(dtype), labels)


def _test_batches(data: Path, count: int | None = None) -> DataLoader[Any]:
    images = load_data(Settings(), data, "zeros").validation
    return DataLoader(images, Settings.batch_size, sampler=range(len(images))[:count])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--data", type=Path, default=DEBIAN_FASHION_MNIST)
    parser.add_argument("--output", type=Path, default=Path("results/evidence"))
    run = parser.parse_args(arguments)
    jobs: dict[str, Callable[[], dict[str, Any]]] = {
        f"compare-{method}-{seed}": partial(compare, run.data, run.output, method, seed)
        for seed in SEEDS
        for method in METHODS
    }
    jobs |= {f"adapt-{seed}": partial(adapt, run.data, run.output, seed) for seed in SEEDS}
    jobs["curves"] = partial(curves, run.data)
    jobs["arsenic"] = partial(arsenic, run.data)
    jobs["timing"] = partial(timing, run.data)
    with errors_as_messages():
        run.output.mkdir(parents=True, exist_ok=True)
        for name, job in jobs.items():
            path = run.output / f"{name}.json"
            if name.partition("-")[0] in run.only and not path.exists():
                path.with_suffix(".partial").write_text(json.dumps(job()))
                path.with_suffix(".partial").replace(path)
        print(write_report(run.output))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
