"""Anti-alias a pretrained classifier with a folder of your own pictures, and draw the result.

python examples/adapt.py ~/Pictures
"""

import argparse
import copy
import random
import sys
from pathlib import Path

# Finds the package built in this clone, where none is installed.
sys.path.append(str(Path(__file__).resolve().parents[1]))

import timm
import torch
from PIL import Image, ImageOps
from torchvision import transforms  # type: ignore[import-untyped]

import aa_kernels as aa

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path, help="of JPEG or PNG pictures; no labels are needed")
parser.add_argument("--model", default="resnet18.a1_in1k", help="of timm")
parser.add_argument("--method", default="all")
parser.add_argument("--crops", type=int, default=512)
parser.add_argument("--output", default="audit.png")
run = parser.parse_args()

paths = [p for p in sorted(run.folder.rglob("*")) if p.suffix.lower() in (".jpg", ".jpeg", ".png")]
if len(paths) < 2:
    parser.error(f"{run.folder} must hold at least 2 pictures")
random.shuffle(paths)
unseen, seen = paths[: len(paths) // 10 + 1], paths[len(paths) // 10 + 1 :]

original = timm.create_model(run.model, pretrained=True).eval()
config = timm.data.resolve_model_data_config(original)
crop = transforms.RandomResizedCrop(config["input_size"][1:], scale=(0.2, 1))
prepare = transforms.Compose(
    [crop, transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
)


def crops(files: list[Path], count: int) -> torch.Tensor:
    images = (ImageOps.exif_transpose(Image.open(path)) for path in random.choices(files, k=count))
    return torch.stack([prepare(image.convert("RGB")) for image in images])


smooth = aa.antialias(copy.deepcopy(original), run.method)
aa.adapt(smooth, original, crops(seen, run.crops).split(32))

x = crops(unseen, run.crops // 16 + 1)
with torch.no_grad():
    agreement = (smooth(x).argmax(1) == original(x).argmax(1)).float().mean()
audits = {"original": aa.audit(original, x[:8]), "anti-aliased": aa.audit(smooth, x[:8])}
print(
    *audits.values(), f"It agrees with the original on {agreement:.0%} of unseen crops", sep="\n\n"
)
aa.metrics.plot(audits, run.output)
print(f"Wrote {run.output}")
