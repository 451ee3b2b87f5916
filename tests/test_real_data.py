"""The counts here are those that the data sets' own documentation gives."""

import pytest

import fedlens
from tests.helpers import REPOSITORY

pytestmark = pytest.mark.real_data


def cohort_of(folder):
    return fedlens.prepare(fedlens.load_params({"data": {"sites": {"s": folder}}}))


def counts(cohort):
    return cohort.manifest["label"].value_counts().to_dict()


def test_busi(real_data):
    cohort = cohort_of(real_data / "busi")
    assert cohort.layouts == {"s": "busi"}
    assert counts(cohort) == {"benign": 437, "malignant": 210, "normal": 133}
    assert cohort.manifest["masks"].str.split("|").map(len).sum() == 798
    twins = cohort.manifest["path"].str.endswith(("benign (433).png", "malignant (145).png"))
    assert cohort.manifest.loc[twins, "group"].nunique() == 1


def test_breakhis_joins_one_persons_slides(real_data):
    manifest = cohort_of(real_data / "breakhis").manifest
    assert len(manifest) == 434
    # 30 folders: 22549 has three, 29960 and 21998 two each.
    assert manifest["patient"].nunique() == 26
    assert manifest.loc[manifest["path"].str.contains("22549"), "group"].nunique() == 1


def test_mias_pairs_films_and_takes_the_worst_finding(real_data):
    cohort = cohort_of(real_data / "mias")
    films = cohort.manifest.set_index(cohort.manifest["path"].str[-10:-4])
    assert counts(cohort) == {"normal": 207, "benign": 63, "malignant": 52}
    assert films.groupby("patient").size().tolist() == [2] * 161
    assert films.loc["mdb001", "patient"] == films.loc["mdb002", "patient"]
    assert films.loc[["mdb144", "mdb216", "mdb059"], "label"].tolist() == [
        "malignant", "malignant", "benign",
    ]  # fmt: skip


def test_three_sets_federate_with_pretrained_weights(real_data, project):
    (project / "data").symlink_to(real_data)
    quick = {"data.image.size": 64, "train.rounds": 3}
    run = fedlens.train(fedlens.load_params(REPOSITORY / "params" / "three-sites.yaml", quick))
    assert set(run.predictions["client"]) == {"ultrasound", "histology", "mammography"}
    assert run.metrics["site/ultrasound/test/auc"] > 0.65
