"""Which labels are read from masks, and from the folders around them, as people save them."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import fedlens
from fedlens.data.images.true_masks import true_masks
from fedlens.errors import DataError
from tests.helpers import cohort_of, write_image, write_outlines

Y, X = np.indices((80, 120))
DISC, DOT, LINE = np.hypot(Y - 30, X - 40) < 18, np.hypot(Y - 50, X - 95) < 12, Y == 72
RED, GREEN, BLUE = 255 * np.eye(3)
MASK = {"data.target.kind": "mask"}
ONE = {"data.duplicates": "exact", "data.partition.kind": "site"}


def painted(*pairs):
    return sum(np.multiply.outer(where, value) for where, value in pairs).astype(np.uint8)


def site_of(root, masks, suffix=".png"):
    (root / "masks").mkdir(parents=True)
    for number in range(6):
        write_image(root / "images" / f"{number}.png", number, size=DISC.shape)
        Image.fromarray(masks[number % len(masks)]).save(root / "masks" / f"{number}{suffix}")
    return root


SOFT = ndimage.gaussian_filter(255.0 * DISC, 1).astype(np.uint8)
AS_SAVED = {
    "layers without a ground": (
        [painted((Y < 20, 1), ((Y >= 20) & (Y < 70), 2), (Y >= 70, 3))],
        {"1": Y < 20, "2": (Y >= 20) & (Y < 70), "3": Y >= 70},
    ),
    "an organ that fills the border": ([painted((X > 9, 1))], {"lesion": X > 9}),
    "ones and whites": ([painted((DISC, 1)), painted((DISC, 255))], {"lesion": DISC}),
    "a thin line": ([painted((DISC, 128), (LINE, 255))], {"128": DISC, "255": LINE}),
    "a thin colour": ([painted((DISC, RED), (LINE, BLUE))], {"blue": LINE, "red": DISC}),
    "transparent": (
        [painted((DISC, [*RED, 128]), (DOT, [*GREEN, 128]))],
        {"green": DOT, "red": DISC},
    ),
    "black paint": ([painted((DISC, [0, 0, 0, 255]))], {"lesion": DISC}),
    "soft": ([SOFT], {"lesion": DISC}),
    "soft and enlarged": ([SOFT.repeat(3, 0).repeat(3, 1)], {"lesion": DISC}),
    "blurred": ([ndimage.gaussian_filter(SOFT, 4)], {"lesion": DISC}),
    "greys.jpg": ([painted((DISC, 255), (DOT, 85))], {"85": DOT, "255": DISC}),
    "colours.jpg": ([painted((DISC, RED), (DOT, GREEN))], {"green": DOT, "red": DISC}),
    "white.jpg": ([painted((DISC, 255))], {"lesion": DISC}),
}


@pytest.mark.parametrize("kind", AS_SAVED)
def test_each_label_is_read_where_it_was_drawn(tmp_path, kind):
    masks, expected = AS_SAVED[kind]
    cohort = cohort_of(site_of(tmp_path / "a", masks, ".jpg" if ".jpg" in kind else ".png"), ONE)
    assert len(cohort.classes) == len(expected)
    assert "greys" in kind or cohort.classes == tuple(expected)  # JPEG moves a grey a little.
    for mask in true_masks(cohort.manifest, cohort.classes, cohort.data.image):
        step = mask.labels.shape[1] // len(DISC)
        for number, where in enumerate(expected.values(), 1):
            assert ((mask.labels[0, ::step, ::step] == number) != where).sum() < 0.1 * where.sum()


def test_labels_are_joined_only_under_a_new_name_and_a_manifest_keeps_none(tmp_path):
    site = site_of(tmp_path / "a", [painted((DISC, 1), (DOT, 2))])
    with pytest.raises(DataError, match=r"relabel\.1=null"):
        cohort_of(site, ONE | MASK | {"data.classes": ["2"]})
    cohort_of(site, ONE | {"data.relabel": {"1": "liver", "2": None}}).export(tmp_path / "m.csv")
    with pytest.raises(DataError, match="exported with"):
        cohort_of(tmp_path / "m.csv", ONE)


def test_a_site_with_only_label_2_is_not_taken_for_one_with_only_label_1(tmp_path):
    sites = {f"s{n}": write_outlines(tmp_path / f"s{n}", 6, n, (n,)) for n in (1, 2)}
    with pytest.raises(DataError, match="different labels"):
        fedlens.prepare(fedlens.load_params({"data": {"sites": sites}}))


def test_folders_of_images_and_masks_are_sites_or_classes_as_the_user_says(tmp_path):
    for seed, name in enumerate(("oslo", "bergen")):
        write_outlines(tmp_path / "x" / name, 10, seed)
    with pytest.raises(DataError, match=r"If they are sites.*kind=mask"):
        cohort_of(tmp_path / "x")
    assert set(cohort_of(tmp_path / "x", MASK).clients) == {"bergen", "oslo"}
    assert cohort_of(tmp_path / "x", {"data.target.kind": "classes"}).classes == ("bergen", "oslo")


def test_folders_that_are_named_by_ids_are_patients(tmp_path):
    for number in range(6):
        write_outlines(tmp_path / "x" / f"TCGA_CS_49{number}1", 3, number)
    cohort = cohort_of(tmp_path / "x", ONE)
    assert (cohort.classes, cohort.manifest["group"].nunique()) == (("lesion",), 6)


def test_the_decathlons_unlabelled_images_are_no_class(tmp_path):
    root = write_outlines(tmp_path / "x", 8)
    (root / "images").rename(root / "imagesTr")
    (root / "masks").rename(root / "labelsTr")
    write_image(root / "imagesTs" / "77.png", 0)
    with pytest.raises(DataError, match="no mask"):
        cohort_of(root, ONE)
    assert len(cohort_of(root, ONE | {"data.skip": ["unmatched"]}).manifest) == 8
