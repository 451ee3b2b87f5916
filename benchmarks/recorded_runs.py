"""Does a change move any weight or metric? `python -m benchmarks.recorded_runs FILE`.

The first call records seeded runs in FILE. Later calls, on the same machine, compare with it.
"""

import hashlib
import json
import logging
import math
import sys
from pathlib import Path
from typing import Any

import pandas as pd

import fedlens
from benchmarks.common import scratch_project

TOLERANCE = 1e-6
"""For metrics. Weights must be the same to the last bit."""
COMMON = {
    "data.sites": {
        "large": {"synthetic": {"scanner": "sharp", "patients": 80}},
        "small": {"synthetic": {"scanner": "noisy", "patients": 50}},
        "other": {"synthetic": {"scanner": "soft", "patients": 20}, "role": "test"},
    },
    "data.image.size": 48,
    "data.split": {"val": 0.25, "test": 0.25},
    "train": {"rounds": 3, "local_epochs": 1, "batch_size": 16},
    "evaluate": {"resamples": 200, "prevalence": 0.1, "calibration": {"sensitivity": 0.8}},
    "runtime.device": "cpu",
}
CALIBRATION_SET = {
    "synthetic": {"scanner": "soft", "patients": 15, "seed": 1},
    "role": "calibration",
}
RUNS = {
    "plain": {"evaluate.calibration.scope": "site"},
    "private": {"privacy.dp": {"epsilon": 4, "reproducible": True}, "evaluate.unit": "patient"},
    "secure": {"privacy.secure_aggregation": {}, "data.sites.spare": CALIBRATION_SET},
    "fedbn": {
        "train.strategy": "fedbn",
        "model.freeze": "most",
        "data.sites.spare": CALIBRATION_SET,
        "evaluate.calibration.warm_up": "always",
    },
    "closed form": {"train.strategy": "closed_form", "data.split": {"folds": 3}},
}


def results_of(params: Any) -> dict[str, Any]:
    run, found = fedlens.train(params), {}
    for client in run.bundle.clients or [None]:
        tensors = sorted(run.state_dict(client).items())
        content = b"".join(key.encode() + value.numpy().tobytes() for key, value in tensors)
        found[f"weights of {client or 'all'}"] = hashlib.sha256(content).hexdigest()
    found |= {key: value for key, value in run.metrics.items() if key != "seconds"}
    calibrated, client = fedlens.calibrate(run), next(iter(run.bundle.clients), None)
    tables = {
        "history": run.history.drop(columns=["seconds", "cache_seconds"]),
        "predictions": run.predictions.filter(like="p_"),
        "evaluation": fedlens.evaluate(run).metrics,
        "gains": fedlens.compare(run).table,
        "calibration": calibrated.metrics,
        "calibration by site": calibrated.summary.sites,
        "thresholds": calibrated.summary.thresholds,
        "notes": pd.DataFrame({"text": [calibrated.source, *calibrated.notes, *run.notes]}),
        "predict": fedlens.predict(run.run_id, run.predictions["path"][:8], client).iloc[:, 1:],
    }
    for name, table in tables.items():
        for column, values in json.loads(table.to_json(double_precision=15)).items():
            found |= {f"{name}: {column}: {row}": value for row, value in values.items()}
    return found


def differs(before: Any, after: Any) -> bool:
    if isinstance(before, float) and isinstance(after, float):
        both_undefined = math.isnan(before) and math.isnan(after)
        return not (both_undefined or math.isclose(before, after, abs_tol=TOLERANCE))
    return bool(before != after)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    file = Path(sys.argv[1]).absolute()
    with scratch_project():
        logging.getLogger("fedlens").setLevel(logging.ERROR)
        now = {
            f"{name}: {key}": value
            for name, changes in RUNS.items()
            for key, value in results_of(fedlens.load_params(COMMON, changes)).items()
        }
    if not file.exists():
        file.write_text(json.dumps(now, indent=1))
        print(f"Recorded {len(now):,} values of {len(RUNS)} runs in {file}")
        return
    before = json.loads(file.read_text())
    moved = [key for key in before | now if differs(before.get(key, "-"), now.get(key, "-"))]
    for key in moved:
        print(f"{key}: {before.get(key, 'absent')} before, {now.get(key, 'absent')} now")
    print(f"{len(moved):,} of {len(before):,} values differ")
    sys.exit(bool(moved))


if __name__ == "__main__":
    main()
