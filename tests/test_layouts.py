"""Small stand-ins for each layout, read with no layout given."""

import csv
import functools
import hashlib
import http.server
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fedlens import FedlensError
from fedlens.data.images.store import ImageStore, image_refs
from fedlens.data.sources import download
from fedlens.params.data import Image as ImageSettings
from fedlens.storage.cache import Cache
from tests.dicom_files import dicom, save, write_dicom
from tests.helpers import by_name, cohort_of, write_image, write_xls, write_xlsx


def tree(root, *patterns, each=4):
    for index, pattern in enumerate(patterns):
        for number in range(each):
            write_image(root / pattern.format(number), (index, number, each))
    return root


def counts(cohort, *columns):
    return (
        cohort.manifest.groupby(list(columns) if len(columns) > 1 else columns[0]).size().to_dict()
    )


def test_site_folders_are_not_classes(project):
    names = [f"Hospital {site}/{label}/{{}}.png" for site in "AB" for label in ("Drusen", "CNV")]
    cohort = cohort_of(tree(project / "x", *names))
    assert (cohort.clients, cohort.classes) == (("Hospital A", "Hospital B"), ("CNV", "Drusen"))


@pytest.mark.parametrize("labels", [("benign", "malignant"), ("drusen", "cnv")])
@pytest.mark.parametrize("sites", [("Lima", "Oslo"), ("Cancer Lima", "Cancer Oslo")])
def test_doubtful_levels_must_be_named(project, sites, labels):
    root = tree(
        project / "x",
        *(f"{city}/{label}/{{}}.png" for city in sites for label in labels),
    )
    with pytest.raises(FedlensError, match=r"could be classes.*levels: \[site, label\]"):
        cohort_of(root)
    assert cohort_of({"path": root, "levels": ["site", "label"]}).clients == sites


def test_subfolders_of_known_classes_are_not_classes(project):
    names = [
        f"{label}/{zoom}/{{}}.png" for label in ("benign", "malignant") for zoom in ("40X", "100X")
    ]
    assert cohort_of(tree(project / "x", *names)).classes == ("benign", "malignant")


def test_patients_from_a_folder_level_or_a_name_pattern(project):
    root = tree(project / "x", "a/patient{}/1.png", "a/patient{}/2.png", "b/patient1{}/1.png")
    assert cohort_of(root).manifest["group"].nunique() == 8
    named = tree(project / "y", "a/{}_left.png", "a/{}_right.png", "b/1{}_left.png")
    assert (
        cohort_of({"path": named, "patient_pattern": r"^(\d+)_"}).manifest["group"].nunique() == 8
    )
    with pytest.raises(FedlensError, match="patient_pattern does not match"):
        cohort_of({"path": named, "patient_pattern": r"^(\d+)_left"})


