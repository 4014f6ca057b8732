"""What the modules share."""

from typing import Any, ClassVar, NoReturn

import torch

from .._core.checks import UNFUSE_FIRST

Device = torch.device | str | int | None


class NotScriptable(torch.nn.Module):
    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(f"TorchScript cannot compile a {type(self).__name__}; {UNFUSE_FIRST}")


class Stateless(NotScriptable):
    """A layer without tensors: its taps are Python floats, which no cast or `to_empty` can spoil.

    Such layers take `device` and `dtype`, and have `reset_parameters`, so that code which builds
    or initialises a model can treat them like any other.
    """

    shown: ClassVar[tuple[str, ...]]

    def reset_parameters(self) -> None:
        """There is nothing to initialise."""

    def extra_repr(self) -> str:
        return describe(self, self.shown)


def describe(module: object, names: tuple[str, ...]) -> str:
    """The named options of `module` for its repr, less those that are None or False."""
    parts = []
    for name in names:
        value = getattr(module, name)
        if value is None or value is False:
            continue
        if name == "taps":
            value = _rounded(value)
        parts.append(f"{name}={value!r}")
    return ", ".join(parts)


def _rounded(taps: Any) -> Any:
    return tuple(map(_rounded, taps)) if hasattr(taps, "__len__") else taps and float(f"{taps:.4g}")
