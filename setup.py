"""Builds the kernels. Metadata is in pyproject.toml."""

import os
import platform
from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

# The stable ABI of torch 2.11: one build runs on that release and every later one.
STABLE_ABI = ["-DTORCH_TARGET_VERSION=0x020b000000000000", "-std=c++17"]
CXX_FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-Wno-psabi"]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def cpu_library(name: str, flags: list[str]) -> Extension:
    return CppExtension(
        f"aa_kernels._cpu_{name}",
        sorted(glob("csrc/cpu/*.cpp")),
        depends=glob("csrc/common/*.h") + glob("csrc/cpu/*.h"),
        extra_compile_args=STABLE_ABI + CXX_FLAGS + flags,
        py_limited_api=True,  # Keeps libtorch_python, which is not stable, off the link line.
    )


class SeparateBuilds(BuildExtension):
    """Gives each library its own object directory, since they compile the same sources."""

    def build_extension(self, extension: Extension) -> None:
        shared = self.build_temp
        self.build_temp = os.path.join(shared, extension.name)
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = shared


setup(
    ext_modules=[
        Pybind11Extension("aa_kernels._build_info", ["csrc/module.cpp"]),
        *(cpu_library(name, flags) for name, flags in INSTRUCTION_SETS.items()),
    ],
    cmdclass={"build_ext": SeparateBuilds},
)
