"""The targets of `auto` and the lesion head, as cases of `make acceptance`."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fedlens
from benchmarks.common import busi_params, report
from fedlens.data.cohort import Cohort
from fedlens.data.images.masks import own_mask
from fedlens.evaluation.lesions import AGREEMENT, FALSE_OUTLINES, located
from fedlens.experiments.plan import resolve
from fedlens.experiments.simulation import simulate
from fedlens.metrics.intervals import estimate
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.progress import quiet, track

SEEDS, FEW_MASK_SEEDS, TRANSFER_SEEDS, SHUFFLED_SEEDS = 50, 10, 3, 20
SKIN_IMAGES, SHUFFLED_IMAGES = 440, 200
AUTO = {"train.strategy": "auto"}
NEW_SITE = AUTO | {"train.auto.goal": "new_site", "data.split.test": 0}


def prepared(source: Any, overrides: Mapping[str, Any]) -> tuple[Params, Cohort]:
    with quiet(logging.ERROR):
        params = fedlens.load_params(source, overrides)
        return params, fedlens.prepare(params)


def measured(params: Params, cohort: Cohort, split: str = "test") -> dict[str, float]:
    """The split's AUC with its interval, the means against its masks, and what was chosen."""
    params = resolve(params, cohort).params
    with quiet():
        outcome = simulate(params, cohort, engine := Engine(params, len(cohort.classes)))
        rows = outcome.predictions[outcome.predictions["split"] == split]
        against_masks = (
            located(engine, rows).reindex(columns=[*AGREEMENT, FALSE_OUTLINES]).mean().to_dict()
        )
    auc = estimate(rows, cohort.target, 500)["auc"]
    return auc.named("auc") | against_masks | outcome.chosen


def redrawn_busi(seed: int, settings: Mapping[str, Any] = AUTO) -> tuple[Params, Cohort]:
    return prepared(busi_params(), {**settings, "seed": seed, "data.split.seed": seed})


def data_folder() -> Path:
    return Path(busi_params()["data"]["sites"]["busi"]["path"]).parent


def auto_busi() -> Iterator[bool]:
    runs = pd.DataFrame(measured(*redrawn_busi(seed)) for seed in track(range(SEEDS), "BUSI"))
    yield report("BUSI test AUC, auto", runs["auc"], 0.95)
    yield report("Pointing, in the image's own pixels", runs["pointing"], 0.9)
    yield report("Dice", runs["dice"], 0.7)
    yield report("Healthy images without an outline", 1 - runs[FALSE_OUTLINES].dropna(), 0.85)
    print(f"IoU: {runs['iou'].mean():.3f}", flush=True)


def with_few_masks(count: int, more: Mapping[str, Any]) -> pd.DataFrame:
    runs = []
    for seed in track(range(FEW_MASK_SEEDS), f"{count} masks"):
        params, cohort = redrawn_busi(seed, more)
        rows = cohort.manifest.copy()
        training = rows[rows["split"] == "train"].sample(frac=1, random_state=seed)
        kept = [at for at, row in training[: 4 * count].iterrows() if own_mask(row, None).any()]
        rows.loc[training.index.drop(kept[:count]), "masks"] = None
        runs.append(measured(params, replace(cohort, manifest=rows)))
    return pd.DataFrame(runs)


def few_masks() -> Iterator[bool]:
    exact = AUTO | {"train.gram_matrices": True}
    for count, how, more in ((10, "exact", exact), *((n, "noisy", AUTO) for n in (10, 30, 100))):
        table = with_few_masks(count, more)
        yield report(f"Pointing from {count} masks, {how}", table["pointing"], 0.85)
        print(table[["dice", "auc"]].mean().round(3).to_dict(), flush=True)


def ultrasound_params() -> dict[str, Any]:
    data, folder = busi_params()["data"], data_folder() / "bus-uclm"
    uclm = {"path": folder / "images", "sheet": folder / "INFO.csv", "patient_pattern": "^(....)"}
    return {"data": data | {"sites": data["sites"] | {"uclm": uclm}}}


def new_site() -> Iterator[bool]:
    """Seeds redraw the validation images, which only set the scale of the probabilities."""
    for source, held_out, target in (("busi", "uclm", 0.83), ("uclm", "busi", 0.8)):
        runs = []
        for seed in range(TRANSFER_SEEDS):
            settings = NEW_SITE | {"data.hold_out": held_out, "data.split.seed": seed}
            runs.append(measured(*prepared(ultrasound_params(), settings), "external"))
        table = pd.DataFrame(runs)
        yield report(f"Trained on {source}, AUC on all of {held_out}", table["auc"], target)
        print(table[["auc_low", "auc_high", *AGREEMENT]].mean().round(3).to_dict(), flush=True)


def skin_params() -> dict[str, Any]:
    """As many images of each source as the smallest has, with all of MoleMax's 24 melanomas."""
    folder = data_folder() / "ham10000"
    sheet = pd.read_csv(folder / "HAM10000_metadata").sample(frac=1, random_state=0)
    rare = (sheet["dataset"] == "vidir_molemax") & (sheet["dx"] == "mel")
    sheet = pd.concat([sheet[rare], sheet[~rare]]).groupby("dataset").head(SKIN_IMAGES)
    columns = {
        "path": [folder / "images" / f"{name}.jpg" for name in sheet["image_id"]],
        "label": np.where(sheet["dx"] == "mel", "melanoma", "other"),
        "site": sheet["dataset"],
        "patient": sheet["lesion_id"],
    }
    pd.DataFrame(columns).to_csv(manifest := Path("skin.csv").absolute(), index=False)
    source = {"path": manifest, "masks": folder / "HAM10000_segmentations.zip"}
    return {"data": {"sites": {"ham": source}, "positive": "melanoma", "duplicates": "exact"}}


def skin() -> Iterator[bool]:
    """No target."""
    source, runs = skin_params(), {}
    for name in sorted(pd.read_csv("skin.csv")["site"].unique()):
        runs[name] = measured(*prepared(source, NEW_SITE | {"data.hold_out": name}), "external")
    print("HAM10000, melanoma, each source left out", flush=True)
    print(pd.DataFrame(runs).round(3).to_string(), flush=True)
    yield True


def shuffled() -> Iterator[bool]:
    """Few training images, so that any leak from the test images would weigh more."""
    aucs = []
    for seed in track(range(SHUFFLED_SEEDS), "Shuffled labels"):
        params, cohort = prepared(busi_params(), AUTO | {"data.split": {"seed": seed, "test": 0.3}})
        rows = cohort.manifest.sample(SHUFFLED_IMAGES, random_state=seed)
        rows["label"] = np.random.default_rng(seed).permutation(rows["label"])
        aucs.append(measured(params, replace(cohort, manifest=rows))["auc"])
    error = np.std(aucs, ddof=1) / len(aucs) ** 0.5
    met = bool(abs(np.mean(aucs) - 0.5) <= 2 * error)
    verdict = "met" if met else "MISSED"
    print(f"Shuffled labels: {np.mean(aucs):.3f} (standard error {error:.3f}); 0.5: {verdict}")
    yield met


CASES = (auto_busi, few_masks, new_site, skin, shuffled)
