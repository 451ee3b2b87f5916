import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageOps
from sklearn.metrics import roc_auc_score

from fedlens.data.audit.duplicates import candidates
from fedlens.data.audit.shortcuts import auc_half_width, find_shortcuts
from fedlens.report.cohort import label_skew_table
from tests.helpers import cohort_of, write_class_folders, write_image


def texture(seed, shape=(160, 200)):
    rng = np.random.default_rng(seed)
    fields = (cv2.GaussianBlur(rng.normal(size=shape), (0, 0), scale) for scale in (1.5, 4, 12))
    return Image.fromarray(
        (128 + sum(22 * f / f.std() for f in fields)).clip(0, 255).astype(np.uint8)
    )


def captioned(image):
    """The same burnt-in text on everybody's scans, as a scanner leaves it."""
    image = image.copy()
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 200, 36), fill=0)
    draw.text((4, 2), "RT BREAST 10:00 RADIAL\n12 MHz GAIN 64 DEPTH 4cm", fill=255, font_size=13)
    return image


CHANGES = {
    "resized": lambda image: image.resize((120, 96)),
    "stretched": lambda image: image.resize((224, 224)),
    "recompressed": lambda image: image,
    "mirrored": ImageOps.mirror,
    "brightened": lambda image: image.point(lambda level: 30 + 0.8 * level),
    "cropped": lambda image: image.crop((40, 40, 190, 155)),
    "cropped and mirrored": lambda image: ImageOps.mirror(image.crop((0, 40, 150, 160))),
    "turned": lambda image: image.rotate(90, expand=True),
}


@pytest.fixture
def planted(project):
    for label in "ab":
        (project / "x" / label).mkdir(parents=True)
    for number in range(24):
        captioned(texture(number)).save(project / "x" / "ab"[number % 2] / f"{number}.png")
    pairs = {}
    for number, (name, change) in enumerate(CHANGES.items()):
        copy = project / "x" / "a" / f"{name}.jpg"
        change(captioned(texture(number))).save(copy, quality=30 if name == "recompressed" else 90)
        pairs[name] = frozenset(
            {str(copy), str(project / "x" / "ab"[number % 2] / f"{number}.png")}
        )
    return pairs


def test_planted_copies_are_found_and_shared_captions_are_not(project, planted):
    cohort = cohort_of(project / "x")
    assert set(map(frozenset, cohort.audit.duplicates)) == set(planted.values())
    assert len(cohort.audit.conflicts) == 4
    assert cohort.manifest["group"].nunique() == 24
    assert cohort_of(project / "x", {"data.duplicates": "exact"}).audit.duplicates == []


def test_a_set_too_large_for_one_index_or_for_memory_is_searched_in_full(
    project, planted, monkeypatch
):
    monkeypatch.setattr(candidates, "MOST_INDEXED", 7)
    monkeypatch.setattr(candidates, "_BYTES_IN_MEMORY", 1000)
    found = set(map(frozenset, cohort_of(project / "x").audit.duplicates))
    assert found == set(planted.values())


def test_a_chain_of_overlapping_tiles_is_one_group(images):
    slide = texture(0, (100, 40 * 45))
    for number in range(40):
        slide.crop((40 * number, 0, 40 * number + 140, 100)).save(
            images / "benign" / f"tile{number}.png"
        )
    rows = cohort_of(images).manifest
    tiles = rows[rows["path"].str.contains(r"tile\d+\.png")]
    assert (len(tiles), tiles["group"].nunique(), tiles["split"].nunique()) == (40, 1, 1)


def test_blank_images_join_nobody(images):
    for number in range(3):
        Image.new("L", (32, 32)).save(images / "benign" / f"scan{number}_blank.png")
    cohort = cohort_of({"path": images, "patient_pattern": r"scan\d+"})
    assert cohort.manifest["group"].nunique() == 20
    assert "3 images are blank" in " ".join(cohort.audit.findings)


@pytest.mark.slow
def test_the_result_survives_a_deleted_cache(project, planted, tmp_path):
    first = cohort_of(project / "x").fingerprint
    assert cohort_of(project / "x").fingerprint == first
    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(project / "runs")
    assert cohort_of(project / "x", {"runtime.cache_gb": 0}).fingerprint == first


