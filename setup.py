"""Builds the kernels. Metadata is in pyproject.toml."""

import os
import platform
import re
import shlex
import subprocess
import sys
from glob import glob

import torch
from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

# The stable ABI of torch 2.11: one build runs on that release and every later one.
STABLE_ABI = ["-DTORCH_TARGET_VERSION=0x020b000000000000", "-std=c++17"]
CXX_FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-Wno-psabi"]
# For `make sanitize`. Python's own flags would make signed overflow defined, and so unreported.
SANITIZE = os.environ.get("AA_KERNELS_SANITIZE") == "1"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if SANITIZE else []
if SANITIZE:
    CXX_FLAGS += ["-O1", "-g1", "-fno-wrapv", "-fno-sanitize-address-use-after-scope", *SANITIZERS]

CUDA_LIBRARY = "aa_kernels._cuda_kernels"
CUDA_SWITCH = os.environ.get("AA_KERNELS_CUDA")  # 0 skips it, 1 requires it; else it is optional.

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
if SANITIZE or os.environ.get("AA_KERNELS_CPU") == "native":  # only the one that will load here
    in_use = torch.backends.cpu.get_cpu_capability().lower()
    in_use = in_use if in_use in INSTRUCTION_SETS else "baseline"
    INSTRUCTION_SETS = {in_use: INSTRUCTION_SETS[in_use]}


def sources(folder: str, suffix: str) -> list[str]:
    return glob(f"csrc/{folder}/**/*.{suffix}", recursive=True)


def cpu_library(name: str, flags: list[str]) -> Extension:
    return CppExtension(
        f"aa_kernels._cpu_{name}",
        sorted(sources("cpu", "cpp")),
        depends=glob("csrc/common/*.h") + sources("cpu", "h"),
        extra_compile_args=STABLE_ABI + CXX_FLAGS + flags,
        extra_link_args=SANITIZERS,
        py_limited_api=True,  # Keeps libtorch_python, which is not stable, off the link line.
    )


def cuda_architectures() -> list[str]:
    """Those asked for, or else the GPUs present, or else Ampere to Hopper; from 8.0 on."""
    names = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not names:
        gpus = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        names = sorted({"9.0a" if gpu == (9, 0) else "{}.{}".format(*gpu) for gpu in gpus})
    too_old = r"[1-7]\.|Kepler|Maxwell|Pascal|Volta|Turing"
    return [name for name in names or ["8.0+PTX", "9.0a"] if not re.match(too_old, name)]


def ask_nvcc(*arguments: str) -> str:
    nvcc = os.path.join(CUDA_HOME or "", "bin", "nvcc")
    return subprocess.check_output([nvcc, *arguments], stderr=subprocess.STDOUT, text=True)


def cuda_library_dirs() -> list[str]:
    """PyTorch looks beside nvcc, which may be only a link or a wrapper script."""
    return re.findall(r'"-L([^"]+)"', ask_nvcc("--dryrun", "-E", "csrc/cuda/blur.cu"))


def cuda_obstacle() -> str | None:
    """Why the CUDA library cannot be built here, if it cannot."""
    if not torch.version.cuda:
        return "this build of PyTorch has no CUDA"
    try:
        banner = ask_nvcc("--version")
    except (OSError, subprocess.CalledProcessError):
        return "nvcc was not found; CUDA_HOME can name its toolkit"
    if f"release {torch.version.cuda.split('.')[0]}." not in banner:
        return f"the nvcc in {CUDA_HOME} does not match PyTorch's CUDA {torch.version.cuda}"
    return None if cuda_architectures() else "it needs compute capability 8.0 or more"


def skip_cuda(reason: object) -> None:
    if CUDA_SWITCH == "1":
        sys.exit(f"error: AA_KERNELS_CUDA=1, but the CUDA library cannot be built: {reason}")
    print(f"aa_kernels: skipping the CUDA library: {reason}", file=sys.stderr)


def cuda_libraries() -> list[Extension]:
    if obstacle := "AA_KERNELS_CUDA is 0" if CUDA_SWITCH == "0" else cuda_obstacle():
        skip_cuda(obstacle)
        return []
    os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(cuda_architectures())
    library = CUDAExtension(
        CUDA_LIBRARY,
        sorted(sources("cuda", "cu") + sources("cuda", "cpp")),
        depends=glob("csrc/common/*.h") + sources("cuda", "h"),
        library_dirs=cuda_library_dirs(),
        extra_compile_args={
            "cxx": [*STABLE_ABI, *CXX_FLAGS, "-DUSE_CUDA"],
            "nvcc": ["-std=c++17", "-O2", "-Xcompiler=-fvisibility=hidden"],
        },
        py_limited_api=True,
        optional=CUDA_SWITCH != "1",
    )
    return [library]


class SeparateBuilds(BuildExtension):
    """Gives each library its own object directory, since they compile the same sources."""

    def build_extensions(self) -> None:
        # PyTorch checks the toolkit before it builds anything, so CUDA gets a pass of its own.
        everything = self.extensions
        self.extensions = [each for each in everything if each.name != CUDA_LIBRARY]
        super().build_extensions()
        self.extensions = [each for each in everything if each.name == CUDA_LIBRARY]
        try:
            if self.extensions:
                super().build_extensions()
        except (RuntimeError, ValueError) as error:
            skip_cuda(error)
        self.extensions = everything

    def build_extension(self, extension: Extension) -> None:
        shared = self.build_temp
        self.build_temp = os.path.join(shared, extension.name)
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = shared


def libraries() -> list[Extension]:
    try:
        subprocess.check_output([*shlex.split(os.environ.get("CXX", "c++")), "--version"])
    except (OSError, subprocess.CalledProcessError):
        print("aa_kernels: skipping the C++ kernels: GCC or Clang was not found", file=sys.stderr)
        skip_cuda("there is no C++ compiler")
        return []
    return [
        Pybind11Extension("aa_kernels._build_info", ["csrc/module.cpp"]),
        *(cpu_library(name, flags) for name, flags in INSTRUCTION_SETS.items()),
        *cuda_libraries(),
    ]


setup(ext_modules=libraries(), cmdclass={"build_ext": SeparateBuilds})
