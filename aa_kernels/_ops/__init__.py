"""The primitives, registered under `torch.ops.aa_kernels`. Their last argument names a backend."""

from .blur import blur, blur_transpose
from .blur_axes import blur_axes
from .conv.op import blur_conv
from .max_blur import max_blur
from .polyphase import choose_phase, polyphase_pool
from .power import signed_pow

__all__ = [
    "blur",
    "blur_axes",
    "blur_conv",
    "blur_transpose",
    "choose_phase",
    "max_blur",
    "polyphase_pool",
    "signed_pow",
]
