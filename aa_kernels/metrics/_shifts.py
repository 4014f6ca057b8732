"""The three ways to shift a batch of images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.geometry import Pair

SHIFTS = ("zeros", "circular", "crop")


@dataclass(frozen=True)
class Shifter:
    """Shows the model a `window` of each image, moved by 0 to `max_shift` pixels an axis."""

    mode: str
    window: Pair
    max_shift: Pair

    def unshifted(self, images: Tensor) -> Tensor:
        top, left = ((size - kept) // 2 for size, kept in zip(images.shape[2:], self.window))
        return images[..., top : top + self.window[0], left : left + self.window[1]]

    def shifted(self, images: Tensor, draws: Tensor) -> Tensor:
        """`draws` is `[N, 2]`, uniform in [0, 1): each image's share of `max_shift`."""
        for axis, (kept, limit) in enumerate(zip(self.window, self.max_shift)):
            dim, size = axis + 2, images.shape[axis + 2]
            offsets = (draws[:, axis, None] * (limit + 1)).long().to(images.device)
            # Crops lie around the centre, so that a small max_shift stays near the unshifted one.
            start = (size - kept + limit) // 2 if self.mode == "crop" else 0
            source = torch.arange(start, start + kept, device=images.device) - offsets
            source = source[:, None, :, None] if axis == 0 else source[:, None, None, :]
            images = images.take_along_dim(source % size, dim)
            if self.mode == "zeros":
                images = images.masked_fill(source < 0, 0)
        return images


def shifter(mode: str, size: Pair, max_shift: Pair | None, crop: Pair | None) -> Shifter:
    """Fills in the GFC paper's defaults for images of `size`."""
    eighth = size[0] // 8, size[1] // 8
    window, room = size, eighth
    if mode == "crop":
        window = crop or (size[0] - eighth[0], size[1] - eighth[1])
        room = size[0] - window[0], size[1] - window[1]
        if min(room) < 0:
            raise ValueError(f"crop must fit in images of size {size}, got {window}")
        if max_shift and any(limit > spare for limit, spare in zip(max_shift, room)):
            raise ValueError(
                f"max_shift must be at most {room} to crop {window} from {size}, got {max_shift}"
            )
    if max_shift is None and max(room) == 0:
        raise ValueError(
            f"images of size {size} leave no shift by default; pass max_shift, or a smaller crop"
        )
    return Shifter(mode, window, max_shift or room)
