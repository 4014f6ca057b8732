"""The examples in the docs run."""

import re

import pytest
from processes import ROOT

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
