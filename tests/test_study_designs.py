"""Held-out sets, cross-validation, and training from a manifest."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedlens
from fedlens import FedlensError
from fedlens.report.results import comparison_table, metrics_table
from tests.helpers import by_name, cohort_of, tiny_params, write_class_folders, write_image


@pytest.fixture
def overlapping(images, tmp_path):
    """A second set, with copies of six of the first's images."""
    other = write_class_folders(tmp_path / "other", each=10, seed=1)
    for number in range(6):
        shutil.copy(images / "benign" / f"scan{number}.png", other / "benign" / f"copy{number}.png")
    return other


@pytest.mark.parametrize(("role", "split"), [("test", "external"), ("calibration", "calibration")])
def test_a_held_out_set_shares_nothing_with_the_clients(images, overlapping, role, split):
    cohort = cohort_of(images, {"data.sites.b": {"path": overlapping, "role": role}})
    manifest = cohort.manifest
    assert set(manifest.query("site == 'b'")["split"]) == {split}
    assert split not in set(manifest.query("site == 'a'")["split"])
    assert len(cohort.audit.dropped) == 6
    assert manifest["digest"].is_unique
    assert cohort.clients == ("client-1", "client-2")


@pytest.mark.slow
def test_an_external_set_is_scored_apart(images, overlapping):
    run = fedlens.train(
        tiny_params(images, {"data.sites.b": {"path": overlapping, "role": "test"}})
    )
    rows = run.predictions.query("site == 'b'")
    auc = roc_auc_score(rows["label"], rows["p_malignant"])
    assert (len(rows), run.metrics["external/auc"]) == (26, pytest.approx(auc))
    assert "external test" in repr(metrics_table(run))
    comparison = fedlens.compare(run)
    assert comparison.table.iloc[-1][["site", "federated"]].tolist() == [
        "b (external)",
        pytest.approx(auc),
    ]
    assert "b (external)" in repr(comparison_table(comparison))


@pytest.mark.parametrize("seed", range(3))
def test_folds_test_each_image_once_and_divide_no_group(images, overlapping, seed):
    settings = {"data.sites.b": overlapping, "data.split.folds": 4, "data.split.seed": seed}
    manifests = [cohort_of(images, settings | {"data.split.fold": k}).manifest for k in range(4)]
    tested = pd.concat(manifest.query("split == 'test'") for manifest in manifests)
    assert sorted(tested["image_id"]) == sorted(manifests[0]["image_id"])
    for manifest in manifests:
        assert (manifest.groupby("group")["split"].nunique() == 1).all()
        assert len(manifest.query("site == 'a' and label == 'malignant' and split == 'test'")) == 5


@pytest.mark.slow
def test_cross_validation_scores_each_image_out_of_fold(images):
    settings = {"data.split.folds": 3, "data.split.fold": 1, "evaluate.baselines": []}
    comparison = fedlens.compare(fedlens.train(tiny_params(images, settings)))
    runs = comparison.folds["federated"]
    assert [run.params.data.split.fold for run in runs] == [1, 0, 2]
    rows = pd.concat(run.predictions.query("split == 'test'") for run in runs)
    overall = comparison.table.iloc[-1]
    assert overall["test_images"] == rows["image_id"].nunique() == 40

    def at_client(client):
        folds = [run.predictions.query("split == 'test'") for run in runs]
        folds = [own[own["client"] == client] for own in folds]
        folds = [own for own in folds if own["label"].nunique() == 2]
        aucs = [roc_auc_score(own["label"], own["p_malignant"]) for own in folds]
        return np.average(aucs, weights=[own["label"].value_counts().prod() for own in folds])

    assert overall["federated"] == pytest.approx(np.mean([*map(at_client, set(rows["client"]))]))


@pytest.mark.parametrize("partition", ["site", "dirichlet"])
def test_an_exported_manifest_gives_the_same_cohort(images, overlapping, partition):
    settings = {"data.sites.=b": overlapping, "data.relabel.benign": "-ve"}
    cohort = cohort_of(images, settings | {"data.partition.kind": partition})
    cohort.export("manifest.csv")
    assert "'-ve" in pd.read_csv("manifest.csv")["label"].tolist()
    again = cohort_of("manifest.csv", {"data.split.seed": 5})
    pd.testing.assert_frame_equal(again.manifest, cohort.manifest)
    assert again.clients == cohort.clients
    with pytest.raises(FedlensError, match="may hold corrections"):
        cohort.export("manifest.csv")


def test_corrections_count_and_cannot_cause_a_leak(images):
    cohort_of(images).export("manifest.csv")
    table = pd.read_csv("manifest.csv", dtype=str)
    train, test = (table.index[table["split"] == split] for split in ("train", "test"))
    table.loc[train[0], "label"] = "Malignant"
    table.loc[[train[1], test[0]], "patient"] = "same"
    table.drop(train[2]).to_csv("corrected.csv", sep=";", index=False)
    cohort = cohort_of("corrected.csv")
    assert cohort.audit.dropped["path"].tolist() == [table.loc[train[1], "path"]]
    assert cohort.manifest["label"].value_counts().to_dict() == {"benign": 17, "malignant": 21}


def test_a_pinned_split_stays_when_patients_are_added(images):
    source = {"path": images, "patient_pattern": r"^[a-z]+\d+"}
    for path in (images / "malignant").iterdir():
        path.rename(path.with_name(f"m{path.name}"))
    before = cohort_of(source)
    before.export("manifest.csv")
    tested = next(name for name, split in by_name(before, "split").items() if split == "test")
    write_image(images / "benign" / tested.replace(".", "_again."), 77)
    for number in range(20):
        write_image(images / "benign" / f"new{number}.png", 100 + number)
    after = by_name(
        cohort_of(source, {"data.split.pin": "manifest.csv", "data.split.seed": 9}), "split"
    )
    assert by_name(before, "split").items() <= after.items()
    assert after[tested.replace(".", "_again.")] == "test"
    new = [split for name, split in after.items() if name.startswith("new")]
    assert (new.count("train"), new.count("val"), new.count("test")) == (12, 4, 4)
