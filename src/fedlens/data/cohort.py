"""The simulation's view of all sites: duplicates joined across them, and clients assigned."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fedlens.data.audit.duplicates.links import duplicate_sets, find_links
from fedlens.data.audit.findings import Audit
from fedlens.data.cases import CASE, case_keys, kept_together, one_row_each, require_frozen
from fedlens.data.classes import choose_positive, positive_doubt
from fedlens.data.covariates import check_columns, check_values, with_covariates, with_encoding
from fedlens.data.groups import join
from fedlens.data.images.scan import Scanner, Sketches
from fedlens.data.images.store import image_refs
from fedlens.data.manifest_file import WORKING, write_manifest
from fedlens.data.outcomes import by_case, choose_outputs, classes_in, with_outcomes
from fedlens.data.partitions import partition
from fedlens.data.site import most_held_out, prepare_site
from fedlens.data.sources.feature_table import with_unpacked_tables
from fedlens.data.sources.intake import Intake, MasksAloneError, read_sources
from fedlens.data.sources.layouts.phantom import is_generated
from fedlens.data.splits import SPLITS, beyond_limits
from fedlens.errors import DataError, FederationError, listed
from fedlens.params import Params, load_params
from fedlens.params.checks import require_known_sites
from fedlens.params.data import Data, Split
from fedlens.params.source import Source
from fedlens.params.target import Kind
from fedlens.progress import log
from fedlens.storage.cache import Cache
from fedlens.storage.columns import COVARIATES, IMAGES, MASK_LABELS
from fedlens.storage.files import signature
from fedlens.targets.kinds import target_of
from fedlens.targets.target import Target

_JSON = (COVARIATES, MASK_LABELS)


@dataclass(frozen=True, repr=False)
class Cohort:
    """All sites' images, as `prepare` has grouped, split and dealt them.

    Attributes:
        manifest: One row for each case, which is an image unless it has several. An external or
            calibration case's client is its site.
        images: The same with one row for each file.
        classes, positive, clients: Their names. The classes may be grades or findings.
        data: The `data` section, with its `encoding` and its kind of target worked out.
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
    data: Data
    images: pd.DataFrame
    inventory: str = ""
    has_own_split: bool = False
    window: tuple[float, float] | None = None

    @property
    def target(self) -> Target:
        return target_of(self.data.target, self.classes, self.positive, self.data.encoding)

    @property
    def fingerprint(self) -> str:
        """Changes with any image, label, split or client, and not with where the files lie."""
        rows = self.manifest.filter(["digest", "crop", "label", "split", "client", *_JSON])
        if IMAGES in self.manifest:
            cases = image_refs(self.manifest)
            rows = rows.assign(keys=[" ".join(sorted(one.key for one in c.images)) for c in cases])
        return signature(sorted(rows.fillna("").to_numpy().tolist()))

    @property
    def unit(self) -> str:
        """What a row of the manifest is."""
        return "case" if IMAGES in self.manifest else "image"

    def counts(self, *columns: str) -> pd.DataFrame:
        """Count the cases of each class, for each value of these columns."""
        return self.target.marks(self.manifest).groupby([self.manifest[c] for c in columns]).sum()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the manifest as CSV, to correct and train from, or to pin the split with."""
        write_manifest(self.images, Path(path))

    def __repr__(self) -> str:
        cases = f"{len(self.manifest):,} cases of " if IMAGES in self.manifest else ""
        return (
            f"{cases}{len(self.images):,} {'synthetic ' if self.synthetic else ''}"
            f"{'files' if cases else 'images'} in {self.manifest['group'].nunique():,} groups, "
            f"{len(self.clients)} site(s); {self.target.description}"
        )


def prepare(params: Params) -> Cohort:
    """Read every site, and give each image its group, its client and the split that is named."""
    params, intake, sketches = read_data(params)
    data = params.data
    classes = choose_outputs(intake.rows["label"], data)
    positive = choose_positive(classes, data)
    intake.cautions.extend(filter(None, [positive_doubt(classes, data)]))
    require_known_sites(data.split, list(intake.layouts))

    def deal(rows: pd.DataFrame) -> tuple[pd.Series, list[str]]:
        present = classes_in(intake.rows["label"], data)
        _require_training_images(rows, tuple(name for name in classes if name in present), data)
        return partition(rows, data.partition, data.split.seed)

    cohort = _assemble(intake, params, sketches, classes, deal)
    _flip_labels(cohort, data.partition.flipped)
    data = with_encoding(data, cohort.manifest, params.privacy.dp is not None)
    return replace(cohort, positive=positive, window=intake.window, data=data)


def read_data(
    params: Params,
    sites: Mapping[str, Source] | None = None,
    alone: bool = False,
    scanner: type[Scanner] = Scanner,
) -> tuple[Params, Intake, Sketches]:
    """Read the sites, or these in their place, and return params with the target that they have."""
    data = params.data.model_copy(update={"sites": sites} if sites else {})
    read = with_unpacked_tables(data) if params.has_given_features else data
    cache = Cache(params.runtime.cache_gb if scanner is Scanner else 0)
    sketches = Sketches(data.image.frame, cache)
    try:
        intake = read_sources(read, sketches, alone, scanner)
    except MasksAloneError:
        log.info("The images have masks and no classes, so the model is to predict the masks.")
        return read_data(with_kind(params, "mask"), sites, alone, scanner)
    return params.model_copy(update={"data": data}), intake, sketches


def with_kind(params: Params, kind: Kind) -> Params:
    """Write out the kind of target that the data turned out to have."""
    return (
        params
        if kind == params.data.target.kind
        else load_params(params, {"data.target.kind": kind})
    )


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
    params, intake, sketches = read_data(params, {name: params.data.sites[name]}, alone=True)
    if intake.has_masks_alone and params.data.target.kind == "classes":
        raise FederationError(
            "Its images have masks and no classes. To predict the masks, set data.target.kind=mask."
        )
    classes = classes_in(intake.rows["label"], params.data)
    return _assemble(
        intake, params, sketches, classes, lambda rows: (pd.Series(name, rows.index), [name])
    )


def prepare_for_model(params: Params, trains: bool) -> Cohort:
    """Images for a trained model, whose classes are `data.classes`. Some may be absent.

    If it `trains` on them, they are one client's. If not, any split that they have is ignored.
    """
    params, intake, sketches = read_data(params, alone=True)
    data = params.data
    classes = data.classes or classes_in(intake.rows["label"], data)
    if unknown := sorted(set(classes_in(intake.rows["label"], data)) - set(classes)):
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

    return replace(_assemble(intake, params, sketches, classes, deal), positive=data.positive)


def _assemble(
    intake: Intake,
    params: Params,
    sketches: Sketches,
    classes: tuple[str, ...],
    deal: Callable[[pd.DataFrame], tuple[pd.Series, list[str]]],
) -> Cohort:
    data = params.data
    labelled = with_cases(intake.rows, data, classes)
    sites = [
        prepare_site(
            rows,
            data,
            sketches,
            complete=bool(data.split.pin) or intake.layouts[name] == "manifest",
        )
        for name, rows in labelled.groupby("site", sort=False)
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
    cases = one_row_each(kept, data.image)
    images, manifest = (t.drop(columns=[*WORKING, CASE], errors="ignore") for t in (kept, cases))
    require_frozen(manifest, params)
    check_values(manifest, data.covariates, data.encoding)
    return Cohort(
        manifest=manifest,
        classes=classes,
        positive=None,
        clients=tuple(clients),
        layouts=intake.layouts,
        synthetic=any(map(is_generated, manifest["path"].tolist())),
        audit=Audit(manifest, rows, dropped, intake, data, cut),
        data=data,
        images=manifest if cases is kept else images,
        inventory=intake.inventory,
        has_own_split=bool(rows["given"].isin(SPLITS).any()),
    )


def with_cases(rows: pd.DataFrame, data: Data, classes: tuple[str, ...]) -> pd.DataFrame:
    """Give each image its case, and that case's label and covariates."""
    case = case_keys(rows.assign(label="") if data.target.kind == "mask" else rows, data.case)
    rows = kept_together(rows, case)
    if data.target.kind == "mask":  # Each file has its own, and a series still stays together.
        rows[CASE] = case = case_keys(rows, "image")
    rows = with_covariates(rows, data.covariates, case)
    check_columns(rows, data)
    return with_outcomes(rows.assign(label=by_case(rows["label"], case, data, classes)), data)


def _require_training_images(rows: pd.DataFrame, classes: tuple[str, ...], data: Data) -> None:
    trained = classes_in(rows.loc[rows["split"] == "train", "label"], data)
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
