"""What a site tells the coordinator of its data before a run."""

from fedlens.data.cohort import Cohort
from fedlens.data.splits import RANKED_SPLITS
from fedlens.deploy.site.settings import SiteSettings
from fedlens.deploy.site.terms import refuse
from fedlens.errors import FederationError
from fedlens.experiments.auto import SiteSummary
from fedlens.experiments.evidence import SiteFacts
from fedlens.experiments.workspace import masks_that_count
from fedlens.metrics.validation_counts import reportable
from fedlens.params import Params
from fedlens.storage.files import signature

_MOST_NAMED = 10


def facts_of(cohort: Cohort, params: Params, settings: SiteSettings, salt: str) -> SiteFacts:
    manifest, policy, dp = cohort.manifest, settings.policy, params.privacy.dp
    rows, has_ids = reportable(manifest, policy.min_count), manifest["patient"].notna().all()
    parts = {s: own for s in RANKED_SPLITS if len(own := rows[rows["split"] == s])}
    if "train" in parts and parts["train"]["group"].nunique() < policy.min_count:
        refuse(f"wants {policy.min_count} training groups, and it has fewer", "Add data there")
    if dp and dp.unit == "patient" and "train" in parts and parts["train"]["patient"].hasnans:
        raise FederationError("Some of its images have no patient id. Give ids there.")
    groups = manifest.groupby("label")["group"].nunique()
    listed_classes = params.data.classes
    common = [name for name in cohort.classes if groups.get(name, 0) >= policy.min_count]
    unnamed = set(cohort.classes) - set(listed_classes or common)
    # A folder for each patient, read without its label sheet, would pass for classes.
    if not listed_classes and (unnamed or len(common) > _MOST_NAMED):
        unnamed = set(cohort.classes)
    is_auto = params.train.strategy == "auto"
    return SiteFacts(
        name=settings.name,
        images={split: len(own) for split, own in parts.items()},
        groups={split: own["group"].nunique() for split, own in parts.items()},
        withheld=sorted(manifest.drop(rows.index)["split"].unique()),
        classes=[name for name in common if name not in unnamed],
        unnamed_classes=len(unnamed),
        has_ids=has_ids,
        synthetic=cohort.synthetic,
        cropped=manifest["crop"].notna().any(),
        # Salted, or whoever guesses the images could confirm the guess.
        fingerprint=signature(
            salt,
            cohort.fingerprint,
            manifest["group"].tolist(),
            policy.min_count,
            *masks_that_count(params, manifest),
        ),
        min_count=policy.min_count,
        baseline=policy.trains_alone,
        warm_up=policy.warm_up,
        later_sites=policy.later_sites,
        summary=SiteSummary.of(manifest, params, policy.min_count) if is_auto else None,
    )
