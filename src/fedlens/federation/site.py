"""A site's images, network and memory: all that a statistic is computed from."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import torch

from fedlens.data.covariates import without_rare_categories
from fedlens.data.images.masks import with_usable_masks
from fedlens.federation.examples import Examples
from fedlens.federation.sites import Holdings
from fedlens.federation.statistic import require_finite
from fedlens.models.checkpoint import CLASS_COUNTS, Arrays, RegressionBatch, head_inputs, under
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.schedule import RoundPlan, plan_round
from fedlens.params.train import Train
from fedlens.progress import log
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.storage.files import signature
from fedlens.targets.kinds import reportable
from fedlens.targets.target import Target

if TYPE_CHECKING:
    from fedlens.privacy.ledger import Ledger

OWN_LAYERS, FINE_TUNED = "model", "fine-tuned"
OWN_LEFT_OUT, SHARED_LEFT_OUT = "own-left-out", "shared-left-out"
_BATCHES_IN_A_PRODUCT = 32


class LabelledFeatures(NamedTuple):
    """One row for each case."""

    features: np.ndarray
    targets: np.ndarray
    """One-hot; for findings ±0.5, or NaN if unknown; for a number, deviations from its mean."""
    weights: np.ndarray
    """Those of `train.class_weights`."""
    groups: np.ndarray
    """Numbered from 0."""


class SiteMemory:
    """What a site keeps on its disk between messages, and never sends.

    It has one file for each round in which the site trained, so that a round can be run again.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def recall(self, after_round: int) -> Arrays:
        newest = self._newest(after_round)
        return {} if newest is None else read_arrays(self._file(newest))[0]

    def has(self, round_number: int, up_to: int | None = None) -> bool:
        """Return whether it kept this round, or a later one whose reply never arrived."""
        return (self._newest(up_to or round_number) or 0) >= round_number

    def keep(self, arrays: Arrays, round_number: int, kept_round: int) -> None:
        """Store a round, and forget all but it, the one before, and that of the kept model."""
        if not arrays:
            return
        write_arrays(self._file(round_number), arrays)
        needed = {round_number, self._newest(round_number - 1), self._newest(kept_round)}
        for number in set(self._rounds()) - needed:
            self._file(number).unlink()

    def recall_named(self, name: str) -> Arrays:
        file = self._folder / f"{name}.safetensors"
        return read_arrays(file)[0] if file.exists() else {}

    def keep_named(self, name: str, arrays: Arrays) -> None:
        """Store arrays that belong to no round."""
        write_arrays(self._folder / f"{name}.safetensors", arrays)

    def _newest(self, up_to: int) -> int | None:
        return max((number for number in self._rounds() if number <= up_to), default=None)

    def _rounds(self) -> list[int]:
        return [int(path.stem[6:]) for path in self._folder.glob("round-*.safetensors")]

    def _file(self, number: int) -> Path:
        return self._folder / f"round-{number}.safetensors"


