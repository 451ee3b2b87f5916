"""What a site does alone: group and split its own rows."""

from dataclasses import dataclass

import pandas as pd

from fedlens.data.audit.duplicates import Link
from fedlens.data.audit.duplicates.links import duplicate_sets, find_links
from fedlens.data.audit.duplicates.videos import video_keys
from fedlens.data.groups import join, patient_keys
from fedlens.data.images.scan import Sketches
from fedlens.data.manifest_file import VIDEO
from fedlens.data.splits import RANKED_SPLITS, SPLITS, assign_folds, split_by_fold, split_site
from fedlens.errors import DataError
from fedlens.params.data import Data, Split


@dataclass(frozen=True)
class SiteData:
    rows: pd.DataFrame
    links: list[Link]


def prepare_site(rows: pd.DataFrame, data: Data, sketches: Sketches, complete: bool) -> SiteData:
    """Nothing here depends on another site. `complete`: add no split to those that are given."""
    is_near = data.duplicates == "near"
    links = find_links(rows, sketches, across_sites=False) if is_near else []
    rows = rows.assign(**{VIDEO: video_keys(rows, sketches) if is_near else None})
    rows = rows.assign(group=_groups(rows, links))
    given = most_held_out(rows["given"], rows["group"])
    rows["split"] = rows["given"].fillna(given)
    free = rows[given.isna()]
    if data.split.folds:
        if rows["given"].isin(SPLITS).any():
            raise DataError(
                f"Site '{rows['site'].iloc[0]}' comes with a split, which cross-validation would "
                "redraw. Set the site's splits to redraw, or remove data.split.folds."
            )
        if len(free):
            rows["fold"] = folds = assign_folds(free, data.split)
            rows.loc[free.index, "split"] = split_by_fold(free, folds, data.split)
    elif len(free):
        rows.loc[free.index, "split"] = split_site(free, data.split)
    if not complete:
        _add_missing_splits(rows, rows[given == "train"], data.split)
    return SiteData(rows, links)


def most_held_out(splits: pd.Series, groups: pd.Series) -> pd.Series:
    """Give each row the highest of its group's splits."""
    rank = splits.map({name: rank for rank, name in enumerate(RANKED_SPLITS)}).astype(float)
    return rank.groupby(groups).transform("max").map(dict(enumerate(RANKED_SPLITS))).astype("str")


def _groups(rows: pd.DataFrame, links: list[Link]) -> list[str]:
    # Named by content where there is no patient, so that moving files does not move the split.
    patients = rows["site"] + "/" + rows["patient"].fillna(rows["digest"].str[:16])
    keys = (*patient_keys(rows), rows["together"], rows[VIDEO], duplicate_sets(rows, links))
    return join(rows["group"].fillna(patients).tolist(), *keys)


def _add_missing_splits(rows: pd.DataFrame, training: pd.DataFrame, settings: Split) -> None:
    """Data that comes with train and test folders alone still needs validation images."""
    given = set(rows["given"])
    shares = {name: 0 if name in given else getattr(settings, name) for name in ("val", "test")}
    if len(training) and any(shares.values()):
        rows.loc[training.index, "split"] = split_site(
            training, Split(**shares, seed=settings.seed)
        )
