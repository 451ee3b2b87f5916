"""A membership-inference attack: Yeom et al. 2018, scored as Carlini et al. 2022 ask.

It takes an image for a training image if the model is sure of its true label. Images are compared
within their class and client, so that an easy class or site does not pass for a remembered one.
"""

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from fedlens.metrics.bounds import Basis, auc_basis
from fedlens.metrics.classification import auc_from_counts, counts_by_score
from fedlens.metrics.intervals import Estimate, bootstrap, class_groups

FALSE_POSITIVE_RATES = (0.01, 0.1)


def confidence(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """The true label's log-odds, which tell images apart where the loss has rounded to 0."""
    is_true = np.eye(logits.shape[1], dtype=bool)[labels]
    return logits[is_true] - logsumexp(np.where(is_true, -np.inf, logits), axis=1)


def attack_scores(rows: pd.DataFrame) -> pd.Series:
    """Return how far each `confidence` lies above that of the strangers of its class and client.

    Ranks would hide a rare class whose members all stand out, since those cannot all be first.
    """
    strangers = rows["confidence"].where(~rows["member"])
    alike = strangers.groupby([rows["label"], rows["client"]])
    # A stranger is part of the mean, and so lies nearer to it than a member would by chance.
    variance = 1 + np.where(rows["member"], 1, -1) / alike.transform("count").clip(lower=2)
    offsets = (rows["confidence"] - alike.transform("mean")) / variance**0.5
    spread = np.square(offsets.where(~rows["member"])).groupby(rows["client"]).transform("mean")
    return offsets / spread.replace(0, 1) ** 0.5


def attack_metrics(rows: pd.DataFrame, resamples: int) -> dict[str, Estimate]:
    """`auc` and each `tpr_at_<rate>`, from rows with a `score`, a `member` flag and a `group`."""
    member, scores = rows["member"].to_numpy(), rows["score"].to_numpy()
    metrics = bootstrap(
        lambda weights: _metrics(*counts_by_score(member, scores, weights)),
        rows["group"],
        resamples,
    )
    basis = auc_basis(class_groups(member.astype(int), rows["group"], 2))
    metrics = {
        name: found.on(basis if name == "auc" else Basis("share", basis.groups))
        for name, found in metrics.items()
    }
    for rate in FALSE_POSITIVE_RATES:
        if (~member).sum() * rate < 1:  # One false positive would already be more than that.
            metrics[f"tpr_at_{rate:g}"] = Estimate(np.nan, np.full(resamples, np.nan))
    return metrics


def _metrics(others: np.ndarray, members: np.ndarray) -> dict[str, np.ndarray]:
    metrics = {"auc": auc_from_counts(others, members)}
    false, true = others[:, ::-1].cumsum(axis=1), members[:, ::-1].cumsum(axis=1)
    defined = np.where((false[:, -1] > 0) & (true[:, -1] > 0), true[:, -1], np.nan)
    for rate in FALSE_POSITIVE_RATES:
        allowed = false <= rate * false[:, -1:] + 1e-9
        metrics[f"tpr_at_{rate:g}"] = (true * allowed).max(axis=1) / defined
    return metrics
