"""From a prediction for each image to one for each patient."""

import pandas as pd

from fedlens.data.groups import home_sites, patient_numbers, same_spelling
from fedlens.errors import DataError, ParamsError, listed
from fedlens.params.evaluate import Evaluate
from fedlens.targets.target import Target


def require_poolable(rows: pd.DataFrame, positive: str | None, pooling: str) -> None:
    if len(unknown := rows.loc[rows["patient"].isna(), "site"]):
        raise DataError(
            f"Metrics by patient need ids, and {len(unknown):,} held-out image(s) from "
            f"{listed(unknown.unique().tolist())} have none. Give ids with a label sheet or the "
            "site's patient_pattern, or set evaluate.unit to image."
        )
    if pooling == "max" and positive is None:
        raise ParamsError(
            "evaluate.pooling is max, which takes the image most like the positive class. Set "
            "data.positive, or pool by the mean."
        )


def by_unit(rows: pd.DataFrame, target: Target, settings: Evaluate) -> pd.DataFrame:
    if settings.unit == "image" or not len(rows):
        return rows
    return target.decided(by_patient(rows, target, settings.pooling))


def by_patient(rows: pd.DataFrame, target: Target, pooling: str) -> pd.DataFrame:
    """Pool each patient's images into one row.

    A patient with any positive image is positive. Otherwise each of their labels counts once.
    """
    require_poolable(rows, positive := target.positive, pooling)
    rows = rows.reset_index(drop=True)
    patient, columns = patient_numbers(rows), [f"p_{name}" for name in target.classes]
    has_positive = (rows["label"] == positive).groupby(patient).transform("any")
    rows["label"] = rows["label"].mask(has_positive, positive)
    rows["image_id"] = home_sites(rows) + "/" + same_spelling(rows["patient"]) + "/" + rows["label"]
    if pooling == "max":
        return rows.loc[rows.groupby("image_id")[f"p_{positive}"].idxmax()].reset_index(drop=True)
    rows[columns] = rows.groupby("image_id")[columns].transform("mean")
    return rows.drop_duplicates("image_id").sort_values("image_id", ignore_index=True)
