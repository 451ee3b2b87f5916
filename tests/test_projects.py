"""A project's folder: it can move, and it holds frozen weights once."""

import errno
import os
import shutil
from pathlib import Path

import mlflow
import pytest
import torch
from mlflow import MlflowClient

import fedlens
from fedlens import FedlensError
from fedlens.methods.gradient.updates import Update
from fedlens.storage import linked_files
from fedlens.storage.locations import tracking_uri
from tests.helpers import REPOSITORY, tiny_params, write_class_folders

STUDY = {"ablation.axes": {"train.lr": [0.01, 0.1]}, "train.rounds": 1}


@pytest.fixture
def own_store(project, monkeypatch, empty_store):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    (project / "mlruns").mkdir()
    shutil.copy(empty_store, project / "mlruns" / "mlflow.db")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_copy_neither_writes_to_its_original_nor_needs_it(project, own_store, monkeypatch):
    write_class_folders(project / "scans")
    first, study = fedlens.train(tiny_params("scans")), fedlens.ablate(tiny_params("scans", STUDY))
    before = contents(project)
    monkeypatch.chdir(copy := shutil.copytree(project, project.with_name("a copy 100%é")))

    again, second = fedlens.ablate(tiny_params("scans", STUDY)), fedlens.train(tiny_params("scans"))
    fedlens.calibrate(fedlens.load_run(first.run_id))
    assert again.results["run_id"].equals(study.results["run_id"])
    assert again.folder == copy / study.folder.relative_to(project)
    assert contents(project) == before

    shutil.rmtree(project)
    monkeypatch.chdir(moved := copy.rename(copy.with_name("moved again")))
    for run in map(fedlens.load_run, (first.run_id, second.run_id)):
        paths = run.predictions["path"]
        assert Path(paths[0]).is_relative_to(moved)
        ours = fedlens.predict(run.run_id, paths)["p_benign"]
        theirs = mlflow.pyfunc.load_model(run.model_uri).predict(list(paths))["p_benign"]
        assert theirs.tolist() == pytest.approx(ours.tolist())
        assert MlflowClient(tracking_uri()).list_artifacts(run.run_id, "figures")
    assert fedlens.evaluate(run).cohort.fingerprint == run.fingerprint


@pytest.mark.slow
def test_a_study_is_found_again_when_its_data_lies_elsewhere(images, monkeypatch):
    study = fedlens.ablate(tiny_params(images, STUDY))
    monkeypatch.setattr(Update, "handle", None)
    moved = images.rename(images.with_name("another disk"))
    assert fedlens.ablate(tiny_params(moved, STUDY)).folder == study.folder
    other = fedlens.plan_study(tiny_params(moved, STUDY | {"tracking.experiment": "other"}))
    assert other.finished == 0


def test_data_beside_a_project_moves_with_it_and_so_do_the_best_params(
    project, images, monkeypatch
):
    write_class_folders(project / "inside", seed=1)
    search = {"data.sites.b": "inside", "tuning": {"space": {"train.lr": [0.01]}, "trials": 1}}
    best = fedlens.tune(tiny_params(images, search)).best_file.relative_to(project)
    run = fedlens.train(tiny_params(images))
    (elsewhere := project.parent / "elsewhere").mkdir()
    images.rename(elsewhere / images.name)
    monkeypatch.chdir(project.rename(elsewhere / "renamed"))
    assert fedlens.load_run(run.run_id).params.data.sites["a"].path == elsewhere / images.name
    assert fedlens.load_params(best).data.sites["b"].path == Path.cwd() / "inside"


def test_an_experiment_with_a_place_of_its_own_keeps_it(images, own_store, tmp_path):
    place = (tmp_path / "archive" / "artifacts").as_uri()
    MlflowClient(tracking_uri()).create_experiment("kept", place)
    for seed in (0, 1):
        run = fedlens.train(tiny_params(images, {"tracking.experiment": "kept", "seed": seed}))
    assert run.model_uri.startswith(place)


@pytest.mark.slow
def test_frozen_weights_are_stored_once_and_each_bundle_is_whole(project, images, own_store):
    run = fedlens.train(tiny_params(images, {"data.split.folds": 2, "train.rounds": 1}))
    runs = [own for runs in fedlens.compare(run).folds.values() for own in runs]
    files = [file.stat() for file in project.rglob("*.safetensors") if file.stem != "limits"]
    backbone = sum(value.nbytes for key, value in run.state_dict().items() if "backbone" in key)
    assert len(runs) == 6
    assert backbone < sum({file.st_ino: file.st_size for file in files}.values()) < 1.1 * backbone

    copy, state = shutil.copytree(run.model_dir, project.parent / "sent"), run.state_dict()
    rows, bundle = run.predictions, run.bundle
    for folder in ("runs", "mlruns"):
        shutil.rmtree(project / folder)
    again = fedlens.predict(copy, rows["path"])
    assert again["p_benign"].tolist() == pytest.approx(rows["p_benign"], abs=1e-5)
    torch.testing.assert_close(bundle.open(copy).state_dict(), state, rtol=0, atol=0)


def test_damaged_frozen_weights_are_refused_and_not_handed_on(images):
    first = fedlens.train(tiny_params(images))
    with first.bundle.frozen_files[0].open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\x01\x02\x03\x04")
    with pytest.raises(FedlensError, match="missing or damaged"):
        first.state_dict()
    assert len(fedlens.predict(fedlens.train(tiny_params(images)).run_id, images)) == 40


def test_weights_go_with_their_last_bundle_and_are_copied_where_links_fail(
    project, monkeypatch, capsys
):
    def write(content, name):
        (project / name).mkdir()
        return linked_files.write_linked(content, project / name, "{}.bin", project / "store")

    write(b"old", "a")
    shutil.rmtree(project / "a")
    digest = write(b"new", "b")
    assert [file.stem for file in project.glob("store/*.bin")] == [digest]

    def refuse(*_):
        raise OSError(errno.EPERM, "no links on this disk")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert (project / "c" / f"{write(b'new', 'c')}.bin").read_bytes() == b"new"
    assert "no links on this disk" in capsys.readouterr().out


def test_every_pinned_package_installs_on_the_oldest_supported_python():
    from importlib.metadata import distributions

    from packaging.specifiers import SpecifierSet

    pinned = (REPOSITORY / "constraints.txt").read_text().lower().replace("_", "-").split()
    needs = {
        found.name: SpecifierSet(found.metadata.get("Requires-Python") or "")
        for found in distributions()
        if f"{found.name}=={found.version}".lower().replace("_", "-") in pinned
    }
    assert len(needs) > 100
    assert [name for name, pythons in needs.items() if "3.11.0" not in pythons] == []
