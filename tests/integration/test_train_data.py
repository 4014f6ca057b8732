"""What examples/train.py makes of data as people have it, and of damaged data."""

import pickle
import re
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from tiny_datasets import load, run_train, write_cifar, write_fashion_mnist, write_folder, write_idx

CIFAR_10_FILES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


@pytest.fixture
def refusal(tmp_path):
    def message(*arguments):
        with pytest.raises(SystemExit) as stop:
            run_train(*arguments, "--output", tmp_path / "run")
        assert not (tmp_path / "run").exists()
        return stop.value.code

    return message


@pytest.mark.parametrize(("subfolder", "suffix"), [("", ".gz"), ("FashionMNIST/raw", "")])
def test_fashion_mnist_is_padded_to_32(tmp_path, subfolder, suffix):
    write_fashion_mnist(tmp_path / subfolder, suffix)
    write_idx(tmp_path / subfolder / f"t10k-images-idx3-ubyte{suffix}", np.full((8, 28, 28), 51))
    data = load("fashion-mnist", tmp_path)
    expected = torch.zeros(3, 32, 32)
    expected[:, 2:30, 2:30] = 0.2
    assert (len(data.train), len(data.validation), len(data.classes)) == (32, 8, 10)
    assert torch.equal(data.validation[1][0], expected)
    assert data.validation[1][1] == 1


def test_a_subset_keeps_its_labels(tmp_path):
    data = load("fashion-mnist", write_fashion_mnist(tmp_path), "--train-images=9", "--size=16")
    assert len(data.train) == 9
    for index in range(9):
        image, label = data.train[index]
        assert image.shape == (3, 16, 16)
        assert (image.mean() > 0.4) == label


@pytest.mark.parametrize("inner", [False, True])
def test_cifar(tmp_path, inner):
    ten = write_cifar(tmp_path / "cifar-10-batches-py", CIFAR_10_FILES, labels=[3, 9])
    hundred = write_cifar(
        tmp_path / "cifar-100-python", ["train", "test"], fine_labels=[3, 99], coarse_labels=[0, 1]
    )
    for name, folder, count, classes in (("cifar10", ten, 10, 10), ("cifar100", hundred, 2, 100)):
        data = load(name, folder if inner else tmp_path)
        image, label = data.validation[1]
        assert (len(data.train), len(data.classes), label) == (count, classes, classes - 1)
        assert image.nonzero().tolist() == [[1, 2, 5]]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-labels-idx1-ubyte", Path.unlink, "has no train-labels-idx1-ubyte or"),
        ("t10k-images-idx3-ubyte", b"<html>", "not an IDX file of 28x28 images"),
        ("t10k-labels-idx1-ubyte", b"\0\0\x08\x01\0\0\0\x08\0", "9 bytes, but its header .* 16"),
        ("t10k-labels-idx1-ubyte", np.zeros(7), "test set .* 8 images and 7 labels"),
        ("t10k-labels-idx1-ubyte", np.full(8, 10), "labels outside 0 to 9"),
    ],
)
def test_damaged_fashion_mnist(tmp_path, refusal, name, damage, message):
    path = write_fashion_mnist(tmp_path, suffix="") / name
    if callable(damage):
        damage(path)
    elif isinstance(damage, bytes):
        path.write_bytes(damage)
    else:
        write_idx(path, damage)
    assert re.search(message, refusal("fashion-mnist", tmp_path))


def test_cut_off_download(tmp_path, refusal):
    path = write_fashion_mnist(tmp_path) / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:500])
    assert f"cannot read {path}: Compressed file ended" in refusal("fashion-mnist", tmp_path)


def test_damaged_cifar(tmp_path, refusal):
    assert "has no data_batch_1" in refusal("cifar10", tmp_path)
    path = write_cifar(tmp_path, CIFAR_10_FILES, labels=[0, 1]) / "data_batch_3"
    path.write_bytes(path.read_bytes()[:500])
    assert f"{path} is not a batch of CIFAR's" in refusal("cifar10", tmp_path)
    path.write_bytes(pickle.dumps({"data": Fraction(1, 2)}))
    assert "it holds a fractions.Fraction" in refusal("cifar10", tmp_path)


@pytest.mark.parametrize("dataset", ["fashion-mnist", "cifar100", "folder"])
def test_missing_folder(tmp_path, refusal, dataset):
    (tmp_path / "data.zip").touch()
    assert refusal(dataset, tmp_path / "data") == f"error: {tmp_path / 'data'} does not exist"
    assert refusal(dataset, tmp_path / "data.zip").endswith("data.zip is not a folder")


def only_validation_image(root, name, image, **options):
    write_folder(root, {"train/a": 1, "train/b": 1, "val/b": 0})
    image.save(root / "val/b" / name, **options)
    pixels, label = load("folder", root, "--size=14").validation[0]
    assert (pixels.shape, label) == ((3, 16, 16), 1)
    return (pixels * 255).round()


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.JPG", Image.new("L", (9, 40), 102)),
        ("alpha.png", Image.new("RGBA", (40, 9), (102, 102, 102, 255))),
        ("grey alpha.png", Image.new("LA", (16, 16), (102, 255))),
        ("palette.gif", Image.new("RGB", (5, 5), (102, 102, 102)).quantize()),
        ("print.tiff", Image.new("CMYK", (20, 20), (153, 153, 153, 0))),
        ("16 bits é.png", Image.new("I;16", (20, 20), 102 * 257)),
        ("16 bits.pgm", Image.new("I;16", (20, 20), 102 * 257)),
        ("float.tif", Image.new("F", (20, 20), 0.4)),
        ("int32.tif", Image.new("I", (20, 20), 102)),
        ("black ink.png", Image.new("RGBA", (20, 20), (0, 0, 0, 153))),
        ("white ink.png", Image.new("LA", (20, 20), (255, 102))),
    ],
)
def test_every_kind_of_image_becomes_rgb(tmp_path, name, image):
    assert only_validation_image(tmp_path, name, image).unique().tolist() == [102]