def test_dicom_class_folders_take_the_patient_from_the_header(project):
    for number in range(12):
        write_dicom(
            project / "x" / "ab"[number // 6] / f"IM{number}", number, PatientID=f"p{number // 2}"
        )
    report = dicom(np.zeros((1, 1), np.uint8), SOPClassUID="1.2.840.10008.5.1.4.1.1.88.11")
    save(report, project / "x" / "a" / "SR1")
    manifest = cohort_of(project / "x").manifest
    assert manifest.groupby("group").size().tolist() == [2] * 6


def test_existing_splits_are_honoured_and_leaking_training_images_dropped(project):
    root = tree(project / "x", "Training/a/p{}_1.png", "Training/b/q{}_1.png", each=11)
    tree(root, "test/a/r{}_1.png", "test/b/s{}_1.png", each=2)
    write_image(root / "test" / "a" / "p3_2.png", 50)
    write_image(root / "test" / "b" / "copy_1.png", (1, 5, 11))
    source = {"path": root, "patient_pattern": "^[a-z0-9]+"}
    cohort = cohort_of(source)
    assert [path.rpartition("/")[2] for path in cohort.audit.dropped["path"]] == [
        "p3_1.png",
        "q5_1.png",
    ]
    in_test_folder = cohort.manifest["path"].str.contains("/test/")
    assert (cohort.manifest["split"] == "test").equals(in_test_folder)
    assert counts(cohort, "split") == {"train": 16, "val": 4, "test": 6}
    assert len(cohort_of(source | {"splits": "redraw"}).manifest) == 28


def test_mendeley_oral_without_its_augmented_copies(project):
    names = [
        f"{kind}_data/{prefix}{label}/{{}}.jpg"
        for kind, prefix in (("original", ""), ("augmented", "augmented_"))
        for label in ("benign_lesions", "malignant_lesions")
    ]
    cohort = cohort_of(tree(project / "x", *names, "original_data/benign_lesions/{}_aug_1.jpg"))
    assert counts(cohort, "label") == {"benign_lesions": 4, "malignant_lesions": 4}


def test_masks_in_their_own_folders_and_cropping_to_them(project):
    root = tree(project / "x", "a/images/{}.png", "b/images/{}.png")
    pixels = np.zeros((80, 100), np.uint8)
    pixels[20:40, 50:90] = 1
    (root / "a" / "masks").mkdir()
    Image.fromarray(pixels).save(root / "a" / "masks" / "0.png")
    Image.fromarray(pixels * 200).save(root / "a" / "images" / "0.png")
    store = ImageStore(ImageSettings(size=30), Cache(1))

    def bright_share(**source):
        manifest = cohort_of({"path": root, **source}).manifest
        assert len(manifest) == 8
        return store.get(image_refs(manifest)[0]).mean() / 200

    shares = [bright_share(), bright_share(crop_margin=0), bright_share(crop_margin=0.25)]
    assert shares == pytest.approx([0.1, 1, 1 / 1.5**2], abs=0.01)


@pytest.mark.parametrize("edition", ["dicom", "jpeg"])
def test_cbis_ddsm_picks_crops_by_content(project, edition):
    root, crops = project / "cbis", {}
    mask = np.zeros((24, 24), np.uint8)
    mask[5:12, 5:12] = 255
    pathologies = ["MALIGNANT", "BENIGN", "BENIGN_WITHOUT_CALLBACK"]
    root.mkdir()
    for kind, split, patients in (("mass", "train", range(9)), ("calc", "test", [8, 9, 10])):
        density = "breast_density" if kind == "mass" else "breast density"
        rows = [
            ["patient_id", density, "left or right breast", "image view", "abnormality type",
             "pathology", "image file path", "cropped image file path", "ROI mask file path"]
        ]  # fmt: skip
        for number in patients:
            case, series = f"{kind}-{split}_P_{number:05d}_LEFT_CC", f"1.3.{len(crops)}"
            noise = np.random.default_rng(len(crops)).integers(256, size=(32, 32), dtype=np.uint8)
            files = (
                [("1-1", noise), ("1-2", mask)] if number % 2 else [("1-2", noise), ("1-1", mask)]
            )
            place = root / (
                f"CBIS-DDSM/{case}_1/study/roi" if edition == "dicom" else f"jpeg/{series}"
            )
            place.mkdir(parents=True)
            for name, pixels in files:
                if edition == "dicom":
                    save(dicom(pixels, PatientID=f"{case}_1"), place / f"{name}.dcm")
                else:
                    Image.fromarray(pixels).save(place / f"{name}.jpg")
            write_image(root / "full" / case / f"{series}0" / "1-1.jpg", number)
            crops[str(next(place.glob(f"{files[0][0]}.*")))] = f"P_{number:05d}"
            paths = [
                f"{case}/s/{series}0/0.dcm",
                f"{case}_1/s/{series}/0.dcm\n",
                f"{case}_1/s/{series}/1.dcm",
            ]
            rows.append([f"P_{number:05d}", 2, "LEFT", "CC", kind, pathologies[number % 3], *paths])
        with (root / f"{kind}_case_description_{split}_set.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    cohort = cohort_of(root)
    (dropped,) = cohort.audit.dropped.itertuples()
    assert (dropped.patient, dropped.split, cohort.layouts) == (
        "P_00008",
        "train",
        {"a": "cbis_ddsm"},
    )
    del crops[dropped.path]
    assert dict(cohort.manifest[["path", "patient"]].to_numpy()) == crops
    assert counts(cohort, "label") == {"benign": 7, "malignant": 4}


@pytest.mark.parametrize("suffix", ["csv", "xls"])
def test_inbreast(project, suffix):
    rows = [
        [
            "Patient ID",
            "Patient age",
            "Laterality",
            "View",
            "Acquisition date",
            "File Name",
            "ACR",
            "Bi-Rads",
        ]
    ]
    for number, birads in enumerate([1, 2, 3, 3, "4a", "4c", 5, 6]):
        name = f"2058690{number}_6c613a14b80a859{number // 2}_MG_R_CC_ANON.dcm"
        write_dicom(project / "in" / "AllDICOMs" / name, number, PatientID="removed")
        rows.append(["removed", "removed", "R", "CC", 201001, 20586900 + number, 2, birads])
    if suffix == "csv":
        (project / "in" / "INbreast.csv").write_text(
            "\r\n".join(";".join(map(str, r)) for r in rows)
        )
    else:
        write_xls(project / "in" / "INbreast.xls", [*rows, [], ["", "", "", "", "", 8, "", ""]])
    cohort = cohort_of(project / "in")
    assert cohort.manifest["label"].tolist() == ["benign"] * 4 + ["malignant"] * 4
    assert cohort.manifest["group"].nunique() == 4
    lower = cohort_of({"path": project / "in", "birads_cut": 3}, {"data.partition.clients": 1})
    assert counts(lower, "label") == {"benign": 2, "malignant": 6}


@pytest.mark.parametrize(
    ("top", "maps"), [("OCTA_6mm", "Projection Maps"), ("OCTA_6M", "ProjectionMaps")]
)
def test_octa_500(project, top, maps):
    others = (f"{maps}/OCT(FULL)", f"{maps}/OCTA(ILM_OPL)", "GT_FAZ")
    root = tree(
        project / "o", *(f"{top}/{f}/1000{{}}.bmp" for f in (f"{maps}/OCTA(FULL)", *others)), each=9
    )
    rows = [
        [10000 + n, "MF"[n % 2], "OD", 50 + n, ("NORMAL", "AMD", "DR")[n % 3]] for n in range(9)
    ]
    write_xlsx(root / top / "Text labels.xlsx", [["ID", "Sex", "OS/OD", "Age", "Disease"], *rows])
    cohort = cohort_of(root)
    assert cohort.manifest["path"].str.contains("OCTA(FULL)", regex=False).all()
    assert by_name(cohort, "label") == {f"{row[0]}.bmp": row[4] for row in rows}
    assert cohort.manifest["age"].tolist() == list(range(50, 59))


def write_npz(path, shape=(28, 28)):
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 6), ("val", 2), ("test", 4)):
        arrays[f"{split}_images"] = rng.integers(256, size=(count, *shape), dtype=np.uint8)
        arrays[f"{split}_labels"] = (np.arange(count) % 2).reshape(-1, 1)
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **arrays)
    return arrays


