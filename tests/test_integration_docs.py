"""The examples in the docs run, and so does the benchmark of whole models."""

import re

import pytest
from processes import ROOT, run_python


@pytest.mark.filterwarnings("error::aa_kernels.surgery.ConversionWarning")
@pytest.mark.parametrize("page", ["../README.md", "api.md", "modules.md", "models.md"])
def test_examples_run(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_model_benchmark_writes_each_kind_of_row(tmp_path):
    output = tmp_path / "models.md"
    run_python(
        *("-m", "benchmarks.models", "--only", "resnet50-gfc", "1d-deep", "call-BlurConv2d"),
        *("--layout", "channels_last", "--pass", "forward", "--batch", "1", "--size", "32"),
        *("--budget", "0", "--output", str(output)),
    )
    rows = re.findall(r"^\| (\S+).* \| (?:met|MISSED) \|$", output.read_text("utf-8"), re.MULTILINE)
    assert rows == ["resnet50-gfc", "1d-deep", "BlurConv2d"]
