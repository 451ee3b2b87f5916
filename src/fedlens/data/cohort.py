"""The simulation's view of all sites: duplicates joined across them, and clients assigned."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fedlens.data.audit.duplicates.links import duplicate_sets, find_links
from fedlens.data.audit.findings import Audit
from fedlens.data.classes import choose_classes, choose_positive, positive_doubt
from fedlens.data.groups import join
from fedlens.data.images.scan import Sketches
from fedlens.data.manifest_file import write_manifest
from fedlens.data.partitions import partition
from fedlens.data.site import most_held_out, prepare_site
from fedlens.data.sources.intake import Intake, read_sources
from fedlens.data.sources.layouts.phantom import is_generated
from fedlens.data.sources.source import WORKING
from fedlens.data.splits import SPLITS, beyond_limits
from fedlens.errors import DataError, listed
from fedlens.params import Params
from fedlens.params.checks import require_known_sites
from fedlens.params.data import Data, Split
from fedlens.progress import log
from fedlens.storage.cache import Cache
from fedlens.storage.files import signature
from fedlens.targets.target import Target


@dataclass(frozen=True, repr=False)
class Cohort:
    """All sites' images, as `prepare` has grouped, split and dealt them.

    Attributes:
        manifest: One row for each image. An external or calibration image's client is its site.
        classes, positive, clients: Their names.
        layouts: How each site's folder was read.
        synthetic: Whether any image is generated.
        audit: Duplicates, leaks, shortcuts and what was left out.
        inventory: A digest of all that was read, before any class or image was left out.
        has_own_split: Whether the data came with one.
        window: The stored values that are black and white, if all deep images agree on them.
    """

    manifest: pd.DataFrame
    classes: tuple[str, ...]
    positive: str | None
    clients: tuple[str, ...]
    layouts: dict[str, str]
    synthetic: bool
    audit: Audit
    inventory: str = ""
    has_own_split: bool = False
    window: tuple[float, float] | None = None

    @property
    def target(self) -> Target:
        return Target(self.classes, self.positive)

    @property
    def fingerprint(self) -> str:
        """Changes with any image, label, split or client, and not with where the files lie."""
        rows = self.manifest[["digest", "crop", "label", "split", "client"]].fillna("")
        return signature(sorted(rows.to_numpy().tolist()))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the manifest as CSV, to correct and train from, or to pin the split with."""
        write_manifest(self.manifest, Path(path))

    def __repr__(self) -> str:
        return (
            f"{len(self.manifest):,} {'synthetic ' if self.synthetic else ''}images in "
            f"{self.manifest['group'].nunique():,} groups, {len(self.clients)} site(s); "
            f"classes {listed(self.classes)}"
            + (f" (positive: {self.positive})" if self.positive else "")
        )


def prepare(params: Params) -> Cohort:
    """Read every site, and give each image its group, its client and the split that is named."""
    data = params.data
    sketches = Sketches(data.image.frame, Cache(params.runtime.cache_gb))
    intake = read_sources(data, sketches)
    classes = choose_classes(set(intake.rows["label"]), data)
    positive = choose_positive(classes, data.positive)
    intake.cautions.extend(filter(None, [positive_doubt(classes, data.positive)]))
    require_known_sites(data.split, list(intake.layouts))

    def deal(rows: pd.DataFrame) -> tuple[pd.Series, list[str]]:
        _require_training_images(rows, classes, data)
        return partition(rows, data.partition, data.split.seed)

    cohort = _assemble(intake, data, sketches, classes, deal)
    _flip_labels(cohort, data.partition.flipped)
    return replace(cohort, positive=positive, window=intake.window)


def _flip_labels(cohort: Cohort, clients: int) -> None:
    if clients > len(cohort.clients):
        raise DataError(
            f"data.partition.flipped is above the {len(cohort.clients)} site(s). Lower it."
        )
    rows, classes, chosen = cohort.manifest, cohort.classes, cohort.clients[::-1][:clients]
    if chosen:
        log.warning(f"data.partition.flipped makes the training labels of {listed(chosen)} wrong.")
        wrong = rows["client"].isin(chosen) & (rows["split"] == "train")
        following = dict(zip(classes, (*classes[1:], classes[0]), strict=True))
        rows.loc[wrong, "label"] = rows.loc[wrong, "label"].map(following)


def prepare_alone(params: Params, name: str) -> Cohort:
    """Prepare one real site, with the classes that it happens to have."""
    data = params.data.model_copy(update={"sites": {name: params.data.sites[name]}})
    sketches = Sketches(data.image.frame, Cache(params.runtime.cache_gb))
    intake = read_sources(data, sketches, alone=True)
    classes = tuple(sorted(set(intake.rows["label"]), key=str.casefold))
    return _assemble(
        intake, data, sketches, classes, lambda rows: (pd.Series(name, rows.index), [name])
    )


