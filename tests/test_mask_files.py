"""What a mask marks, however it was saved, and which image it belongs to."""

import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from fedlens import FedlensError
from fedlens.data.images import mask_files
from fedlens.data.images.mask_files import read_mask
from fedlens.data.images.masks import own_mask
from fedlens.data.sources.layouts.companions import find_originals
from tests.helpers import cohort_of
from tests.test_images import png_claiming

LESION = np.zeros((48, 72), bool)
LESION[10:30, 7:55] = True
STRIPES = LESION * ((np.arange(72) - 7) // 4 + 1)
NESTED = LESION + np.pad(np.ones((6, 6), int), ((15, 27), (20, 46)))


def painted(lesion, ground):
    return np.where(LESION[..., None], lesion, ground).astype(np.uint8).squeeze()


SAVED_AS = {
    "1 on 255": painted([1], [255]),
    "black on white": painted([0], [255]),
    "red on white": painted([255, 0, 0], [255] * 3),
    "2 on 1": painted([2], [1]),
    "1 on 2": painted([1], [2]),
    "yellow on purple": painted([253, 231, 36], [68, 1, 84]),
    "black on a transparent layer": painted([0, 0, 0, 255], [0] * 4),
    "faint paint on a transparent layer": painted([0, 0, 0, 60], [255, 255, 255, 0]),
    "opaque": painted([255] * 4, [0, 0, 0, 255]),
    "nested labels": NESTED.astype(np.uint8),
    "a dozen labels": STRIPES.astype(np.uint8),
    "a dozen shades": (STRIPES * 20).astype(np.uint8),
    "labels in 16 bits": (STRIPES**4).astype(np.uint16),
}


def zip_of(file, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(archive := file.with_name("masks.zip"), "w", compression) as opened:
        opened.write(file, file.name)
    return archive / file.name


@pytest.mark.parametrize("kind", SAVED_AS)
def test_all_that_differs_from_the_ground_is_lesion(tmp_path, kind):
    Image.fromarray(SAVED_AS[kind]).save(file := tmp_path / "x.png")
    for path in (file, zip_of(file)):
        np.testing.assert_array_equal(read_mask(path, None).marked, LESION)


@pytest.mark.parametrize("quality", [50, 75, 95])
@pytest.mark.parametrize("levels", [(0, 255, 255), (255, 0, 0), (0, 100, 255)])
def test_compression_adds_nothing_and_loses_no_label(tmp_path, levels, quality):
    Image.fromarray(np.array(levels, np.uint8)[NESTED]).save(tmp_path / "x.jpg", quality=quality)
    assert (read_mask(tmp_path / "x.jpg", None).marked != LESION).sum() <= 5


def test_a_soft_edge_is_cut_halfway(tmp_path):
    soft = Image.fromarray(painted([255], [0])).filter(ImageFilter.GaussianBlur(2))
    soft.save(tmp_path / "x.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "x.png", None).marked, np.array(soft) > 127)


def test_a_lesion_that_fills_nearly_all_of_the_frame_is_no_ground(tmp_path):
    large = np.ones((48, 72), bool)
    large[20:30, -2:] = False
    Image.fromarray(large).save(tmp_path / "x.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "x.png", None).marked, large)


def test_a_zipped_mask_has_the_limits_of_a_loose_one(tmp_path, monkeypatch):
    (file := tmp_path / "x.png").write_bytes(png_claiming(9000))
    with pytest.raises(FedlensError, match=r"x\.png.*limit of 80 megapixels"):
        read_mask(zip_of(file), None)
    monkeypatch.setattr(mask_files, "_MOST_BYTES", 10**6)
    file.write_bytes(bytes(10**6 + 1))
    with pytest.raises(FedlensError, match="more than the limit of 1 MB"):
        read_mask(zip_of(file), None)


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_damaged_member_is_named(tmp_path, compression):
    Image.fromarray(LESION).save(file := tmp_path / "x.bmp")
    member = zip_of(file, compression)
    content = member.parent.read_bytes()
    member.parent.write_bytes(content[:35] + b"\xff" * 12 + content[47:])
    with pytest.raises(FedlensError, match=r"x\.bmp is missing or cannot be read"):
        read_mask(member, None)


def photo(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(48, 72), dtype=np.uint8))


def site_with(root, masks, orientations=(1,)):
    for number in range(12):
        exif = Image.Exif()
        exif[0x0112] = orientations[number % len(orientations)]
        for folder in (root / "photos" / "ab"[number % 2], root / "drawn"):
            folder.mkdir(parents=True, exist_ok=True)
        photo(number).save(root / "photos" / "ab"[number % 2] / f"n{number}n.jpg", exif=exif)
        Image.fromarray(masks[number % len(masks)]).save(root / "drawn" / f"n{number}n.png")
    source = {"path": root / "photos", "masks": root / "drawn"}
    return cohort_of(source, {"data.duplicates": "exact"}).manifest


@pytest.mark.parametrize(("orientation", "turns"), [(6, -1), (8, 1)])
def test_a_mask_of_the_stored_pixels_turns_with_its_photo(tmp_path, orientation, turns):
    shown = np.rot90(LESION, turns)
    rows = site_with(tmp_path, [LESION, shown], [orientation])
    assert all(np.array_equal(own_mask(row, None), shown) for _, row in rows.iterrows())


def test_masks_that_are_plainly_upright_speak_for_the_others(tmp_path):
    rows = site_with(tmp_path, [np.rot90(LESION), LESION], [6, 3])
    assert pd.notna(rows["masks"]).all()


@pytest.mark.parametrize(
    ("masks", "orientations", "message"),
    [
        ([LESION], [6, 3], "on the stored or on the rotated pixels"),
        ([LESION], [1, 3], "on the stored or on the rotated pixels"),
        ([LESION.T], [1], "turned by a quarter"),
        ([~LESION, ~LESION, np.ones_like(LESION)], [1], "white ground"),
        ([~np.roll(LESION, (-10, -7), (0, 1))], [1], "white ground"),
    ],
)
def test_a_mask_that_can_be_read_in_two_ways_is_refused(tmp_path, masks, orientations, message):
    with pytest.raises(FedlensError, match=message):
        site_with(tmp_path, masks, orientations)


@pytest.mark.parametrize(
    ("image", "mask", "overlay"),
    [
        ("Images/us_{}-r.png", "Masks/mask_{}-r.png", None),
        ("img{}.png", "mask{}.png", None),
        ("{}_image.png", "{}_seg.png", "{}_overlay.png"),
        ("imagesTr/c_{}_0000.png", "labelsTr/c_{}.png", None),
        ("{}_json/img.png", "{}_json/label.png", "{}_json/label_viz.png"),
        ("case{}/scan.png", "case{}/mask.png", "case{}/overlay.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "SegmentationClassVisualization/{}.jpg"),
    ],
)
def test_the_layouts_that_labelling_tools_export(tmp_path, image, mask, overlay):
    for number in range(3):
        pictures = {image: photo(number), overlay: photo(9), mask: Image.fromarray(LESION)}
        for name in filter(None, pictures):
            (path := tmp_path / name.format(number)).parent.mkdir(exist_ok=True)
            pictures[name].save(path)
    found = find_originals(sorted(tmp_path.rglob("*.*")), tmp_path).masks
    assert found == {tmp_path / image.format(n): (tmp_path / mask.format(n),) for n in range(3)}


@pytest.mark.parametrize("kind", SAVED_AS)
def test_a_mask_beside_its_image_is_no_sample_whatever_its_ground(tmp_path, kind):
    photo(0).save(image := tmp_path / "x.png")
    Image.fromarray(SAVED_AS[kind]).save(mask := tmp_path / "x_gt.png")
    assert find_originals([image, mask], tmp_path).masks == {image: (mask,)}


def test_a_shortened_name_that_fits_two_images_gives_neither_a_mask(tmp_path):
    for name in ("left_1.png", "right_1.png"):
        photo(0).save(tmp_path / name)
    Image.fromarray(LESION).save(tmp_path / "mask_1.png")
    assert list(find_originals(sorted(tmp_path.glob("*.png")), tmp_path).masks.values()) == [(), ()]
