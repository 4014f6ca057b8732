"""Keeps a layer's outputs when a tool folds a norm, `scale * y + shift`, into its parameters.

The tool assigns `scale * weight`, and then `scale * bias + shift`. That is right only if the bias
is the layer's last step. Where a blur over zeros follows, a shift of 1 reaches a corner as 0.5; and
where a sampler follows, it changes the choice. So such a layer notices the two assignments, takes
the norm out of its parameters in each call, and applies it last.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._plain import widen
from ._guard import GuardedConv, refuse

NORM = "folded_norm"  # A buffer [2, C]: the scale, and the part of the bias that is not the shift.
_SCALE = "_scale_of_new_weight"


class FoldableConv(GuardedConv):
    def after_bias(self) -> Literal["nothing", "linear", "other"]:
        """What the layer does after adding its bias; a blur that keeps constants is nothing."""
        return "nothing"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # Sharding swaps in tensor subclasses on every call.
        is_replaced = name in ("weight", "bias") and name in self._parameters
        if is_replaced and type(param) is nn.Parameter and self.after_bias() != "nothing":
            old = self._parameters[name]
            if name == "bias":
                self._notice_bias(old, param)
            elif type(old) is nn.Parameter and not self.training:
                vars(self)[_SCALE] = _scale_between(old.detach(), param.detach())
        super().register_parameter(name, param)

    def _notice_bias(self, old: Tensor | None, new: Tensor) -> None:
        scale, is_linear = vars(self).pop(_SCALE, None), self.after_bias() == "linear"
        if scale is None and old is not None:
            return
        ones = torch.ones_like(new.detach())
        before, inner = self._buffers.get(NORM, (ones, 0 * ones if old is None else old.detach()))  # type: ignore[misc]
        scale = ones * torch.nan if scale is None else scale
        inner = torch.where(inner == 0, inner, inner * scale)
        norm = torch.stack((ones if is_linear else before * scale, inner))
        if not norm.is_meta and not (norm.isfinite().all() and norm[0].all()):
            refuse(type(self).__name__, "its new bias cannot be told from a folded norm")
        self.register_buffer(NORM, norm.to(new.dtype))

    def parameters_without_norm(self) -> tuple[Tensor, Tensor | None]:
        if NORM not in self._buffers:
            return self.weight, self.bias
        norm: Any = self.folded_norm
        return self.weight / self._by_channel(norm[0])[..., None], norm[1] / norm[0]

    def apply_norm(self, y: Tensor) -> Tensor:
        if NORM not in self._buffers:
            return y
        norm: Any = self.folded_norm
        result: Tensor = y * self._by_channel(norm[0]) + self._by_channel(self.bias - norm[1])
        return result.to(y.dtype)

    def _by_channel(self, values: Tensor) -> Tensor:
        return values[(slice(None), *[None] * self.rank)]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A bias means what it meant in the layer that saved it."""
        if prefix + NORM in state and NORM not in self._buffers and self.bias is not None:
            self.register_buffer(NORM, self.bias.new_empty((2, self.out_channels)))
        elif prefix + NORM not in state and prefix + "bias" in state:
            self._buffers.pop(NORM, None)
        super()._load_from_state_dict(state, prefix, *rest)


def _scale_between(old: Tensor, new: Tensor) -> Tensor | None:
    """The factor for each output channel that turns `old` into `new`, if there is one."""
    if old.shape != new.shape or old.device != new.device or old.is_meta or torch.equal(old, new):
        return None
    before, after = widen(old.flatten(1)), widen(new.flatten(1))
    place = before.abs().argmax(1, keepdim=True)
    scale = after.gather(1, place) / before.gather(1, place)
    error = (after - before * scale.nan_to_num()).abs()
    limits = torch.finfo(new.dtype)
    bound = 4 * limits.eps * after.abs().amax(1, keepdim=True) + limits.tiny
    return scale[:, 0] if (error <= bound).all() else None
