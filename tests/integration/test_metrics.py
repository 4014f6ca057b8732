"""Accuracy, consistency and fidelity, on images whose classes can be worked out by hand."""

import random
import sys

import pytest
import torch
from processes import run_python
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from aa_kernels import metrics


class Recorder(nn.Module):
    """Keeps its inputs, and always answers class 0."""

    def __init__(self):
        super().__init__()
        self.inputs = []

    def forward(self, x):
        self.inputs.append(x)
        return torch.tensor([1.0, 0.0]).expand(len(x), 2)


class Scripted(nn.Module):
    """Answers each call with the next list of classes."""

    def __init__(self, *answers):
        super().__init__()
        self.answers = iter(answers)

    def forward(self, x):
        return nn.functional.one_hot(torch.tensor(next(self.answers)), 3).float()


class BrightestColumn(nn.Module):
    def forward(self, x):
        return nn.functional.pad(x.sum((1, 2)), (0, 8 - x.shape[3]), value=-torch.inf)


def evaluate(model, loader, **options):
    return metrics.evaluate(model, loader, progress=False, **options)


def blank(count, size=8):
    return [(torch.zeros(count, 1, size, size), torch.zeros(count, dtype=torch.long))]


def noise(batch_size, **options):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(60, 1, 8, 8, generator=generator)
    return DataLoader(TensorDataset(images, images.sum((1, 2)).argmax(1)), batch_size, **options)


def views(image, **options):
    """The unshifted input, and the set of shifted ones, that the model gets for `image`."""
    model = Recorder()
    evaluate(model, [(image.expand(100, 1, -1, -1), torch.zeros(100))], **options)
    shifted = torch.cat(model.inputs[1:]).flatten(1).tolist()
    return model.inputs[0][0].flatten().tolist(), set(map(tuple, shifted))


def test_the_three_definitions():
    batch = torch.zeros(4, 1, 8, 8), torch.tensor([0, 1, 2, 0])
    unshifted, one, other = [0, 1, 2, 1], [0, 2, 2, 1], [0, 2, 1, 2]
    scores = evaluate(Scripted(unshifted, one, other), [batch])
    assert scores == (3 / 4, 2 / 4, 1 / 4)
    assert str(scores) == "accuracy 75.00%, consistency 50.00%, fidelity 25.00%"
    two_pairs = Scripted(unshifted, one, other, unshifted, unshifted)
    assert evaluate(two_pairs, [batch], pairs=2) == (3 / 4, 6 / 8, 4 / 8)


def test_images_count_equally_in_uneven_batches():
    wrong = (torch.zeros(1, 1, 8, 8), torch.ones(1))
    assert evaluate(Recorder(), [*blank(3), *blank(0), wrong]) == (0.75, 1, 0.75)


@pytest.mark.parametrize(
    ("shift", "expected"),
    [
        ("zeros", {(1, 2, 3, 4), (0, 1, 0, 3), (0, 0, 1, 2), (0, 0, 0, 1)}),
        ("circular", {(1, 2, 3, 4), (2, 1, 4, 3), (3, 4, 1, 2), (4, 3, 2, 1)}),
    ],
)
def test_shifted_images(shift, expected):
    image = torch.tensor([[1.0, 2], [3, 4]])
    assert views(image, shift=shift, max_shift=1) == ([1, 2, 3, 4], expected)


@pytest.mark.parametrize(
    ("max_shift", "expected"),
    [(None, set(range(25))), (0, {12}), ((0, 2), {11, 12, 13}), (1, {6, 7, 11, 12})],
)
def test_crops_lie_around_the_centre(max_shift, expected):
    centre, shifted = views(
        torch.arange(25.0).view(5, 5), shift="crop", crop=1, max_shift=max_shift
    )
    assert centre == [12]
    assert {value for (value,) in shifted} == expected


def test_defaults_are_an_eighth_of_each_axis():
    image = torch.arange(128.0).view(8, 16)
    _, rolled = views(image, shift="circular")
    assert {divmod(view.index(0), 16) for view in rolled} == {
        (row, col) for row in range(2) for col in range(3)
    }
    centre, crops = views(image, shift="crop")
    assert centre == image[:7, 1:15].flatten().tolist()
    assert {view[0] for view in crops} == {0, 1, 2, 16, 17, 18}


def test_shifts_are_uniform_and_independent():
    images = torch.zeros(4000, 1, 1, 8)
    images[..., 0] = 1
    # The class is the shift. Two of 4 shifts agree 1 time in 4, and are both 0 one time in 16.
    scores = evaluate(BrightestColumn(), [(images, torch.zeros(4000))], max_shift=(0, 3))
    assert scores == pytest.approx((1, 1 / 4, 1 / 16), abs=0.02)


@pytest.mark.parametrize("shuffle", [False, True])
def test_only_the_seed_decides(shuffle):
    def scores(batch_size, global_seed, seed):
        torch.manual_seed(global_seed)
        before = torch.get_rng_state(), random.getstate()
        result = evaluate(BrightestColumn(), noise(batch_size, shuffle=shuffle), pairs=3, seed=seed)
        assert torch.equal(torch.get_rng_state(), before[0])
        assert random.getstate() == before[1]
        return result

    assert scores(60, 0, seed=5) == scores(7, 1, seed=5) != scores(60, 0, seed=6)


