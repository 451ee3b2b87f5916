"""The package as it is installed elsewhere: from a wheel, and from a git URL."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY

pytestmark = pytest.mark.install


def run(*words):
    result = subprocess.run([*map(str, words)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def installed(source, environment):
    """The folder of the package, in a new environment."""
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin" / "python"
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    # The dependencies are borrowed, to spare several gigabytes.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import fedlens; print(fedlens.__file__)").startswith(str(packages))
    return packages / "fedlens"


def test_an_installed_package_runs_the_demo(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    # nbconvert's templates lie outside the packages that are borrowed.
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sysconfig.get_path("data"), "share", "jupyter")))
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", REPOSITORY)
    sources = {"wheel": next(tmp_path.glob("dist/*.whl")), "git": f"git+{REPOSITORY.as_uri()}"}
    files = [
        {path.relative_to(folder) for path in folder.rglob("*")}
        for folder in (installed(source, tmp_path / name) for name, source in sources.items())
    ]
    # So one demo stands for both. Git knows only what is committed.
    assert files[0] == files[1] or run("git", "-C", REPOSITORY, "status", "--porcelain")

    run(tmp_path / "wheel" / "bin" / "fedlens", "init", "study")
    output = run("make", "-C", "study")
    assert "Test AUC with 95% intervals, on synthetic data" in output
    assert Path("study/mlruns/mlflow.db").is_file()
