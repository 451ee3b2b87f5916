"""A deployed run's metrics, and each site's gain over training alone."""

from collections.abc import Iterator, Mapping

import pandas as pd

from fedlens.deploy.coordinator.scoring import Scorer
from fedlens.deploy.wire import View, Views
from fedlens.errors import listed
from fedlens.evaluation.choice import SPLIT_NAMES
from fedlens.evaluation.evidence import Evidence
from fedlens.experiments.baselines import ALL_SITES, ALL_SITES_CAVEAT
from fedlens.metrics.from_sums import Pooled
from fedlens.metrics.intervals import Estimate, named
from fedlens.metrics.results import Results
from fedlens.metrics.tables import COLUMNS, at_prevalence, figure_rows
from fedlens.metrics.within_site import inflation_warnings
from fedlens.params.evaluate import Evaluate
from fedlens.strategies.protocol import Task

_OF_CALIBRATION = ("ece", "brier")
_MANY_TIES = 0.05


class Figures:
    def __init__(self, scorer: Scorer, settings: Evaluate) -> None:
        self._scorer, self._settings, self._roster = scorer, settings, scorer.roster
        self._views = Views(usual=View(unit=settings.unit))
        splits = [split for split in SPLIT_NAMES if self._roster.holding(split)]
        self.split = splits[0]
        self._pooled = {split: scorer.pooled(split, self._views) for split in splits}
        self._own = {split: scorer.own(split, self._views) for split in splits}

    @property
    def metrics(self) -> dict[str, float]:
        """Under the names that a simulation gives them."""
        metrics: dict[str, float] = {}
        for split, pooled in self._pooled.items():
            metrics |= {f"{split}/{k}": v for k, v in _shown(named(pooled.estimates)).items()}
            for site, own in self._own[split].items():
                values = {k: v for k, v in _shown(own["figures"]).items() if k in pooled.estimates}
                metrics |= {f"site/{site}/{split}/{k}": v for k, v in values.items()}
        return metrics

    @property
    def notes(self) -> list[str]:
        if (share := self._pooled[self.split].tied_share) < _MANY_TIES:
            return []
        return [
            f"The model's scores lie so close that the sites' histograms tie {share:.0%} of the "
            "pairs, which draws the pooled AUC towards 0.5. Each site's own AUC is exact."
        ]

    @property
    def evidence(self) -> Evidence:
        main, several = self._pooled[self.split], len(self._roster.holding(self.split)) > 1
        warnings = inflation_warnings(main.estimates["auc"], main.within_site_auc, "site")
        return Evidence(
            roster=self._roster,
            settings=self._settings,
            split=self.split,
            metrics=pd.DataFrame([row for rows in self._rows() for row in rows], columns=COLUMNS),
            results={split: self._results(pooled) for split, pooled in self._pooled.items()},
            warnings=list(warnings) if several else [],
        )

    def _results(self, pooled: Pooled) -> Results:
        curves = {name: pooled.roc(column) for column, name in enumerate(self._scorer.classes)}
        return Results(
            curves={name: rates.tolist() for name, rates in curves.items() if rates is not None},
            confusion=pooled.confusion.tolist(),
        )

    def _rows(self) -> Iterator[list[list[object]]]:
        scorer, main = self._scorer, self._pooled[self.split]

        def rows(
            scope: str, name: str, split: str, pooled: Pooled, found: Mapping[str, Estimate]
        ) -> list[list[object]]:
            column = scorer.classes.index(name) if scope == "class" else scorer.column
            size = (int(pooled.confusion.sum()), self._roster.groups(split))
            has_positive = column is not None and pooled.confusion[column].any()
            return figure_rows(scope, name, size, _shown(named(found)), bool(has_positive))

        for split, pooled in self._pooled.items():
            yield rows("pooled", SPLIT_NAMES[split], split, pooled, pooled.estimates)
        for split in dict.fromkeys([self.split, "external"]):
            for site, own in self._own.get(split, {}).items():
                name = f"{site} (external)" if split == "external" else site
                yield figure_rows(
                    "site", name, own["size"], _shown(own["figures"]), own["positive"]
                )
        for column, name in enumerate(scorer.classes):
            yield rows("class", name, self.split, main, main.of_class(column))
        for unit in ("image", "patient") * self._roster.has_ids:
            if scorer.positive or self._settings.pooling == "mean":
                pooled = scorer.pooled(self.split, self._views.changed(unit=unit))
                yield rows("unit", unit, self.split, pooled, pooled.estimates)
        if prevalence := self._settings.prevalence:
            found = at_prevalence(main.estimates, prevalence)
            yield rows("prevalence", f"{prevalence:g}", self.split, main, found)

    def comparison(self) -> tuple[pd.DataFrame, list[str]]:
        """As `Comparison.table`, with its notes. Each site that is willing trains alone first."""
        scorer, roster, alone = self._scorer, self._roster, self._views.changed(model="alone")
        trainers, notes = roster.holding("train"), [ALL_SITES_CAVEAT]
        wanted = roster.holding("test", trainers) * ("standalone" in self._settings.baselines)
        willing = [name for name in wanted if roster.sites[name].baseline]
        if unwilling := [name for name in wanted if name not in willing]:
            notes.append(f"The policy of {listed(unwilling)} rules out a model trained alone.")
        if "centralized" in self._settings.baselines:
            notes.append("There is no pooled baseline: that would take all images in one place.")
        scorer.among(willing).sites().ask(Task("train_alone"))
        own = self._own.get("test", {}) | scorer.among(willing).own("test", self._views, alone)
        rows = [_row(name, roster.images("train", [name]), own.get(name)) for name in trainers]
        total = _row(ALL_SITES, roster.images("train"), None)
        if pooled := self._pooled.get("test"):
            aucs = {"federated": pooled.estimates["auc"]}
            if willing == roster.holding("test"):
                aucs["alone"] = scorer.pooled("test", alone).estimates["auc"]
                aucs["gain"] = aucs["federated"] - aucs["alone"]
            total |= {"test_images": int(pooled.confusion.sum()), **named(aucs)}
        external = self._own.get("external", {})
        rows += [total, *(_row(f"{name} (external)", 0, own) for name, own in external.items())]
        return pd.DataFrame(rows), notes


def _row(site: str, train_images: int, own: Mapping | None) -> dict[str, object]:
    row = {"site": site, "train_images": train_images, "test_images": 0, "rarest_class_groups": 0}
    if own:
        row |= {"test_images": own["size"][0], "rarest_class_groups": own["rarest"]}
        row |= {f"federated{end}": own["figures"][f"auc{end}"] for end in ("", "_low", "_high")}
        row |= own.get("gain", {})
    return row


def _shown(figures: Mapping[str, float]) -> dict[str, float]:
    return {key: value for key, value in figures.items() if not key.startswith(_OF_CALIBRATION)}
