"""The package as it is installed elsewhere: from a wheel, and from a git URL."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, TINY_WORDS, sweep

pytestmark = pytest.mark.install
GPL = ["av", "libjpeg", "pillow_heif", "pylibjpeg"]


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
    without_gpl = f"import sys; sys.modules.update(dict.fromkeys({GPL}))"
    (packages / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{without_gpl}\n")
    assert run(python, "-c", "import fedlens; print(fedlens.__file__)").startswith(str(packages))
    return packages / "fedlens"


@pytest.mark.parametrize("source", sweep(["wheel", "git"], ["wheel"]))
def test_an_installed_package_has_every_file_and_runs_the_demo(tmp_path, monkeypatch, source):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    origin = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", REPOSITORY)
        origin = next(tmp_path.glob("dist/*.whl"))
    folder = installed(origin, tmp_path / source)
    tracked = run("git", "-C", REPOSITORY / "src" / "fedlens", "ls-files").splitlines()
    assert [name for name in tracked if not (folder / name).exists()] == []

    run(tmp_path / source / "bin" / "fedlens", "init", "study")
    fewer = [f"data.sites.{s}.synthetic.patients=16" for s in ("university", "regional", "rural")]
    output = run("make", "-C", "study", f"SET={' '.join([*TINY_WORDS, *fewer])}")
    assert "Test AUC with 95% intervals, on synthetic data" in output
    assert Path("study/mlruns/mlflow.db").is_file()
