"""What a backend provides."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._core.geometry import Window

ConvPass = Literal["forward", "input_grad", "weight_grad"]


class ConvProblem(NamedTuple):
    """A blur followed by a convolution, without the tensors."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    channels_last: bool
    has_phase: bool  # The phase belongs to `conv`.
    blur: Window
    conv: Window  # slides over the output of `blur`
    outer: Window | None = None  # a second blur, over the output of `conv`

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.in_channels, self.blur.rows.size, self.blur.cols.size

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        last = self.outer or self.conv
        return self.batch, self.out_channels, last.rows.out, last.cols.out

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    @property
    def products(self) -> int:
        """The multiply-adds of the convolution, taken literally."""
        rows, cols = self.conv.rows, self.conv.cols
        per_output = self.in_channels // self.groups * rows.width * cols.width
        return self.batch * self.out_channels * rows.out * cols.out * per_output


class Kernels(ABC):
    """The kernels of one backend. Each fills every element of the outputs that it is handed.

    Callers have checked everything, and no tensor is empty. The 4-D tensors of one call share a
    dtype and device, and are all dense in the layout that `channels_last` names; they may start
    at any address. A weight is dense in either layout, on its own. `phase` is contiguous int64
    [N, 2] and may hold any values. `Axis` states how a window reads its input. Results must not
    vary from run to run.
    """

    device_type: str
    description: str  # for `python -m aa_kernels info`
    takes_outer_blur = False  # Otherwise the convolution kernels only see problems without one.
    products_per_launch = 10**9  # the multiply-adds that take as long as calling one op

    @abstractmethod
    def blur(
        self, x: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window
    ) -> None:
        """Each output is the sum of its window's samples times the row and column taps."""

    @abstractmethod
    def blur_transpose(
        self, grad: Tensor, phase: Tensor | None, out: Tensor, channels_last: bool, window: Window
    ) -> None:
        """The adjoint of `blur`: `grad` has the shape of its output, `out` that of its input."""

    @abstractmethod
    def choose_phase(
        self, x: Tensor, phase: Tensor, channels_last: bool, window: Window, p: float
    ) -> None:
        """Writes the `phase` at which each sample's unrounded `blur` has the largest `p`-norm."""

    def polyphase_pool(
        self, x: Tensor, phase: Tensor, out: Tensor, channels_last: bool, window: Window, p: float
    ) -> None:
        """`choose_phase`, then `blur` at that phase."""
        self.choose_phase(x, phase, channels_last, window, p)
        self.blur(x, phase, out, channels_last, window)

    @abstractmethod
    def max_blur(
        self, x: Tensor, out: Tensor, channels_last: bool, pool: Window, window: Window
    ) -> None:
        """`blur` of the maxima over `pool`, where NaN wins."""

    @abstractmethod
    def max_blur_backward(
        self,
        grad: Tensor,
        x: Tensor,
        out: Tensor,
        channels_last: bool,
        pool: Window,
        window: Window,
    ) -> None:
        """Each maximum's gradient goes to its window's last NaN, or else its first maximum."""

    @abstractmethod
    def signed_pow(
        self, x: Tensor, exponent: Tensor, out: Tensor, inner: int, residual: bool
    ) -> None:
        """Treats the memory of `x` and `out` as [outer, exponent.numel(), inner].

        They are dense and laid out alike, of any rank, and may be one tensor. `exponent` is dense
        in the order of that middle dimension, in the dtype of sums.
        """

    @abstractmethod
    def signed_pow_backward(
        self,
        grad: Tensor,
        x: Tensor,
        exponent: Tensor,
        grad_x: Tensor,
        grad_exponent: Tensor,
        inner: int,
        residual: bool,
    ) -> None:
        """`grad` and `grad_x` are laid out as `x`, and `grad_exponent` as `exponent`."""

    @abstractmethod
    def can_fuse(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        """Whether a one-pass kernel exists, for tensors of the dtype and device of `x`."""

    def fuses(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        """Whether to run that kernel, rather than `blur` and then a bare convolution."""
        return self.can_fuse(step, problem, x)

    def convolves(self, step: ConvPass, problem: ConvProblem, x: Tensor) -> bool:
        """Whether that kernel also beats PyTorch's convolution on a problem without a blur."""
        return False

    def convolution_dtype(
        self, step: ConvPass, problem: ConvProblem, dtype: torch.dtype
    ) -> torch.dtype:
        """The dtype in which to hand PyTorch a problem without a blur, for tensors of `dtype`."""
        return dtype

    @abstractmethod
    def blur_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        exponent: Tensor | None,
        phase: Tensor | None,
        out: Tensor,
        problem: ConvProblem,
    ) -> None:
        """Blur, convolution, bias and signed power in one pass.

        `bias` is contiguous. `exponent` is in the dtype of sums, expanded to the shape of `out`
        with any strides. An output whose position is out of range in zeros mode gets no bias.
        """

    def blur_conv_input_grad(
        self, grad: Tensor, weight: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
    ) -> None:
        """The adjoint of `blur_conv` in `x`. Needed only where `can_fuse` says so."""
        raise NotImplementedError

    def blur_conv_weight_grad(
        self, grad: Tensor, x: Tensor, phase: Tensor | None, out: Tensor, problem: ConvProblem
    ) -> None:
        """The adjoint of `blur_conv` in `weight`. Needed only where `can_fuse` says so."""
        raise NotImplementedError