def random_manifest(seed, count=300):
    rng = np.random.default_rng(seed)
    columns = {
        "label": ["a", "b"],
        "site": ["s", "t"],
        "format": ["PNG", "JPEG"],
        "width": range(100, 400),
        "height": range(100, 400),
    }
    table = pd.DataFrame({name: rng.choice(values, count) for name, values in columns.items()})
    return table.assign(group=np.arange(count), crop=None)


@pytest.mark.parametrize(
    ("column", "name", "values"),
    [
        ("site", "site", ("s", "t")),
        ("format", "file format", ("PNG", "JPEG")),
        ("width", "image size", (200, 300)),
    ],
)
def test_a_planted_shortcut_is_found(column, name, values):
    manifest = random_manifest(0, 1000)
    agrees = np.arange(1000) % 5 > 0
    manifest[column] = np.where((manifest["label"] == "a") == agrees, *values)
    alarms = find_shortcuts(manifest).query("alarming")
    assert alarms["property"].tolist() == [name]
    assert alarms["auc"].item() == pytest.approx(0.8, abs=0.04)


def test_chance_raises_no_alarm_and_neither_does_a_patients_own_size():
    for seed in range(10):
        repeated = pd.concat([random_manifest(seed, 80)] * 6, ignore_index=True)
        assert not find_shortcuts(repeated)["alarming"].any()


def test_the_expected_interval_matches_simulated_test_sets():
    rng, labels = np.random.default_rng(0), np.repeat([1, 0], [40, 60])
    aucs = [roc_auc_score(labels, rng.normal(size=100) + 1.466 * labels) for _ in range(400)]
    assert np.mean(aucs) == pytest.approx(0.85, abs=0.01)
    assert auc_half_width(0.85, 40, 60) == pytest.approx(1.96 * np.std(aucs), rel=0.15)


def test_findings_name_rare_classes_missing_ids_and_wide_intervals(project):
    root = write_class_folders(project / "x", each=30)
    for number in range(3):
        write_image(root / "rare" / f"{number}.png", 100 + number)
    text = " ".join(cohort_of(root).audit.findings)
    for part in ("to evaluate: rare (1).", "No patient ids at a", "data.split.folds=5"):
        assert part in text
    assert "folds=5" not in " ".join(cohort_of(root, {"data.split.folds": 5}).audit.findings)


def test_the_label_skew_table(images):
    for number in range(15):
        (images / "malignant" / f"scan{number}.png").unlink()
    table = label_skew_table(cohort_of(images, {"data.partition.kind": "site"}))
    assert table.rows.to_numpy().tolist() == [["a", "80.0%", "20.0%", "4.00"]]


def in_a_round_field(image):
    """Faint, as a retina is beside the rim of its photo."""
    field = Image.new("L", image.size)
    ImageDraw.Draw(field).ellipse((22, 2, 178, 158), fill=255)
    return Image.composite(image.point(lambda level: 120 + level // 12), field, field)


def under_a_grid(image):
    pixels = np.array(image.point(lambda level: 60 + level // 8))
    pixels[::24] = pixels[:, ::24] = 255
    return Image.fromarray(pixels)


def in_a_scanners_screen(image):
    screen = Image.new("L", (256, 256), 40)
    lines = (" ".join(f"{37**row * n % 997}" for n in range(1, 12)) for row in range(16))
    ImageDraw.Draw(screen).text((2, 0), "\n".join(lines), fill=230, font_size=12)
    screen.paste(image.resize((150, 150)), (50, 50))
    return screen


@pytest.mark.parametrize("shared", [in_a_round_field, under_a_grid, in_a_scanners_screen])
def test_what_a_device_adds_to_every_image_is_no_evidence(project, shared):
    for number in range(13):
        (folder := project / "x" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture = captioned(shared(texture(number % 12)))
        picture.save(folder / f"{number}.jpg", quality=95 if number < 12 else 85)
    found = cohort_of(project / "x").audit.duplicates
    assert found == [[str(project / "x" / "a" / name) for name in ("0.jpg", "12.jpg")]]
