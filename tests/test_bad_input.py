"""Mishaps that must end in a message, and not in a traceback or in litter."""

import json
import subprocess
import sys

import nbformat
import pytest

import fedlens
from fedlens import FedlensError
from fedlens.storage.files import staged
from tests.helpers import cohort_of, command, tiny_params


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: !!int x", "tag such as !!int"),
        ("seed: !!bool x", "tag such as !!int"),
        ("seed: !!timestamp x", "tag such as !!int"),
        (f"? {'a.' * 2000}a\n: 1", "has over 50 parts"),
        ("extends: ~nosuchuser/x.yaml", "Cannot read the params file"),
        ("extends: loop", "Cannot read the params file"),
    ],
    ids=range(6),
)
def test_odd_params_files(project, text, message):
    (project / "loop").symlink_to("loop")
    (project / "p.yaml").write_text(text)
    with pytest.raises(FedlensError, match=message):
        fedlens.load_params("p.yaml")


@pytest.mark.parametrize(
    ("path", "message"),
    [("~nosuchuser", "does not exist"), ("loop", "does not exist"), ("caf\udce9", "not UTF-8")],
    ids=range(3),
)
def test_odd_paths(project, path, message):
    (project / "loop").symlink_to("loop")
    with pytest.raises(FedlensError, match=message):
        cohort_of(path)


def test_a_damaged_summary(images):
    run = fedlens.train(tiny_params(images))
    whole = json.loads((file := run.folder / "run.json").read_text())
    for damage in ({"params": 1}, {"metrics": []}, {"metrics": {"a": "b"}}, {"notes": None}):
        file.write_text(json.dumps(whole | damage))
        with pytest.raises(FedlensError, match=r"run\.json is missing or damaged"):
            fedlens.load_run(run.run_id)


@pytest.mark.slow
def test_a_project_whose_path_means_something_in_a_uri(images, tmp_path, monkeypatch):
    (place := tmp_path / "apart" / "why? a%20b#1").mkdir(parents=True)
    monkeypatch.chdir(place)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    run = fedlens.train(tiny_params(images))
    assert (place / "mlruns" / "mlflow.db").stat().st_size
    assert list(place.parent.iterdir()) == [place]
    assert len(list(place.glob("mlruns/artifacts/**/MLmodel"))) == 1
    assert fedlens.load_run(run.run_id).metrics == pytest.approx(run.metrics, nan_ok=True)


@pytest.mark.slow
def test_a_dead_kernel(project):
    cells = [
        nbformat.v4.new_code_cell(code)
        for code in ("params_file = overrides = None", "import os; os._exit(9)")
    ]
    cells[0].metadata.tags = ["parameters"]
    about = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=about), project / "dies.ipynb")
    done = command("run", "dies.ipynb")
    assert done.stderr.startswith("Error: Python died while it ran dies.ipynb")


def test_what_a_killed_process_began_to_write_is_removed(project):
    code = (
        "import os, pathlib; from fedlens.storage.files import staged\n"
        "with staged(pathlib.Path('out/a')) as scratch: scratch.touch(); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", code], check=False)
    assert len(list(project.glob("out/*"))) == 1
    with staged(project / "out" / "b") as scratch:
        scratch.touch()
    assert list(project.glob("out/*")) == [project / "out" / "b"]
