"""`make sanitize` tests its own build, and not the one beside the sources."""

import os
from pathlib import Path

import pytest
import torch
from backends import Backend


@pytest.mark.skipif("AA_KERNELS_SANITIZE" not in os.environ, reason="for `make sanitize`")
def test_the_loaded_library_has_both_sanitizers():
    Backend("cpp")
    (library,) = (Path(path) for path in torch.ops.loaded_libraries if "_cpu_" in path)
    assert b"__asan_report_load" in library.read_bytes()
    assert b"__ubsan_handle_add_overflow" in library.read_bytes()
