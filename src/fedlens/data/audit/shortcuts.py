"""Two checks before training: how wide the intervals will be, and what else tells the label."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedlens.data.covariates import covariate_cells
from fedlens.data.encoding import numbers_in
from fedlens.data.groups import STRATUM
from fedlens.data.sources.sheets.columns import is_source_column
from fedlens.targets.findings import LABEL_OF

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


def outcomes(rows: pd.DataFrame) -> Iterator[pd.Series]:
    """Yield the labels as classes: each finding against its absence, or a number's two halves."""
    if STRATUM not in rows:
        yield rows["label"]
    elif rows["label"].dtype.kind == "f":
        yield (rows["label"] > rows["label"].median()).map(
            {True: "a high value", False: "a low value"}
        )
    for column in rows.filter(regex=f"^{LABEL_OF}") if STRATUM in rows else ():
        name = column.removeprefix(LABEL_OF)
        yield rows[column].map({1: name, 0: f"not {name}"}).astype("str")


def expected_half_width(rows: pd.DataFrame) -> float:
    """Return the half width for the rarest class against the rest, with groups as observations."""
    counts = (rows["group"].groupby(labels).nunique() for labels in outcomes(rows))
    sides = [(int(n.min()), int(n.sum() - n.min())) for n in counts if len(n) > 1]
    return auc_half_width(ASSUMED_AUC, *min(sides)) if sides else math.nan


_FOLDS = 5
_WORTH_A_WARNING = 0.6
# A covariate is meant to tell something. Age alone reaches 0.8 for some diseases.
_GIVES_AWAY = 0.9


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
        properties[name] = _dummies(manifest[name].astype("str"))
    rows = [
        (name, *found)
        for name, features in properties.items()
        if (
            found := _best_told(
                features, [*outcomes(manifest)], manifest["group"], _WORTH_A_WARNING
            )
        )
    ]
    return pd.DataFrame(rows, columns=["property", "class", "auc", "alarming"])


def find_telling_covariates(manifest: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Score each covariate in the same way. Whether it is missing can tell too."""
    rows = []
    for name, cells in covariate_cells(manifest, names).items():
        numbers = numbers_in(cells)
        features = numbers.to_frame() if numbers.count() == cells.count() else _dummies(cells)
        for gives, labels in (("label", [*outcomes(manifest)]), ("site", [manifest["site"]])):
            if found := _best_told(features, labels, manifest["group"], _GIVES_AWAY):
                rows.append((name, gives, *found))
    return pd.DataFrame(rows, columns=["covariate", "gives", "value", "auc", "alarming"])


def _dummies(cells: pd.Series) -> pd.DataFrame:
    return pd.get_dummies(cells.where(cells.isin(cells.value_counts().index[:50])))


def _best_told(
    features: pd.DataFrame, labellings: Sequence[pd.Series], groups: pd.Series, least: float
) -> tuple[str, float, bool] | None:
    """Return the class that the features tell best, its AUC, and whether that is beyond `least`."""
    told = []
    for labels in labellings if len(features.drop_duplicates()) > 1 else ():
        sizes = groups.groupby(labels).nunique()
        # A class too rare to be in every fold cannot be judged.
        usable = labels.isin(sizes.index[sizes >= _FOLDS])
        if labels[usable].nunique() > 1:
            classes, aucs = _class_aucs(
                features[usable], labels[usable].to_numpy(str), groups[usable]
            )
            worst = int(np.argmax(aucs))
            in_class = int(sizes[classes[worst]])
            # Beyond chance even as the worst of several properties and classes.
            luck = 1.5 * auc_half_width(0.5, in_class, groups[usable].nunique() - in_class)
            told.append((classes[worst], aucs[worst], aucs[worst] > max(least, 0.5 + luck)))
    return max(told, key=lambda found: (found[2], found[1]), default=None)


def _class_aucs(
    features: pd.DataFrame, labels: np.ndarray, groups: pd.Series
) -> tuple[list[str], list[float]]:
    from sklearn.metrics import roc_auc_score  # scikit-learn is slow to import.
    from sklearn.model_selection import GroupKFold, cross_val_predict
    from sklearn.tree import DecisionTreeClassifier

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
