"""A run beside its baselines on the same split: does each site gain by federating?"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fedlens.analysis.intervals import estimate
from fedlens.data.cohort import prepare
from fedlens.data.splits import SPLITS
from fedlens.errors import DataError
from fedlens.experiments.run import Run
from fedlens.experiments.train import Filing, train_on
from fedlens.params import load_params
from fedlens.progress import log, quiet

ALL_SITES = "all sites"
ROLES = ("alone", "federated", "pooled")
_BASELINE_ROLES = {"standalone": "alone", "centralized": "pooled"}


@dataclass(frozen=True)
class Comparison:
    folds: Mapping[str, Sequence[Run]]
    """By role (`alone`, `federated`, `pooled`): one run, or one for each fold."""

    @property
    def runs(self) -> dict[str, Run]:
        """By role; under cross-validation, those of the fold in `data.split.fold`."""
        return {role: runs[0] for role, runs in self.folds.items()}

    @cached_property
    def predictions(self) -> dict[str, pd.DataFrame]:
        """By role: the test rows of every fold, so each image is scored once, out of fold."""
        return {
            role: pd.concat(run.predictions.query("split == 'test'") for run in runs)
            for role, runs in self.folds.items()
        }

    @cached_property
    def table(self) -> pd.DataFrame:
        """Test AUC with its 95% interval: for each client, all together, and each external set.

        `gain` is federated minus alone, paired on the same resamples.
        """
        manifest = next(iter(self.runs.values())).manifest
        shared = manifest[manifest["split"].isin(SPLITS)]
        train = shared[shared["split"] == "train"]
        rows = []
        for client in sorted(shared["client"].unique()):
            own = {role: p[p["client"] == client] for role, p in self.predictions.items()}
            rows.append(self._row(client, int((train["client"] == client).sum()), own))
        rows.append(self._row(ALL_SITES, len(train), self.predictions))
        for site in manifest.loc[manifest["split"] == "external", "site"].unique():
            scored = {
                role: run.predictions.query("split == 'external'")
                for role, run in self.runs.items()
            }
            own = {role: p[p["site"] == site] for role, p in scored.items() if len(p)}
            rows.append(self._row(f"{site} (external)", 0, own))
        return pd.DataFrame(rows)

    def _row(
        self, site: str, train_images: int, scored: Mapping[str, pd.DataFrame]
    ) -> dict[str, object]:
        run = next(iter(self.runs.values()))
        test = next(iter(scored.values()), run.predictions.head(0))
        row: dict[str, object] = {
            "site": site,
            "train_images": train_images,
            "test_images": len(test),
            "rarest_class_groups": min(test.groupby("label")["group"].nunique(), default=0),
        }
        if len(test):
            settings = (run.bundle.classes, None, run.params.evaluate.resamples)
            aucs = {role: estimate(rows, *settings)["auc"] for role, rows in scored.items()}
            if "alone" in aucs and "federated" in aucs:
                aucs["gain"] = aucs["federated"] - aucs["alone"]
            for name, auc in aucs.items():
                row[name], row[f"{name}_low"], row[f"{name}_high"] = auc.value, *auc.interval
        return row


def compare(run: Run) -> Comparison:
    """Train the baselines in `evaluate.baselines` and, with `data.split.folds`, the other folds."""
    params, split = run.params, run.params.data.split
    own_role = _BASELINE_ROLES.get(params.train.strategy, "federated")
    strategies = {_BASELINE_ROLES[name]: name for name in params.evaluate.baselines}
    wanted: dict[str, str] = {**strategies, own_role: params.train.strategy}
    # A closed-form head is compared with closed-form heads, and not with heads that Adam trained.
    closed_form: dict[str, object] = {"train.head_start": "closed_form", "train.rounds": 0}
    same_head = closed_form if params.train.strategy == "closed_form" else {}
    folds: dict[str, list[Run]] = {role: [] for role in ROLES if role in wanted}
    for fold in sorted(range(split.folds or 1), key=lambda fold: fold != split.fold):
        of_fold = load_params(params, {"data.split.fold": fold})
        with quiet(logging.ERROR):  # The run has given the same notes on the data already.
            cohort = prepare(of_fold)
        if fold == split.fold and cohort.fingerprint != run.fingerprint:
            raise DataError(
                f"The data has changed since run {run.run_id}, so baselines would get another "
                "split. Train again, and compare the new run."
            )
        for role, runs in folds.items():
            if (role, fold) == (own_role, split.fold):
                runs.append(run)
                continue
            what = wanted[role] + (f", fold {fold}" if split.folds else "")
            log.info(f"Training for the comparison: {what}")
            name = f"{what} {params.tracking.run_name or params.model.label}"
            changes = {"train.strategy": wanted[role], "tracking.run_name": name}
            # A site alone sends nothing, and pooling shares the images anyway: neither needs DP.
            plain = {} if role == own_role else {"privacy": None}
            changed = load_params(of_fold, same_head | changes | plain)
            shareable = bool(changed.privacy.dp) == bool(params.privacy.dp)
            with quiet(logging.WARNING):
                filing = Filing({"compared_with": run.run_id}, with_model=shareable)
                runs.append(train_on(cohort, changed, filing))
    return Comparison(folds)
