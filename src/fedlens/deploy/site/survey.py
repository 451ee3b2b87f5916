"""What a site tells the coordinator of its data before a run, if it may take part."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fedlens.data.cohort import Cohort
from fedlens.data.covariates import summaries
from fedlens.data.images.store import ImageStore
from fedlens.data.images.true_masks import by_frame
from fedlens.data.names import word
from fedlens.data.outcomes import classes_in
from fedlens.data.profile import profile_of
from fedlens.data.splits import RANKED_SPLITS
from fedlens.deploy.site.folder import FORMAT_VERSION, INVENTORY, Policy, SiteFolder, SiteSettings
from fedlens.deploy.site.ledger import SiteLedger
from fedlens.deploy.site.policy import refuse
from fedlens.deploy.site.releases import DisclosureLog
from fedlens.deploy.site.sent import charged_runs
from fedlens.errors import FederationError
from fedlens.experiments.auto import SiteSummary
from fedlens.experiments.evidence import SiteFacts
from fedlens.experiments.run import MANIFEST, MODEL
from fedlens.experiments.workspace import masks_that_count
from fedlens.federation.site import holdings_of, released_rows
from fedlens.federation.statistic import Cost, Reads, Size, Statistic
from fedlens.params import Params
from fedlens.privacy.spending import Units
from fedlens.storage.cache import Cache
from fedlens.storage.columns import IMAGES
from fedlens.storage.files import read_entry, signature, write_document, writing
from fedlens.targets.findings import split_findings

_SURVEYED = "surveyed.json"
_MOST_NAMED = 10
# A class with three groups is in every split.
_NAMED_FROM_HELD_OUT = 2


class Survey(Statistic):
    """`MessageHandler` answers it, since it comes before there is a run."""

    name = "survey"
    reads, size, cost, summed = Reads.MANIFEST, Size.FEW, Cost.OUTSIDE, False
    reveals = (
        "A real site's images and groups by split, its class names, whether it has patient ids, "
        "crops or synthetic images, a salted fingerprint, parts of its policy, and the epsilon "
        "that it has left. What `policy.describes` lists, in rounded figures. Without DP, which "
        "classes and masks it trains on. For `auto`: whether it has a GPU, its number of masks or "
        "slices, its images' and lesions' usual size, and whether it has one class only or a rare "
        "one, and its left-out error with each backbone that the study lists. "
        "Whether its cases have several images. For each covariate, and a predicted number: "
        "the mean and deviation to two digits, or the categories that enough patients share. Under "
        "DP, all but its training size comes from held-out images"
    )
    given: tuple[str, ...] = ()
    """The keys that the study has set, from which a site can foresee what `auto` will choose."""


def admit(
    home: SiteFolder, settings: SiteSettings, params: Params, read_data: Callable[[], Cohort]
) -> tuple[Cohort, SiteFacts]:
    """Refuse a run that would give too much away beside the site's earlier ones."""
    releases, ledger = DisclosureLog(home.path, settings), SiteLedger(home.ledger, settings.policy)
    releases.require_same_settings(params)
    if settings.policy.ceiling:
        ledger.require_entries_of(charged_runs(home))
    facts = facts_of(cohort := read_data(), params, settings, home)
    ledger.require_untrained(cohort.manifest)
    rows = released_rows(cohort.manifest, params, settings.policy.min_count)
    releases.require_distinct(public_rows(rows, params))
    return cohort, facts


def note_surveyed(study: Path, cohort: Cohort) -> None:
    with writing(study):
        write_document(study / _SURVEYED, FORMAT_VERSION, {"rows": _digest(cohort)})


def as_surveyed(study: Path, cohort: Cohort) -> Cohort:
    """Return the cohort, unless the study was told of other data, perhaps days ago."""
    file = study / _SURVEYED
    if file.exists() and read_entry(file, FORMAT_VERSION, "rows", str) != _digest(cohort):
        raise FederationError(
            "Its images or labels have changed since its first reply. Restore them there, or "
            "start a new study."
        )
    return cohort


def _digest(cohort: Cohort) -> str:
    rows = cohort.manifest[["digest", "label", "split"]].astype(str)
    return signature(sorted(rows.to_numpy().tolist()))


def public_rows(rows: pd.DataFrame, params: Params) -> pd.DataFrame:
    """Return those that a reply or a refusal without noise may depend on."""
    return rows[rows["split"] != "train"] if params.privacy.dp else rows