@pytest.mark.parametrize("options", [{}, {"shift": "circular"}, {"shift": "crop", "crop": 5}])
def test_sweep_equals_evaluate_in_one_pass(options):
    model = BrightestColumn()
    swept = metrics.sweep(model, iter(noise(16)), range(4), progress=False, **options)
    assert swept == {s: evaluate(model, noise(16), max_shift=s, **options) for s in range(4)}
    assert swept[0] == (swept[0].accuracy, 1, swept[0].accuracy)


@pytest.mark.parametrize("fails", [False, True])
def test_modes_and_statistics_are_restored(fails):
    frozen = nn.BatchNorm2d(1)
    model = nn.Sequential(nn.Sequential(frozen), nn.Sequential(frozen, nn.BatchNorm2d(1)))
    model.append(nn.Flatten())
    frozen.eval()
    modes = [layer.training for layer in model.modules()]
    if fails:
        with pytest.raises(TypeError):
            evaluate(model, [*noise(30), None])
    else:
        evaluate(model, noise(30))
    assert [layer.training for layer in model.modules()] == modes
    assert model[1][1].num_batches_tracked == 0


@pytest.mark.parametrize("shift", ["zeros", "circular", "crop"])
def test_images_follow_the_model(shift):
    model = Recorder()
    model.weight = nn.Parameter(torch.ones(1, device="meta", dtype=torch.bfloat16))
    evaluate(model, blank(2), shift=shift)
    assert {(x.device.type, x.dtype) for x in model.inputs} == {("meta", torch.bfloat16)}


def test_a_model_that_works_in_place_leaves_the_data_alone():
    images = -torch.ones(2, 1, 8, 8)
    evaluate(nn.Sequential(nn.ReLU(inplace=True), nn.Flatten()), [(images, torch.zeros(2))])
    assert (images == -1).all()


def test_nan_logits_are_wrong_and_inconsistent():
    batch = torch.full((2, 1, 8, 8), torch.nan), torch.zeros(2)
    assert evaluate(nn.Flatten(), [batch], shift="circular") == (0, 0, 0)


@pytest.mark.parametrize("label", [3, -1, 0.5])
def test_labels_that_are_not_classes_of_the_model(label):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    with pytest.raises(ValueError, match=f"model's 3 classes, got {label}"):
        evaluate(model, [(torch.rand(2, 1, 8, 8), torch.tensor([2, label]))])


def test_a_transformers_classifier():
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    model, images = transformers.ResNetForImageClassification(config), torch.randn(9, 3, 16, 16)
    labels = model.eval()(images).logits.argmax(1)
    labels[:3] = (labels[:3] + 1) % 3
    assert evaluate(model, [(images, labels)]).accuracy == 6 / 9


def test_progress_bar(capsys):
    evaluate(BrightestColumn(), noise(20))
    assert capsys.readouterr().err == ""
    metrics.evaluate(BrightestColumn(), noise(20))
    assert "0/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": len}, TypeError, "model must be an nn.Module"),
        ({"model": nn.Identity()}, ValueError, r"output must be \[2, classes\]"),
        ({"shift": "roll"}, ValueError, "shift must be one of .* got 'roll'"),
        ({"max_shift": -1}, ValueError, "max_shift must be at least 0, got -1"),
        ({"max_shift": 0.125}, TypeError, "max_shift must be an int, got 0.125"),
        ({"crop": 4}, ValueError, "needs shift='crop'"),
        ({"shift": "crop", "crop": 9}, ValueError, "crop must fit"),
        ({"shift": "crop", "crop": 8}, ValueError, "leave no shift"),
        ({"shift": "crop", "max_shift": 2}, ValueError, r"at most \(1, 1\)"),
        ({"pairs": 0}, ValueError, "pairs must be at least 1"),
        ({"seed": None}, TypeError, "seed must be an int"),
        ({"loader": []}, ValueError, "no images"),
        ({"loader": blank(2, size=7)}, ValueError, "leave no shift"),
        ({"loader": [{"image": 0, "label": 0}]}, TypeError, r"\(images, labels\)"),
        ({"loader": noise(1).dataset}, ValueError, r"images must be \[N, C, H, W\]"),
        ({"loader": [(torch.zeros(2, 1, 8, 8), torch.eye(2))]}, ValueError, "2 class indices"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        evaluate(**{"model": nn.Flatten(), "loader": blank(2)} | changes)


@pytest.mark.parametrize(
    ("sizes", "error"), [(4, TypeError), ([0.5], TypeError), ([], ValueError), ([-1], ValueError)]
)
def test_bad_sweep(sizes, error):
    with pytest.raises(error, match="max_shifts must"):
        metrics.sweep(nn.Flatten(), blank(2), sizes)


def test_plot(tmp_path):
    swept = {2: metrics.Scores(0.75, 0.5, 0.25), 0: metrics.Scores(0.75, 1, 0.75)}
    consistency, fidelity = metrics.plot({"a": swept, "b": swept}, tmp_path / "shifts.png").axes
    assert consistency.lines[0].get_xydata().tolist() == [[0, 100], [2, 50]]
    assert fidelity.lines[1].get_xydata().tolist() == [[0, 75], [2, 25]]
    assert [text.get_text() for text in consistency.get_legend().texts] == ["a", "b"]
    assert (tmp_path / "shifts.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(TypeError, match="'name': sweep"):
        metrics.plot(swept)


def test_plot_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        metrics.plot({"a": {}})


def test_import_needs_torch_alone():
    run_python(
        "-c",
        "import sys; sys.modules.update(tqdm=None, matplotlib=None); import aa_kernels.metrics",
    )
