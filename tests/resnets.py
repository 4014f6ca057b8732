"""Pretrained ResNets for the integration tests."""

import functools

import timm
import torch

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
