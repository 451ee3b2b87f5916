"""An attack on a lesion head, by someone who has a candidate's mask as well as its image.

The attacker fits a head of their own to other images. A member has moved the run's head away from
that one, in the direction in which it would move theirs.
"""

import numpy as np
import pandas as pd

from fedlens.data.images.masks import with_usable_masks
from fedlens.evaluation.attacks.on_features import Reference
from fedlens.methods.lesion.masked_images import MaskedImages
from fedlens.methods.lesion.ridge import (
    LesionRidge,
    lesion_ridge,
    marks_a_lesion,
    ridge_under_noise,
)
from fedlens.models.engine import Engine
from fedlens.params import Params

_MOST_HELD_OUT = 1000


class LesionAttack:
    def __init__(self, rows: pd.DataFrame, engine: Engine, params: Params, path: str) -> None:
        """Take each half of the held-out images as the reference for the other candidates."""
        is_member, channels = rows["split"] == "train", engine.network.lesion_channels
        by_client = rows[is_member].groupby("client")
        members = [with_usable_masks(own, 0, params.model.most_masks) for _, own in by_client]
        held_out = with_usable_masks(rows[~is_member], 0, _MOST_HELD_OUT)
        rows, counts = pd.concat([*members, held_out]), [len(own) for own in members if len(own)]
        ridge = lesion_ridge(max(sum(counts), 1))
        if params.train.averages_heads and counts:
            ridge = ridge_under_noise(float(np.mean(counts)), channels[path])
        halves = pd.Series(pd.factorize(rows["group"], sort=True)[0] % 2, rows.index)
        self._halves: list[tuple[np.ndarray, Reference, pd.DataFrame]] = []
        for half in (0, 1):
            known, candidates = held_out[halves[held_out.index] != half], rows[halves == half]
            products = MaskedImages(known, engine, params).products()
            if len(candidates) and marks_a_lesion(products):
                own, branch = LesionRidge(products[path], ridge), list(channels).index(path)
                steps = _unit_steps(own, MaskedImages(known, engine, params), branch)
                tried = _unit_steps(own, MaskedImages(candidates, engine, params), branch)
                self._halves.append((own.weights, Reference(steps.to_numpy()), tried))

    def scores(self, weights: np.ndarray) -> pd.Series:
        """Score each image that has a mask, against (outputs, channels) weights."""
        found: dict[int, float] = {}
        for own, reference, steps in self._halves:
            along = reference.by_change(steps.to_numpy(), (weights.T - own).ravel())
            found.update(zip(steps.index, along, strict=True))
        return pd.Series(found, dtype=float)


def _unit_steps(ridge: LesionRidge, images: MaskedImages, branch: int) -> pd.DataFrame:
    gradients = np.stack([ridge.gradient(own[branch], mask) for own, mask in images.examples()])
    steps = ridge.steps(gradients).reshape(len(gradients), -1)
    lengths = np.linalg.norm(steps - steps.mean(axis=0), axis=1, keepdims=True)
    return pd.DataFrame(steps / lengths.clip(1e-300), images.rows.index)
