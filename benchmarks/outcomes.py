"""`auto` on grades, findings, numbers, clips and volumes, as cases of `make acceptance`."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pandas as pd
from sklearn.metrics import recall_score

import fedlens
from benchmarks.auto import data_folder
from fedlens.experiments.run import Run
from fedlens.progress import quiet

FIVE_FOLDS = {"data.split.folds": 5}


def trained(source: Any, settings: Mapping[str, Any]) -> Run:
    with quiet(logging.ERROR):
        return fedlens.train(fedlens.load_params({"data": {"sites": {"a": source}}}, settings))


def shown(title: str, run: Run, *keys: str) -> dict[str, float]:
    """Print and return some test metrics."""
    for key in keys:
        value, low, high = (run.metrics[f"test/{key}{end}"] for end in ("", "_low", "_high"))
        print(f"{title}, {key}: {value:.3f} ({low:.3f} to {high:.3f})", flush=True)
    return {key: run.metrics[f"test/{key}"] for key in keys}


def at_least(title: str, value: float, target: float) -> bool:
    met = bool(value >= target)
    print(f"{title}: {value:.3f}; target {target}: {'met' if met else 'MISSED'}", flush=True)
    return met


def retina_grades() -> Iterator[bool]:
    run = trained(data_folder() / "medmnist" / "retinamnist.npz", {"data.target": "ordinal"})
    found = shown("RetinaMNIST", run, "kappa", "auc", "mae")
    yield at_least("Kappa", found["kappa"], 0.6)
    yield at_least("AUC", round(found["auc"], 3), 0.764)


def fundus(sheet: Path, target: Mapping[str, Any]) -> Run:
    source = {
        "path": data_folder() / "odir5k" / "preprocessed_images",
        "sheet": {"path": sheet, "patient": "ID", "join": "filename"},
    }
    settings = {"data.target": target, "data.case": "patient", "data.skip": ["unmatched"]}
    return trained(source, FIVE_FOLDS | settings)


def fundus_findings() -> Iterator[bool]:
    sheet = data_folder() / "odir5k" / "full_df.csv"
    run = fundus(sheet, {"kind": "multilabel", "columns": list("NDGCAHMO")})
    found = shown("ODIR", run, "auc", "average_precision", "sensitivity", "specificity")
    yield at_least("Macro AUC", found["auc"], 0.83)
    rows = pd.read_csv(sheet)
    rows[rows["Patient Age"] > 1].to_csv(known := Path("ages.csv"), index=False)  # 1 is unknown.
    run = fundus(known, {"kind": "number", "columns": "Patient Age"})
    shown("ODIR's ages", run, "mae", "correlation")
    ages = run.out_of_fold.query("split == 'test'")["label"]
    by_median = (ages - ages.median()).abs().mean()
    print(f"MAE of the median age: {by_median:.3f}", flush=True)
    yield run.metrics["test/mae_high"] < by_median


def seven_skin_classes() -> Iterator[bool]:
    folder = data_folder() / "ham10000"
    columns = {"label": "dx", "site": "dataset", "patient": "lesion_id"}
    source = {"path": folder / "images", "sheet": {"path": folder / "HAM10000_metadata", **columns}}
    settings = {"data.split.folds": 4, "evaluate.baselines": ["standalone"]}
    run = trained(source, settings | {"evaluate.metric": "balanced_accuracy"})
    with quiet(logging.ERROR):
        compared = fedlens.compare(run)
    table = compared.table.set_index("site").drop("all sites")
    for role, tested in compared.predictions.items():
        for site, rows in tested.groupby("client"):
            table.loc[site, f"{role}, with rare classes"] = recall_score(
                rows["label"], rows["prediction"], labels=rows["label"].unique(), average="macro"
            )
    print(table.select_dtypes(float).round(3).to_string(), flush=True)
    yield at_least("Mean balanced accuracy", table["federated"].mean(), 0.64)
    yield at_least("Mean gain over training alone", table["gain"].mean(), 0.05)
    yield at_least("Least gain", table["gain"].min(), -0.01)


def with_sheet(folder: Path, labels: Mapping[str, Any]) -> dict[str, Path]:
    sheet = Path(f"{folder.name}.csv").absolute()
    pd.Series(labels, name="label").to_csv(sheet, index_label="file")
    return {"path": folder, "sheet": sheet}


def lung_clips() -> Iterator[bool]:
    """No target. The six clips of other viral pneumonias are too few for a class."""
    folder = data_folder() / "pocus" / "pocus_videos"
    source = with_sheet(folder, {clip.name: clip.name[:3] for clip in folder.rglob("*.mp4")})
    run = trained(source, FIVE_FOLDS | {"data.relabel": {"Vir": None}})
    shown("POCUS", run, "auc", "balanced_accuracy")
    yield True


def hippocampus_volumes() -> Iterator[bool]:
    """No target."""
    folder = data_folder() / "hippocampus"
    masks = {mask.name: nibabel.Nifti1Image.load(mask) for mask in (folder / "labels").glob("*.gz")}
    sizes = {name: np.count_nonzero(mask.dataobj) for name, mask in masks.items()}
    run = trained(with_sheet(folder / "images", sizes), FIVE_FOLDS | {"data.target": "number"})
    shown("Hippocampus", run, "mae", "mae_of_guessing", "correlation")
    yield True


CASES = (retina_grades, fundus_findings, seven_skin_classes, lung_clips, hippocampus_volumes)