def prepare_for_model(params: Params, trains: bool) -> Cohort:
    """Images for a trained model, whose classes are `data.classes`. Some may be absent.

    If it `trains` on them, they are one client's. If not, any split that they have is ignored.
    """
    data, classes = params.data, params.data.classes or ()
    sketches = Sketches(data.image.frame, Cache(params.runtime.cache_gb))
    intake = read_sources(data, sketches, alone=True)
    if unknown := sorted(set(intake.rows["label"]) - set(classes)):
        raise DataError(
            f"The model knows the classes {listed(classes, 20)}, and these images also have "
            f"{listed(unknown)}. Rename or drop each with data.relabel, as in "
            f"data.relabel.{unknown[0]}={classes[0]} or data.relabel.{unknown[0]}=null."
        )

    if not trains:
        intake.rows["given"] = pd.Series(dtype="str")

    def deal(rows: pd.DataFrame) -> tuple[pd.Series, list[str]]:
        clients = pd.Series(next(iter(data.sites)), rows.index) if trains else rows["site"]
        return clients, clients.unique().tolist()

    return replace(_assemble(intake, data, sketches, classes, deal), positive=data.positive)


def _assemble(
    intake: Intake,
    data: Data,
    sketches: Sketches,
    classes: tuple[str, ...],
    deal: Callable[[pd.DataFrame], tuple[pd.Series, list[str]]],
) -> Cohort:
    sites = [
        prepare_site(
            rows,
            data,
            sketches,
            complete=bool(data.split.pin) or intake.layouts[name] == "manifest",
        )
        for name, rows in intake.rows.groupby("site", sort=False)
    ]

    rows = pd.concat(site.rows for site in sites).sort_index()
    links = [link for site in sites for link in site.links]
    if data.duplicates == "near":
        links += find_links(rows, sketches, across_sites=True)
    rows["duplicate"] = duplicate_sets(rows, links)
    rows["group"] = join(rows["group"].tolist(), rows["duplicate"], rows["together"])
    kept, dropped = separate(rows, data.split)
    if len(dropped):
        log.warning(
            f"{len(dropped):,} images are dropped, since their patient or a duplicate is in a "
            "more held-out split. cohort.audit.dropped lists them."
        )
    if (is_cut := beyond_limits(kept, data.split)).any():
        log.info(f"data.split.train_images leaves out {is_cut.sum():,} training images.")
    cut, kept = kept[is_cut], kept[~is_cut].reset_index(drop=True)
    client, clients = deal(kept[kept["split"].isin(SPLITS)])
    kept["client"] = client.reindex(kept.index).fillna(kept["site"])
    manifest = kept.drop(columns=list(WORKING), errors="ignore")
    return Cohort(
        manifest=manifest,
        classes=classes,
        positive=None,
        clients=tuple(clients),
        layouts=intake.layouts,
        synthetic=any(map(is_generated, manifest["path"].tolist())),
        audit=Audit(manifest, rows, dropped, intake, data.split.folds, cut),
        inventory=intake.inventory,
        has_own_split=bool(rows["given"].isin(SPLITS).any()),
    )


def _require_training_images(rows: pd.DataFrame, classes: tuple[str, ...], data: Data) -> None:
    trained = set(rows.loc[rows["split"] == "train", "label"])
    if not (missing := [name for name in classes if name not in trained]):
        return
    if rows.loc[rows["label"].isin(missing), "given"].notna().any():
        lines = " ".join(f"data.sites.{name}.splits=redraw" for name in data.sites)
        remedy = "remove data.split.pin" if data.split.pin else f"add {lines}"
        raise DataError(
            f"The split that comes with the data leaves no training image of {listed(missing)}. "
            f"To have fedlens draw a new split, {remedy}."
        )
    raise DataError(
        f"No training image is left of {listed(missing)}. Add patients, lower data.split.val "
        "and data.split.test, or merge or drop the class with data.relabel."
    )


def separate(rows: pd.DataFrame, settings: Split) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows that stay, and those dropped, with the split that they would leak into.

    A group takes its most held-out split. A drawn row moves there. A row whose split came with
    the data is dropped, and so is one that would have to join an external or calibration set.
    """
    if "fold" in rows:  # Or a joined group would be tested in two folds.
        fold = rows["fold"].groupby(rows["group"]).transform("min")
        in_folds = rows["fold"].notna()
        redrawn = rows["split"].replace("test", "train").mask(fold == settings.fold, "test")
        rows = rows.assign(split=redrawn.where(in_folds, rows["split"]))
    target = most_held_out(rows["split"], rows["group"])
    stuck = (rows["split"] != target) & (rows["given"].notna() | ~target.isin(SPLITS))
    kept = rows.assign(split=target)[~stuck].reset_index(drop=True)
    return kept, rows.assign(leaks_into=target)[stuck].reset_index(drop=True)
