"""Listing, finding, continuing and deleting runs."""

import os
import shutil
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest
from typer.testing import CliRunner

import fedlens
from fedlens import FedlensError
from fedlens.cli import app
from fedlens.data.inspection import inspect
from fedlens.evaluation.choice import newest_run
from fedlens.experiments import housekeeping
from fedlens.experiments.store import open_store
from fedlens.storage.files import read_document
from fedlens.storage.locations import file_of
from tests.helpers import (
    REPOSITORY,
    charges_of,
    independent_epsilon,
    tiny_params,
    write_class_folders,
    write_lesions,
)
from tests.local_sites import LocalSites

# Full batches and plain SGD: then nothing is drawn, and nothing but the weights carries over.
EXACT = {"train.optimizer": "sgd", "train.batch_size": 64, "train.lr": 0.05}
EXACT |= {"data.augment.recipe": "none", "train.select": "last"}


def cli(*words, **options):
    return CliRunner().invoke(app, list(words), catch_exceptions=False, **options).output


@pytest.mark.slow
def test_runs_are_named_by_what_differs_and_found_by_name_or_prefix(images):
    first, second, third = (
        fedlens.train(tiny_params(images, more)) for more in ({}, {"train.lr": 0.01}, {})
    )
    names = ["fedavg test_resnet #2", "lr=0.01 fedavg test_resnet", "fedavg test_resnet"]
    assert fedlens.list_runs()["name"].tolist() == names
    assert fedlens.load_run(names[1]) == fedlens.load_run(second.run_id[:8]) == second
    assert fedlens.predict(names[1], images).equals(fedlens.predict(second, images))
    for path in (first.folder, *first.folder.iterdir()):
        os.utime(path, (4e9, 4e9))
    assert newest_run() == fedlens.load_run("newest") == third
    with pytest.raises(FedlensError, match="`fedlens runs` lists them"):
        fedlens.load_run("zzz")
    said = cli("runs", "compare", names[2], names[1])
    assert "train.lr" in said
    assert "train.rounds" not in said
    assert "lr: 0.01" in cli("runs", "show", names[1])


@pytest.mark.slow
def test_a_run_is_named_other_data_only_if_its_data_differs(images, tmp_path):
    fedlens.train(tiny_params(images))
    fedlens.train(fedlens.load_params(inspect(tiny_params(images)).as_params()))
    fedlens.train(tiny_params(write_class_folders(tmp_path / "other", seed=1)))
    other, spelt_out, _ = fedlens.list_runs()["name"]
    assert other == "other data fedavg test_resnet"
    assert "other data" not in spelt_out


def test_a_run_without_the_masks_is_named_other_data(project):
    folder = write_lesions(project / "scans", each=10)
    for site in (folder, {"path": folder, "masks": "none"}):
        fedlens.train(tiny_params(site))
    assert fedlens.list_runs()["name"][0] == "other data fedavg test_resnet"


@pytest.mark.parametrize("strategy", ["auto", "closed_form"])
def test_stored_params_train_the_same_model_from_anywhere(
    project, tmp_path, monkeypatch, capsys, strategy
):
    folder = write_class_folders(project / "x", ("a", "b"), each=60)
    more = {"train.strategy": strategy, "data.split.val": 0.3, "data.positive": "b"}
    run = fedlens.train(tiny_params(folder, more))
    file = shutil.move(project, tmp_path / "moved") / "runs" / run.run_id / "params.yaml"
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    capsys.readouterr()
    again = fedlens.train(fedlens.load_params(file))
    assert again.metrics["test/loss"] == run.metrics["test/loss"]
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("freeze", ["full", "most"])
def test_two_rounds_and_two_more_are_four(images, freeze):
    params = tiny_params(images, EXACT | {"model.freeze": freeze})
    earlier = fedlens.train(params)
    cli("runs", "continue", earlier.run_id[:8])
    later, whole = newest_run(), fedlens.train(fedlens.load_params(params, {"train.rounds": 4}))
    assert later.params.train.start_from == earlier.run_id
    for key, value in whole.state_dict().items():
        np.testing.assert_allclose(later.state_dict()[key], value, atol=1e-4, err_msg=key)
    alone = fedlens.compare(later).runs["alone"].params.train
    assert (alone.rounds, alone.start_from) == (4, None)


@pytest.mark.slow
def test_real_sites_go_on_from_a_run(tmp_path, monkeypatch):
    sites, more = (
        LocalSites(tmp_path, monkeypatch).add("a").add("b"),
        EXACT | {"train.batch_size": 999},
    )
    later = sites.run(more | {"train.start_from": sites.run(more).run_id[:8]})
    whole = sites.run(more | {"train.rounds": 4})
    np.testing.assert_allclose(
        *(run.state_dict()["head.weight"] for run in (later, whole)), atol=1e-4
    )
    alone = [fedlens.compare(run).table["alone"] for run in (later, whole)]
    np.testing.assert_allclose(*alone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.split.seed": 5}, "images that are held out here"),
        ({"model.backbone": "test_vit"}, "another model"),
        ({"seed": 1}, "other weights in layers that are frozen"),
        ({"privacy.dp": {"epsilon": 4}}, "without such a guarantee"),
        ({"data.relabel": {"benign": "fine"}}, "has classes benign, malignant"),
    ],
)
def test_a_start_that_would_mislead_is_refused(images, change, message):
    earlier = fedlens.train(tiny_params(images))
    with pytest.raises(FedlensError, match=message):
        fedlens.train(tiny_params(images, {"train.start_from": earlier.run_id} | change))


