"""Every way of installing gives a package that works outside the checkout.

`pytest -m packaging` runs those that compile the kernels, three times: the first three routes share
one source tree, whose objects pip reuses. AA_KERNELS_OTHER_PYTHON may name an interpreter of the
same Python version with another release of PyTorch, on which the wheel must run too.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest
from processes import ROOT, run, run_python

CHECK = """
import sys, torch, aa_kernels as aa
assert aa.__file__.startswith(sys.argv[1]), aa.__file__
x = torch.arange(16.0).view(1, 1, 4, 4).requires_grad_()
with aa.use_backend("cpp"):
    y = aa.blur_pool2d(x)
y.sum().backward()
print(y.flatten().tolist(), x.grad.sum().item())
"""


@pytest.fixture(scope="module", autouse=True)
def build_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for ninja
        patch.setenv("AA_KERNELS_CUDA", os.environ.get("AA_KERNELS_CUDA", "0"))
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A fresh repository that holds the working tree, less what git ignores."""
    copy = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run("git", *author, "commit", "-qm", "Snapshot", cwd=copy)
    return copy


def build(source, kind, pattern):
    run_python("-m", "build", "--no-isolation", "--skip-dependency-check", kind, cwd=source)
    (archive,) = (source / "dist").glob(pattern)
    return archive


@pytest.fixture(scope="module")
def wheel(source):
    return build(source, "--wheel", "*.whl")


def assert_installs_and_runs(requirement, directory, *flags, python=sys.executable):
    site = str(directory / "site")
    pip = ("-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site)
    run_python(*pip, *flags, str(requirement), cwd=directory)
    outside = {"cwd": directory, "PYTHONPATH": site}
    assert run(python, "-c", CHECK, site, **outside).strip() == "[2.5, 4.0, 8.5, 10.0] 4.0"
    assert "default on cpu" in run(python, "-m", "aa_kernels", "info", **outside)
    assert Path(site, "aa_kernels", "py.typed").exists()
    assert {path.name.split("-")[0] for path in Path(site).iterdir()} == {"aa_kernels"}


@pytest.mark.packaging
def test_directory_with_build_isolation(source, tmp_path):
    assert_installs_and_runs(source, tmp_path)


@pytest.mark.packaging
def test_directory_without_build_isolation(source, tmp_path):
    assert_installs_and_runs(source, tmp_path, "--no-build-isolation")


@pytest.mark.packaging
def test_wheel_and_its_demo(wheel, tmp_path):
    assert_installs_and_runs(wheel, tmp_path)
    run_python("-m", "aa_kernels", "demo", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert (tmp_path / "aa_demo.png").exists()


@pytest.mark.skipif(
    "AA_KERNELS_OTHER_PYTHON" not in os.environ, reason="AA_KERNELS_OTHER_PYTHON is not set"
)
@pytest.mark.packaging
def test_wheel_on_another_release_of_pytorch(wheel, tmp_path):
    assert_installs_and_runs(wheel, tmp_path, python=os.environ["AA_KERNELS_OTHER_PYTHON"])


@pytest.mark.packaging
def test_sdist(source, tmp_path):
    assert_installs_and_runs(build(source, "--sdist", "*.tar.gz"), tmp_path, "--no-build-isolation")


@pytest.mark.packaging
def test_git_url(source, tmp_path):
    assert_installs_and_runs(f"git+{source.as_uri()}", tmp_path, "--no-build-isolation")


def test_without_a_compiler(tmp_path):
    source, site = tmp_path / "source", str(tmp_path / "site")
    shutil.copytree(
        ROOT / "aa_kernels", source / "aa_kernels", ignore=shutil.ignore_patterns("*.so")
    )
    shutil.copytree(ROOT / "csrc", source / "csrc")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    bare = {"cwd": tmp_path, "PATH": str(Path(sys.executable).parent), "AA_KERNELS_CUDA": ""}
    pip = ("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site)
    run_python(*pip, str(source), **bare)
    script = "import sys; sys.stderr = sys.stdout" + CHECK.replace(
        'aa.use_backend("cpp")', "torch.enable_grad()"
    )
    output = run_python("-W", "always::RuntimeWarning", "-c", script, site, PYTHONPATH=site, **bare)
    assert output.count("Install GCC or Clang") == 1 and output.endswith(
        "[2.5, 4.0, 8.5, 10.0] 4.0\n"
    )
