"""Reads the files of Fashion-MNIST and CIFAR into uint8 images [N, C, H, W] and labels."""

import gzip
import pickle
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from training.usage_errors import UsageError

CLASS_COUNTS = {"fashion-mnist": 10, "cifar10": 10, "cifar100": 100}

_CIFAR_FILES = {
    ("cifar10", True): [f"data_batch_{number}" for number in range(1, 6)],
    ("cifar10", False): ["test_batch"],
    ("cifar100", True): ["train"],
    ("cifar100", False): ["test"],
}
_TORCHVISION_CLASS_AND_FOLDER = {
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw"),
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
}


def read_packed(dataset: str, root: Path, train: bool) -> tuple[Tensor, Tensor]:
    if dataset == "fashion-mnist":
        prefix = "train" if train else "t10k"
        images = _read_idx(_find(dataset, root, f"{prefix}-images-idx3-ubyte"), (28, 28))[:, None]
        labels = _read_idx(_find(dataset, root, f"{prefix}-labels-idx1-ubyte"), ())
    else:
        key = "labels" if dataset == "cifar10" else "fine_labels"
        parts = [_read_cifar(_find(dataset, root, n), key) for n in _CIFAR_FILES[dataset, train]]
        images, labels = (torch.cat(column) for column in zip(*parts))
    split = f"the {'training' if train else 'test'} set in {root}"
    if not len(images) or len(images) != len(labels):
        raise UsageError(f"{split} has {len(images)} images and {len(labels)} labels")
    if labels.min() < 0 or labels.max() >= CLASS_COUNTS[dataset]:
        raise UsageError(f"{split} has labels outside 0 to {CLASS_COUNTS[dataset] - 1}")
    return images, labels.long()


def _find(dataset: str, root: Path, name: str) -> Path:
    loader, subfolder = _TORCHVISION_CLASS_AND_FOLDER[dataset]
    names = (name, f"{name}.gz") if dataset == "fashion-mnist" else (name,)
    for folder in (root, root / subfolder, root / Path(subfolder).name):
        for each in names:
            if (folder / each).is_file():
                return folder / each
    raise UsageError(
        f"{root} has no {' or '.join(names)}, nor has {root / subfolder}. Unpack the data set "
        f"there, or fetch it with torchvision.datasets.{loader}({str(root)!r}, download=True)"
    )


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> Tensor:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    rank = 1 + len(item_shape)
    start = 4 + 4 * rank
    shape = tuple(int.from_bytes(raw[at : at + 4], "big") for at in range(4, start, 4))
    if raw[:4] != bytes([0, 0, 8, rank]) or shape[1:] != item_shape:
        raise UsageError(
            f"{path} is not an IDX file of {'28x28 images' if item_shape else 'labels'}"
        )
    if len(raw) != (promised := start + torch.Size(shape).numel()):
        raise UsageError(f"{path} holds {len(raw)} bytes, but its header promises {promised}")
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=start).reshape(shape))


class _ArraysOnly(pickle.Unpickler):
    """CIFAR comes as pickles, which could otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = ("ndarray", "dtype", "scalar", "_reconstruct", "_frombuffer", "encode")
        if module.partition(".")[0] not in ("numpy", "_codecs") or name not in allowed:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)


def _read_cifar(path: Path, label_key: str) -> tuple[Tensor, Tensor]:
    try:
        with path.open("rb") as file:
            batch = _ArraysOnly(file, encoding="latin1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
        images = torch.tensor(batch["data"], dtype=torch.uint8).unflatten(1, (3, 32, 32))
        return images, torch.tensor(batch[label_key])
    except Exception as error:  # A damaged pickle can raise anything.
        raise UsageError(f"{path} is not a batch of CIFAR's Python version: {error!r}") from None
