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


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_package_runs_the_demo(tmp_path, monkeypatch, route):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    source = f"git+{REPOSITORY.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", REPOSITORY)
        (source,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", environment := tmp_path / "environment")
    python = environment / "bin" / "python"
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    run(python, "-m", "pip", "install", "--no-deps", source)
    # The dependencies are borrowed, to spare several gigabytes.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import fedlens; print(fedlens.__file__)").startswith(str(packages))

    run(environment / "bin" / "fedlens", "init", "study")
    output = run("make", "-C", "study")
    assert "Test AUC with 95% intervals, on synthetic data" in output
    assert Path("study/mlruns/mlflow.db").is_file()
