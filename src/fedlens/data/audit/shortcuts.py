"""Can the label be told without looking at the image?"""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from fedlens.data.audit.precision import auc_half_width
from fedlens.data.sources.sheets.columns import is_source_column

_FOLDS = 5
_WORTH_A_WARNING = 0.6


def find_shortcuts(manifest: pd.DataFrame) -> pd.DataFrame:
    """For each property, the AUC of a small tree on it alone, cross-validated by group."""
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
            own = int(groups_of_class[classes[worst]])
            # Beyond chance even as the worst of several properties and classes.
            luck = 1.5 * auc_half_width(0.5, own, groups[usable].nunique() - own)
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
