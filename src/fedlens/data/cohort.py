"""The simulation's view of all sites: duplicates joined across them, and clients assigned."""

from dataclasses import dataclass

import pandas as pd

from fedlens.data.audit import Audit, audit_cohort
from fedlens.data.classes import choose_classes, choose_positive, require_known
from fedlens.data.groups import join
from fedlens.data.partitions import partition
from fedlens.data.site import prepare_site
from fedlens.data.splits import SPLITS
from fedlens.errors import DataError, listed
from fedlens.params import Params
from fedlens.params.checks import require_sources
from fedlens.storage.files import signature

COLUMNS = ["image_id", "path", "site", "label", "patient", "group", "split", "client"]


@dataclass(frozen=True, repr=False)
class Cohort:
    manifest: pd.DataFrame
    """One row for each image: `COLUMNS`, then `masks` and the content `digest`."""
    classes: tuple[str, ...]
    positive: str | None
    clients: tuple[str, ...]
    layouts: dict[str, str]
    audit: Audit

    @property
    def synthetic(self) -> bool:
        """Whether any site's images are generated."""
        return "synthetic" in self.layouts.values()

    @property
    def fingerprint(self) -> str:
        """Changes with any image, label, split or client, and not with where the files lie."""
        rows = self.manifest[["digest", "label", "split", "client"]].to_numpy().tolist()
        return signature(sorted(rows))

    def __repr__(self) -> str:
        return (
            f"{len(self.manifest):,} {'synthetic ' if self.synthetic else ''}images in "
            f"{self.manifest['group'].nunique():,} groups, {len(self.clients)} client(s); "
            f"classes {listed(self.classes)}"
            + (f" (positive: {self.positive})" if self.positive else "")
        )


def prepare(params: Params) -> Cohort:
    """Read every site, and decide each image's group, split and client."""
    data = params.data
    require_sources(data)
    sites = {name: prepare_site(name, data) for name in data.sites}
    found = {label for site in sites.values() for label in site.labels_found}
    require_known(data.relabel, found, "data.relabel")
    manifest = pd.concat([site.rows for site in sites.values()], ignore_index=True)
    classes = choose_classes(set(manifest["label"]), data)
    _join_across_sites(manifest)
    _require_training_images(manifest, classes)
    manifest["client"], clients = partition(manifest, data.partition, data.split.seed)
    return Cohort(
        manifest=manifest[COLUMNS + [c for c in manifest.columns if c not in COLUMNS]],
        classes=classes,
        positive=choose_positive(classes, data.positive),
        clients=tuple(clients),
        layouts={name: site.layout for name, site in sites.items()},
        audit=audit_cohort(manifest),
    )


def _join_across_sites(manifest: pd.DataFrame) -> None:
    """A joined group takes its most held-out split, so that no site trains on another's test."""
    manifest["group"] = join(manifest["group"].tolist(), manifest["digest"])
    rank = manifest["split"].map(SPLITS.index).groupby(manifest["group"]).transform("max")
    manifest["split"] = rank.map(SPLITS.__getitem__)


def _require_training_images(manifest: pd.DataFrame, classes: tuple[str, ...]) -> None:
    trained = set(manifest.loc[manifest["split"] == "train", "label"])
    if missing := [name for name in classes if name not in trained]:
        raise DataError(
            f"No training image is left of {listed(missing)}. Add patients, lower data.split.val "
            "and data.split.test, or drop the class with data.relabel."
        )
