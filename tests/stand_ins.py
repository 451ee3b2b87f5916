"""Generated trees in the layouts of sets that are given out by agreement only."""

import csv

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from tests.dicom_files import write_dicom
from tests.helpers import write_image, write_xlsx

OCTA_CLASSES = {"NORMAL": 91, "OTHERS": 96, "AMD": 43, "DR": 35, "CSC": 14, "CNV": 11, "RVO": 10}


def write_octa500(root, counts=OCTA_CLASSES, side=400):
    """Vessel-like ridges, whose width tells the class."""
    folder = root / "OCTA_6mm" / "Projection Maps" / "OCTA(FULL)"
    folder.mkdir(parents=True)
    rows = [["ID", "Sex", "OS/OD", "Age", "Disease"]]
    for index, (name, count) in enumerate(counts.items()):
        for _ in range(count):
            rng = np.random.default_rng(number := 10000 + len(rows))
            field = gaussian_filter(rng.normal(size=(side, side)), 2 + index + rng.normal(0, 0.3))
            pixels = 200 * np.exp(-np.square(4 * field / field.std())) + rng.uniform(
                0, 40, field.shape
            )
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.bmp")
            rows.append([number, "MF"[number % 2], "OD", 40 + number % 40, name])
    write_xlsx(root / "OCTA_6mm" / "Text labels.xlsx", rows)


def write_inbreast(root, count=8):
    lines = ["Patient ID;Laterality;View;File Name;ACR;Bi-Rads"]
    for number in range(count):
        write_dicom(root / "AllDICOMs" / f"{2000 + number}_6c{number}_MG_R_CC_ANON.dcm", number)
        lines.append(f"removed;R;CC;{2000 + number};2;{2 + 3 * (number % 2)}")
    (root / "INbreast.csv").write_text("\r\n".join(lines))


def write_cbis_ddsm(root, count=8):
    rows = [
        ["patient_id", "breast_density", "left or right breast", "image view", "abnormality type",
         "pathology", "image file path", "cropped image file path", "ROI mask file path"]
    ]  # fmt: skip
    for number in range(count):
        write_image(root / "jpeg" / f"1.3.{number}" / "1-1.jpg", (7, number))
        path = f"Mass-Training_P_{number:05d}_LEFT_CC_1/1.2/1.3.{number}/000000.dcm"
        pathology = ("BENIGN", "MALIGNANT")[number % 2]
        rows.append(
            [f"P_{number:05d}", 2, "LEFT", "CC", "mass", pathology, "x/y/z/0.dcm", path, path]
        )
    with (root / "mass_case_description_train_set.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
