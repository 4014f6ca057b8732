"""The backends that can run here."""

import importlib.util

import torch

import aa_kernels as aa
from aa_kernels._backends import registry
from aa_kernels._core import op

# Listed by what the machine has, not by what loads, so that a broken backend fails its tests.
BACKENDS = ["cpp"]
if importlib.util.find_spec("triton"):
    BACKENDS.append("triton")
if torch.cuda.is_available() and importlib.util.find_spec("aa_kernels._cuda_kernels"):
    BACKENDS.append("cuda")


class Backend:
    def __init__(self, name):
        self.name = name
        self.kernels = registry.require(name)
        self.device = self.kernels.device_type
        self.interpreted = name == "triton" and self.device == "cpu"

    def use(self):
        return aa.use_backend(self.name)

    def force_route(self, route, monkeypatch):
        reason = None if route == "fused" else "a test says so"
        monkeypatch.setattr(op, "plans", {})
        monkeypatch.setattr(self.kernels, "why_staged", lambda *_: reason)
        cost = 10**18 if route == "unfused" else -(10**18)
        monkeypatch.setattr(self.kernels, "products_per_launch", cost)