class Site:
    """A simulated or a real site. It keeps nothing in memory between messages."""

    is_private = False

    def __init__(
        self,
        name: str,
        rows: pd.DataFrame,
        target: Target,
        params: Params,
        engine: Engine,
        folder: Path,
        min_count: int = 0,
    ) -> None:
        """Hold one site's rows. `min_count` is that of a real site's policy."""
        self.name, self.rows, self.target, self.params = name, rows, target, params
        self.classes = target.classes
        self.engine, self.memory, self.min_count = engine, SiteMemory(folder), min_count
        self.released = released_rows(rows, params, min_count)
        """The images that its replies may depend on."""
        self.train, self.val = (self.examples(self.split(name)) for name in ("train", "val"))

    def split(self, name: str) -> pd.DataFrame:
        return self.released[self.released["split"] == name]

    def examples(self, rows: pd.DataFrame) -> Examples:
        return Examples.of(rows, self.target, self.params.data.image)

    @cached_property
    def with_masks(self) -> pd.DataFrame:
        """The images that the lesion head is fitted on."""
        training = self.split("train")
        usable = with_usable_masks(training, self.min_count, self.params.model.most_masks)
        if usable.empty and self.min_count and training["masks"].notna().any():
            log.warning(f"Fewer than {self.min_count} training groups have masks, so none is used.")
        return usable

    @cached_property
    def holdings(self) -> Holdings:
        return holdings_of(self.split("train"), self.target, self.params, self.min_count)

    @property
    def weight(self) -> int:
        """What it counts for in a weighted sum."""
        return self.params.train.client_weight(len(self.train))

    def class_counts(self, examples: Examples) -> np.ndarray:
        return np.bincount(examples.labels[examples.is_known], minlength=len(self.classes))

    def class_weights(self, model: Arrays, examples: Examples) -> np.ndarray | None:
        if self.params.train.class_weights == "none":
            return None
        counts = model.get(CLASS_COUNTS, self.class_counts(examples))
        return site_class_weights(self.params.train, self.classes, counts)

    def load(self, model: Arrays, round_number: int = 1) -> RoundPlan:
        """Put a model's arrays in the network, at the cut of a round."""
        plan = plan_round(self.params, round_number, self.name)
        self.engine.load({key: a for key, a in model.items() if "/" not in key}, plan.levels)
        return plan

    def training_data(self, model: Arrays) -> LabelledFeatures:
        """Return the training images' features as the model's head meets them, with labels."""
        data = self.raw_data(model, self.split("train"))
        return data._replace(features=head_inputs(data.features, model)[:, :-1])

    def raw_data(self, model: Arrays, rows: pd.DataFrame) -> LabelledFeatures:
        """Return these rows' features as the backbone gives them, with labels."""
        self.load(model)
        examples = self.examples(rows)
        features = torch.cat(list(self.engine.features(examples.images))).cpu().numpy()
        if not self.is_private:  # An error would tell of that one image.
            require_finite({"features": features}, self.name)
        labels, weights = examples.labels, self.class_weights(model, examples)
        return LabelledFeatures(
            features.astype(np.float64),
            self.target.as_outputs(labels),
            np.ones(len(labels)) if weights is None else weights[labels],
            pd.factorize(rows["group"])[0],
        )

    def batches(self, model: Arrays, examples: Examples) -> Iterator[RegressionBatch]:
        """Yield head inputs, what a regression is to give, and weights, a part at a time."""
        self.load(model)
        weights, done = self.class_weights(model, self.train), 0
        batches = self.engine.features(examples.images)
        while several := list(islice(batches, _BATCHES_IN_A_PRODUCT)):
            inputs = head_inputs(torch.cat(several).cpu().numpy(), model)
            labels, done = examples.labels[done : done + len(inputs)], done + len(inputs)
            outputs = self.target.as_outputs(labels)
            yield inputs, outputs, np.ones(len(labels)) if weights is None else weights[labels]

    def own_layers(self, after_round: int) -> Arrays:
        """Return what this site has trained for itself. No statistic sends it."""
        return under(OWN_LAYERS, self.memory.recall(after_round))

    def final_layers(self, kept_round: int) -> Arrays:
        """Return what its own model has in place of the kept one's, once the run is over."""
        return self.memory.recall_named(FINE_TUNED) or self.own_layers(kept_round)

    def left_out(self, shared: bool) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the training rows with left-out logits, and those: of its own or the shared model.

        Only a head that was solved for has any, and only if it has not trained on since.
        """
        train, recall = self.params.train, self.memory.recall_named
        kept = (
            recall(SHARED_LEFT_OUT) if shared else recall(OWN_LEFT_OUT) or recall(SHARED_LEFT_OUT)
        )
        if not kept or train.in_rounds or (train.fine_tunes and not shared):
            return self.rows[:0], self.engine.scores(self.rows[:0], self.target)
        rows = self.rows[self.rows["split"] == "train"].iloc[kept["places"]]
        is_released = rows.index.isin(self.released.index)
        return self.released.loc[rows.index[is_released]], kept["logits"][is_released]

    def keep_left_out(self, name: str, rows: pd.DataFrame, logits: np.ndarray) -> None:
        places = self.rows.index[self.rows["split"] == "train"].get_indexer(rows.index)
        self.memory.keep_named(name, {"places": places, "logits": np.ascontiguousarray(logits)})


def create_site(
    name: str,
    rows: pd.DataFrame,
    target: Target,
    params: Params,
    engine: Engine,
    folder: Path,
    min_count: int = 0,
    ledger: "Ledger | None" = None,
) -> Site:
    """Make a plain or a private site. A real one has a minimum count, and one ledger."""
    parts = (name, rows, target, params, engine, folder, min_count)
    if params.privacy.dp is None:
        return Site(*parts)
    # Opacus takes a second or two to import.
    from fedlens.federation.private_site import PrivateSite
    from fedlens.privacy.ledger import Ledger

    return PrivateSite(params.privacy.dp, ledger or Ledger(folder / "ledger"), *parts)


def released_rows(rows: pd.DataFrame, params: Params, min_count: int) -> pd.DataFrame:
    """Leave a real site's rare classes out of all that it sends, since an update is a sum by class.

    Under DP the noise hides such a class, and to count it first would give it away.
    """
    if not min_count:
        return rows
    rows = reportable(rows, params.data.target.kind, min_count, not params.privacy.dp)
    return rows if params.privacy.dp else without_rare_categories(rows, params.data, min_count)


def noise_secret(rows: pd.DataFrame, *problem: object) -> str:
    """Return what only the holder of all these images knows. A second run has the same noise.

    `problem` sets other heads of the same images apart, whose difference would cancel it.
    """
    return signature(sorted(rows["digest"]), *problem)


def balanced(counts: np.ndarray) -> np.ndarray:
    """Return weights that give each class present the same total, and average 1 over the images."""
    if not counts.any():  # A site that only validates, as beside pooled training.
        return np.ones(len(counts))
    return counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))


def site_class_weights(
    settings: Train, classes: Sequence[str], counts: np.ndarray
) -> np.ndarray | None:
    if isinstance(settings.class_weights, dict):
        return np.array([settings.class_weights.get(name, 1.0) for name in classes])
    if settings.class_weights == "none":
        return None
    return balanced(counts)


def holdings_of(training: pd.DataFrame, target: Target, params: Params, min_count: int) -> Holdings:
    """Describe the training rows that a site's replies may depend on."""
    if params.privacy.dp or training.empty:
        return Holdings()
    return Holdings(
        tuple(compress(target.classes, target.parts(training))),
        not with_usable_masks(training, min_count).empty,
        bool(training[["label", "group"]].nunique().min() > 1),
    )
