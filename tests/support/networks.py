"""A network of all our layers, and a training step, for the integration tests."""

import torch
from cases import assert_close
from torch import nn

import aa_kernels as aa


class EveryLayer(nn.Module):
    """A small network with each of our modules, and an in-place ReLU after each."""

    def __init__(self):
        super().__init__()
        self.before = aa.nn.BlurConv2d(3, 8, 3, 2, 1)
        self.max_blur = aa.nn.MaxBlurPool2d(3, pool_padding=1)
        self.after = aa.nn.BlurConv2d(8, 8, 3, 2, 1, groups=8, placement="after")
        self.conv = aa.nn.PolyphaseConv2d(8, 8, 3, exponent_shape=(8, 1, 1), return_phase=True)
        self.shortcut = aa.nn.PolyphasePool2d()
        self.unpool = aa.nn.PolyphaseUnpool2d()
        self.choose = aa.nn.PolyphasePool2d(p=1)
        self.power = aa.nn.LearnablePow((8, 1, 1), residual=True)
        self.blur = aa.nn.BlurPool2d()
        self.blur3d = aa.nn.BlurPool3d(pad_mode="replicate")
        self.blur1d = aa.nn.BlurPool1d(pad_mode="circular")
        self.relu = nn.ReLU(inplace=True)
        for exponent in (self.conv.exponent, self.power.exponent):
            nn.init.uniform_(exponent, 2, 3)

    def forward(self, x):
        # Side by side, because symbolic sizes get slow to trace as strided layers pile up.
        x = self.relu(self.before(x))
        y, phase = self.conv(x)
        outputs = [y, self.shortcut(x, phase), self.unpool(y, phase)]
        outputs += [f(x) for f in (self.max_blur, self.after, self.choose, self.power, self.blur)]
        outputs += self.blur3d(x.unflatten(1, (2, 4))), self.blur1d(x.flatten(2))
        return torch.cat([self.relu(output).flatten(1) for output in outputs], dim=1)


def loss_of(y):
    return y.double().square().mean()


def training_step(model, x, call=None):
    """The output, then the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    y = model(x) if call is None else call(x)
    return y, *torch.autograd.grad(loss_of(y), [x, *model.parameters()])


def assert_all_close(actual, expected, tolerance):
    for index, (first, second) in enumerate(zip(actual, expected, strict=True)):
        assert_close(first, second, tolerance, f"tensor {index}")
