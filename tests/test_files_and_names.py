"""What is made of the names of files, classes and sites, and that no file goes unlisted."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedlens
from fedlens import FedlensError
from fedlens.data.classes import choose_positive, is_negative_label, positive_doubt
from fedlens.params.data import Data
from tests.dicom_files import dicom, save
from tests.helpers import by_name, cohort_of, tiny_params, write_class_folders, write_image

ANY_DATA = Data(sites={"a": "x"})


def write_mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.zeros((40, 36), np.uint8)
    pixels[5:20, 8:25] = 255
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    "name",
    ["mask_{}.png", "{}_gt.jpg", "{}_lesion.bmp", "{}-Mask2.png", "labels/{}.png", "drawn/{}.png"],
)
def test_masks_are_no_samples_however_they_are_named(images, name):
    for number in range(20):
        write_mask(images / "malignant" / name.format(f"scan{number}"))
    cohort = cohort_of(images)
    assert len(cohort.manifest) == 40
    assert cohort.audit.left_out["reason"].str.startswith("it is a mask").sum() == 20
    if "drawn" not in name:
        assert cohort.manifest["masks"].notna().tolist() == [False] * 20 + [True] * 20


@pytest.mark.parametrize(
    "name", ["Aug/visit.png", "smith_gt.png", "masks/smith.png", "2020_aug_1.png"]
)
def test_a_real_image_is_not_left_out_for_its_name(images, name):
    path = write_image(images / "benign" / name, 99)
    assert str(path) in set(cohort_of(images).manifest["path"])


def test_every_file_is_used_or_listed_with_its_reason(images):
    write_mask(images / "benign" / "scan0_mask.png")
    write_image(images / "benign" / "scan0_aug_1.png", 1)
    write_image(images / "benign" / ".hidden.png", 2)
    write_image(images / "unsure" / "1.png", 3)
    (images / "notes.txt").write_text("x")
    (images / "benign" / "broken.png").write_text("x")
    plan = dicom(np.zeros((1, 1), np.uint8), SOPClassUID="1.2.840.10008.5.1.4.1.1.481.5")
    del plan.PixelData, plan.Rows
    save(plan, images / "benign" / "plan.dcm")
    cohort = cohort_of(images, {"data.skip": ["unreadable"], "data.relabel": {"unsure": None}})
    reasons = {Path(path).name: why for path, why in cohort.audit.left_out.to_numpy()}
    expected = {
        "scan0_mask.png": "mask",
        "scan0_aug_1.png": "augmented",
        ".hidden.png": "hidden",
        "1.png": "relabel",
        "notes.txt": "not an image",
        "broken.png": "known format",
        "plan.dcm": "no pixels",
    }
    assert reasons.keys() == expected.keys()
    assert all(part in reasons[name] for name, part in expected.items())
    assert len(cohort.manifest) == 40


@pytest.mark.parametrize(
    "name",
    ["{}_png.rf.{:032x}.png", "{}_rot{}.png", "flipped_{}_zoom{}.png", "{}_aug_{}.png"],
)
def test_exported_copies_stay_with_their_original(images, name):
    for copy in range(2):
        write_image(images / "benign" / name.format("scan3", copy), (7, copy))
    manifest = cohort_of({"path": images, "augmented": "keep"}).manifest
    sizes = manifest["group"].value_counts()
    assert sizes.tolist() == [3] + [1] * 39
    assert manifest.loc[manifest["group"] == sizes.index[0], "path"].str.contains("scan3").all()


@pytest.mark.parametrize(("first", "patients"), [(0, 12), (2040, 0)])
def test_patients_are_read_from_names_whose_count_starts_anew(project, first, patients):
    for n in range(24):
        name = f"AB{chr(65 + n // 2)}_{first + n % 2:03d}.png"
        write_image(project / "x" / ("benign", "malignant")[n // 12] / name, n)
    assert cohort_of(project / "x").manifest["patient"].nunique() == patients
    assert cohort_of({"path": "x", "patient_pattern": "none"}).manifest["patient"].isna().all()


@pytest.mark.parametrize(
    ("positive", "other"),
    [
        ("Infected", "Uninfected"),
        ("Parasitized", "Uninfected"),
        ("melanoma", "nevus"),
        ("abnormal", "normal"),
        ("unhealthy", "healthy"),
        ("CANCER", "NON CANCER"),
        ("glaucoma", "no_glaucoma"),
        ("Effusion", "No Finding"),
        ("nodule", "normal"),
        ("non-proliferative", "healthy"),
        ("malignant_lesions", "benign_lesions"),
        ("not No Finding", "No Finding"),
        ("1", "0"),
        ("yes", "no"),
        ("HER2+", "HER2-"),
        ("ER positive", "ER negative"),
        ("COVID", "non-COVID"),
        ("RVO", "not RVO"),
        ("0_malignant", "1_benign"),
        ("AMD", "control"),
    ],
)
def test_the_positive_class_where_the_names_tell(positive, other, capsys):
    for classes in ((positive, other), (other, positive)):
        assert (choose_positive(classes, ANY_DATA), positive_doubt(classes, ANY_DATA)) == (
            positive,
            None,
        )
    assert f"The positive class is {positive}." in capsys.readouterr().out


@pytest.mark.parametrize(
    "classes",
    [
        ("AMD", "DR"),
        ("benign", "normal"),
        ("carcinoma", "nodule"),
        ("fractured", "intact"),
        ("glaucoma", "other"),
        ("stable", "unstable"),
        ("stable", "not stable"),
        ("union", "non-union"),
        ("luminal", "triple negative"),
        ("normal pressure hydrocephalus", "atrophy"),
        ("melanoma", "non-melanoma skin cancer"),
        ("1", "2"),
    ],
)
def test_where_they_do_not_no_class_is_positive(classes):
    assert choose_positive(classes, ANY_DATA) is choose_positive(classes[::-1], ANY_DATA) is None


def test_two_classes_train_without_a_positive_one_and_it_is_asked_for(project, capsys):
    folder = write_class_folders(project / "x", ("AMD", "DR"), each=8)
    assert fedlens.train(tiny_params(folder)).bundle.positive is None
    assert "Warning: Which class is positive" in capsys.readouterr().out
    assert "Set data.positive" in " ".join(cohort_of(folder).audit.findings)
    assert "data.positive" not in str(cohort_of(folder, {"data.positive": "AMD"}).audit)


def test_only_a_name_of_health_sounds_healthy():
    healthy = ["Normal", "benign_lesions", "No Finding", "NON CANCER", "0_healthy", "normal fundus"]
    others = ["0", "negative", "HER2-", "triple negative", "not melanoma", "abnormal", "other"]
    others += ["normal tension glaucoma", "not normal", "benign or malignant", "no"]
    assert list(filter(is_negative_label, healthy + others)) == healthy


@pytest.mark.parametrize(
    ("names", "line"),
    [(("B", "M"), "relabel.B=benign"), (("benign", "cancer"), "relabel.cancer=malignant")],
)
def test_sites_with_other_names_for_their_classes_must_say_so(project, names, line):
    write_class_folders(project / "one", each=4)
    write_class_folders(project / "two", names, each=4, seed=1)
    sites, usual = {"data.sites": {"UCL": "one", "ucl": "two"}}, ("benign", "malignant")
    with pytest.raises(FedlensError, match=rf"{line}.*data\.classes=\["):
        cohort_of("one", sites)
    merged = cohort_of("one", sites | {"data.relabel": dict(zip(names, usual, strict=True))})
    assert (merged.clients, merged.classes) == (("UCL", "ucl"), usual)
    every = sorted({*names, *usual})
    assert cohort_of("one", sites | {"data.classes": every}).classes == tuple(every)


def test_a_site_may_lack_a_class_but_the_sites_are_not_the_classes(project):
    write_class_folders(project / "one", ("images",), each=4)
    write_class_folders(project / "two", ("Original",), each=4, seed=1)
    with pytest.raises(FedlensError, match="Each site has only one class"):
        cohort_of("one", {"data.sites.b": "two"})
    write_class_folders(project / "three", ("cyst", "mass"), each=4, seed=2)
    write_class_folders(project / "four", ("cyst",), each=4, seed=3)
    assert cohort_of("three", {"data.sites.b": "four"}).classes == ("cyst", "mass")


def test_odd_names_and_links_are_faults_that_can_be_skipped(images):
    write_image(images / "benign" / os.fsdecode(b"caf\xe9.png"), 99)
    (images / "benign" / "loop").symlink_to("loop")
    (images / "benign" / "up").symlink_to(images)
    with pytest.raises(FedlensError, match=r"(?s)caf\\xe9.png: its name is not UTF-8.*in a loop"):
        cohort_of(images)
    assert len(by_name(cohort_of(images, {"data.skip": ["unreadable"]}), "label")) == 20


def test_one_unreadable_file_loses_no_other_prediction(images, project, capsys):
    run = fedlens.train(tiny_params(images))
    good = [write_image(project / "new" / name, 1) for name in ("Aug/a.png", "z_gt.png")]
    (project / "new" / "b.png").write_text("broken")
    write_mask(project / "new" / "z_gt_mask.png")
    table = fedlens.predict(run, project / "new")
    assert table["prediction"].isna().tolist() == [False, True, False]
    assert (
        table.dropna(subset="prediction").reset_index(drop=True).equals(fedlens.predict(run, good))
    )
    assert "b.png: it is not an image" in capsys.readouterr().out
    with pytest.raises(FedlensError, match=r"b\.png"):
        fedlens.predict(run, project / "new" / "b.png")
