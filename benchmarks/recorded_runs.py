"""Does a change move any weight or metric? `python -m benchmarks.recorded_runs FILE`.

The first call records seeded runs in FILE. Later calls, on the same machine, compare with it.
"""

import hashlib
import json
import logging
import math
import reprlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import fedlens
from benchmarks.common import scratch_project
from fedlens.deploy.site.folder import SiteFolder
from fedlens.experiments.run import Run
from tests.local_sites import WITHOUT_DP, LocalSites

TOLERANCE = 1e-6
"""For a metric, and for a head's weight as a share of its largest. A backbone's must be equal."""
COMMON: dict[str, Any] = {
    "data.sites": {
        "large": {"synthetic": {"scanner": "sharp", "patients": 80}},
        "small": {"synthetic": {"scanner": "noisy", "patients": 50}},
        "other": {"synthetic": {"scanner": "soft", "patients": 20}, "role": "test"},
    },
    "data.image.size": 48,
    "data.split": {"val": 0.25, "test": 0.25},
    "evaluate": {"resamples": 200, "prevalence": 0.1, "calibration": {"sensitivity": 0.8}},
    "runtime.device": "cpu",
}
CALIBRATION_SET = {
    "synthetic": {"scanner": "soft", "patients": 15, "seed": 1},
    "role": "calibration",
}
ROUNDS = {"train": {"rounds": 3, "local_epochs": 1, "batch_size": 16}}
PRIVATE = {"privacy.dp": {"epsilon": 4, "reproducible": True}}
RESNET = {"model.backbone": "resnet18.a1_in1k"}
LESION = {"model.features": ["layers", "lesion"]}
RUNS: dict[str, dict[str, Any]] = {
    "plain": ROUNDS | {"evaluate.calibration.scope": "site"},
    "private": ROUNDS | PRIVATE | {"evaluate.unit": "patient"},
    "secure": ROUNDS | {"privacy.secure_aggregation": {}, "data.sites.spare": CALIBRATION_SET},
    "fedbn": {
        **ROUNDS,
        "train.strategy": "fedbn",
        "model.freeze": "most",
        "data.sites.spare": CALIBRATION_SET,
        "evaluate.calibration.warm_up": "always",
    },
    "closed form": {"train.strategy": "closed_form", "data.split": {"folds": 3}},
    "private closed form": PRIVATE | {"train.strategy": "closed_form", "model.features": "lesion"},
    "head start": ROUNDS | {"train.head_start": "closed_form", "train.fine_tune.epochs": 1},
    "borrow": LESION | {"train.strategy": "borrow", "data.sites.other.role": "client"},
    "auto in folds": RESNET | {"data.split": {"folds": 2}},
    "auto for a new site": RESNET | {"train.auto.goal": "new_site"},
    "sites left out": RESNET | {"train.auto.goal": "new_site", "train.gram_matrices": True},
}
DEPLOYED = {"deployed auto": RESNET, "deployed private": ROUNDS | PRIVATE}
LATER_SITE = {"synthetic": {"scanner": "soft", "patients": 30, "seed": 2}}


def runs(folder: Path) -> Iterator[tuple[str, Run]]:
    for name, changes in RUNS.items():
        yield name, (run := fedlens.train(fedlens.load_params(COMMON, changes)))
        if name == "borrow":
            yield "adapt", fedlens.adapt(run, LATER_SITE, {"data.split.test": 0.4})
    with pytest.MonkeyPatch.context() as patch:
        # The weights of a site's resamples are secret, and would be new in each run.
        patch.setattr(SiteFolder, "secret", lambda home, *_: home.settings.name)
        sites = LocalSites(folder, patch)
        for name in ("large", "small"):
            tree = {"name": name, "data": COMMON["data.sites"][name], "policy": WITHOUT_DP}
            sites.join(SiteFolder.create(folder / name, tree, sites.folder.invitation))
        study = {key: value for key, value in COMMON.items() if key != "data.sites"}
        for name, changes in DEPLOYED.items():
            yield name, sites.run_params(None, study | changes)


def results_of(run: Run) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for client in [*run.bundle.clients, *[None] * run.bundle.shared]:
        for key, tensor in run.state_dict(client).items():
            array = tensor.numpy().ravel()
            is_head = "head" in key or "lesion" in key
            found[f"weights of {client or 'all'}: {key}"] = (
                array.tolist() if is_head else hashlib.sha256(array.tobytes()).hexdigest()
            )
    found |= {key: value for key, value in run.metrics.items() if key != "seconds"}
    for name, table in tables_of(run):
        for column, values in json.loads(table.to_json(double_precision=15)).items():
            found |= {f"{name}: {column}: {row}": value for row, value in values.items()}
    return found


def tables_of(run: Run) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "history", run.history.drop(columns=["seconds", "cache_seconds"], errors="ignore")
    yield "evaluation", fedlens.evaluate(run).metrics
    yield "notes", pd.DataFrame({"text": run.notes})
    if not run.adapted_from:
        yield "gains", fedlens.compare(run).table
    calibrated = fedlens.calibrate(run)
    yield "calibration", calibrated.metrics
    yield "calibration by site", calibrated.summary.sites
    yield "thresholds", calibrated.summary.thresholds
    yield "notes on calibration", pd.DataFrame({"text": [calibrated.source, *calibrated.notes]})
    yield "limits", pd.Series(limits_of(run)).to_frame()
    if not run.deployed:
        paths, client = run.predictions["path"][:8], next(iter(run.bundle.clients), None)
        yield "predictions", run.predictions.filter(like="p_")
        yield "predict", fedlens.predict(run.run_id, paths, client).iloc[:, 1:]


def limits_of(run: Run) -> dict[str, float]:
    arrays = load_file(run.model_dir / "limits.safetensors")
    return {key: float(values.sum()) for key, values in arrays.items()}


def differs(before: Any, after: Any) -> bool:
    if isinstance(before, float) and isinstance(after, float):
        both_undefined = math.isnan(before) and math.isnan(after)
        return not (both_undefined or math.isclose(before, after, abs_tol=TOLERANCE))
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return change_of(before, after) > TOLERANCE
    return bool(before != after)


def change_of(before: list[float], after: list[float]) -> float:
    """Return the largest change of a weight, as a share of the largest weight."""
    return float(np.abs(np.subtract(after, before)).max() / (np.abs(before).max() or 1))


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    file = Path(sys.argv[1]).absolute()
    with scratch_project() as folder:
        logging.getLogger("fedlens").setLevel(logging.ERROR)
        now = {
            f"{name}: {key}": value
            for name, run in runs(folder)
            for key, value in results_of(run).items()
        }
    if not file.exists():
        file.write_text(json.dumps(now, indent=1))
        print(f"Recorded {len(now):,} values in {file}")
        return
    before = json.loads(file.read_text())
    moved = [key for key in before | now if differs(before.get(key, "-"), now.get(key, "-"))]
    for key in moved:
        then, value = (reprlib.repr(values.get(key, "absent")) for values in (before, now))
        print(f"{key}: {then} before, {value} now")
    print(f"{len(moved):,} of {len(before):,} values differ")
    sys.exit(bool(moved))


if __name__ == "__main__":
    main()
