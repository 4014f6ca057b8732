"""Low-pass filters, as tuples of taps that sum to 1."""

import math
from numbers import Real

from ._core.arguments import integer
from ._core.geometry import MAX_TAPS, Taps, check_range


def gaussian(size: int = 3, sigma: float = 1.2) -> Taps:
    """Normalised samples of a centred Gaussian with standard deviation `sigma`."""
    size = _size(size)
    if isinstance(sigma, bool) or not isinstance(sigma, (float, Real)):
        raise TypeError(f"sigma must be a number, got {sigma!r}")
    if not sigma > 0:
        raise ValueError(f"sigma must be positive, got {sigma!r}")
    squares = [(index - (size - 1) / 2) ** 2 for index in range(size)]
    # Relative to the central tap, so that a tiny sigma cannot underflow every sample.
    centre, width = min(squares), float(sigma)
    samples = [math.exp((centre - square) / width / width / 2) for square in squares]
    total = sum(samples)
    return tuple(sample / total for sample in samples)


def binomial(size: int = 3) -> Taps:
    """A normalised row of Pascal's triangle."""
    order = _size(size) - 1
    return tuple(math.comb(order, index) / 2**order for index in range(order + 1))


def box(size: int) -> Taps:
    """The mean filter."""
    size = _size(size)
    return (1 / size,) * size


def _size(size: int) -> int:
    size = integer("size", size)
    check_range("size", (size,), 1, MAX_TAPS)
    return size


BINOMIAL_3 = binomial(3)
GAUSSIAN_3 = gaussian(3, 1.2)