@pytest.mark.parametrize(
    "mode, value", [("F", 300.0), ("F", -1.0), ("F", float("nan")), ("I", 70000), ("I;16", 200)]
)
def test_values_with_no_known_white_are_refused(tmp_path, refusal, mode, value):
    root = write_folder(tmp_path / "data", {"a": 3, "b": 3})
    Image.new(mode, (20, 20), value).save(root / "a/scan.tif")
    message = refusal("folder", root, "--batch-size=2", "--size=16")
    assert f"{root / 'a/scan.tif'}: its values run from" in message


@pytest.mark.parametrize("name", ["phone.jpg", "scan.tif"])
def test_exif_rotation(tmp_path, name):
    image, exif = Image.new("L", (16, 32)), Image.Exif()
    image.paste(255, (0, 0, 8, 16))
    exif[ExifTags.Base.Orientation] = 6  # Shown turned clockwise.
    pixels = only_validation_image(tmp_path, name, image, exif=exif)
    assert pixels[0, 4::8, 4::8].tolist() == [[0, 255], [0, 0]]


def test_clutter_is_skipped_and_a_tenth_held_out(tmp_path, capsys):
    counts = {
        "car": 20,
        "train": 3,
        "car/red": 1,
        "__MACOSX/car": 1,
        "car/.thumbnails": 1,
        ".git": 0,
    }
    root = write_folder(tmp_path / "photos", counts)
    for name in (".DS_Store", "README.md", "car/._0.png", "car/Thumbs.db", "car/x.heic"):
        (root / name).write_text("not an image")
    data = load("folder", root)
    assert data.classes == ["car", "train"]
    assert data.train.labels == [0] * 19 + [1] * 2
    assert data.validation.labels == [0, 0, 1]
    assert len(set(data.files)) == 24
    assert capsys.readouterr().err == f"skipping 1 other file(s) in {root}: .heic\n"
    assert (
        load("folder", shutil.move(root, tmp_path / "moved"), "--seed=1").checksum == data.checksum
    )


@pytest.mark.parametrize(
    ("counts", "validation"),
    [
        ({"Train/a": 2, "Train/b": 2, "Test/b": 3}, [1, 1, 1]),
        ({"train/a": 2, "train/b": 2, "valid/a": 1, "test": 4}, [0]),
        ({"train/a": 2, "train/b": 2}, [0, 1]),
        ({"train/a": 2, "train/b": 2, "test": 4}, [0, 1]),
        ({"seg_train/a": 2, "seg_train/b": 2, "seg_test/b": 3, "seg_pred": 1}, [1, 1, 1]),
        ({"seg_train/seg_train/a": 2, "seg_train/seg_train/b": 2, "ValSet2/a": 1}, [0]),
    ],
)
def test_splits(tmp_path, counts, validation):
    data = load("folder", write_folder(tmp_path, counts))
    assert (data.classes, data.validation.labels) == (["a", "b"], validation)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"": 3}, "at least 2 classes, but has none"),
        ({"photos/a": 2, "photos/b": 2}, "at least 2 classes, but has ['photos']"),
        ({"train": 2, "val": 2}, "train needs a subfolder of images for each of at least 2"),
        ({"train": 2, "test": 2}, "train needs a subfolder of images for each of at least 2"),
        ({"x/a": 2, "x/b": 2, "y/a": 2, "y/b": 2}, "not clear which are the classes"),
        ({"a/train": 2, "a/val": 2, "b/train": 2, "b/val": 2}, "not clear which are the classes"),
        ({"a": 2, "b": 0}, "b has no images (.jpg"),
        ({"a": 2, "b": 1}, "b needs at least 2 images"),
        ({"a": 2, "b": 2}, "2 training images do not fill a batch of 128; lower --batch-size"),
        ({"val/a": 1, "test/a": 1}, "has val/ but no train/"),
        ({"train/a": 1, "train/b": 1, "val": 1}, "val needs a subfolder of images for each class"),
        ({"train/a": 1, "train/b": 1, "val/c": 1}, "train lacks: ['c']"),
    ],
)
def test_malformed_folders(tmp_path, refusal, counts, message):
    assert message in refusal("folder", write_folder(tmp_path / "data", counts))


def test_classes_may_be_named_like_splits(tmp_path):
    data = load("folder", write_folder(tmp_path, {"bullet_train": 2, "test_tube": 2}))
    assert data.classes == ["bullet_train", "test_tube"]


def test_damaged_images_are_all_named_before_training(tmp_path, refusal):
    root = write_folder(tmp_path / "data", {"a": 3, "b": 3})
    (root / "a/0.png").write_bytes((root / "a/0.png").read_bytes()[:200])
    (root / "b/empty.jpg").touch()
    message = refusal("folder", root, "--batch-size=2", "--size=16")
    assert "2 damaged image(s)" in message
    assert f"{root / 'a/0.png'}: image file is truncated" in message
    assert f"{root / 'b/empty.jpg'}: cannot identify" in message
