"""A run beside its baselines on the same split: does each site gain by federating?"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fedlens.analysis.intervals import Estimate, estimate
from fedlens.data.cohort import prepare
from fedlens.errors import DataError
from fedlens.experiments.run import Run
from fedlens.experiments.train import train_on
from fedlens.params import load_params
from fedlens.progress import log, warnings_only

ALL_SITES = "all sites"
ROLES = ("alone", "federated", "pooled")
_BASELINE_ROLES = {"standalone": "alone", "centralized": "pooled"}


@dataclass(frozen=True)
class Comparison:
    runs: Mapping[str, Run]
    """By role: `alone`, `federated` and `pooled`, for those that were trained."""

    @cached_property
    def table(self) -> pd.DataFrame:
        """Test AUC with its 95% interval, for each client and, last, for all together.

        `gain` is federated minus alone, paired on the same resamples.
        """
        manifest = next(iter(self.runs.values())).manifest
        clients = sorted(manifest["client"].unique())
        rows = [self._row(client, manifest[manifest["client"] == client]) for client in clients]
        return pd.DataFrame([*rows, self._row(ALL_SITES, manifest)])

    def _row(self, site: str, images: pd.DataFrame) -> dict[str, object]:
        test = images[images["split"] == "test"]
        row: dict[str, object] = {
            "site": site,
            "train_images": int((images["split"] == "train").sum()),
            "test_images": len(test),
            "rarest_class_groups": min(test.groupby("label")["group"].nunique(), default=0),
        }
        if len(test):
            aucs = {role: _auc(run, test["image_id"]) for role, run in self.runs.items()}
            if "alone" in aucs and "federated" in aucs:
                aucs["gain"] = aucs["federated"] - aucs["alone"]
            for name, auc in aucs.items():
                row[name], row[f"{name}_low"], row[f"{name}_high"] = auc.value, *auc.interval
        return row


def _auc(run: Run, image_ids: pd.Series) -> Estimate:
    rows = run.predictions[run.predictions["image_id"].isin(image_ids)]
    return estimate(rows, run.bundle.classes, None, run.params.evaluate.resamples)["auc"]


def compare(run: Run) -> Comparison:
    """Train the baselines in `evaluate.baselines` with the run's params, each as a run."""
    params = run.params
    cohort = prepare(params)
    if cohort.fingerprint != run.fingerprint:
        raise DataError(
            f"The data has changed since run {run.run_id}, so baselines would get another "
            "split. Train again, and compare the new run."
        )
    runs = {_BASELINE_ROLES.get(params.train.strategy, "federated"): run}
    for strategy in params.evaluate.baselines:
        if (role := _BASELINE_ROLES[strategy]) not in runs:
            log.info(f"Training the {strategy} baseline")
            name = params.tracking.run_name and f"{params.tracking.run_name}: {strategy}"
            changed = load_params(params, {"train.strategy": strategy, "tracking.run_name": name})
            with warnings_only():
                runs[role] = train_on(cohort, changed, tags={"baseline_of": run.run_id})
    return Comparison({role: runs[role] for role in ROLES if role in runs})
