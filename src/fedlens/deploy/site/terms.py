"""What a study would take from a site, in words for the person who approves it."""

import json
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fedlens.deploy.coordinator.admission import meeting_policies
from fedlens.deploy.keys import fingerprint
from fedlens.deploy.site.folder import Policy, SiteFolder, SiteSettings
from fedlens.deploy.site.ledger import SiteLedger
from fedlens.deploy.site.own_fits import TrainAlone, cross_validates
from fedlens.deploy.site.own_models import BatchNormMoments
from fedlens.deploy.site.plan import planned_statistics
from fedlens.deploy.site.policy import local_params
from fedlens.deploy.wire import study_header
from fedlens.errors import listed
from fedlens.experiments.auto import Choice, choose
from fedlens.experiments.evidence import SiteFacts
from fedlens.federation.statistic import Cost, Reads, Report, Statistic
from fedlens.methods.base import Validate
from fedlens.methods.gradient.updates import Update
from fedlens.params import Params, load_params
from fedlens.params.messages import validated
from fedlens.privacy.accounts import rounded_up

_GROUPS = "A group is a patient, with any copies of their images. Held-out ones do not train."
_TARGETS = {
    "classes": "each image's class",
    "ordinal": "a grade",
    "multilabel": "several findings",
    "number": "a number",
    "mask": "outlines",
}


@dataclass(frozen=True)
class Terms:
    """An approval covers any request whose `study` and `sends` have no line that was not shown."""

    study: Sequence[str]
    sends: Sequence[str]
    survey: Sequence[str] = ()
    """What the answer to the survey says, where that is asked for."""
    spent: str = ""
    survey_key: str = ""
    """It stands for that survey's params, so that no other one passes as approved."""

    @property
    def lines(self) -> set[str]:
        return {*self.study, *self.sends, self.survey_key} - {""}

    def __str__(self) -> str:
        paragraphs = list(self.study)
        if self.survey:
            paragraphs += ["", "The first reply would tell:", *(f"- {s}" for s in self.survey)]
        if self.study and not (self.sends or self.survey):
            paragraphs += ["", "The reply only confirms that this site has done its part."]
        if self.sends:
            title = "Later replies would hold:" if self.survey else "What would leave:"
            paragraphs += ["", title, *(f"- {line}" for line in self.sends)]
        paragraphs += ["", _GROUPS, f"No image, file name or patient id is sent. {self.spent}"]
        # The coordinator's text must not move the cursor, or hide a line.
        plain = ("".join(c if c.isprintable() else "?" for c in text) for text in paragraphs)
        return "\n".join(
            textwrap.fill(text, 100, subsequent_indent="  " * text.startswith("- "))
            for text in plain
        )


def terms_of(
    home: SiteFolder,
    params: Params,
    header: Report,
    facts: SiteFacts | None = None,
    tasks: Collection[str] | None = None,
) -> Terms:
    """Describe a study at this site, or those of its tasks that are named."""
    settings = home.settings
    policy, trains = settings.policy, params.data.sites[settings.name].role == "client"
    planned = planned_statistics(params, policy, trains)
    asked = [one for one in planned if tasks is None or one.name in tasks]
    peers = json.loads(str(header.get("peers", "{}")))
    return Terms(
        [*_study(params, {n: key for n, key in peers.items() if n != settings.name}, trains)],
        [*_what_would_leave(asked, params, policy)],
        [*told(facts)] if facts else (),
        spent_so_far(home, policy),
    )


def foreseen(params: Params, given: list[str], settings: SiteSettings, facts: SiteFacts) -> Params:
    """Settle a study's params as the coordinator would, beside another site like this one."""
    if params.train.strategy == "auto":
        params = Choice(settings={}, reasons=[], given=given).asked(params)
    # A site is sent every key, and cannot tell a mechanism that is off from one left open.
    tree = params.model_dump(exclude_unset=True)
    tree["privacy"] = params.privacy.model_dump(exclude_defaults=True)
    params = meeting_policies(validated(Params, tree), {facts.name: facts})
    if params.train.strategy == "auto" and facts.summary and facts.summary.images:
        params = choose(params, [facts.summary] * 2, are_sites=True)[0]
    elif params.train.strategy == "auto":  # A site that does not train can foresee little.
        params = load_params(params, {"train.strategy": "closed_form"})
    return local_params(study_header(params), settings)


