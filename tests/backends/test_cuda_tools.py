"""The tools for a GPU machine, as far as they run without one."""

import runpy
import time

import pytest
import torch
from cuda_host import NAME, emulated_backend
from processes import ROOT, run_python

from benchmarks import tune_gpu
from benchmarks.workloads import Layer, Row, Workload

GPU_CHECK = ROOT / "scripts" / "gpu_check.py"


def test_gpu_check_lists_its_commands():
    lines = run_python(GPU_CHECK, "--dry-run").splitlines()
    names = {line.split(":")[0] for line in lines}
    assert {"build", "test-triton", "racecheck-walks", "bench-cuda", "tiles", "train-auto"} <= names
    assert run_python(GPU_CHECK, "routes", "--dry-run", "--", "--odd").endswith(" --odd\n")


def test_gpu_check_reports_failures_and_stops_overruns(tmp_path, capsys):
    script = runpy.run_path(str(GPU_CHECK))
    run_step = script["run_step"]
    run_step.__globals__["RESULTS"] = tmp_path
    for command, seconds, verdict in (
        ("echo hello", 60, "hello\n== step: passed"),
        ("false", 60, "FAILED"),
        ("sleep 60", 0.1, "RAN OUT OF TIME"),
        ("no-such-program", 60, "not on the PATH"),
    ):
        passed = run_step(script["Step"]("step", command), [], time.monotonic() + seconds, False)
        assert passed == ("passed" in verdict)
        assert verdict in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_tuning_sweep_emulated_and_interpreted(monkeypatch):
    emulated_backend("sm_90a", monkeypatch)
    workload = Workload("before", Layer("tiny", 4, 4, 4, groups=4))
    row = Row(workload, 1, "float32", "channels_last", "backward", "cpu")
    seconds = tune_gpu.sweep(row, (NAME, "triton"), routes_only=False)
    assert all(isinstance(value, float) for value in seconds.values()), seconds
    assert {"copy", "plain", f"{NAME} cudnn", f"{NAME} one-pass strip=4"} <= seconds.keys()
    assert "triton one-pass depthwise_input_grad.warps=8" in seconds
    assert "triton one-pass blur_conv_weight_grad" in tune_gpu.describe(seconds)
