"""A backbone's features as a table, and as a t-SNE that shows how the sites differ."""

import numpy as np
import pandas as pd
from sklearn.manifold import TSNE

from fedlens.data.cohort import Cohort
from fedlens.data.default_split import prepare
from fedlens.data.images.store import image_refs
from fedlens.errors import DataError
from fedlens.evaluation.stored_model import StoredModel, by_model
from fedlens.experiments.plan import resolve
from fedlens.experiments.run import Run
from fedlens.models.case_inputs import each_image
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params
from fedlens.progress import log

MOST_IMAGES = 450


def map_features(cohort: Cohort, params: Params) -> pd.DataFrame:
    """Return a sample of the manifest's rows, taken evenly from the sites, with `x` and `y`."""
    rows = sample_evenly(cohort.manifest, "site")
    return with_tsne(rows, _before_training(cohort, params, rows))


def embed(source: Params | Run) -> pd.DataFrame:
    """Get every image's features, to plot, cluster or fit a model of your own on.

    Args:
        source: Params, for the backbone before any training; or a run, for its trained model.

    Returns:
        The manifest, with the head's inputs as `feature_0`, `feature_1` and so on. They tell of
        each patient, and no privacy guarantee covers them.

    Examples:
        >>> import fedlens
        >>> table = fedlens.embed(fedlens.example_params())
        >>> table.groupby("site").mean(numeric_only=True).filter(like="feature_").shape
        (2, 96)
    """
    if isinstance(source, Params):
        rows = (cohort := prepare(source)).manifest
        parts = [(rows, _before_training(cohort, source, rows))]
    else:
        served = by_model(source, source.manifest)
        parts = [(rows, StoredModel(source, client).features(rows)) for client, rows in served]
    tables = (part.join(pd.DataFrame(x, part.index).add_prefix("feature_")) for part, x in parts)
    return pd.concat(tables).sort_index()


def _before_training(cohort: Cohort, params: Params, rows: pd.DataFrame) -> np.ndarray:
    params = (plan := resolve(params, cohort)).params
    frozen: dict[str, object] = {"model.freeze": "full", "train.stages": []}
    frozen |= {"model.second.freeze": None} if params.model.second else {}
    engine = Engine(load_params(params, frozen), len(cohort.classes))
    if plan.choice:
        new = engine.feeds[0].missing(
            each_image([(case, 0) for case in image_refs(cohort.manifest)])
        )
        if new:
            log.info(f"{engine.time_to_cache(len(new))}, here and in training together.")
    return np.concatenate([b.cpu().numpy() for b in engine.features(image_refs(rows))])


def sample_evenly(rows: pd.DataFrame, by: str | list[str], most: int = MOST_IMAGES) -> pd.DataFrame:
    shuffled = rows.sort_values("digest")
    in_turn = shuffled.groupby(by).cumcount().sort_values(kind="stable").index
    return shuffled.loc[in_turn[:most]].sort_values("digest")


def with_tsne(rows: pd.DataFrame, features: np.ndarray) -> pd.DataFrame:
    if len(rows) < 3:
        raise DataError("A t-SNE needs three images at least. Add data.")
    perplexity = min(30, (len(rows) - 1) / 3)
    x, y = TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(features).T
    return rows.assign(x=x, y=y)
