"""A max filter followed by a blur. The backward pass finds the maxima again in the input."""

from typing import Any, NamedTuple

from torch import Tensor

from .._core import checks as check
from .._core.geometry import Blur, Pool
from .._core.layout import dense_layout, is_channels_last
from .._core.op import Call, Gradients, Op, adjoint
from .._core.problems import PoolProblem


class MaxBlurOptions(NamedTuple):
    pool: Pool
    blur: Blur


class MaxBlur(Op[MaxBlurOptions]):
    """The blur of the maxima over `pool`, where NaN wins."""

    signature = "max_blur(Tensor x, Pool pool, Blur blur) -> Tensor"
    options = MaxBlurOptions

    def define(self, steps: Any, options: MaxBlurOptions, x: Tensor) -> Any:
        return steps.max_blur(x, *options)

    def check(self, options: MaxBlurOptions, x: Tensor) -> Call:
        (pool, window), last = check.max_blur(x, *options), is_channels_last(x)
        problem = PoolProblem(x.shape[0], x.shape[1], x.dtype, last, False, window, pool)
        output = dense_layout(problem.output_shape, last)
        return Call(problem, (dense_layout(x.shape, last),), (output,))

    def backward(self, ctx: Any, options: MaxBlurOptions, grad: Tensor) -> Gradients:
        return (max_blur_backward((grad, *ctx.saved_tensors), options, ctx.backend),)


class MaxBlurBackward(Op[MaxBlurOptions]):
    """Each maximum's gradient goes to its window's last NaN, or else its first maximum."""

    signature = "max_blur_backward(Tensor grad, Tensor x, Pool pool, Blur blur) -> Tensor"
    options = MaxBlurOptions

    def define(self, steps: Any, options: MaxBlurOptions, grad: Tensor, x: Tensor) -> Tensor:
        return adjoint(lambda maps: steps.max_blur(maps, *options), x, grad)

    def check(self, options: MaxBlurOptions, grad: Tensor, x: Tensor) -> Call:
        problem, (maps,), (pooled,) = max_blur.check(options, x)
        check.matches("grad", grad, x, pooled.shape)
        assert maps
        return Call(problem, (pooled, maps), (maps,))


max_blur = MaxBlur()
max_blur_backward = MaxBlurBackward()
