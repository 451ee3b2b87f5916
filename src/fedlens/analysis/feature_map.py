"""A t-SNE of the backbone's features before training, to show how the sites differ."""

import numpy as np
import pandas as pd
from sklearn.manifold import TSNE

from fedlens.data.cohort import Cohort
from fedlens.data.store import image_refs
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params

MOST_IMAGES = 450


def map_features(cohort: Cohort, params: Params) -> pd.DataFrame:
    """A sample of the manifest's rows, taken evenly from the sites, with `x` and `y`."""
    shuffled = cohort.manifest.sort_values("digest")
    in_turn = shuffled.groupby("site").cumcount().sort_values(kind="stable").index
    rows = shuffled.loc[in_turn[:MOST_IMAGES]].sort_values("digest")
    frozen: dict[str, object] = {"model.freeze": "full", "train.stages": []}
    frozen |= {"model.second.freeze": None} if params.model.second else {}
    engine = Engine(load_params(params, frozen), len(cohort.classes))
    features = np.concatenate([b.cpu().numpy() for b in engine.features(image_refs(rows))])
    perplexity = min(30, (len(rows) - 1) / 3)
    x, y = TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(features).T
    return rows.assign(x=x, y=y)
