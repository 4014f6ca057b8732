"""The backends that can run here."""

import importlib.util

import torch

import aa_kernels as aa
from aa_kernels._backends import registry

# Listed by what the machine has, not by what loads, so that a broken backend fails its tests.
BACKENDS = ["cpp"]
if importlib.util.find_spec("triton"):
    BACKENDS.append("triton")
if torch.cuda.is_available() and importlib.util.find_spec("aa_kernels._cuda_kernels"):
    BACKENDS.append("cuda")


class Backend:
    def __init__(self, name):
        self.name = name
        self.kernels = registry._require(name)
        self.device = self.kernels.device_type
        self.interpreted = name == "triton" and self.device == "cpu"

    def use(self):
        return aa.use_backend(self.name)

    def force_route(self, route, monkeypatch):
        fuses = self.kernels.can_fuse if route == "fused" else lambda *_: False
        monkeypatch.setattr(self.kernels, "fuses", fuses)
        cost = 10**18 if route == "unfused" else -(10**18)
        monkeypatch.setattr(self.kernels, "products_per_launch", cost)
