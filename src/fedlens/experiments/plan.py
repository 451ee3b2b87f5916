"""From params and data to all that a run will do. `auto` is resolved here, once."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from fedlens.data.cohort import Cohort, with_kind
from fedlens.data.default_split import with_default_split
from fedlens.data.splits import SPLITS
from fedlens.errors import ParamsError, listed
from fedlens.experiments.auto import Choice, SiteSummary, choose, tried_on
from fedlens.experiments.backbone_trial import candidates, left_out_errors
from fedlens.experiments.continuing import with_whole_id
from fedlens.federation.statistic import Reads, Statistic
from fedlens.methods.pipeline import Pipeline
from fedlens.models.backbones import require_backbones
from fedlens.params import Params, load_params
from fedlens.params.model import NOT_FILES
from fedlens.params.target import Encoding
from fedlens.params.unused import unused_settings


@dataclass(frozen=True, repr=False)
class RunPlan:
    """What `train` will do with some params. Print it to read it.

    Attributes:
        params: With the default split and the choices of `auto` in them.
        cohort: The images, with their groups, splits and clients.
        choice: After `auto`, the keys that it has set and its reasons.
        statistics: All that the sites will be asked while the model is fitted.
    """

    params: Params
    cohort: Cohort
    choice: Choice | None = None

    @property
    def statistics(self) -> list[type[Statistic]]:
        return Pipeline.of(self.params).statistics

    @property
    def trains_all_folds(self) -> bool:
        return self.params.data.split.tests_all_folds

    @property
    def unused(self) -> list[str]:
        """A sentence for each reason why a key that was set has no effect."""
        return unused_settings(self.params, len(self.cohort.layouts))

    def __repr__(self) -> str:
        params, split = self.params, self.params.data.split
        sizes = self.cohort.manifest["split"].value_counts()
        lines = [
            f"{params.train.label} on {params.model.label} at {params.data.image.size} px, for "
            f"{listed(self.cohort.clients)}.",
            f"Images: {', '.join(f'{count:,} {name}' for name, count in sizes.items())}"
            + (f", in the first of {split.folds} folds." if split.folds else "."),
        ]
        if self.choice:
            lines += self.choice.lines()
        if params.train.federates:
            lines.append("To fit the model, each site is asked for:")
            asked = (
                one for one in self.statistics if one.reads in (Reads.TRAINING, Reads.HELD_OUT)
            )
            lines += [f"  {one.name}: {one.reveals.replace('`', '')}." for one in asked]
        return "\n".join(lines + self.unused)


def plan_run(params: Params) -> RunPlan:
    """Read the data, and settle the split and what `auto` chooses, without training.

    Args:
        params: What `load_params` gave.

    Returns:
        The plan, whose `params` are those that `train` will use.

    Examples:
        >>> import fedlens
        >>> plan = fedlens.plan_run(fedlens.example_params({"train.strategy": "borrow"}))
        >>> "own_heads" in str(plan), plan.cohort.clients
        (True, ('north', 'south'))
    """
    require_usable_backbones(params)
    return resolve(*with_default_split(params))


def require_usable_backbones(params: Params) -> None:
    """Refuse a wrong name or checkpoint, before any work on the data."""
    model, tried = params.model, candidates(params)
    named = model.model_fields_set & {"backbone", "options", "normalize", "second"}
    if tried and (named := named | ({"weights"} if model.weights not in NOT_FILES else set())):
        raise ParamsError(
            f"train.auto.backbones takes each model as published. Leave out model.{min(named)}."
        )
    for one in tried or [params]:
        require_backbones(one.model)


def resolve(params: Params, cohort: Cohort) -> RunPlan:
    """Plan a run of simulated sites on a cohort that has been read."""
    params = with_kind(with_whole_id(params), cohort.data.target.kind)
    params = with_encoding(params, cohort.data.encoding)
    if params.train.strategy != "auto":
        return RunPlan(params, cohort)
    manifest, target, are_sites = cohort.manifest, cohort.target, _are_sites(cohort.manifest)
    sites = [SiteSummary.of(rows, params, target) for _, rows in manifest.groupby("client")]
    if are_sites and params.train.auto.goal == "new_site" and not params.privacy.dp:
        # As `leave_sites_out` would find them from the sites' Gram matrices.
        errors = left_out_errors(tried_on(manifest, params), params, target, by="client")
        changes = {"backbone_errors": errors, "left_out": "sites"} if errors else {}
        sites = [site.model_copy(update=changes) for site in sites]
    chosen, choice = choose(params, sites, are_sites)
    return RunPlan(chosen, cohort, choice)


def with_encoding(params: Params, encoding: Mapping[str, Encoding]) -> Params:
    """Write out how the covariates, and a number, are encoded."""
    new = {
        k: v.model_dump(exclude_unset=True)
        for k, v in encoding.items()
        if k not in params.data.encoding
    }
    return load_params(params, {"data": {"encoding": new}}) if new else params


def _are_sites(manifest: pd.DataFrame) -> bool:
    """Return whether each client is a site. A group at two sites is dealt to one of them."""
    rows = manifest[manifest["split"].isin(SPLITS)]
    return bool((rows["client"] == rows["site"]).groupby(rows["group"]).any().all())
