"""Masks as data: where they are found, and how they follow their image."""

import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedlens
from fedlens import FedlensError
from fedlens.data.images.augment import apply_views, masks_in_views, to_input
from fedlens.data.images.decode import fit_square, unfit_square
from fedlens.data.images.masks import own_mask
from fedlens.data.images.store import image_refs
from fedlens.params.data import Image as ImageSettings
from tests.helpers import cohort_of, write_image, write_xlsx

BOX = np.zeros((40, 36), bool)
BOX[10:30, 6:18] = True
NAMES = [f"scan{number}" for number in range(12)]


@pytest.fixture
def source(tmp_path):
    for number, name in enumerate(NAMES):
        write_image(tmp_path / "set" / "images" / f"{name}.png", number)
    labels = pd.DataFrame({"file": NAMES, "label": ["benign", "malignant"] * 6})
    labels.to_csv(tmp_path / "labels.csv", index=False)
    return {"path": tmp_path / "set" / "images", "sheet": tmp_path / "labels.csv"}


def write_masks(folder, pattern="{}.png", colour=(255, 255, 255), names=NAMES[:3]):
    for name in names:
        (path := folder / pattern.format(name)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((BOX[..., None] * colour).astype(np.uint8)).save(path)
    return folder


def zipped(folder, archive):
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("__MACOSX/._scan0.png", "litter")
        for path in folder.rglob("*.*"):
            file.write(path, f"inner/{path.name}")
    return archive


def masks_of(source, overrides=None):
    rows = cohort_of(source, {"data.duplicates": "exact"} | (overrides or {})).manifest
    assert len(rows) == len(NAMES)
    rows = rows.dropna(subset="masks")
    return {row["image_id"][2:-4]: own_mask(row, None) for _, row in rows.iterrows()}


def assert_three_boxes(found):
    assert sorted(found) == NAMES[:3]
    assert all(np.array_equal(mask, BOX) for mask in found.values())


@pytest.mark.parametrize(
    ("pattern", "colour"),
    [
        ("{}.png", (255, 0, 0)),
        ("{}_segmentation.png", (0, 255, 0)),
        ("deep/mask_{}.bmp", (1, 1, 1)),
        ("{}_MASK.PNG", (0, 0, 90)),
    ],
)
def test_a_folder_or_a_zip_is_matched_by_name(source, tmp_path, pattern, colour):
    folder = write_masks(tmp_path / "outlines", pattern, colour)
    assert_three_boxes(masks_of(source | {"masks": folder}))
    assert_three_boxes(masks_of(source | {"masks": zipped(folder, tmp_path / "x.ZIP")}))


def test_they_are_found_beside_the_images_unless_that_is_turned_off(source, tmp_path, capsys):
    folder = write_masks(tmp_path / "set" / "Masks", names=[*NAMES[:3], "stranger"])
    assert_three_boxes(masks_of(source))
    assert "1 masks there match no image" in capsys.readouterr().out
    zipped(folder.rename(tmp_path / "away"), tmp_path / "set" / "set_segmentations.zip")
    assert_three_boxes(masks_of(source))
    assert len(masks_of(source | {"path": tmp_path / "set"})) == 3
    assert masks_of(source | {"masks": "None"}) == {}
    (tmp_path / "set" / "set_segmentations.zip").write_text("junk")
    assert masks_of(source) == {}
    assert "A zip file of masks is damaged" in capsys.readouterr().out


def test_a_named_folder_among_the_images_holds_no_samples(source):
    assert_three_boxes(masks_of(source | {"masks": write_masks(source["path"] / "outlines")}))


@pytest.mark.parametrize(
    "text",
    [
        "file,xmin,ymin,xmax,ymax\n{},6,10,18,30",
        "Lesions of 2024\n\nImage Name;X;Y;Width;Height\n{}.png;6,0;10,0;12;20",
        'ID,Width,Height,BBOX\n{},72,80,"[12,20,24,40]"',
        "image\tx_center\ty_center\tw\th\n{}\t0.3333\t0.5\t0.3333\t0.5",
    ],
)
def test_boxes_in_a_sheet(source, tmp_path, text):
    head, _, row = text.rpartition("\n")
    (file := tmp_path / "boxes.csv").write_text("\n".join([head, *map(row.format, NAMES[:3])]))
    assert_three_boxes(masks_of(source | {"masks": file}))


def test_circles_in_the_label_sheet_survive_a_manifest_and_can_be_cropped_to(source, tmp_path):
    rows = [[name, ("benign", "malignant")[at % 2]] for at, name in enumerate(NAMES)]
    rows = [
        ["file", "label", "x", "y", "radius"],
        [*rows[0], 9, 9, 5],
        [*rows[0], 25, 30, 6],
        *rows[1:],
    ]
    source["sheet"] = write_xlsx(tmp_path / "labels.xlsx", rows)
    y, x = np.indices(BOX.shape) + 0.5
    expected = (np.hypot(x - 9, y - 9) <= 5) | (np.hypot(x - 25, y - 30) <= 6)
    np.testing.assert_array_equal(masks_of(source)["scan0"], expected)
    cohort_of(source).export(tmp_path / "manifest.csv")
    np.testing.assert_array_equal(masks_of(tmp_path / "manifest.csv")["scan0"], expected)
    (crop,) = cohort_of(source | {"crop_margin": 0}).manifest["crop"].dropna()
    assert np.array(crop.split(), float) == pytest.approx(
        [4 / 36, 4 / 40, 31 / 36, 36 / 40], abs=1e-5
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "file,x,y,r\nscan0,9,9,4\nscan1,9,here,4",
            "row 3: its centre and radius must be given in",
        ),
        ("file,x1,y1,x2,y2\nscan0,6,10,18,30\nscan1,18,10,6,30", "row 3: its lesion has no area"),
        ("file,x,y,r\nscan0,900,9,4", "its lesion lies outside it"),
        ("file,x,y,r\nother,9,9,4", "No mask in .* matches an image"),
        ("file,size\nscan0,4", "x, y and radius"),
    ],
)
def test_a_wrong_sheet_is_explained(source, tmp_path, text, message):
    (file := tmp_path / "boxes.csv").write_text(text)
    with pytest.raises(FedlensError, match=message):
        cohort_of(source | {"masks": file})


