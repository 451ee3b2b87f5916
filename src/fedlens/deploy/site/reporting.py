"""What a site says of its held-out scores: sums and metrics, each over enough groups."""

import json

import numpy as np
import pandas as pd

from fedlens.deploy.site.own_models import OwnModels
from fedlens.deploy.site.site_run import SiteRun
from fedlens.errors import FederationError
from fedlens.evaluation.lesions import score_images, summarize
from fedlens.experiments.private_scores import noisy_scores
from fedlens.federation.records import IN_SECURE_SUM
from fedlens.metrics.from_rows import RowScores, derivatives_of
from fedlens.metrics.held_out import LEFT_OUT, Views
from fedlens.metrics.intervals import (
    labels_and_probabilities,
    predicted_classes,
)
from fedlens.metrics.site_sums import Scored
from fedlens.metrics.validation_counts import class_cells, own_scores, reportable, rounded
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.strategies.protocol import Reply, Report

_CELL = "Cell"


class Reporting:
    def __init__(self, run: SiteRun, models: OwnModels) -> None:
        self._run, self._models, self._least = run, models, run.settings.policy.min_count
        self._scores = RowScores({}, run.classes, run.positive, run.params.evaluate)

    def count_scores(self, arrays: Arrays, config: Report) -> Reply:
        return Reply(self._scored(config).counts(), {"fine": config.get(IN_SECURE_SUM, 0)})

    def resample_scores(self, arrays: Arrays, config: Report) -> Reply:
        run = self._run
        secret = run.home.secret("resamples", run.run_id, str(config["split"]))
        resamples = run.params.evaluate.resamples
        return Reply(self._scored(config).resampled(arrays["reference"], resamples, secret))

    def try_scaling(self, arrays: Arrays, config: Report) -> Reply:
        at = {key: np.array(values) for key, values in json.loads(str(config["at"])).items()}
        found = derivatives_of(self._rows(config), self._run.classes, at)
        return Reply({key: rounded(values, bits=13) for key, values in found.items()})

    def noisy_scores(self, arrays: Arrays, config: Report) -> Reply:
        if (noise := self._run.held_out_noise) is None:
            raise FederationError("Its model states no epsilon to size the noise by. Train again.")
        rows, classes = self._rows(config), self._run.classes
        return Reply(noisy_scores(rows, classes, self._scores.column, noise))

    def own_metrics(self, arrays: Arrays, config: Report) -> Reply:
        against = self._scores.of(self._rows(config, "against")) if "against" in config else None
        found = self._scores.of(self._rows(config)).site_metrics(against)
        return Reply(report={"metrics": json.dumps(found._asdict())})

    def own_lesion_metrics(self, arrays: Arrays, config: Report) -> Reply:
        run, rows = self._run, self._models.held_out
        engine = Engine(run.params, len(run.classes), self._models.network())
        scored = score_images(engine, rows[rows["split"] == config["split"]], run.classes)
        summary = summarize(scored, run.classes, run.params.evaluate.resamples, self._least)
        return Reply(report={"metrics": json.dumps(summary.to_numpy().tolist())})

    def parts(self, task: str, config: Report) -> list[bool]:
        """By patient, a site can have too few of a class that it has enough of by image."""
        if "views" not in config:
            return self._run.site.parts(task, config)
        return [*map(set(self._rows(config)["label"]).__contains__, self._run.classes)]

    def _cell_numbers(self, rows: pd.DataFrame) -> np.ndarray:
        """Before any temperature or pooling, so that every view of these scores has these cells."""
        labels, probabilities = labels_and_probabilities(rows, self._run.classes)
        keys, numbers = own_scores(labels, probabilities), np.zeros(len(rows))
        for number, own in enumerate(
            class_cells(keys, labels, rows["group"].to_numpy(), self._least)
        ):
            numbers[own] = number
        return numbers

    def _scored(self, config: Report) -> Scored:
        rows, classes = self._rows(config), self._run.classes
        return Scored(
            *labels_and_probabilities(rows, classes),
            predicted=predicted_classes(rows, classes),
            groups=pd.factorize(rows["group"], sort=True)[0],
            positive=self._scores.column,
            least=None if config.get(IN_SECURE_SUM) else self._least,
            order=rows[_CELL].to_numpy(),
        )

    def _rows(self, config: Report, key: str = "views") -> pd.DataFrame:
        view = Views.model_validate_json(str(config[key])).of(self._run.settings.name)
        rows, split = self._models.scored(view.model), config["split"]
        if split == "train":
            raise FederationError("That task is for held-out images. Name such a split.")
        rows = rows[rows["split"].isin(("val", "train") if split == LEFT_OUT else (split,))]
        rows = self._scores.viewed(rows.assign(**{_CELL: self._cell_numbers(rows)}), view)
        if not len(rows := reportable(rows, self._least, training_too=True)):
            raise FederationError(f"It has too few groups in '{config['split']}'. Train again.")
        return rows