def test_medmnist(project):
    arrays = write_npz(project / "m" / "breastmnist.npz")
    cohort = cohort_of(project / "m")
    assert counts(cohort, "split") == {"train": 6, "val": 2, "test": 4}
    first = cohort.manifest.query("split == 'test' and label == 'malignant'")["path"].iloc[0]
    np.testing.assert_array_equal(Image.open(first), arrays["test_images"][0])
    write_npz(project / "organ3d.npz", (8, 8, 8))
    with pytest.raises(FedlensError, match="holds volumes"):
        cohort_of(project / "organ3d.npz")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("FEDLENS_MIRROR", f"http://127.0.0.1:{server.server_port}")
        yield tmp_path / "served" / "breastmnist.npz"
        server.shutdown()


def test_a_download_is_checked_and_made_once(project, mirror, monkeypatch):
    source = {"download": "breastmnist"}
    with pytest.raises(FedlensError, match=r"Cannot download.*404"):
        cohort_of(source)
    write_npz(mirror)
    with pytest.raises(FedlensError, match=r"SHA256 hash.*does not match"):
        cohort_of(source)
    assert not list(project.glob("data/downloads/*"))
    sha256 = hashlib.sha256(mirror.read_bytes()).hexdigest()
    monkeypatch.setitem(
        download.DOWNLOADS, "breastmnist", replace(download.DOWNLOADS["breastmnist"], sha256=sha256)
    )
    assert len(cohort_of(source).manifest) == 12
    mirror.unlink()
    assert len(cohort_of(source).manifest) == 12


@pytest.mark.slow
@pytest.mark.real_data
def test_the_published_breastmnist_by_name(mirror, real_data):
    from tests.helpers import TINY_WORDS, command

    mirror.parent.mkdir()
    mirror.symlink_to(real_data / "medmnist" / "breastmnist.npz")
    result = command("run", "data", "--data=breastmnist", *TINY_WORDS)
    assert result.returncode == 0, result.stderr
    assert "CC BY 4.0" in result.stdout
    assert "medmnist" in result.stdout
