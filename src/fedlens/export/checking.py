"""Comparing an exported model with PyTorch, on held-out images or on the user's own."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.data.images.decode import fit_square
from fedlens.data.images.store import ImageStore, image_refs
from fedlens.errors import DataError
from fedlens.evaluation.choice import held_out_split
from fedlens.evaluation.stored_model import missing_files
from fedlens.experiments.run import Run
from fedlens.export.graph import DECISION, PLAUSIBLE, PROBABILITIES, REJECT_REASONS
from fedlens.metrics.held_out import SPLIT_NAMES
from fedlens.metrics.intervals import Estimate, estimate, labels_and_probabilities
from fedlens.models.checkpoint import Arrays
from fedlens.models.limits import reasons_from, status_of
from fedlens.models.predict import PathLike, Predictor, image_files
from fedlens.progress import track
from fedlens.storage.cache import Cache
from fedlens.targets.target import Target, probability_columns

Images = PathLike | Iterable[PathLike] | None


@dataclass(frozen=True)
class Check:
    run: Run
    predictor: Predictor
    squares: list[np.ndarray]
    rows: pd.DataFrame | None
    """Their labels and groups, where they are the run's own."""
    source: str

    @classmethod
    def of(cls, run: Run, predictor: Predictor, client: str | None, images: Images) -> "Check":
        settings, most = run.bundle.image, run.params.export.images
        if images:
            files = image_files(images)[:most]
            squares = [fit_square(run.bundle.load_image(file), settings) for file in files]
            return cls(run, predictor, squares, None, f"{len(files):,} images that were named")
        rows = pd.DataFrame() if run.deployed else run.predictions
        if client is not None and len(rows):
            rows = rows[rows["client"] == client]
        if len(rows):
            split = held_out_split(rows)
            rows = rows[rows["split"] == split].sort_values("digest").head(most)
        if not len(rows) or missing_files(rows):
            raise DataError(
                "An export is checked on images, and this run's held-out ones are not here. Name "
                "some of the same kind: make export IMAGES=folder"
            )
        store = ImageStore(settings, Cache(run.params.runtime.cache_gb))
        squares = [store.get(image) for image in image_refs(rows)]
        return cls(run, predictor, squares, rows, f"{len(rows):,} {SPLIT_NAMES[split]} images")

    @cached_property
    def _table(self) -> pd.DataFrame:
        return self.predictor(self.squares)

    @cached_property
    def expected(self) -> np.ndarray:
        return labels_and_probabilities(self._table.assign(label=""), self.run.bundle.classes)[1]

    @cached_property
    def _expected_auc(self) -> Estimate:
        return self._auc(self.expected)

    def measures(self, path: Path, model: Callable[[np.ndarray], Arrays]) -> dict[str, float]:
        batches, seconds = [], []
        for square in track(self.squares, f"Checking {path.name}"):
            began = time.perf_counter()
            batches.append(model(square))
            seconds.append(time.perf_counter() - began)
        outputs = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        probabilities, files = outputs[PROBABILITIES].astype(float), [path, *path.rglob("*")]
        decided = outputs[DECISION].argmax(axis=1)
        measures = {
            "megabytes": sum(file.stat().st_size for file in files if file.is_file()) / 1e6,
            "milliseconds": 1000 * float(np.median(seconds)),
            "largest_change": np.abs(probabilities - self.expected).max(),
            "changed_decisions": (decided != self._decide(self.expected)).sum(),
        }
        if margins := [outputs[name] for name in (REJECT_REASONS, PLAUSIBLE) if name in outputs]:
            reasons = reasons_from(np.zeros(len(batches), bool), decided, *margins)
            measures["changed_statuses"] = (
                self._table["status"] != [*map(status_of, reasons)]
            ).sum()
        if self.rows is not None and np.isfinite(probabilities).all():
            auc = self._auc(probabilities)
            measures |= {"auc": auc.value, **(auc - self._expected_auc).named("auc_change")}
        return measures

    def _decide(self, probabilities: np.ndarray) -> np.ndarray:
        return self.predictor.adjustment.decide(probabilities, self.run.bundle.target)

    def _auc(self, probabilities: np.ndarray) -> Estimate:
        assert self.rows is not None
        classes = self.run.bundle.classes
        columns = probability_columns(probabilities, classes)
        resamples = self.run.params.evaluate.resamples
        return estimate(self.rows.assign(**columns), Target(classes), resamples)["auc"]
