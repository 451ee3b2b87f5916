"""Does a run's model give away which images it was trained on?"""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fedlens.errors import DataError
from fedlens.evaluation.stored_model import StoredModel, by_model
from fedlens.experiments.run import Run
from fedlens.privacy.membership import attack_metrics, attack_scores, confidence


@dataclass(frozen=True, repr=False)
class Membership:
    """Whether a model gives away which images it was trained on.

    Attributes:
        metrics: The attack's `auc`, `tpr_at_0.01` and `tpr_at_0.1`, each with `_low` and `_high`.
        detected: Whether its AUC is above chance by its 95% interval.
        scores: For each training and held-out image: `member`, `confidence` and `score`.
    """

    run: Run
    scores: pd.DataFrame

    @cached_property
    def metrics(self) -> dict[str, float]:
        """`auc`, `tpr_at_0.01` and `tpr_at_0.1`, each with `_low` and `_high`."""
        found = attack_metrics(self.scores, self.run.params.evaluate.resamples)
        return {key: v for name, one in found.items() for key, v in one.named(name).items()}

    @property
    def detected(self) -> bool:
        """Whether the attack's AUC is above chance by its 95% interval."""
        return self.metrics["auc_low"] > 0.5

    def __repr__(self) -> str:
        auc, low, high = (self.metrics[f"auc{end}"] for end in ("", "_low", "_high"))
        return f"Membership attack: AUC {auc:.3f} ({low:.3f} to {high:.3f})"


def audit_membership(run: Run) -> Membership:
    """Attack a run's model with its training images and its test, or else validation, images.

    Args:
        run: What `train` or `load_run` gave.

    Returns:
        The attack, with its `metrics` and whether a leak was `detected`.

    Examples:
        >>> import fedlens
        >>> audit = fedlens.audit_membership(fedlens.train(fedlens.example_params()))
        >>> audit.detected == (audit.metrics["auc_low"] > 0.5)
        True
    """
    manifest, classes = run.manifest, pd.Index(run.bundle.classes)
    unseen = "test" if (manifest["split"] == "test").any() else "val"
    rows = manifest[manifest["split"].isin(("train", unseen))]
    rows = rows.assign(member=rows["split"] == "train", confidence=float("nan"))
    # A class that a client has on one side only would tell membership by itself.
    rows = rows[rows.groupby(["label", "client"])["member"].transform("nunique") == 2].copy()
    if not len(rows):
        raise DataError(
            "The audit needs held-out images of the classes and clients that trained, and this run "
            "has none. Raise data.split.test, and train again."
        )
    for client, own in by_model(run, rows):
        logits = StoredModel(run, client).logits(own)
        rows.loc[own.index, "confidence"] = confidence(classes.get_indexer(own["label"]), logits)
    return Membership(run, rows.assign(score=attack_scores(rows)))
