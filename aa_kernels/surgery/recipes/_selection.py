"""Which layers a recipe may touch."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

Selector = str | Sequence[str] | Callable[[str, nn.Module], bool]


def select(
    layers: Mapping[str, nn.Module], include: Selector | None, exclude: Selector | None
) -> list[nn.Module]:
    """The layers that `include` picks (all by default) and `exclude` does not."""
    included = set(layers) if include is None else _pick(layers, "include", include)
    excluded = set() if exclude is None else _pick(layers, "exclude", exclude)
    return [layer for name, layer in layers.items() if name in included and name not in excluded]


def _pick(layers: Mapping[str, nn.Module], option: str, selector: Selector) -> set[str]:
    if callable(selector) and not isinstance(selector, (nn.Module, type)):
        return {name for name, layer in layers.items() if selector(name, layer)}
    patterns = [selector] if isinstance(selector, str) else selector
    if not isinstance(patterns, (tuple, list, set)) or not all(
        isinstance(p, str) for p in patterns
    ):
        raise TypeError(
            f"{option} must be a name pattern, a list of them, or a function of (name, layer), "
            f"got {selector!r:.60}"
        )
    picked = set()
    for pattern in patterns:
        names = {n for n in layers if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not names:
            raise ValueError(f"{option} pattern {pattern!r} matches no module of the model")
        picked |= names
    return picked
