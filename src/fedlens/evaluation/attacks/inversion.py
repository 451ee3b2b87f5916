"""How much of a small batch does one update give back?

For a linear head the answer is exact: each class's row of the gradient is a weighted sum of the
batch's features, and the bias counts its labels.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedlens.data.cohort import prepare
from fedlens.data.images.store import image_refs
from fedlens.errors import DataError
from fedlens.experiments.plan import resolve
from fedlens.federation.site import create_site
from fedlens.methods.gradient.updates import Update
from fedlens.metrics.intervals import Estimate, mean_of, named
from fedlens.models.checkpoint import FEATURE_MEAN, FEATURE_SCALE, HEAD_BIAS, HEAD_WEIGHT
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params
from fedlens.params.privacy import DEFAULT_EPSILON
from fedlens.seeds import generator
from fedlens.storage.columns import COVARIATES, IMAGES
from fedlens.targets.target import Target

MEASURES = {"features": "features", "labels": "labels", "picked": "picked out"}
_ONE_STEP = {
    "strategy": "fedavg", "rounds": 1, "local_epochs": 1, "optimizer": "sgd", "lr": 1.0,
    "batch_size": 10**6,
}  # fmt: skip
_MOST_CANDIDATES, _RESAMPLES = 200, 500


def audit_updates(
    params: Params, batches: Sequence[int] = (1, 4, 16), trials: int = 20
) -> pd.DataFrame:
    """Attack single updates of a head on the frozen backbone, with and without each mechanism.

    Args:
        params: The data, the backbone and any `privacy.dp.epsilon`, which is 8 if left out.
        batches: The batch sizes to try. Those above half of the largest site are left out.
        trials: Batches of each size.

    Returns:
        One row for each `batch` and `mechanism`: how well the `features` and `labels` come back,
        and the share of the batch that is `picked` out, each with `_low` and `_high`.

    Examples:
        >>> import fedlens
        >>> found = fedlens.audit_updates(fedlens.example_params(), batches=[1], trials=3)
        >>> found.set_index("mechanism")["features"].round(3)["none"].item()
        1.0
    """
    cohort = prepare(params)
    with tempfile.TemporaryDirectory() as folder:
        rows = cohort.manifest[cohort.manifest["split"] == "train"]
        if not cohort.target.is_exclusive or {IMAGES, COVARIATES} & {*rows}:
            raise DataError(
                "This audit reads classes or grades, and single images, from an update. For other "
                "studies, use fedlens.audit_membership."
            )
        attack = _Attack(resolve(params, cohort).params, rows, cohort.target, Path(folder))
        sizes = [size for size in batches if 0 < 2 * size <= len(attack.clients[0])]
        if not sizes or trials < 2:
            raise DataError("The audit needs two trials, and twice a batch's images at a site.")
        measured = pd.DataFrame(
            row for size in sizes for trial in range(trials) for row in attack.trial(size, trial)
        )
    by_case = measured.groupby(["batch", "mechanism"], sort=False)
    summaries = {
        case: named({m: _mean(case_trials[m]) for m in MEASURES}) for case, case_trials in by_case
    }
    return pd.DataFrame(summaries).T.rename_axis(["batch", "mechanism"]).reset_index()


def _mean(trials: pd.Series) -> Estimate:
    """Return a measure's mean. A cosine runs from -1 to 1, and the others are shares."""
    return mean_of(trials, trials.index.to_series(), _RESAMPLES, is_share=trials.name != "features")


class _Attack:
    """The updates come from the sites' own code. The largest site is the target."""

    def __init__(self, params: Params, rows: pd.DataFrame, target: Target, folder: Path) -> None:
        tree = params.model_dump(include={"seed", "data", "model", "runtime"})
        frozen: dict[str, object] = {
            "model": {"freeze": "full", "features": "last", "standardize": False}
        }
        frozen |= {"model.second.freeze": "full"} if params.model.second else {}
        self._plain = load_params(
            tree, frozen | {"train": _ONE_STEP, "data.augment.recipe": "none"}
        )
        self._epsilon = (params.privacy.dp and params.privacy.dp.epsilon) or DEFAULT_EPSILON
        self._private = load_params(self._plain, {"privacy.dp.epsilon": self._epsilon})
        self._target, self._folder = target, folder
        self._engine = Engine(self._plain, len(target.classes))
        by_size = sorted((part for _, part in rows.groupby("client")), key=len, reverse=True)
        self.clients = [part.sort_values("digest").head(_MOST_CANDIDATES) for part in by_size]
        features = torch.cat(list(self._engine.features(image_refs(self.clients[0])))).cpu().numpy()
        scale = features.std(axis=0) + 0.1 * features.std()
        self._start = {FEATURE_MEAN: features.mean(axis=0), FEATURE_SCALE: scale}
        self._features = _unit((features - features.mean(axis=0)) / scale)

    def trial(self, size: int, number: int) -> Iterator[dict[str, object]]:
        rng = generator(self._plain.seed, size, number, "inversion")
        orders = [rng.permutation(len(own)) for own in self.clients]
        batches = [own.iloc[order[:size]] for own, order in zip(self.clients, orders, strict=True)]
        plain, noisy = (
            [self._update(rows, params) for rows in batches]
            for params in (self._plain, self._private)
        )
        dp, target = f"DP at epsilon {self._epsilon:g}", orders[0][:size]
        seen = {
            "none": plain[0],
            "secure aggregation": np.sum(plain, 0),
            dp: noisy[0],
            "both": np.sum(noisy, 0),
        }
        if len(batches) == 1:
            del seen["secure aggregation"], seen["both"]
        for mechanism, update in seen.items():
            yield {"batch": size, "mechanism": mechanism, **self._recovered(update, target)}
        decoy = self.clients[0].iloc[rng.permutation(len(self.clients[0]))[:size]]
        chance = self._recovered(self._update(decoy, self._plain), target)
        yield {"batch": size, "mechanism": "chance", **chance}

    def _update(self, rows: pd.DataFrame, params: Params) -> np.ndarray:
        """Return (classes, features + 1), with the bias last."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        site = create_site("target", rows, self._target, params, self._engine, folder)
        sent = Update(model=self._start, round=1).answer(site).arrays
        return np.column_stack([sent[HEAD_WEIGHT], sent[HEAD_BIAS]])

    def _recovered(self, update: np.ndarray, batch: np.ndarray) -> dict[str, float]:
        labels = self._target.encode(self.clients[0])
        likeness = (self._features * _unit(update[:, :-1])[labels]).sum(axis=1)
        # From a new head, a class's bias moves by its count less an even share of the batch.
        counts = (update[:, -1] + len(batch) / len(update)).clip(1e-9)
        guessed = np.diff(np.rint(counts.cumsum() / counts.sum() * len(batch)), prepend=0)
        true = np.bincount(labels[batch], minlength=len(update))
        return {
            "features": float(likeness[batch].mean()),
            "labels": float(np.minimum(guessed, true).sum() / len(batch)),
            "picked": float(np.isin(np.argsort(-likeness)[: len(batch)], batch).mean()),
        }


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
