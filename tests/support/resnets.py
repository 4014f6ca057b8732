"""Pretrained and small ResNets, and a way to run them by hand."""

import copy
import functools
from typing import NamedTuple

import timm
import torch
import torchvision
from timm.models import resnet as timm_resnet
from torch import nn

import aa_kernels as aa


@functools.cache
def _pretrained_weights():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()


def pretrained_resnet(**options):
    """With trained weights, activations have a realistic range and the logits mean something."""
    with torch.device("meta"):
        model = timm.create_model("resnet18", **options)
    model.to_empty(device="cpu").load_state_dict(_pretrained_weights())
    return model.eval()


def converted_resnet():
    """Has `BlurConv2d` in its shortcuts, `BlurPool2d` on its main path and `MaxBlurPool2d`."""
    return aa.antialias(aa.fuse(pretrained_resnet(aa_layer=aa.nn.BlurPool2d)))


def gfc_resnet():
    return aa.antialias(pretrained_resnet())


def _short_torchvision(block, **options):
    """Its first two stages, which hold every kind of layer."""
    with torch.device("meta"):
        model = torchvision.models.ResNet(block, (1, 1, 1, 1), **options)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128 * block.expansion, 5)
    for layer in model.to_empty(device="cpu").modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    return model


def _narrow_timm(block, stages=2, **options):
    channels = (8, 16, 16, 24)[:stages]
    model = timm_resnet.ResNet(
        block, (1,) * stages, 5, channels=channels, stem_width=4, zero_init_last=False, **options
    )
    for number in range(stages + 1, 5):
        setattr(model, f"layer{number}", nn.Sequential())
    return model


def _small_image_resnet():
    model = _narrow_timm(timm_resnet.BasicBlock, stages=4)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


SMALL_RESNETS = {
    "torchvision-basic": lambda: _short_torchvision(torchvision.models.resnet.BasicBlock),
    "torchvision-resnext": lambda: _short_torchvision(
        torchvision.models.resnet.Bottleneck, groups=4, width_per_group=4
    ),
    "timm-basic": lambda: _narrow_timm(timm_resnet.BasicBlock, stem_type="deep"),
    "timm-wide-se": lambda: _narrow_timm(
        timm_resnet.Bottleneck, base_width=128, down_kernel_size=3, block_args={"attn_layer": "se"}
    ),
    "timm-rs": lambda: _narrow_timm(
        timm_resnet.Bottleneck, stem_type="deep_tiered", avg_down=True, replace_stem_pool=True
    ),
    "small-image": _small_image_resnet,
}


def small_resnet(name="timm-basic"):
    """In evaluation mode, with norms that are far from the identity."""
    model = SMALL_RESNETS[name]()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.uniform_(norm.weight, 1, 2)
            nn.init.normal_(norm.bias, std=0.1)
    return model.eval()


def plain_forward(model, x, stem_conv, stem_pool, block):
    """Runs an unconverted ResNet, with the given functions at its strided layers and blocks."""

    def run(layers, x):
        for layer in layers:
            if isinstance(layer, nn.Sequential):
                x = run(layer, x)
            elif getattr(layer, "stride", 1) in (1, (1, 1)):
                x = layer(x)
            elif hasattr(layer, "downsample"):
                x = block(*_block_parts(layer), x)
            else:
                x = (stem_conv if layer is first else stem_pool)(layer, x)
        return x

    first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    activation = model.relu if hasattr(model, "relu") else model.act1
    stages = model.layer1, model.layer2, model.layer3, model.layer4
    features = run([model.conv1, model.bn1, activation, model.maxpool, *stages], x)
    return model.fc(features.mean((2, 3)))


class BlockParts(NamedTuple):
    """A strided block: `before`, `conv`, `norm_act`, `after`, the sum, and `activation`."""

    before: nn.Module
    conv: nn.Conv2d
    norm_act: nn.Module
    after: nn.Module
    activation: nn.Module


def _block_parts(block):
    """The main path, then the shortcut's pool or None, convolution and norm."""
    act = block.relu if hasattr(block, "relu") else block.act1
    steps = [block.conv1, block.bn1, act, block.conv2, block.bn2]
    if hasattr(block, "conv3"):
        steps += act, block.conv3, block.bn3
    if getattr(block, "se", None) is not None:
        steps.append(block.se)
    at, steps = 3 if hasattr(block, "conv3") else 0, nn.Sequential(*steps)
    main = BlockParts(steps[:at], steps[at], steps[at + 1 : at + 3], steps[at + 3 :], act)
    return main, [None, *block.downsample][-3:]


def unstrided(conv, x):
    """`conv` at stride 1."""
    twin = copy.copy(conv)
    twin.stride = (1, 1)
    return twin(x)


RECIPES = {
    "gfc": {"min_channels": 4},
    "gfc-after": {"min_channels": 0, "placement": "after", "max_pool": True, "taps": aa.box(3)},
    "aa_resnet": {"method": "aa_resnet"},
    "blurpool": {"method": "blurpool"},
    "avgpool": {"method": "avgpool"},
    "aps": {"method": "aps"},
    "aps-conv": {"method": "aps", "polyphase_conv": True, "taps": aa.binomial(3)},
    "lps": {"method": "lps", "hidden_channels": 4},
    "tips": {"method": "tips"},
}
FIXED_RECIPES = list(RECIPES)[:5]


def by_recipe(recipe, name="timm-basic"):
    return aa.antialias(small_resnet(name), **RECIPES[recipe])


def with_statistics(model, x):
    """In evaluation mode, with norms that scale and shift, and that keep the signal alive."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.uniform_(norm.weight, 0.3, 0.8)
            nn.init.normal_(norm.bias, std=0.5)
            norm.momentum = 1.0
    with torch.no_grad():
        model.train()(x)
    return model.eval()


def without_records(state):
    return {key: value for key, value in state.items() if "aa_kernels_restore" not in key}
