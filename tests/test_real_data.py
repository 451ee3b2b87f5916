"""The counts here are those that the data sets' own documentation gives."""

import itertools
from pathlib import Path

import pandas as pd
import pytest

import fedlens
from fedlens.data.sources.layouts import breakhis, cbis_ddsm
from fedlens.data.sources.layouts.base import Folder
from fedlens.data.sources.listing import list_files
from fedlens.params.source import Source
from tests.helpers import REPOSITORY, by_name

pytestmark = [pytest.mark.real_data, pytest.mark.slow]


@pytest.fixture(autouse=True)
def one_cache(project, tmp_path_factory, monkeypatch, worker_id):
    """So that each set is searched for duplicates once, by whichever worker comes first."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared if worker_id == "master" else shared.parent
    monkeypatch.setenv("FEDLENS_CACHE", str(shared / "real-cache"))


def cohort_of(folder, overrides=None):
    return fedlens.prepare(fedlens.load_params({"data": {"sites": {"s": folder}}}, overrides))


def counts(cohort):
    return cohort.manifest["label"].value_counts().to_dict()


def test_busi(real_data):
    cohort = cohort_of(real_data / "busi")
    assert cohort.layouts == {"s": "busi"}
    assert counts(cohort) == {"benign": 437, "malignant": 210, "normal": 133}
    assert cohort.manifest["masks"].str.split("|").map(len).sum() == 798
    twins = cohort.manifest["path"].str.endswith(("benign (433).png", "malignant (145).png"))
    assert cohort.manifest.loc[twins, "group"].nunique() == 1


@pytest.mark.release
def test_breakhis_joins_one_persons_slides(real_data):
    manifest = cohort_of(real_data / "breakhis").manifest
    assert len(manifest) == 434
    # 30 folders: 22549 has three, 29960 and 21998 two each.
    assert manifest["patient"].nunique() == 26
    assert manifest.loc[manifest["path"].str.contains("22549"), "group"].nunique() == 1


@pytest.mark.release
def test_mias_pairs_films_and_takes_the_worst_finding(real_data):
    cohort = cohort_of(real_data / "mias")
    films = cohort.manifest.set_index(cohort.manifest["path"].str[-10:-4])
    assert counts(cohort) == {"normal": 207, "benign": 63, "malignant": 52}
    assert films.groupby("patient").size().tolist() == [2] * 161
    assert films["group"].nunique() == 161
    assert films.loc["mdb001", "patient"] == films.loc["mdb002", "patient"]
    assert films.loc[["mdb144", "mdb216", "mdb059"], "label"].tolist() == [
        "malignant", "malignant", "benign",
    ]  # fmt: skip


@pytest.mark.release
def test_three_sets_federate_with_pretrained_weights(real_data, project):
    (project / "data").symlink_to(real_data)
    quick = {"data.image.size": 64, "train.rounds": 3}
    run = fedlens.train(fedlens.load_params(REPOSITORY / "params" / "three-sites.yaml", quick))
    assert set(run.predictions["client"]) == {"ultrasound", "histology", "mammography"}
    assert run.metrics["site/ultrasound/test/auc"] > 0.65


@pytest.mark.release
def test_busi_duplicates_against_the_published_list(real_data):
    """The list is Pawłowska, Karwat and Żołek's (2023)."""
    listed = pd.read_csv(real_data / "busi-duplicates-half.csv").set_index("image")["group"]
    cohort = cohort_of(real_data / "busi")
    ours = by_name(cohort, "group")
    pairs = list(itertools.combinations(listed.index, 2))
    theirs = listed.to_dict()
    true, found = ({(a, b) for a, b in pairs if group[a] == group[b]} for group in (theirs, ours))
    assert len(true) == 112
    assert len(true & found) >= 0.95 * max(len(true), len(found))
    assert cohort.manifest["group"].value_counts().max() <= 10


def test_the_full_breakhis_listing(real_data):
    folder = Folder(Path(), Source(path="."), scanner=None)
    folder.images = list(
        map(Path, (real_data / "breakhis" / "full_listing.txt").read_text().split())
    )
    samples = breakhis.read(folder)
    assert (len(samples), folder.unmatched) == (7909, [])
    assert sum(sample.label == "benign" for sample in samples) == 2480
    for patient, folders in {"22549": 3, "13412": 2}.items():
        assert len({s.path.parts[-3] for s in samples if s.patient == patient}) == folders


def test_the_cbis_ddsm_sheets(real_data):
    cases = cbis_ddsm.read_cases(list_files(real_data / "cbis-ddsm"))
    train, test = ({c.patient for c in cases if c.split == split} for split in ("train", "test"))
    assert (len(cases), len(train & test)) == (3568, 31)
    with pytest.raises(fedlens.FedlensError, match="sheets and no images"):
        cohort_of(real_data / "cbis-ddsm")


def test_breastmnist(real_data):
    cohort = cohort_of(real_data / "medmnist" / "breastmnist.npz", {"data.duplicates": "exact"})
    read = pd.concat([cohort.manifest, cohort.audit.dropped])
    assert read["split"].value_counts().to_dict() == {"train": 546, "val": 78, "test": 156}
    assert read["label"].value_counts().to_dict() == {"benign": 570, "malignant": 210}


@pytest.mark.release
def test_the_oral_sets_and_the_files_that_they_share(real_data):
    assert counts(cohort_of(real_data / "oral-kaggle")) == {"CANCER": 497, "NON CANCER": 449}
    assert counts(cohort_of(real_data / "oral-lips-tongue")) == {"cancer": 86, "non-cancer": 43}
    cohort = cohort_of(
        real_data / "oral-kaggle", {"data.sites.small": real_data / "oral-lips-tongue"}
    )
    assert (cohort.classes, cohort.positive) == (("CANCER", "NON CANCER"), "CANCER")
    large, small = (
        set(list_files(real_data / name)) for name in ("oral-kaggle", "oral-lips-tongue")
    )
    contents = {path.read_bytes() for path in large}
    shared = {str(path) for path in small if path.read_bytes() in contents}
    assert len(shared) == 65
    rows = cohort.manifest.set_index("path")
    across = [paths for paths in cohort.audit.duplicates if rows.loc[paths, "site"].nunique() == 2]
    assert shared <= set(itertools.chain(*across))
    assert all(rows.loc[paths, "split"].nunique() == 1 for paths in cohort.audit.duplicates)
    assert cohort.audit.conflicts


@pytest.mark.release
def test_retinamnist_has_a_few_repeated_photos_and_no_giant_group(real_data):
    cohort = cohort_of(real_data / "medmnist" / "retinamnist.npz")
    assert len(cohort.manifest) + len(cohort.audit.dropped) == 1600
    assert max(map(len, cohort.audit.duplicates)) == 2
    assert len(cohort.audit.duplicates) < 50


@pytest.mark.release
def test_bus_uclm_from_its_folder_and_sheet(real_data):
    cohort = cohort_of({"path": real_data / "bus-uclm", "sheet": real_data / "bus-uclm/INFO.csv"})
    assert counts(cohort) == {"Benign": 174, "Malignant": 90, "Normal": 419}
    assert cohort.manifest["masks"].notna().all()
    # CHCO's images are copies of CHVI's.
    assert (cohort.manifest["patient"].nunique(), cohort.manifest["group"].nunique()) == (38, 37)
