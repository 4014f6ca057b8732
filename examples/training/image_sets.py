"""Turns each kind of data into a training and a validation set of RGB images in [0, 1]."""

import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2  # type: ignore[import-untyped]

from training.image_folder import decode, find_images
from training.packed_images import CLASS_COUNTS, read_packed
from training.settings import Settings
from training.usage_errors import UsageError

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@dataclass
class ImageSet(Dataset[tuple[Tensor, int]]):
    images: Tensor | list[Path]
    labels: list[int]
    transforms: Sequence[Callable[[Tensor], Tensor]]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, key: int | tuple[int, int]) -> tuple[Tensor, int]:
        """`key` is an index, or `(index, seed)` to fix the augmentation in whichever worker."""
        if isinstance(key, tuple):
            key, seed = key
            torch.default_generator.manual_seed(seed)
        stored = self.images[key]
        image = decode(stored) if isinstance(stored, Path) else stored
        for transform in self.transforms:
            image = transform(image)
        return (image / 255).expand(3, -1, -1), self.labels[key]


@dataclass
class Data:
    train: ImageSet
    validation: ImageSet
    classes: list[str]
    files: list[Path]
    checksum: int  # the same wherever the data is moved


def load_data(settings: Settings, root: Path, shift: str) -> Data:
    if not root.is_dir():
        hint = "; install Debian's dataset-fashion-mnist" if root == DEBIAN_FASHION_MNIST else ""
        raise UsageError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}{hint}")
    data = (_from_folder if settings.dataset == "folder" else _from_packed)(settings, root, shift)
    train = data.train
    if settings.train_images and settings.train_images < len(train):
        kept = random.Random(0).sample(range(len(train)), settings.train_images)
        images = train.images
        train.images = images[kept] if isinstance(images, Tensor) else [images[i] for i in kept]
        train.labels = [train.labels[index] for index in kept]
    return data


def _from_packed(settings: Settings, root: Path, shift: str) -> Data:
    if shift == "crop":
        raise UsageError(f"--shift crop needs an image folder: {settings.dataset} has no margin")
    sets, checksum = [], 0
    for train in (True, False):
        images, labels = read_packed(settings.dataset, root, train)
        checksum = zlib.crc32(images.numpy().tobytes() + labels.numpy().tobytes(), checksum)
        # Every stride of a ResNet divides 32, but not Fashion-MNIST's 28.
        images = torch.nn.functional.pad(images, [(32 - images.shape[-1]) // 2] * 4)
        transforms = [] if settings.size == 32 else [v2.Resize(settings.size)]
        if train and settings.augment:
            transforms += [v2.RandomCrop(settings.size, settings.size // 8)]
            transforms += [v2.RandomHorizontalFlip()]
        sets.append(ImageSet(images, labels.tolist(), transforms))
    classes = [str(label) for label in range(CLASS_COUNTS[settings.dataset])]
    return Data(sets[0], sets[1], classes, [], checksum)


def _from_folder(settings: Settings, root: Path, shift: str) -> Data:
    size, with_margin = settings.size, settings.size * 8 // 7  # 224 and 256 in the paper
    scale = v2.Resize(with_margin)
    for_training = [scale, v2.CenterCrop(size)]
    if settings.augment:
        for_training = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]
    for_validation = [scale, v2.CenterCrop(with_margin if shift == "crop" else size)]

    splits = find_images(root)
    classes = list(splits[0])
    sets, files = [], []
    for split, transforms in zip(splits, (for_training, for_validation)):
        paths = [path for each in split.values() for path in each]
        labels = [
            label for name, each in split.items() for label in [classes.index(name)] * len(each)
        ]
        sets.append(ImageSet(paths, labels, transforms))
        files += paths
    names = ascii([path.relative_to(root).as_posix() for path in files])
    return Data(sets[0], sets[1], classes, files, zlib.crc32(names.encode()))
