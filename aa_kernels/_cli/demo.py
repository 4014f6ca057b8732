"""Runs the main ops on a photograph, and pictures plain beside anti-aliased downsampling."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from .. import functional, reference
from .._backends.explaining import explain
from .._backends.registry import AUTO, PORTABLE, requesting
from .._core.timing import race
from ..filters import binomial

SAMPLE = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
LONGEST_SIDE = 1024  # Larger images are shrunk to this.
CHANNELS = 32
HALVINGS = 3


class FileError(Exception):
    """The image cannot be read, or the picture cannot be written."""


def run(path: Path | None, output: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    image = load_image(path or SAMPLE).to(device)
    print(f"Image: {(path or SAMPLE).name}, {image.shape[2]} x {image.shape[1]}")
    print(f"Backend: {explain(functional.blur_pool2d, image)[0].backend} on {device}")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        _compare_ops(image)
    try:
        _draw(image).savefig(output, dpi=100, format=output.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise FileError(f"cannot write {output}: {_reason(error)}") from error
    print(f"Wrote {output}: plain and anti-aliased downsampling side by side")


def load_image(path: Path) -> Tensor:
    """The upright image on white, as RGB [3, H, W] between 0 and 1."""
    try:
        # Given a name, Pillow maps an uncompressed TIFF, and scrambles one that is turned.
        with path.open("rb") as file, Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
    except UnidentifiedImageError as error:
        raise FileError(f"{path} is not an image in a format that Pillow reads") from error
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise FileError(f"cannot read {path}: {_reason(error)}") from error
    if image.mode.startswith(("I", "F")):  # Over 8 bits a sample, which Pillow's convert clips.
        values = np.nan_to_num(np.asarray(image, dtype=np.float64)).clip(min=0)
        image = Image.fromarray((values / (values.max() or 1) * 255).round().astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    scale = min(LONGEST_SIDE / max(image.size), 1)  # `thumbnail` can round a side down to 0.
    image = image.resize([max(round(side * scale), 1) for side in image.size])
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _compare_ops(image: Tensor) -> None:
    generator = torch.Generator().manual_seed(0)

    def weight(inputs: int) -> Tensor:
        values = torch.randn(CHANNELS, inputs, 3, 3, generator=generator)
        return values.to(image.device) / math.sqrt(9 * inputs)

    # The ops belong inside a network, so they get the maps of a random first layer.
    maps = F.conv2d(image[None] - 0.5, weight(3), stride=2, padding=1).contiguous()
    exponent = torch.linspace(2, 3, CHANNELS, device=image.device).view(-1, 1, 1)
    calls: dict[str, dict[str, Any]] = {
        "blur_conv2d": {"x": maps, "weight": weight(CHANNELS), "stride": 2, "padding": 1},
        "polyphase_pool2d": {"x": maps},
        "signed_pow": {"x": maps, "exponent": exponent},
        "polyphase_conv2d": {"x": maps, "weight": weight(CHANNELS), "exponent": exponent},
    }
    print(f"Forward + backward on float32 maps {list(maps.shape)}, against plain PyTorch:\n")
    print(f"{'op':<18}{'error':>9}{'ms':>10}{'PyTorch ms':>15}{'speed-up':>11}")
    for name, arguments in calls.items():
        op, twin = getattr(functional, name), getattr(reference, name)
        error = _relative_error(op, twin, arguments)
        ours, theirs = _milliseconds(op, arguments)
        print(f"{name:<18}{error:>9.1e}{ours:>10.2f}{theirs:>15.2f}{theirs / ours:>10.1f}x")
    print("\nThe error is the largest in the output and gradients, relative to float64.")


def _forward_and_backward(
    op: Callable[..., Any], arguments: dict[str, Any], dtype: torch.dtype, **fixed: Tensor
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The output and its gradients; and the phase, as a keyword argument, if there is one."""
    leaves = {
        name: value.detach().to(dtype).requires_grad_()
        for name, value in arguments.items()
        if isinstance(value, Tensor)
    }
    result = op(**(arguments | leaves | fixed))
    y, phase = (result[0], {"phase": result[1]}) if isinstance(result, tuple) else (result, {})
    return [y.detach(), *torch.autograd.grad(y, list(leaves.values()), y.detach())], phase


def _relative_error(
    op: Callable[..., Any], twin: Callable[..., Any], arguments: dict[str, Any]
) -> float:
    results, phase = _forward_and_backward(op, arguments, torch.float32)
    # A smooth image's components can tie within rounding, so the reference follows our choice.
    exact, _ = _forward_and_backward(twin, arguments, torch.float64, **phase)
    return max(
        float((result - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30))
        for result, wanted in zip(results, exact, strict=True)
    )


def _milliseconds(op: Callable[..., Any], arguments: dict[str, Any]) -> list[float]:
    """On the kernels, and in plain PyTorch that is written for speed."""

    def call(backend: str) -> None:
        with requesting(backend):
            _forward_and_backward(op, arguments, torch.float32)

    call(PORTABLE)
    seconds = race({backend: partial(call, backend) for backend in (AUTO, PORTABLE)}, 0.1)
    return [each * 1e3 for each in seconds.values()]


def _rings(size: int, device: torch.device) -> Tensor:
    """A zone plate, whose rings get finer outwards. Any other pattern in it is an alias."""
    position = torch.arange(size, device=device) - size / 2
    squared_radius = position[:, None] ** 2 + position**2
    return (0.5 + 0.5 * torch.cos(squared_radius * math.pi / (2.5 * size))).expand(3, -1, -1)


def _draw(image: Tensor) -> Figure:
    factor = 2**HALVINGS
    titles = (
        "Input",
        f"Plain stride {factor}\njagged edges, false patterns",
        f"blur_pool2d, {HALVINGS} times\nanti-aliased",
    )
    aspect = min(max(image.shape[1] / image.shape[2], 0.4), 1.5)
    figure = Figure(figsize=(13, 4.3 * (1 + aspect) + 0.6), layout="constrained")
    panels = figure.subplots(2, 3, height_ratios=(aspect, 1))
    for row, source in zip(panels, (image, _rings(512, image.device))):
        smooth = source
        for _ in range(HALVINGS):
            smooth = functional.blur_pool2d(smooth, binomial(5))
        for axes, picture in zip(row, (source, source[:, ::factor, ::factor], smooth)):
            pixels = picture.permute(1, 2, 0).clamp(0, 1).cpu().numpy()
            axes.imshow(pixels, interpolation="antialiased" if picture is source else "nearest")
            axes.set_axis_off()
    for axes, title in zip(panels[0], titles):
        axes.set_title(title, fontsize=14)
    return figure
