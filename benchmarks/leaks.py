"""What the audit finds in default runs of 100, 500 and 2,000 training images.

python -m benchmarks.leaks [CASE]... Two dermoscopy sources are the sites. Each lesion has one
image, and 1,000 others are the strangers and the attacker's reference. The case
`real_sites` attacks what two real sites send, where they waive secure aggregation.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest

import fedlens
from benchmarks.auto import data_folder
from benchmarks.common import chosen_cases, scratch_project
from fedlens.deploy.site.folder import SiteFolder
from fedlens.evaluation.attacks import audit
from fedlens.evaluation.attacks.audit import Membership
from fedlens.evaluation.attacks.shared import SharedArray, is_fitted, shared_arrays
from fedlens.experiments.run import Run
from fedlens.federation.statistic import STATISTICS, Size, name_in
from fedlens.methods.lesion.ridge import MASKS
from fedlens.progress import quiet
from fedlens.storage.locations import cache_folder
from tests.local_sites import WITHOUT_DP, LocalSites

SOURCES = ("rosendahl", "vidir_modern")
SIZES, VALIDATION, STRANGERS = (100, 500, 2000), 60, 1000
CASES: dict[str, dict[str, Any]] = {
    "auto": {},
    "new_site": {"train.auto.goal": "new_site"},
    "gram": {"train.strategy": "auto", "train.auto.goal": "new_site", "train.gram_matrices": True},
    "real_sites": {},
    "dp": {"privacy.dp.epsilon": 4, "data.image.size": 224},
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


def audit_at_real_sites(twin: Run) -> Membership:
    """Attack a deployed run's arrays, with the images of a simulated run of the same study."""
    root, (source,) = Path(tempfile.mkdtemp(dir=".")).absolute(), twin.params.data.sites.values()
    with pytest.MonkeyPatch.context() as patch:
        sites = LocalSites(root, patch)
        for name, rows in pd.read_csv(source.path).groupby("site"):
            rows.to_csv(manifest := root / f"{name}.csv", index=False)
            tree = {"name": name, "data": {"path": manifest, "masks": source.masks}}
            tree["policy"] = WITHOUT_DP | {"require_secure_aggregation": False, "later_sites": True}
            sites.join(SiteFolder.create(root / name, tree, sites.folder.invitation))
        study = {"data": {"positive": "melanoma", "duplicates": "exact"}, "evaluate.baselines": []}
        real = sites.run_params(None, study | {"evaluate.resamples": 100})
        replies = [
            SharedArray(
                f"{name_in(kind)}: {key}", values / arrays.get(MASKS, 1), name, {}, ["a reply"]
            )
            for name, kind, arrays, _ in sites.sent
            for key, values in arrays.items()
            if STATISTICS[name_in(kind)].size is not Size.FEW and is_fitted(key, values)
        ]
        patch.setattr(audit, "shared_arrays", lambda _: shared_arrays(real))
        patch.setattr(audit, "shared_replies", lambda _: replies)
        return fedlens.audit_membership(twin)


def main() -> None:
    arguments = chosen_cases(argparse.ArgumentParser(description=__doc__), CASES)
    folder = data_folder() / "ham10000"
    with scratch_project(cache_folder()):
        for images, case in ((images, case) for images in SIZES for case in arguments.cases):
            settings = CASES[case] | {"evaluate.resamples": 100}
            with quiet(logging.ERROR):
                run = fedlens.train(fedlens.load_params(params_for(folder, images), settings))
                found = (audit_at_real_sites if case == "real_sites" else fedlens.audit_membership)(
                    run
                )
            print(f"{case}, {images} images: {run!r}; labels read: {found.labels_read}")
            shown = found.attacks[["target", "method", "members", "auc", "tpr_at_0.01"]]
            print(shown.round(3).to_string(index=False), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
