"""What joining is worth in a site's own patients."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from fedlens.data.splits import beyond_limits
from fedlens.errors import DataError
from fedlens.evaluation.stored_model import on_this_machine
from fedlens.experiments.baselines import baseline_params, same_cohort
from fedlens.experiments.run import Run
from fedlens.experiments.simulation import simulate
from fedlens.metrics.from_rows import RowScores
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.data import Split
from fedlens.progress import quiet, track
from fedlens.storage.files import staged, writing
from fedlens.targets.metric import Criterion

FILE = "learning-curve.parquet"
_SHARES, _MOST_SITES = (0.125, 0.25, 0.5, 1.0), 8


def learning_curve(run: Run) -> pd.DataFrame:
    """Train again with an eighth, a quarter and half of each site's patients, alone and federated.

    The other sites keep all of theirs. The result is stored, and the report then shows it.

    Args:
        run: What `train` or `load_run` gave.

    Returns:
        One row for each `site`, `model` and number of its own training `patients`, with the test
        `evaluate.metric` and its interval, as in `auc`, `auc_low` and `auc_high`.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params({"train.strategy": "borrow"}))
        >>> sorted(set(fedlens.learning_curve(run)["model"]))
        ['alone', 'federated']
    """
    if not (run.folder / FILE).exists() or run.metric.key not in run.table(FILE):
        if run.role != "federated" or run.adapted_from or "test" not in set(run.manifest["split"]):
            raise DataError("A learning curve takes a federated run with test images. Train one.")
        table = pd.DataFrame(_points(run)).drop_duplicates(["site", "model", "patients"])
        with writing(run.folder), staged(run.folder / FILE) as scratch:
            table.sort_values(["site", "model", "patients"], ignore_index=True).to_parquet(scratch)
    return run.table(FILE)


def _points(run: Run) -> Iterator[dict[str, object]]:
    cohort, params = same_cohort(run), on_this_machine(run)
    rows, sites = cohort.manifest, cohort.clients[:_MOST_SITES]
    engine, sizes = Engine(params, len(cohort.classes)), rows.query("split == 'train'")["client"]

    def trained(own: Params, model: str, share: float, cut: tuple[str, ...]) -> Iterator[dict]:
        limits = {site: max(round(share * (sizes == site).sum()), 1) for site in cut}
        settings = Split(seed=params.data.split.seed, train_images=limits)
        left = rows[~beyond_limits(rows.assign(site=rows["client"]), settings)]
        with quiet(logging.ERROR):
            predictions = simulate(own, replace(cohort, manifest=left), engine).predictions
        scores = RowScores({"trained": predictions}, cohort.target, params.evaluate)
        patients = left.query("split == 'train'").groupby("client")["group"].nunique()
        for site, metrics in scores.among(cut).own("test", scores.by_unit).items():
            keys = (scores.metric.key + end for end in ("", "_low", "_high"))
            figures = {key: metrics.metrics[key] for key in keys}
            yield {"site": site, "model": model, "patients": patients[site], **figures}

    for share in track(_SHARES, "Learning curve"):
        yield from trained(baseline_params(params, "standalone"), "alone", share, sites)
        for cut in [sites] if share == 1 else [(site,) for site in sites]:
            yield from trained(params, "federated", share, cut)


def worth_alone(curve: pd.DataFrame, metric: Criterion) -> pd.Series:
    """Return, for each size of one site, the patients that give the federated figure alone.

    Beyond the curve alone, which is first made to rise, it is 0 or infinite.
    """
    alone, joined = (curve[curve["model"] == model].dropna() for model in ("alone", "federated"))
    if alone.empty:
        return pd.Series(dtype=float)
    ours, theirs = (metric.sign * part[metric.key] for part in (joined, alone))
    sizes = np.interp(ours, theirs.cummax(), np.log(alone["patients"]), -np.inf, np.inf)
    return pd.Series(np.exp(sizes), joined["patients"])
