"""`train.auto.backbones`: how well a ridge head on each backbone does on what it has not seen."""

import numpy as np
import pandas as pd
import torch

from fedlens.data.images.store import image_refs
from fedlens.errors import ParamsError
from fedlens.experiments.auto_rules import has_inner_layers
from fedlens.methods.closed_form import PENALTIES
from fedlens.methods.own_head import TrainingSet
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params
from fedlens.targets.target import Target

_FEWEST_GROUPS = 2


def candidates(params: Params) -> list[Params]:
    """Return the params in which each of the listed backbones is tried."""
    if not (names := params.train.auto.backbones if params.train.strategy == "auto" else ()):
        return []
    if params.segments:
        raise ParamsError("train.auto.backbones is for labels. For masks, run an ablation of them.")
    weights, tried = "random" if params.model.weights == "random" else "pretrained", []
    for name in names:
        as_named = {"backbone": name, "weights": weights, "normalize": "backbone"}
        own = load_params(params, {"model": as_named, "train.stages": []})
        features = "layers" if has_inner_layers(own.model) else "last"
        tried.append(load_params(own, {"model.freeze": "full", "model.features": features}))
    return tried


def left_out_errors(
    rows: pd.DataFrame, params: Params, target: Target, by: str = "group", least: int = 0
) -> tuple[float, ...]:
    """Give each backbone's squared error when each value of `by` is left out, at its best penalty.

    It is a share of the error of a constant answer. There is none with fewer than `least` groups.
    """
    if not (tried := candidates(params)):
        return ()
    rows = rows[target.knows(rows)]
    if rows[by].nunique() < max(least, _FEWEST_GROUPS) or rows["label"].nunique() < 2:
        return ()
    targets, groups = target.as_outputs(target.encode(rows)), pd.factorize(rows[by])[0]
    by_chance, errors = np.nansum(np.square(targets - np.nanmean(targets, axis=0))), []
    for own in tried:
        engine = Engine(own, len(target.classes))
        features = torch.cat([*engine.features(image_refs(rows))]).cpu().double().numpy()
        covariates = engine.network.inputs.width
        data = TrainingSet(features, targets, np.ones(len(rows)), groups, covariates=covariates)
        errors.append(data.left_out_errors(np.array(PENALTIES), 1).min() / by_chance)
    return tuple(round(float(error), 3) for error in errors)
