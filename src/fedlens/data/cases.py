"""The case: the images behind one prediction, such as both eyes, or a volume's slices."""

import json

import pandas as pd

from fedlens.data.groups import join, same_spelling
from fedlens.data.images.formats import spaced_frames
from fedlens.data.manifest_file import FRAMES, POSITION, SERIES, sheet_column
from fedlens.data.names import word
from fedlens.errors import DataError, ParamsError, listed
from fedlens.params import Params
from fedlens.params.data import Image
from fedlens.params.schedule import backbone_trains
from fedlens.progress import log
from fedlens.storage.columns import IMAGES, MASK_LABELS

CASE = "Case"
"""While the data is prepared, a column that all images of a case agree in."""
OUR_COLUMNS = {"patient": "patient", "study": "study", "series": SERIES}


def case_keys(rows: pd.DataFrame, case: str | None) -> pd.Series:
    """Return a key for each image's case. `case` is `data.case`."""
    alone, whose = "image/" + rows["image_id"], rows["site"] + "/"
    if case is None:
        series = (whose + rows[SERIES]).fillna(alone)
        return alone if _is_labelled_by_slice(rows, series) else series
    if word(case) == "image":
        return alone
    column = OUR_COLUMNS.get(word(case))
    if column is None or (column != "patient" and rows[column].isna().all()):
        column = sheet_column(rows, case, "data.case")
    if len(lacking := rows.loc[rows[column].isna(), "site"]):
        raise DataError(
            f"data.case is {case}, and {len(lacking):,} image(s) from "
            f"{listed(lacking.unique().tolist())} have none. Give each one in the sheet"
            f"{', or with a patient_pattern' * (column == 'patient')}, or leave data.case out."
        )
    # Visits and lesions are often numbered within a patient.
    patient = same_spelling(rows["patient"]).fillna("")
    values = rows[column].astype("str").str.removesuffix(".0")
    return whose + patient + "/" + same_spelling(values)


def _is_labelled_by_slice(rows: pd.DataFrame, series: pd.Series) -> bool:
    """Return whether slices have labels of their own. A few odd ones may be mistakes."""
    is_mixed = rows["label"].groupby(series).transform("nunique") > 1
    if not is_mixed.any():
        return False
    mixed = series[is_mixed].nunique()
    if mixed < series.mask(is_mixed).groupby(rows["label"]).nunique().min():
        raise DataError(
            f"The slices of {mixed:,} series differ in their labels, as at "
            f"{rows['path'][is_mixed].iloc[0]}, and those of the others agree. Correct them, or "
            "set data.case to series or to image."
        )
    log.info("The slices of a series differ in their labels, so each is a case of its own.")
    return True


def kept_together(rows: pd.DataFrame, case: pd.Series) -> pd.DataFrame:
    """Note each row's case, which no split may divide."""
    if (is_shared := case.duplicated(keep=False)).any():
        joined = pd.Series(join(rows["image_id"].tolist(), rows["together"], case), rows.index)
        rows = rows.assign(together=joined.where(is_shared | rows["together"].notna()))
    return rows.assign(**{CASE: case})


def one_row_each(rows: pd.DataFrame, settings: Image) -> pd.DataFrame:
    """Keep one row of each case, which lists all its images if it has several."""
    has_frames = (rows[FRAMES] > 1) & (settings.frame is None)
    if not (is_pooled := has_frames | rows[CASE].duplicated(keep=False)).any():
        return rows
    if MASK_LABELS not in rows:  # The lesion head's masks are of single images.
        rows = rows.assign(masks=rows["masks"].mask(has_frames))
    listing = {}
    for _, case in rows[is_pooled].groupby(CASE, sort=False):
        images = [
            (row.Index, [row.path, row.digest, "" if pd.isna(row.crop) else row.crop, frame])
            for row in _shown_first(case, settings.most_frames).itertuples()
            for frame in _frames(getattr(row, FRAMES), settings)
        ]
        listing[images[0][0]] = json.dumps([image for _, image in images])
    kept = rows[~is_pooled | rows.index.isin(listing)]
    return kept.assign(**{IMAGES: pd.Series(listing, dtype="str")}).reset_index(drop=True)


def _shown_first(case: pd.DataFrame, most: int) -> pd.DataFrame:
    """Thin each series out, and begin with what stands for the case: a mask, or a middle slice."""
    parts = [case[case[SERIES].isna()]]
    for _, slices in case.sort_values([POSITION, "path"]).groupby(SERIES):
        parts.append(slices.iloc[spaced_frames(len(slices), most)])
    return pd.concat(parts).sort_values("masks", key=pd.isna, kind="stable")


def _frames(count: int, settings: Image) -> list[int | None]:
    is_pooled = count > 1 and settings.frame is None
    return [*spaced_frames(count, settings.most_frames)] if is_pooled else [None]


def require_frozen(manifest: pd.DataFrame, params: Params) -> None:
    if IMAGES in manifest and backbone_trains(params):
        raise ParamsError(
            "Some cases have several images, and only frozen features are pooled. Set model.freeze "
            "to full; or take each image alone, with data.case=image and data.image.frame=middle."
        )
