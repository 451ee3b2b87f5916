"""A t-SNE of a backbone's features, to show how the sites differ."""

import numpy as np
import pandas as pd
from sklearn.manifold import TSNE

from fedlens.data.cohort import Cohort
from fedlens.data.images.store import image_refs
from fedlens.errors import DataError
from fedlens.experiments.auto import choose_for
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params
from fedlens.progress import log

MOST_IMAGES = 450


def map_features(cohort: Cohort, params: Params) -> pd.DataFrame:
    """A sample of the manifest's rows, taken evenly from the sites, with `x` and `y`."""
    rows, (params, choice) = sample_evenly(cohort.manifest, "site"), choose_for(params, cohort)
    frozen: dict[str, object] = {"model.freeze": "full", "train.stages": []}
    frozen |= {"model.second.freeze": None} if params.model.second else {}
    engine = Engine(load_params(params, frozen), len(cohort.classes))
    if choice:
        new = engine.feeds[0].missing((image, 0) for image in image_refs(cohort.manifest))
        log.info(f"{engine.time_to_cache(len(new))}, here and in training together.")
    features = np.concatenate([b.cpu().numpy() for b in engine.features(image_refs(rows))])
    return embed(rows, features)


def sample_evenly(rows: pd.DataFrame, by: str | list[str], most: int = MOST_IMAGES) -> pd.DataFrame:
    shuffled = rows.sort_values("digest")
    in_turn = shuffled.groupby(by).cumcount().sort_values(kind="stable").index
    return shuffled.loc[in_turn[:most]].sort_values("digest")


def embed(rows: pd.DataFrame, features: np.ndarray) -> pd.DataFrame:
    if len(rows) < 3:
        raise DataError("A t-SNE needs three images at least. Add data.")
    perplexity = min(30, (len(rows) - 1) / 3)
    x, y = TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(features).T
    return rows.assign(x=x, y=y)
