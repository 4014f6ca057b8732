"""The models behind the files in `stored/`, which every later release must load.

To store a new format, build that commit and run this file with it, giving it a folder.
"""

import sys
from pathlib import Path

import antialiased_cnns
import torch
from networks import EveryLayer
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

import aa_kernels as aa

CONVERSIONS = {
    "gfc": {"min_channels": 4, "max_pool": True},
    "gfc-after": {"min_channels": 0, "placement": "after"},
    **{m: {"method": m} for m in ("aa_resnet", "blurpool", "avgpool", "aps", "lps", "tips")},
    "aps-conv": {"method": "aps", "polyphase_conv": True},
}
NAMES = [*CONVERSIONS, "fused", "folded", "every-layer"]
EXPORTED = ["gfc", "aps", "every-layer"]


def tiny_resnet():
    with torch.device("meta"):
        model = ResNet(BasicBlock, (1, 1, 1, 1))
    model.conv1, model.bn1 = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4)
    shortcut = nn.Sequential(nn.Conv2d(4, 4, 1, 2, bias=False), nn.BatchNorm2d(4))
    model.layer2, model.fc = nn.Sequential(BasicBlock(4, 4, 2, shortcut)), nn.Linear(4, 3)
    model.layer1 = model.layer3 = model.layer4 = nn.Identity()
    return model


def build(name):
    if name == "every-layer":
        return EveryLayer().eval()
    if name == "fused":
        layers = nn.Conv2d(3, 4, 1), nn.MaxPool2d(2, 1), antialiased_cnns.BlurPool(4)
        return aa.fuse(nn.Sequential(*layers)).eval()
    if name == "folded":
        conv, norm = aa.nn.BlurConv2d(3, 4, 3, 2, 1, placement="after"), nn.BatchNorm2d(4)
        nn.init.normal_(norm.bias)
        return nn.utils.fuse_conv_bn_eval(conv.eval(), norm.eval())
    return aa.antialias(tiny_resnet(), **CONVERSIONS[name]).eval()


def main(folder):
    torch.manual_seed(0)
    models, x = {name: build(name) for name in NAMES}, torch.randn(2, 3, 10, 13)
    with torch.no_grad():
        outputs = {name: model(x) for name, model in models.items()}
    states = {name: model.state_dict() for name, model in models.items()}
    torch.save({"x": x, "outputs": outputs, "states": states}, folder / "state_dicts.pt")
    traced = {name: torch.fx.symbolic_trace(models[name]) for name in ("aps", "lps", "tips")}
    torch.save({"models": models, "traced": traced}, folder / "pickled.pt")
    for name in EXPORTED:
        program = torch.export.export(models[name], (x,))
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        torch.export.save(program, folder / f"{name}.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
