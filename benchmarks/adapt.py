"""Converts and adapts pretrained classifiers, and scores them on photographs that they never saw.

It needs the Debian packages opencv-doc, mate-backgrounds, lomiri-wallpapers-16.04 and
lomiri-wallpapers-20.04, and downloads the models."""

import copy
import itertools
import random
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional as transforms  # type: ignore[import-untyped]

import aa_kernels as aa

from . import machine, report
from .options import RESULTS

SIDE, CONFIDENT = 224, 0.5
LEAST_KEPT, MOST_MOVEMENT = {"gfc": 0.97, "all": 0.93}, {"gfc": 0.75}
FITTED = ("doc/opencv-doc/**/*.jpg",)
SCORED = ("backgrounds/mate/nature/*.jpg", "backgrounds/*_by_*.jpg")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", nargs="+", default=["resnet18.a1_in1k", "resnet50.a1_in1k"], help="of timm")
    add("--method", nargs="+", default=list(LEAST_KEPT))
    add("--crops", type=int, default=512, help="to adapt on; default: 512")
    add("--scored", type=int, default=620, help="crops to score on; default: 620")
    add("--share", type=Path, default=Path("/usr/share"), help="where the packages' files are")
    add("--output", type=Path, default=RESULTS / "adapt.md", help="default: %(default)s")


def is_photograph(image: Image.Image) -> bool:
    """Diagrams and screenshots are mostly one shade."""
    return (
        min(image.size) >= 256
        and max(image.convert("L").histogram()) < 0.1 * image.width * image.height
    )


def crops(folder: Path, patterns: tuple[str, ...], count: int, side: int) -> Tensor:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    images = [image.convert("RGB") for image in map(Image.open, paths) if is_photograph(image)]
    if not images:
        raise ValueError(f"{folder} holds no photographs as {patterns}; see --help")
    print(f"{count} crops of {len(images)} photographs", flush=True)
    stream, found = random.Random(0), []
    stream.shuffle(images)
    for image in itertools.islice(itertools.cycle(images), count):
        size = int(min(image.size) * stream.uniform(0.45, 1))
        left, top = (stream.randint(0, length - size) for length in image.size)
        crop = image.resize((side, side), box=(left, top, left + size, top + size))
        found.append(transforms.to_tensor(crop))
    mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    normalised: Tensor = transforms.normalize(torch.stack(found), mean, std)
    return normalised.contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def softmaxes(model: nn.Module, images: Tensor) -> list[Tensor]:
    """Of each image, and of the first half moved by one pixel down and right."""
    views = images[..., :SIDE, :SIDE], images[: len(images) // 2, :, 1:, 1:]
    return [torch.cat([model(x).softmax(1) for x in view.split(8)]) for view in views]


def scores(ours: list[Tensor], theirs: list[Tensor]) -> dict[str, float]:
    def movement(still: Tensor, moved: Tensor) -> float:
        return float((still[: len(moved)] - moved).abs().sum())

    agrees = (ours[0].argmax(1) == theirs[0].argmax(1)).float()
    return {
        "confident kept": float(agrees[theirs[0].amax(1) > CONFIDENT].mean()),
        "all kept": float(agrees.mean()),
        "movement": movement(*ours) / movement(*theirs),
        "confidence": float(ours[0].amax(1).mean() / theirs[0].amax(1).mean()),
    }


def run(options: Namespace) -> None:
    machine.prepare()
    fitted = crops(options.share, FITTED, options.crops, SIDE).split(32)
    scored, found = crops(options.share, SCORED, options.scored, SIDE + 1), []
    for name in options.model:
        original = timm.create_model(name, pretrained=True).eval()
        theirs = softmaxes(original.to(memory_format=torch.channels_last), scored)
        print(f"{name} is confident of {int((theirs[0].amax(1) > CONFIDENT).sum())}", flush=True)
        for method in options.method:
            model = aa.antialias(copy.deepcopy(original), method)
            before, start = scores(softmaxes(model, scored), theirs), time.perf_counter()
            aa.adapt(model, original, fitted)
            seconds = time.perf_counter() - start
            after = scores(softmaxes(model, scored), theirs)
            is_met = after["confident kept"] >= LEAST_KEPT.get(method, 0)
            is_met &= after["movement"] <= MOST_MOVEMENT.get(method, 1)
            line = {"model": name, "method": method}
            line |= {key: f"{before[key]:.3f} to {after[key]:.3f}" for key in after}
            found.append(line | {"seconds": f"{seconds:.0f}", "target": report.VERDICTS[is_met]})
            print(*found[-1].values(), sep=" | ", flush=True)
            report.write(options.output, report.markdown_table(found) + "\n")
    print(f"Wrote {options.output}")
