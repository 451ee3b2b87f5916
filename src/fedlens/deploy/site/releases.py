"""What a site's earlier runs were about, and so what a new one could be compared with."""

from collections.abc import Iterator
from itertools import chain, product
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.data.groups import STRATUM
from fedlens.deploy.site.folder import SiteSettings
from fedlens.deploy.site.policy import refuse
from fedlens.errors import listed
from fedlens.experiments.redaction import as_settings
from fedlens.params import Params
from fedlens.storage.files import read_entry, signature, write_document, writing
from fedlens.targets.findings import LABEL_OF

FORMAT_VERSION = 1
_GROUPS, FIXED = "released.json", "fixed.json"
_MASKS = " masks"


class DisclosureLog:
    def __init__(self, folder: Path, settings: SiteSettings) -> None:
        self._folder, self._settings = folder, settings

    def require_distinct(self, rows: pd.DataFrame, of_masks: bool = False) -> None:
        """Refuse images that differ from those of any earlier run by a few groups.

        Two exact sums over nearly the same groups differ by a sum over the few others, whether the
        params or the site's own data have changed.
        """
        least, released = self._settings.policy.min_count, self._read(_GROUPS)
        alike = [*chain(*(sets for k, sets in released.items() if k.endswith(_MASKS) == of_masks))]
        # One run's sets may lie close, as those of two findings do. To repeat them tells no more.
        for images, known in product((one for one in _sets(rows) if one not in alike), alike):
            group_of = known | images
            if 0 < len({group_of[key] for key in known.keys() ^ images.keys()}) < least:
                refuse(
                    f"wants {least} groups behind any figure, and an earlier run's figures would "
                    "differ from this one's by fewer, through other params or a small change of "
                    "its data",
                    "Keep to that run's data, data.split, data.relabel and model.most_masks, take "
                    "another data.split.seed",
                )

    def note(self, inventory: str, rows: pd.DataFrame, of_masks: bool = False) -> None:
        """Record these images, under the digest of the data that they were taken from."""
        self.require_distinct(rows, of_masks)
        released, key = self._read(_GROUPS), inventory + _MASKS * of_masks
        known = released.get(key, [])
        if new := [images for images in _sets(rows) if images not in known]:
            self._write(_GROUPS, released | {key: known + new})

    def require_same_settings(self, params: Params) -> None:
        wanted, fixed = self._to_fix(params), self._read(FIXED)
        if changed := {k: fixed[k] for k in wanted if fixed.get(k, wanted[k]) != wanted[k]}:
            refuse(
                f"keeps the {listed(list(changed))} of its first study. Others could give its "
                "class counts or its own update away, or have trained images scored without noise",
                f"Use {as_settings(changed)}, have its staff delete {FIXED} in its folder",
            )

    def fix_settings(self, params: Params) -> None:
        if (wanted := self._to_fix(params)).keys() - (fixed := self._read(FIXED)).keys():
            self._write(FIXED, wanted | fixed)

    def _to_fix(self, params: Params) -> dict[str, Any]:
        policy, data = self._settings.policy, params.data
        fixed: dict[str, Any] = {}
        if policy.demands_dp:
            fixed = {"data.duplicates": data.duplicates, "data.skip": sorted(data.skip)}
            fixed["data.image.frame"] = data.image.frame
        if policy.demands_dp and not self._settings.pin:
            split = data.split.model_dump(exclude={"pin", "train_images"})
            fixed |= {f"data.split.{key}": value for key, value in split.items()}
            fixed["data.relabel"] = data.relabel
            fixed["data.target.kind"], fixed["data.case"] = data.target.kind, data.case
            fixed["data.target.columns"] = list(data.target.columns)
        if policy.require_secure_aggregation:
            fixed["train.weighting"] = params.train.weighting
        return fixed

    def _read(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        return read_entry(file, FORMAT_VERSION, "known", dict) if file.exists() else {}

    def _write(self, name: str, known: dict[str, Any]) -> None:
        with writing(self._folder):
            write_document(self._folder / name, FORMAT_VERSION, {"known": known})


def _findings(rows: pd.DataFrame) -> list[pd.Series]:
    return [rows[column] for column in rows if column.startswith(LABEL_OF)]


def _sets(rows: pd.DataFrame) -> Iterator[dict[str, str]]:
    """Yield the group of each image, for each split and class."""
    labellings = [rows["label"]] if STRATUM not in rows else [rows["split"], *_findings(rows)]
    for _, part in (pair for labels in labellings for pair in rows.groupby(["split", labels])):
        yield {
            d[:16]: signature(g)[:12] for d, g in zip(part["digest"], part["group"], strict=True)
        }
