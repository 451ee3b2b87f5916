"""What the audit finds in default runs of 100, 500 and 2,000 training images.

python -m benchmarks.leaks [CASE]... Two dermoscopy sources are the sites. Each lesion has one
image, and 1,000 others are the strangers and the attacker's reference.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fedlens
from benchmarks.auto import data_folder
from benchmarks.common import chosen_cases, scratch_project
from fedlens.progress import quiet
from fedlens.storage.locations import cache_folder

SOURCES = ("rosendahl", "vidir_modern")
SIZES, VALIDATION, STRANGERS = (100, 500, 2000), 60, 1000
CASES: dict[str, dict[str, Any]] = {
    "auto": {},
    "new_site": {"train.auto.goal": "new_site"},
    "gram": {"train.strategy": "auto", "train.auto.goal": "new_site", "train.gram_matrices": True},
    "dp": {"privacy.dp.epsilon": 4},
}


def params_for(folder: Path, images: int) -> dict[str, Any]:
    sheet = pd.read_csv(folder / "HAM10000_metadata").query("dataset in @SOURCES")
    sheet = sheet.sample(frac=1, random_state=0).drop_duplicates("lesion_id")
    splits = np.repeat(["test", "val", "train"], [STRANGERS, VALIDATION, images])
    sheet = sheet[: len(splits)]
    columns = {
        "path": [folder / "images" / f"{name}.jpg" for name in sheet["image_id"]],
        "label": np.where(sheet["dx"] == "mel", "melanoma", "other"),
        "site": sheet["dataset"],
        "patient": sheet["lesion_id"],
        "split": splits,
    }
    pd.DataFrame(columns).to_csv(manifest := Path(f"{images}.csv").absolute(), index=False)
    source = {"path": manifest, "masks": folder / "HAM10000_segmentations.zip"}
    return {"data": {"sites": {"ham": source}, "positive": "melanoma", "duplicates": "exact"}}


def main() -> None:
    arguments = chosen_cases(argparse.ArgumentParser(description=__doc__), CASES)
    folder = data_folder() / "ham10000"
    with scratch_project(cache_folder()):
        for images, case in ((images, case) for images in SIZES for case in arguments.cases):
            settings = CASES[case] | {"evaluate.resamples": 100}
            with quiet(logging.ERROR):
                run = fedlens.train(fedlens.load_params(params_for(folder, images), settings))
                audit = fedlens.audit_membership(run)
            print(f"{case}, {images} images: {run!r}; labels read: {audit.labels_read}")
            shown = audit.attacks[["target", "method", "members", "auc", "tpr_at_0.01"]]
            print(shown.round(3).to_string(index=False), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
