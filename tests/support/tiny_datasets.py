"""Writes small data sets in the formats that examples/train.py reads."""

import gzip
import pickle
import struct
import sys

import numpy as np
from PIL import Image
from processes import ROOT

sys.path.append(str(ROOT / "examples"))

import train
from training.command_line import parse_command_line
from training.image_sets import load_data


def run_train(*arguments):
    train.main([*map(str, arguments), "--device=cpu"])


def load(*arguments):
    settings, run = parse_command_line([*map(str, arguments)])
    return load_data(settings, run.data, run.shift)


def write_idx(path, array):
    raw = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
    raw += array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)


def write_fashion_mnist(folder, suffix=".gz"):
    """32 training and 8 test images: noisy dark ones in class 0, and bright ones in class 1."""
    folder.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0)
    for prefix, count in (("train", 32), ("t10k", 8)):
        labels = np.arange(count) % 2
        images = 200 * labels[:, None, None] + noise.integers(1, 50, (count, 28, 28))
        write_idx(folder / f"{prefix}-images-idx3-ubyte{suffix}", images)
        write_idx(folder / f"{prefix}-labels-idx1-ubyte{suffix}", labels)
    return folder


def write_cifar(folder, names, **labels):
    """Each file holds a black image, and one with green 255 at row 2, column 5."""
    folder.mkdir(parents=True, exist_ok=True)
    images = np.zeros((2, 3072), np.uint8)
    images[1, 1024 + 2 * 32 + 5] = 255
    for name in names:
        (folder / name).write_bytes(pickle.dumps({"data": images, **labels}, protocol=2))
    return folder


def write_folder(root, counts):
    """`counts` maps subfolders to their number of noise images, which vary in size."""
    noise = np.random.default_rng(0)
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = noise.integers(0, 256, (30 + index, 50 - index, 3), np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root