def told(facts: SiteFacts) -> Iterator[str]:
    """Yield what a site's answer to the survey says."""
    sizes = (f"{n:,} {s} images in {facts.groups[s]:,} groups" for s, n in facts.images.items())
    yield f"The classes {listed(facts.classes) or '(none)'}, and {', '.join(sizes)}."
    if facts.profile:
        yield f"To compare the sites, {facts.profile}."
    if summary := facts.summary:
        yield f"To choose a model: {summary}."
    for name, column in facts.columns.items():
        said = (
            listed(column.categories)
            or f"a mean of {column.mean} and a deviation of {column.deviation}"
        )
        yield f"Of '{name}': {said if column.groups else 'nothing, as too few have it'}."
    yield "What the policy requires, and whether the images have patient ids."


def spent_so_far(home: SiteFolder, policy: Policy) -> str:
    if not ((ledger := SiteLedger(home.ledger, policy)).all_entries or policy.ceiling):
        return ""
    ceiling = f" of {policy.ceiling:g}" if policy.ceiling else ""
    return f"Epsilon of all runs: {ledger.total():.3g}{ceiling}, at delta {policy.delta:g}."


def _study(params: Params, peers: dict[str, str], trains: bool) -> Iterator[str]:
    data, dp = params.data, params.privacy.dp
    columns = [*data.target.columns, *data.covariates, *filter(None, [data.case])]
    reads = f", and reads {listed(columns, 50)} in the label sheet" if columns else ""
    yield f"The study predicts {_TARGETS[data.target.kind]}{reads}."
    for name, key in peers.items():
        yield f"It is with {name}, whose key has the fingerprint {fingerprint(key)}."
    if not trains:
        yield "This site trains nothing. It only scores the model on its images."
    elif dp is None:
        yield "It has no differential privacy, so no epsilon bounds what it sends."
    elif dp.reproducible:
        yield "Its noise is seeded, so no epsilon bounds what it sends."
    elif dp.budget:
        yield f"It spends up to epsilon {rounded_up(dp.budget)} for each training {dp.unit}."
    else:
        yield f"It has a noise multiplier of {dp.noise_multiplier:g} for each training {dp.unit}."
    if trains and params.train.strategy == "borrow":
        yield "This site's own model has no noise and stays here. Its test figures leave."
    if trains and cross_validates(params):
        yield "Every patient is tested in one fold, so all count in test figures without noise."
    yield (
        "The coordinator sees only the total of a secure sum. With two sites, each can work out "
        "the other's part."
        if params.sums_securely
        else "There is no secure aggregation, so the coordinator sees this site's own replies."
    )


def _what_would_leave(
    planned: Sequence[type[Statistic]], params: Params, policy: Policy
) -> Iterator[str]:
    declined: dict[type[Statistic], bool] = {
        TrainAlone: not policy.trains_alone,
        BatchNormMoments: not policy.warm_up,
    }
    for reads in (Reads.TRAINING, Reads.HELD_OUT):
        for one in (one for one in planned if one.reads is reads and not declined.get(one)):
            reveals = (params.privacy.dp and one.reveals_under_dp) or one.reveals
            if reveals.startswith("Nothing."):
                continue
            words = [f"Of the {reads.lower()}"]
            words += ["in each round"] * (params.train.in_rounds and one in (Update, Validate))
            if params.privacy.dp:
                is_noisy = one.cost in (Cost.CHARGED, Cost.HELD_OUT)
                words.append("within epsilon" if is_noisy else "outside epsilon")
            words += ["in a secure sum"] * (params.sums_securely and one.summed)
            yield f"{reveals.replace('`', '')}. {', '.join(words)} ({one.name})."