def facts_of(cohort: Cohort, params: Params, settings: SiteSettings, home: SiteFolder) -> SiteFacts:
    manifest, policy, dp = cohort.manifest, settings.policy, params.privacy.dp
    rows, public = released_rows(manifest, params, policy.min_count), public_rows(manifest, params)
    parts = {s: part for s in RANKED_SPLITS if len(part := rows[rows["split"] == s])}
    groups = {split: part["group"].nunique() for split, part in parts.items()}
    if dp and "train" in parts:
        if dp.unit == "patient" and parts["train"]["patient"].hasnans:
            raise FederationError("Some of its images have no patient id. Give ids there.")
        groups["train"] = len(Units.of(parts["train"], dp.unit))
    classes, unnamed = _named_classes(public, params, policy.min_count)
    trains = (manifest["split"] == "train").any()
    if trains and not unnamed and groups.get("train", 0) < policy.min_count:
        refuse(f"wants {policy.min_count} training groups of a class, and it has fewer", "Add data")
    summary = None
    if params.train.strategy == "auto":
        allowed = {
            "exact_updates": policy.exact_updates or bool(settings.data.synthetic),
            "own_models": policy.trains_alone,
        }
        summary = SiteSummary.of(rows, params, cohort.target, policy.min_count)
        summary = summary.model_copy(update=allowed)
    train, val = (rows[rows["split"] == split] for split in ("train", "val"))
    store = ImageStore(params.data.image, Cache(params.runtime.cache_gb))
    described = (described_columns(params, policy), policy.min_count, dp is not None)
    profile = profile_of(public, cohort.target, store, *described)
    if profile:  # A name that the site keeps to itself may be a patient's.
        named = {name: count for name, count in profile.classes.items() if name in classes}
        profile = profile.model_copy(update={"classes": named})
    return SiteFacts(
        name=settings.name,
        images={split: len(part) for split, part in parts.items()},
        groups=groups,
        withheld=sorted(manifest.drop(rows.index)["split"].unique()),
        classes=classes,
        unnamed_classes=unnamed,
        has_ids=public["patient"].notna().all(),
        synthetic=cohort.synthetic,
        cropped=public["crop"].notna().any() or settings.data.crop_margin is not None,
        fingerprint=_fingerprint(cohort, params, policy.min_count, home),
        min_count=policy.min_count,
        baseline=policy.trains_alone,
        warm_up=policy.warm_up,
        feature_sums=policy.sends_feature_sums,
        requires_secure_sums=policy.require_secure_aggregation,
        later_sites=policy.later_sites,
        requires_dp=policy.demands_dp and trains,
        unit=policy.unit,
        delta=policy.delta,
        epsilon_left=SiteLedger(home.ledger, policy).epsilon_left(),
        examples=tuple(len(by_frame(one) if params.segments else one) for one in (train, val)),
        holdings=holdings_of(train, cohort.target, params, policy.min_count),
        profile=profile,
        has_cases=IMAGES in public and public[IMAGES].notna().any(),
        columns=summaries(manifest, params.data, dp is not None, policy.min_count),
        summary=summary,
    )


def described_columns(params: Params, policy: Policy) -> list[str]:
    """Return what the site describes: what its policy lists, and offered columns on request."""
    offered = set(map(word, policy.columns))
    return [*policy.describes, *(n for n in params.evaluate.subgroups or () if word(n) in offered)]


def _named_classes(public: pd.DataFrame, params: Params, least: int) -> tuple[list[str], int]:
    """Return the classes that the site names, and the number of those that it does not."""
    data, listed = params.data, params.data.classes
    if data.target.kind == "number":
        return [*classes_in(public["label"], data)], 0
    labels = public["label"]
    if data.target.kind in ("multilabel", "mask"):
        labels = labels.map(lambda text: split_findings(text)[0])
    groups = public.assign(label=labels).explode("label").groupby("label")["group"].nunique()
    if params.privacy.dp and listed:
        return list(listed), len(set(groups.index) - set(listed))
    if params.privacy.dp and groups.empty:
        raise FederationError("Under DP it names only its held-out classes. List data.classes.")
    least = _NAMED_FROM_HELD_OUT if params.privacy.dp else least
    common = sorted(groups.index[groups >= least], key=str.casefold)
    unnamed = set(groups.index) - set(listed or common)
    # A folder for each patient, read without its label sheet, would pass for classes.
    if not listed and (unnamed or len(common) > _MOST_NAMED):
        unnamed = set(groups.index)
    return [name for name in common if name not in unnamed], len(unnamed)


def _fingerprint(cohort: Cohort, params: Params, min_count: int, home: SiteFolder) -> str:
    """Salted, or whoever guesses the images could confirm the guess."""
    rows = cohort.manifest
    if params.privacy.dp and not _was_sent_before(cohort, home):
        rows, trained = public_rows(rows, params), (rows["split"] == "train").sum()
        more, cohort = [str(trained)], replace(cohort, manifest=rows)
    else:
        more = masks_that_count(params, rows)
    salt = home.secret("fingerprint")
    return signature(salt, cohort.fingerprint, rows["group"].tolist(), min_count, *more)


def _was_sent_before(cohort: Cohort, home: SiteFolder) -> bool:
    """Return whether a run of the first release had this fingerprint.

    The first release's covered all images. Its unfinished runs are found again by that.
    """
    return any(
        replace(cohort, manifest=pd.read_parquet(file)).fingerprint == cohort.fingerprint
        for file in home.run("").glob(f"*/{MANIFEST}")
        if not any((file.parent / name).exists() for name in (INVENTORY, MODEL))
    )
