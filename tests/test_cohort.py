import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedlens
from fedlens import FedlensError
from fedlens.data.classes import choose_positive
from fedlens.params.data import Data
from tests.helpers import cohort_of, write_class_folders, write_image


def test_class_folders_under_wrappers_without_masks_or_litter(tmp_path):
    root = write_class_folders(tmp_path / "download" / "set v2", classes=("cancer", "non-cancer"))
    mask = write_image(root / "cancer" / "scan0_mask.png", 1)
    write_image(root / "__MACOSX" / "cancer" / "scan0.png", 2)
    write_image(root / "cancer" / ".hidden.png", 3)
    (root / "cancer" / "notes.txt").write_text("not an image")
    cohort = cohort_of(tmp_path / "download")
    assert list(cohort.manifest.columns[:8]) == [
        "image_id", "path", "site", "label", "patient", "group", "split", "client",
    ]  # fmt: skip
    assert cohort.manifest["label"].value_counts().to_dict() == {"cancer": 20, "non-cancer": 20}
    assert cohort.manifest["masks"].dropna().tolist() == [str(mask)]
    assert (cohort.positive, cohort.clients) == ("cancer", ("client-1", "client-2"))


def test_relabelling_at_the_site_comes_first_and_null_drops(tmp_path):
    root = write_class_folders(tmp_path / "x", classes="abcd", each=5)
    cohort = cohort_of(
        root,
        {"data.sites.a.relabel": {"a": "b"}, "data.relabel": {"b": "z", "d": None}}
        | {"data.classes": ["z", "c"]},
    )
    assert cohort.classes == ("z", "c")
    assert cohort.manifest["label"].value_counts().to_dict() == {"z": 10, "c": 5}


@pytest.mark.parametrize(
    ("classes", "positive"),
    [
        (["CANCER", "NON CANCER"], "CANCER"),
        (["abnormal", "normal"], "abnormal"),
        ("01", "1"),
        ("abc", None),
    ],
)
def test_the_positive_class(classes, positive):
    assert choose_positive(classes, Data(sites={"a": "x"})) == positive


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.sites.a": "nowhere"}, "nowhere does not exist"),
        ({"data.sites.a": "."}, "no images"),
        ({"data.relabel": {"benign": "malignant"}}, "one class, 'malignant'"),
        ({"data.relabel": {"benigm": "x"}}, "Did you mean 'benign'"),
        ({"data.classes": ["benign", "x"]}, "leaves out malignant"),
        ({"data.positive": "malign"}, "Did you mean 'malignant'"),
        ({"data.sites.a.layout": "bussi"}, "Did you mean 'busi'"),
    ],
)
def test_bad_data_settings(images, overrides, message):
    with pytest.raises(FedlensError, match=message):
        cohort_of(images, overrides)


def test_an_image_outside_the_class_folders_is_named(images):
    write_image(images / "stray.png", 0)
    with pytest.raises(FedlensError, match=r"stray\.png: it is in no class folder"):
        cohort_of(images)


def test_the_training_seed_and_the_location_do_not_move_the_split(images, tmp_path):
    moved = shutil.copytree(images, tmp_path / "elsewhere")
    (moved / "benign" / "scan3.png").rename(moved / "benign" / "renamed.png")
    assert cohort_of(moved, {"seed": 7}).fingerprint == cohort_of(images).fingerprint
    assert cohort_of(images, {"data.split.seed": 7}).fingerprint != cohort_of(images).fingerprint


def test_a_site_splits_alike_whoever_else_takes_part(images, tmp_path):
    other = write_class_folders(tmp_path / "other", seed=1)
    together = cohort_of(images, {"data.sites.b": other}).manifest.query("site == 'a'")
    alone = cohort_of(images).manifest
    assert together["split"].tolist() == alone["split"].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_copies_within_and_across_sites_share_a_split_and_a_client(images, tmp_path, seed):
    other = write_class_folders(tmp_path / "other", seed=1)
    for number in range(8):
        shutil.copy(images / "benign" / f"scan{number}.png", other / "benign" / f"copy{number}.png")
    shutil.copy(images / "benign" / "scan0.png", images / "malignant" / "mislabelled.png")
    cohort = cohort_of(images, {"data.sites.b": other, "data.split.seed": seed})
    assert sorted(map(len, cohort.audit.duplicates)) == [2] * 7 + [3]
    assert list(map(len, cohort.audit.conflicts)) == [3]
    rows = cohort.manifest.set_index("path")
    for paths in cohort.audit.duplicates:
        assert (rows.loc[paths, ["group", "split", "client"]].nunique() == 1).all()


def synthetic(seed=0):
    site = {"synthetic": {"patients": 20, "prevalence": 0.3, "seed": seed}}
    return fedlens.prepare(fedlens.load_params({"data": {"sites": {"s": site}}}))


def test_the_generator_gives_patients_masks_and_the_asked_prevalence():
    cohort = synthetic()
    patients = cohort.manifest.groupby("label")["patient"].nunique().to_dict()
    assert patients == {"benign": 14, "malignant": 6}
    assert cohort.synthetic
    assert "synthetic" in repr(cohort)
    for path in cohort.manifest["masks"]:
        assert 0.02 < np.array(Image.open(path)).mean() < 0.4


def test_the_generator_follows_its_seed():
    first = synthetic().fingerprint
    shutil.rmtree(Path("data"))
    assert synthetic().fingerprint == first
    assert synthetic(seed=1).fingerprint != first
