"""The arguments of train.py."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

import torch

from aa_kernels.surgery.recipes import RECIPES
from training.image_sets import DEBIAN_FASHION_MNIST
from training.packed_images import CLASS_COUNTS
from training.settings import Settings


def parse_command_line(
    arguments: Sequence[str] | None, description: str | None = None
) -> tuple[Settings, argparse.Namespace]:
    """The settings, and the remaining arguments, which may change when a run resumes."""
    parser = _parser(description)
    run = parser.parse_intermixed_args(arguments)
    folder = run.dataset == "folder"
    if not run.data and run.dataset != "fashion-mnist":
        parser.error(f"{run.dataset} needs the path of its data")
    run.data = run.data or DEBIAN_FASHION_MNIST
    run.size = run.size or (224 if folder else Settings.size)
    run.method = run.method or ("none" if run.model.startswith("arsenicnet") else Settings.method)
    if run.options and run.method == "none":
        parser.error("--option needs a --method; the network's own go in --model-option")
    run.options, run.model_options = tuple(run.options), tuple(run.model_options)
    run.epochs = run.epochs or (160 if run.augment else Settings.epochs)
    run.shift = run.shift or ("crop" if folder else "zeros")
    if run.workers is None:
        run.workers = min(4, os.cpu_count() or 1) if folder else 0
    name = f"{run.dataset}-{run.model.replace('/', '-')}-{run.method}-seed{run.seed}"
    run.output = run.output or Path("results", name)
    index = int(os.environ.get("LOCAL_RANK", 0))
    if run.device == "cuda" and index >= torch.cuda.device_count():
        parser.error(f"GPU {index} is needed, but PyTorch sees {torch.cuda.device_count()}")
    run.device = torch.device("cuda", index) if run.device == "cuda" else torch.device("cpu")
    return Settings(**{each.name: vars(run).pop(each.name) for each in fields(Settings)}), run


def _at_least(least: int, kind: type[float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return kind(text)

    return number


def _parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    count, amount, shown = _at_least(1), _at_least(0, float), "default: %(default)s"

    add = parser.add_argument_group("data").add_argument
    add("dataset", choices=[*CLASS_COUNTS, "folder"])
    add("data", nargs="?", type=Path, help=f"its folder; for fashion-mnist, {DEBIAN_FASHION_MNIST}")
    add("--size", type=_at_least(8), help="the input's side; default: 32, or 224 for a folder")
    add("--train-images", type=count, metavar="N", help="train on a random subset")
    add("--augment", action="store_true", help="random crops and flips")

    add = parser.add_argument_group("network").add_argument
    models = "narrow_resnet (default), arsenicnet[_plus]50 or 101, a torchvision name, or timm/NAME"
    add("--model", default=Settings.model, help=models)
    add("--small-stem", action="store_true", help="give a ResNet a 3x3 stem with no subsampling")
    add("--method", choices=["none", *RECIPES], help="default: gfc, or none for ArsenicNet")
    for flag, use in (
        ("option", "for aa.antialias, such as 'taps=gaussian(3,0.8)'; repeatable"),
        ("model-option", "for the model's constructor; repeatable"),
    ):
        dest = flag.replace("-", "_") + "s"
        add(f"--{flag}", dest=dest, action="append", default=[], metavar="NAME=VALUE", help=use)

    add = parser.add_argument_group("recipe").add_argument
    add("--epochs", type=count, help="default: 60, or 160 with --augment")
    add("--batch-size", type=count, default=Settings.batch_size, help=f"of all processes; {shown}")
    add("--lr", type=amount, default=Settings.lr, help=shown)
    add("--momentum", type=amount, default=Settings.momentum, help=shown)
    add("--weight-decay", type=amount, default=Settings.weight_decay, help=shown)
    add("--bfloat16", action="store_true", help="train under autocast")
    add("--seed", type=_at_least(0), default=Settings.seed, help=shown)

    add = parser.add_argument_group("may change when resuming").add_argument
    add("--output", type=Path, help="default: results/DATASET-MODEL-METHOD-seedN")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=["cpu", "cuda"], default=device, help=shown)
    add("--workers", type=_at_least(0), help="loading processes; default: 0, or 4 for a folder")
    add("--save-every", type=amount, default=60, metavar="SECONDS", help=shown)
    add("--evaluate-every", type=count, default=5, metavar="EPOCHS", help=shown)
    add(
        "--shift",
        choices=["zeros", "circular", "crop"],
        help="default: zeros, or crop for a folder",
    )
    add("--plot", action="store_true", help="draw the metrics against shift size in shifts.png")
    return parser
