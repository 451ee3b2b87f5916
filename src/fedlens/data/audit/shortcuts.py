"""Two checks before training: how wide the intervals will be, and what else tells the label."""

import math

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from fedlens.data.sources.sheets.columns import is_source_column

ASSUMED_AUC = 0.85
WIDEST_USEFUL = 0.05


def auc_half_width(auc: float, positives: int, negatives: int) -> float:
    """Half of a 95% interval, from Hanley and McNeil's (1982) standard error."""
    if min(positives, negatives) < 1:
        return math.nan
    variance = (
        auc * (1 - auc)
        + (positives - 1) * (auc / (2 - auc) - auc**2)
        + (negatives - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    ) / (positives * negatives)
    return 1.96 * math.sqrt(variance)


def expected_half_width(rows: pd.DataFrame) -> float:
    """Return the half width for the rarest class against the rest, with groups as observations."""
    groups = rows.groupby("label")["group"].nunique()
    if len(groups) < 2:
        return math.nan
    return auc_half_width(ASSUMED_AUC, int(groups.min()), int(groups.sum() - groups.min()))


_FOLDS = 5
_WORTH_A_WARNING = 0.6


def find_shortcuts(manifest: pd.DataFrame) -> pd.DataFrame:
    """Score each property by the AUC of a small tree on it alone, cross-validated by group."""
    size = manifest[["width", "height"]]
    properties = {
        "site": pd.get_dummies(manifest["site"]),
        "file format": pd.get_dummies(manifest["format"]),
        "image size": size.assign(shape=size["width"] / size["height"]),
        "having a crop": manifest[["crop"]].notna(),
    }
    for name in filter(is_source_column, manifest.columns):
        codes = manifest[name].astype("str")
        properties[name] = pd.get_dummies(codes.where(codes.isin(codes.value_counts().index[:50])))
    labels, groups = manifest["label"].to_numpy(str), manifest["group"]
    groups_of_class = groups.groupby(labels).nunique()
    # A class too rare to be in every fold cannot be judged.
    usable = np.isin(labels, groups_of_class.index[groups_of_class >= _FOLDS])
    rows = []
    for name, features in properties.items():
        if len(set(labels[usable])) > 1 and len(features.drop_duplicates()) > 1:
            classes, aucs = _class_aucs(features[usable], labels[usable], groups[usable])
            worst = int(np.argmax(aucs))
            in_class = int(groups_of_class[classes[worst]])
            # Beyond chance even as the worst of several properties and classes.
            luck = 1.5 * auc_half_width(0.5, in_class, groups[usable].nunique() - in_class)
            alarming = aucs[worst] > max(_WORTH_A_WARNING, 0.5 + luck)
            rows.append((name, classes[worst], aucs[worst], alarming))
    return pd.DataFrame(rows, columns=["property", "class", "auc", "alarming"])


def _class_aucs(
    features: pd.DataFrame, labels: np.ndarray, groups: pd.Series
) -> tuple[list[str], list[float]]:
    classes, codes = np.unique(labels, return_inverse=True)
    # Balanced weights take each fold's prevalence out of its scores.
    tree = DecisionTreeClassifier(
        max_leaf_nodes=16, min_samples_leaf=5, class_weight="balanced", random_state=0
    )
    folds = GroupKFold(_FOLDS, shuffle=True, random_state=0)
    scores = cross_val_predict(
        tree,
        features.to_numpy(float),
        codes,
        groups=pd.factorize(groups)[0],
        cv=folds,
        method="predict_proba",
    )
    judged = [1] if len(classes) == 2 else list(range(len(classes)))
    return classes[judged].tolist(), [
        float(roc_auc_score(codes == c, scores[:, c])) for c in judged
    ]
