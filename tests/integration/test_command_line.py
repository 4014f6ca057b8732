"""`python -m aa_kernels info`, `check` and `demo`."""

import re
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from processes import run_python

import aa_kernels
from aa_kernels.__main__ import main
from aa_kernels._backends import native, registry
from aa_kernels._cli import check, demo

GREYS = np.array([[0, 51, 102], [153, 204, 255]], dtype=np.uint8)


def test_info_names_the_instruction_set():
    output = run_python("-m", "aa_kernels", "info")
    assert f"aa_kernels {aa_kernels.__version__}, torch {torch.__version__}" in output
    assert re.search(r"cpp +default on cpu: instruction set (baseline|avx2|avx512)", output)


def test_info_says_why_a_backend_does_not_load(monkeypatch, capsys):
    monkeypatch.setattr(registry, "load", lambda name: f"no {name} here")
    main(["info"])
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    for name in ("cpp", "triton", "cuda"):
        assert [name, f"unavailable: no {name} here"] in lines


@pytest.fixture
def small_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(check, "BATCHES", {"cpu": 1, "cuda": 2})
    monkeypatch.setattr(check, "SIZE", 8)
    monkeypatch.setattr(check, "SETTINGS", check.SETTINGS[:1])
    torch.use_deterministic_algorithms(False)
    return tmp_path / "aa_check.txt"


def test_check_covers_every_kernel(small_check, capsys):
    main(["check"])
    report, (output, progress) = small_check.read_text(), capsys.readouterr()
    assert "0 wrong, 0 raised" in output and "100%" in progress and torch.__version__ in report
    assert set(re.findall(r"(\w+) +cpp +(?:kernel|one-pass) +\d+ +right", report)) >= set(
        native.OPS
    )


def test_check_fails_on_a_wrong_value(small_check, monkeypatch, capsys):
    planners = registry.require("cpp").planners
    monkeypatch.setitem(planners, "max_blur_backward", lambda _: lambda *t: t[-1].zero_())
    with pytest.raises(SystemExit) as stop:
        main(["check"])
    assert stop.value.code == 1
    for text in (small_check.read_text(), capsys.readouterr().out):
        assert re.search(r"max_blur_backward +cpp +kernel +- +wrong by 1", text)


def test_check_says_at_once_that_it_cannot_write(small_check):
    with pytest.raises(SystemExit, match=r"cannot write nowhere/report\.txt: No such file"):
        main(["check", "-o", "nowhere/report.txt"])


def assert_small_errors(output):
    errors = dict(re.findall(r"^(\w+) +(\S+) +\S+ +\S+ +\S+x$", output, re.MULTILINE))
    assert list(errors) == ["blur_conv2d", "polyphase_pool2d", "signed_pow", "polyphase_conv2d"]
    assert all(float(error) < 1e-5 for error in errors.values()), errors


def test_demo_on_its_own_photograph(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "LONGEST_SIDE", 150)
    main(["demo"])
    output = capsys.readouterr().out
    assert re.search(r"Backend: (cpp on cpu|\w+ on cuda)", output)
    assert_small_errors(output)
    with Image.open("aa_demo.png") as picture:
        assert picture.format == "PNG"
        # The lower right corners of the last two panels: aliases in one, flat grey in the other.
        greys = np.asarray(picture.convert("L").resize((300, 100), Image.Resampling.NEAREST))
    assert greys[85:95, 165:185].std() > 50
    assert greys[85:95, 265:285].std() < 2


@pytest.mark.parametrize("size", [(1, 1), (37, 5)])
def test_demo_on_odd_sizes(size, tmp_path, capsys):
    Image.effect_noise(size, 50).save(tmp_path / "in.png")
    main(["demo", str(tmp_path / "in.png"), "-o", str(tmp_path / "out.png")])
    assert_small_errors(capsys.readouterr().out)
    assert (tmp_path / "out.png").exists()


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *(
            (f"{mode}.png", Image.fromarray(GREYS).convert(mode))
            for mode in ("L", "LA", "P", "RGBA")
        ),
        ("cmyk.tiff", Image.fromarray(GREYS).convert("CMYK")),
        ("16-bit.png", Image.fromarray(GREYS.astype(np.uint16) * 257)),
        ("big-endian.tiff", Image.fromarray((GREYS.astype(np.uint16) * 257).astype(">u2"))),
        ("palette.gif", Image.fromarray(GREYS)),
        ("float.tiff", Image.fromarray(GREYS.astype(np.float32) / 255)),
    ],
)
def test_image_modes(name, image, tmp_path):
    image.save(tmp_path / name)
    expected = torch.from_numpy(GREYS).expand(3, -1, -1) / 255
    assert torch.equal(demo.load_image(tmp_path / name), expected)


@pytest.mark.parametrize(
    ("mode", "colour", "options"),
    [
        ("RGBA", (255, 0, 0, 0), {}),
        ("LA", (0, 0), {}),
        ("P", 0, {"transparency": 0}),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}),
    ],
)
def test_transparency_shows_white(mode, colour, options, tmp_path):
    Image.new(mode, (2, 2), colour).save(tmp_path / "clear.png", **options)
    assert torch.equal(demo.load_image(tmp_path / "clear.png"), torch.ones(3, 2, 2))


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("name", ["turned.png", "turned.jpg", "turned.tiff"])
def test_exif_orientation_is_applied(name, orientation, turns, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    blocks = GREYS.repeat(8, 0).repeat(8, 1)  # which JPEG keeps exactly
    Image.fromarray(blocks).save(
        tmp_path / name, exif=exif, **{"quality": 100} if "jpg" in name else {}
    )
    expected = torch.from_numpy(blocks).rot90(turns) / 255
    assert torch.equal(demo.load_image(tmp_path / name)[0], expected)


def test_a_long_strip_is_shrunk_to_a_row(tmp_path):
    Image.new("1", (5001, 2), 1).save(tmp_path / "strip.png")
    assert torch.equal(demo.load_image(tmp_path / "strip.png"), torch.ones(3, 1, 1024))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.jpg", "cannot read missing.jpg: No such file"),
        (".", r"cannot read \.: "),
        ("notes.txt", "notes.txt is not an image"),
        ("cut.jpg", "cannot read cut.jpg: .*truncated"),
        ("dot.png -o nowhere/out.png", "cannot write nowhere/out.png: No such file"),
    ],
)
def test_demo_explains_bad_files(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "cut.jpg").write_bytes(demo.SAMPLE.read_bytes()[:20000])
    Image.new("L", (1, 1)).save("dot.png")
    with pytest.raises(SystemExit, match=f"error: {message}"):
        main(["demo", *arguments.split()])


def test_demo_names_the_missing_extra(monkeypatch):
    monkeypatch.delattr(aa_kernels._cli, "demo")
    monkeypatch.delitem(sys.modules, "aa_kernels._cli.demo")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match=r"`demo` extra .*matplotlib.*pip install"):
        main(["demo"])
