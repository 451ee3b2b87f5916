"""Which labels to look at again, by models that have not seen those images."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.data.cohort import Cohort
from fedlens.data.splits import SPLITS, assign_folds, split_by_fold
from fedlens.display.page import write_page
from fedlens.display.plots.cohort import review_gallery
from fedlens.display.sections import Section
from fedlens.evaluation.stored_model import on_this_machine
from fedlens.experiments.baselines import same_cohort, train_other_folds
from fedlens.experiments.run import Run
from fedlens.experiments.simulation import simulate
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params
from fedlens.params.data import Split
from fedlens.progress import quiet, track
from fedlens.storage.csv_files import write_csv
from fedlens.targets.classes import labels_and_probabilities

FOLDS, _SHOWN, _IN_A_FIGURE = 5, 24, 6
SURE_MISTAKE, MISTAKE = "sure mistake: check the label", "mistake"


@dataclass(frozen=True, repr=False)
class Review:
    """Images whose labels a model contradicts. It shows patients, so it stays in the run's folder.

    Attributes:
        table: One row for each image, the most doubtful first: its `label`, the `prediction`, the
            `doubt` from 0 to 1, a `finding`, and whether a copy of it has a `conflict`ing label.
        csv, gallery: The paths of that table, and of a page with the first images.
    """

    table: pd.DataFrame
    csv: Path
    gallery: Path

    def __repr__(self) -> str:
        sure = (self.table["finding"] == SURE_MISTAKE).sum()
        return (
            f"Review: {sure:,} sure mistakes among {len(self.table):,} images. See {self.gallery}"
        )


def review(run: Run) -> Review:
    """Rank every image by how surely a model that has not seen it contradicts its label.

    A cross-validated run has such scores. For any other, five further models are trained.

    Args:
        run: What `train` or `load_run` gave.

    Returns:
        A review, with its `table`, `csv` and `gallery`.

    Examples:
        >>> import fedlens
        >>> found = fedlens.review(fedlens.train(fedlens.example_params()))
        >>> found.table["doubt"].is_monotonic_decreasing, found.csv.name
        (True, 'review.csv')
    """
    run.bundle.require_plain("A review of labels")
    external = run.predictions.query("split == 'external'")  # A deployed run refuses here.
    cohort = same_cohort(run)
    if run.params.data.split.folds:
        train_other_folds(run)
        scored = [run.out_of_fold.query("split == 'test'")]
    else:
        scored = list(out_of_fold(on_this_machine(run), cohort))
    rows = ranked(pd.concat([*scored, external], ignore_index=True), cohort)
    first, frame = rows[rows["finding"] != ""].head(_SHOWN), run.bundle.image.frame
    section = Section("The surest mistakes", {"none": "The model agrees with every label."})
    if len(first):
        starts = range(0, len(first), _IN_A_FIGURE)
        parts = (
            review_gallery(first[at : at + _IN_A_FIGURE], frame, cohort.synthetic) for at in starts
        )
        section.items = {f"review-{number}": chart for number, chart in enumerate(parts, 1)}
    lead = [
        "Each image was scored by a model that had not seen its patient. A sure mistake is a wrong "
        "label or a hard case: only someone who knows the images can tell. Correct a label only "
        "on that evidence, or the test figures will flatter the model.",
        "This page shows patients' images. Keep it at the site.",
    ]
    page = write_page(run.folder / "review", "Labels to review", lead, [section])
    columns = ["rank", "path", "site", "patient", "label", "prediction", "doubt", "finding"]
    write_csv(table := rows[[*columns, "conflict"]], csv := page.with_name("review.csv"))
    return Review(table, csv, page)


def out_of_fold(params: Params, cohort: Cohort) -> Iterator[pd.DataFrame]:
    """Score each image out of fold. The scores stay here, so they need no noise."""
    params = load_params(params, {"privacy": None})
    rows = cohort.manifest[cohort.manifest["split"].isin(SPLITS)]
    settings = Split(folds=FOLDS, val=0.1, seed=params.data.split.seed)
    # By client and class, so that each client trains in every fold.
    folds = assign_folds(rows.assign(label=rows["client"] + "/" + rows["label"]), settings)
    engine = Engine(params, len(cohort.classes))
    for fold in track(range(FOLDS), "Scoring out of fold"):
        split = split_by_fold(rows, folds, settings.model_copy(update={"fold": fold}))
        with quiet(logging.ERROR):
            outcome = simulate(params, replace(cohort, manifest=rows.assign(split=split)), engine)
        yield outcome.predictions.query("split == 'test'")


def ranked(rows: pd.DataFrame, cohort: Cohort) -> pd.DataFrame:
    """Rank the images by how doubtful their labels are.

    A mistake is sure, as in confident learning, if it reaches that class's usual probability.
    """
    labels, probabilities = labels_and_probabilities(rows, cohort.classes)
    of_label, predicted = probabilities[np.arange(len(rows)), labels], probabilities.argmax(axis=1)
    usual = pd.Series(of_label).groupby(labels).mean().reindex(predicted).to_numpy()
    finding = np.where(probabilities.max(axis=1) >= usual, SURE_MISTAKE, MISTAKE)
    rows = rows.assign(
        prediction=np.array(cohort.classes)[predicted],
        doubt=1 - of_label,
        finding=np.where(predicted == labels, "", finding),
        conflict=rows["path"].isin({path for paths in cohort.audit.conflicts for path in paths}),
    )
    rows = rows.sort_values("doubt", ascending=False, kind="stable", ignore_index=True)
    return rows.assign(rank=rows.index + 1)