def test_missing_and_damaged_masks_are_explained(source, tmp_path):
    with pytest.raises(FedlensError, match=r"do not exist\. Correct data\.sites\.a\.masks"):
        cohort_of(source | {"masks": tmp_path / "nowhere"})
    (archive := tmp_path / "masks.zip").write_text("junk")
    with pytest.raises(FedlensError, match="Cannot open"):
        cohort_of(source | {"masks": archive})
    (folder := write_masks(tmp_path / "masks")).joinpath("scan1.png").write_text("junk")
    with pytest.raises(FedlensError, match=r"scan1\.png is no image"):
        masks_of(source | {"masks": zipped(folder, archive)})


@pytest.mark.parametrize("fit", ["resize", "pad", "crop", "center"])
def test_a_mask_follows_its_image_through_the_fit_and_each_view(tmp_path, fit):
    """The image is its own mask."""
    write_masks(tmp_path, "{}.png", names=["x", "x_mask"])
    row = {"path": tmp_path / "x.png", "masks": str(tmp_path / "x_mask.png"), "digest": "d"}
    rows = pd.DataFrame([row | {"crop": None, "width": 36, "height": 40}])
    settings, numbers = ImageSettings(size=32, fit=fit), range(16)
    square = fit_square(fedlens.load_image(row["path"]), settings)
    images = to_input([square] * len(numbers), settings, torch.device("cpu"))
    images = apply_views(images, [(image_refs(rows)[0], number) for number in numbers])[:, 0]
    masks = torch.stack(list(masks_in_views(rows, settings, numbers)))
    torch.testing.assert_close(masks[:8], images[:8])
    assert ((masks > 0.5) != (images > 0.5)).sum((1, 2)).max() < 0.1 * masks[0].sum()
    back = unfit_square(square[..., 0] / 255, 36, 40, settings)
    assert ((back > 0.5) != BOX).sum() <= 4


@pytest.mark.real_data
@pytest.mark.slow
def test_the_public_sets(real_data):
    def manifest(source):
        return cohort_of(source, {"data.duplicates": "exact"}).manifest

    folder = real_data / "bus-uclm"
    rows = manifest({"path": folder / "images", "sheet": folder / "INFO.csv"})
    marked = rows.apply(lambda row: own_mask(row, None).any(), axis=1)
    assert marked.groupby(rows["label"]).sum().to_dict() == {
        "Benign": 174,
        "Malignant": 90,
        "Normal": 0,
    }

    films = manifest(real_data / "mias").dropna(subset="masks")
    ((_, film),) = films[films["path"].str.contains("mdb028")].iterrows()
    pixels, mask = fedlens.load_image(film["path"])[..., 0], own_mask(film, None)
    assert pixels[mask].mean() > np.percentile(pixels[pixels > 30], 80)  # A dense mass.
