"""The examples in the docs run, and so does the benchmark of whole models."""

import re

import pytest
from processes import ROOT, run_python

EXAMPLES = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
}


def test_examples_are_found():
    assert all(EXAMPLES[page] for page in ("README.md", "api.md", "migrating.md"))


@pytest.mark.filterwarnings("error::aa_kernels.surgery.ConversionWarning")
@pytest.mark.parametrize("page", [page for page in EXAMPLES if EXAMPLES[page]])
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples run in order, as one program."""
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLES[page]), f"the examples of {page}", "exec"), {})


def test_model_benchmark_writes_each_kind_of_row(tmp_path):
    output = tmp_path / "models.md"
    run_python(
        *("-m", "benchmarks.models", "--only", "resnet50-gfc", "1d-deep", "call-BlurConv2d"),
        *("--layout", "channels_last", "--pass", "forward", "--batch", "1", "--size", "32"),
        *("--budget", "0", "--output", str(output)),
    )
    rows = re.findall(r"^\| (\S+).* \| (?:met|MISSED) \|$", output.read_text("utf-8"), re.MULTILINE)
    assert rows == ["resnet50-gfc", "1d-deep", "BlurConv2d"]
