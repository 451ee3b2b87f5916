"""What a site says of its held-out scores: sums and figures, each over enough groups."""

import json

import numpy as np
import pandas as pd

from fedlens.deploy.site.own_models import OwnModels
from fedlens.deploy.site.site_run import SiteRun
from fedlens.deploy.wire import View, Views
from fedlens.errors import FederationError
from fedlens.federation.records import IN_SECURE_SUM
from fedlens.metrics.calibration import calibration_errors
from fedlens.metrics.intervals import (
    DECISION,
    Estimate,
    estimate,
    labels_and_probabilities,
    named,
    predicted_classes,
    probability_columns,
)
from fedlens.metrics.patients import by_unit
from fedlens.metrics.site_sums import Scored, temperature_losses
from fedlens.metrics.validation_counts import reportable
from fedlens.models.adjustment import Adjustment
from fedlens.models.checkpoint import Arrays
from fedlens.strategies.protocol import Reply, Report


class Reporting:
    def __init__(self, run: SiteRun, models: OwnModels) -> None:
        self._run, self._models, self._least = run, models, run.settings.policy.min_count
        self._column = None if run.positive is None else run.classes.index(run.positive)

    def count_scores(self, arrays: Arrays, config: Report) -> Reply:
        return Reply(self._scored(config).counts())

    def resample_scores(self, arrays: Arrays, config: Report) -> Reply:
        run = self._run
        secret = run.home.secret("resamples", run.run_id, str(config["split"]))
        resamples = run.params.evaluate.resamples
        return Reply(self._scored(config).resampled(arrays["reference"], resamples, secret))

    def try_temperatures(self, arrays: Arrays, config: Report) -> Reply:
        labels, probabilities = labels_and_probabilities(self._rows(config), self._run.classes)
        logits = np.log(probabilities.clip(1e-300))
        return Reply({"losses": temperature_losses(labels, logits, int(config["images"]))})

    def own_figures(self, arrays: Arrays, config: Report) -> Reply:
        rows = self._rows(config)
        found = self._estimates(rows)
        figures = {
            "size": (len(rows), rows["group"].nunique()),
            "rarest": int(rows.groupby("label")["group"].nunique().min()),
            "positive": bool(rows["label"].eq(self._run.positive).any()),
            "figures": named(found),
        }
        if "against" in config:
            alone = self._estimates(self._rows(config, "against"))["auc"]
            figures["gain"] = named({"alone": alone, "gain": found["auc"] - alone})
        return Reply(report={"figures": json.dumps(figures)})

    def _estimates(self, rows: pd.DataFrame) -> dict[str, Estimate]:
        run = self._run
        scoring = (rows, run.classes, run.positive, run.params.evaluate.resamples)
        return estimate(*scoring) | calibration_errors(*scoring)

    def _scored(self, config: Report) -> Scored:
        rows, classes = self._rows(config), self._run.classes
        return Scored(
            *labels_and_probabilities(rows, classes),
            predicted=predicted_classes(rows, classes),
            groups=pd.factorize(rows["group"], sort=True)[0],
            positive=self._column,
            least=None if config.get(IN_SECURE_SUM) else self._least,
        )

    def _rows(self, config: Report, key: str = "views") -> pd.DataFrame:
        run, classes = self._run, self._run.classes
        view: View = Views.model_validate_json(str(config[key])).of(run.settings.name)
        adjustment = Adjustment(view.temperature, view.threshold)
        probabilities = adjustment.probabilities(self._models.logits(view.model))
        columns = probability_columns(probabilities, classes)
        rows = self._models.held_out.assign(**columns)
        settings = run.params.evaluate.model_copy(update={"unit": view.unit})
        rows = by_unit(rows[rows["split"] == config["split"]], classes, run.positive, settings)
        if not len(rows := reportable(rows, self._least)):
            raise FederationError(f"It has too few groups in '{config['split']}'. Train again.")
        decided = adjustment.decide(labels_and_probabilities(rows, classes)[1], self._column)
        return rows.assign(**{DECISION: np.array(classes)[decided]})