@pytest.mark.slow
def test_the_spent_budget_carries_over(images):
    earlier = fedlens.train(tiny_params(images, {"privacy.dp.epsilon": 2}))
    with pytest.raises(FedlensError, match="is for both runs together"):
        cli("runs", "continue", "newest")
    cli("runs", "continue", "newest", "privacy.dp.epsilon=3")
    later = newest_run()
    before, after = (
        read_document(r.folder / "ledgers.json", 1)["ledgers"] for r in (earlier, later)
    )
    for name, entries in after.items():
        assert charges_of(entries)[: len(before[name])] == charges_of(before[name])
        assert independent_epsilon(charges_of(entries), 1e-5) == pytest.approx(3, abs=0.06)
    assert later.bundle.privacy.epsilon == pytest.approx(3, abs=0.03)


@pytest.mark.slow
def test_deleting_takes_the_baselines_and_mlflows_copies_and_asks_first(images, project):
    doomed = fedlens.train(tiny_params(images))
    parts = [run.run_id for run in fedlens.compare(doomed).runs.values()]
    with open_store() as client:
        assert client.get_run(parts[0]).data.tags["mlflow.parentRunId"] == doomed.run_id
        assert "figures/comparison.png" in [
            f.path for f in client.list_artifacts(doomed.run_id, "figures")
        ]
    parent = fedlens.train(tiny_params(images, {"train.lr": 0.01}))
    kept = fedlens.train(tiny_params(images, {"train.start_from": "newest"}))
    with pytest.raises(FedlensError, match="Add --yes"):
        cli("runs", "delete", "--all-but", "newest")
    with pytest.raises(FedlensError, match="went on from"):
        cli("runs", "delete", parent.run_id, "--yes")
    assert len(fedlens.list_runs(parts=True)) == 5
    cli("runs", "delete", "--all-but", "newest", "--yes")
    assert fedlens.list_runs(parts=True)["run_id"].tolist() == [kept.run_id, parent.run_id]
    with open_store() as client:
        assert {client.get_run(one).info.lifecycle_stage for one in parts} == {"deleted"}
    assert not os.path.exists(doomed.model_uri.removeprefix("file://"))  # noqa: PTH110
    assert len(fedlens.predict(kept, images)) == 40


@pytest.mark.slow
@pytest.mark.parametrize("survivors", range(3))
def test_a_killed_deletion_can_be_repeated_and_leaves_no_manifest(images, project, survivors):
    fedlens.compare(run := fedlens.train(tiny_params(images)))
    answers = [None] * survivors + [KeyboardInterrupt]
    with patch.object(housekeeping, "remove", side_effect=answers), suppress(BaseException):
        cli("runs", "delete", run.run_id, "--yes")
    assert list(project.glob("runs/.*.discarded/manifest.parquet"))
    listed = fedlens.list_runs()["run_id"].tolist()
    assert listed == [run.run_id] * (survivors < 2)
    cli(*(["runs", "delete", *listed] if listed else ["clean"]), "--yes")
    assert list(project.rglob("manifest.parquet")) == []


@pytest.mark.parametrize("gone", ["run", "model", "experiment"])
def test_deleting_takes_the_weights_of_what_mlflow_has_deleted_already(images, gone):
    run = fedlens.train(tiny_params(images, {"tracking.experiment": f"without its {gone}"}))
    with open_store() as client:
        tracked = client.get_run(run.run_id)
        if gone == "run":
            client.delete_run(run.run_id)
        elif gone == "model":
            client.delete_logged_model(tracked.outputs.model_outputs[0].model_id)
        else:
            client.delete_experiment(tracked.info.experiment_id)
    places = [file_of(run.model_uri), file_of(tracked.info.artifact_uri)]
    assert all(place.exists() for place in places)
    cli("runs", "delete", run.run_id, "--yes")
    assert not any(place.exists() for place in places)


def test_clean_says_what_it_removes_and_keeps_what_cannot_be_made_again(images, project, tmp_path):
    run = fedlens.train(tiny_params(images))
    (checkpoint := project / "runs/unfinished/abc/checkpoint.safetensors").parent.mkdir()
    checkpoint.write_text("x")
    assert "The cache in" in cli("clean", "--yes")
    assert (list((tmp_path / "cache").glob("[!.]*")), checkpoint.exists()) == ([], True)
    assert "1 unfinished run(s)" in cli("clean", "--unfinished", "--yes")
    assert not checkpoint.exists()
    assert len(fedlens.predict(run, images)) == 40


@pytest.mark.slow
def test_a_study_is_listed_and_deleted_as_one(images):
    fedlens.ablate(
        tiny_params(images, {"ablation": {"axes": {"train.lr": [0.1, 0.01]}, "seeds": [0]}})
    )
    (study,) = fedlens.list_runs().itertuples()
    assert (study.kind, study.parts) == ("study", 2)
    cli("runs", "delete", study.run_id, "--yes")
    assert fedlens.list_runs(parts=True).empty


def test_each_make_target_has_a_command():
    line = (REPOSITORY / "Makefile").read_text().partition(".PHONY")[2].partition("\n")[0]
    for target in {*line.split()[1:], "runs", "clean"} - {"setup"}:
        assert "Usage:" in cli(target, "--help"), target
