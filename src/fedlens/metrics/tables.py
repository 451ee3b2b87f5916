"""A run's metrics, its long table of them, and each site's gain: for simulated and real sites."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from fedlens.errors import listed
from fedlens.metrics.bounds import FEWEST_GROUPS, Z
from fedlens.metrics.classification import ratio
from fedlens.metrics.held_out import SPLIT_NAMES, HeldOutScores, Model, PooledScores
from fedlens.metrics.intervals import Estimate, named
from fedlens.metrics.results import Results
from fedlens.metrics.within_site import WITHIN_SITES, inflation_warnings

COLUMNS = ["scope", "name", "count", "groups", "metric", "value", "low", "high", "reason"]
ALL_SITES = "all sites"
ALL_SITES_CAVEAT = "'All sites' also rewards telling sites apart; judge by the sites' own rows."
ROLES: dict[str, Model] = {"alone": "alone", "federated": "trained", "pooled": "pooled"}
"""The gain table's columns for the standalone baseline, the run and the centralized baseline."""
TOO_LITTLE_TO_SAY = "That is too little to say anything."
_ENDS = ("", "_low", "_high")


def run_metrics(scores: HeldOutScores) -> dict[str, float]:
    """`test/auc`, `test/auc_low`, `site/<name>/test/auc` and so on."""
    metrics: dict[str, float] = {}
    for split in sorted(scores.splits):
        pooled = scores.pooled(split, scores.by_unit)
        found = named(pooled.headline | pooled.estimates)
        metrics |= {f"{split}/{key}": value for key, value in found.items()}
        for site, own in scores.own_values(split, scores.by_unit).items():
            metrics |= {f"site/{site}/{split}/{key}": value for key, value in own.items()}
    return metrics


def results_of(scores: HeldOutScores) -> dict[str, Results]:
    return {s: with_aucs(scores.pooled(s, scores.by_unit), scores) for s in scores.splits}


def with_aucs(pooled: PooledScores, scores: HeldOutScores) -> Results:
    """Of two classes, only the positive one's curve is drawn."""
    results, classes = pooled.results, scores.classes
    if len(classes) == 2 and scores.positive:
        found = {name: pooled.estimates for name in results.curves if name == scores.positive}
    else:
        found = {name: pooled.of_class(classes.index(name)) for name in results.curves}
    aucs = {name: (own["auc"].value, *own["auc"].interval) for name, own in found.items()}
    groups = {n: (own["specificity"].groups, own["sensitivity"].groups) for n, own in found.items()}
    return results.model_copy(update={"aucs": aucs, "groups": groups})


def pooling_warnings(scores: HeldOutScores) -> list[str]:
    """Of a pooled AUC that comes from telling the sites apart."""
    pooled = scores.pooled(scores.splits[0], scores.by_unit)
    return [
        warning
        for holder, within in pooled.within_aucs.items()
        for warning in inflation_warnings(pooled.estimates["auc"], within, holder)
    ]


def too_few_notes(scores: HeldOutScores) -> list[str]:
    """The one rule for too little data, of the best split."""
    if not scores.splits:
        return []
    split = scores.splits[0]
    few = [site for site, count in scores.rarest_groups(split).items() if count < FEWEST_GROUPS]
    if scores.pooled(split, scores.by_unit).rarest_class_groups < FEWEST_GROUPS:
        few = ["all sites together"]
    remedy = "Add patients." if split == "external" else "Hold out more, or use data.split.folds."
    return [
        f"A class has fewer than {FEWEST_GROUPS} {SPLIT_NAMES[split]} groups at {listed(few)}. "
        f"{TOO_LITTLE_TO_SAY} {remedy}"
    ] * bool(few)


def without_too_few(notes: Iterable[str]) -> list[str]:
    """For a result that judges for itself whether its patients are too few."""
    return [note for note in notes if TOO_LITTLE_TO_SAY not in note]


def metric_table(
    scores: HeldOutScores, subgroups: Iterable[tuple[str, PooledScores]] = ()
) -> pd.DataFrame:
    """One row for each `scope`, `name` and `metric`, where an undefined one has its `reason`."""
    rows = [
        [
            *(scope, name, *size, metric, *(found[metric + end] for end in _ENDS)),
            _reason(metric, has_positive) if np.isnan(found[metric]) else None,
        ]
        for scope, name, size, has_positive, found in _scopes(scores, subgroups)
        for metric in found
        if f"{metric}_low" in found
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


_Scope = tuple[str, str, tuple[int, int], bool, Mapping[str, float]]


def _scopes(
    scores: HeldOutScores, subgroups: Iterable[tuple[str, PooledScores]]
) -> Iterator[_Scope]:
    def of(
        scope: str, name: str, pooled: PooledScores, found: Mapping[str, Estimate] | None = None
    ) -> _Scope:
        column = scores.classes.index(name) if scope == "class" else scores.column
        has_positive = column is not None and bool(pooled.class_counts[column])
        return scope, name, pooled.size, has_positive, named(found or pooled.estimates)

    settings, views, best = scores.settings, scores.by_unit, scores.splits[0]
    main = scores.pooled(best, views)
    for split in scores.splits:
        pooled = scores.pooled(split, views)
        yield of("pooled", SPLIT_NAMES[split], pooled, pooled.headline | pooled.estimates)
    for split in (s for s in scores.splits if s in (best, "external")):
        for site, own in scores.own(split, views).items():
            yield "site", site_label(site, split), own.size, own.has_positive, own.metrics
    for column, name in enumerate(scores.classes):
        yield of("class", name, main, main.of_class(column))
    if scores.has_ids(best) and (scores.positive or settings.pooling == "mean"):
        for unit in ("image", "patient"):
            yield of("unit", unit, scores.pooled(best, views.changed(unit=unit)))
    for name, pooled in subgroups:
        yield of("subgroup", name, pooled)
    has_both = scores.column is not None and 0 < main.class_counts[scores.column] < main.size[0]
    if (prevalence := settings.prevalence) and has_both:
        yield of("prevalence", f"{prevalence:g}", main, at_prevalence(main.estimates, prevalence))


def site_label(site: str, split: str) -> str:
    return f"{site} (external)" if split == "external" else site


def gain_table(
    scores: HeldOutScores,
    roles: Sequence[str],
    train_images: Mapping[str, int],
    external: Sequence[str],
) -> pd.DataFrame:
    """Each role's test AUC at each site, at all together, and on each external set.

    `gain` is federated minus alone, paired on the same resamples.
    """
    test, outside = (_site_aucs(scores, roles, split) for split in ("test", "external"))
    rows = [
        *((site, images, test.get(site, {})) for site, images in train_images.items()),
        (ALL_SITES, sum(train_images.values()), _pooled_aucs(scores, roles)),
        *((site_label(site, "external"), 0, outside.get(site, {})) for site in external),
    ]
    sizes = {"test_images": 0, "rarest_class_groups": 0}
    table = pd.DataFrame({"site": s, "train_images": n, **sizes, **aucs} for s, n, aucs in rows)
    columns = [name + end for name in (*ROLES, "gain") if name in table for end in _ENDS]
    return table[["site", "train_images", *sizes, *columns]]


def _site_aucs(
    scores: HeldOutScores, roles: Sequence[str], split: str
) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for role in roles:
        sites = scores.among(scores.holding(split, ROLES[role]))
        views = scores.by_unit.changed(model=ROLES[role])
        # Of the model that it trained alone, a real site gives the AUC and the gain only.
        is_paired = role == "alone" and "federated" in roles
        answers = sites.own(split, scores.by_unit, views) if is_paired else sites.own(split, views)
        for site, own in answers.items():
            aucs = own.gain if is_paired else {role + e: own.metrics[f"auc{e}"] for e in _ENDS}
            sizes = {"test_images": own.size[0], "rarest_class_groups": own.rarest_class_groups}
            found[site] = found.get(site, {}) | sizes | aucs
    return found


def _pooled_aucs(scores: HeldOutScores, roles: Sequence[str]) -> dict[str, float]:
    """Of the models that every site has scored."""
    holders = {role: scores.holding("test", ROLES[role]) for role in roles}
    pooled = {
        role: scores.pooled("test", scores.by_unit.changed(model=ROLES[role]))
        for role, sites in holders.items()
        if sites and len(sites) == max(map(len, holders.values()))
    }
    if not (first := next(iter(pooled.values()), None)):
        return {}
    aucs = {role: own.estimates["auc"] for role, own in pooled.items()}
    if {"alone", "federated"} <= aucs.keys():
        aucs["gain"] = aucs["federated"] - aucs["alone"]
    sizes = {"test_images": first.size[0], "rarest_class_groups": first.rarest_class_groups}
    return sizes | named(aucs)


def gain_notes(sites: int) -> list[str]:
    return [ALL_SITES_CAVEAT] * (sites > 1)


def at_prevalence(found: Mapping[str, Estimate], prevalence: float) -> dict[str, Estimate]:
    """PPV and NPV by Bayes' rule."""
    sensitivity, specificity = found["sensitivity"], found["specificity"]

    def values(hits: np.ndarray, cleared: np.ndarray) -> dict[str, np.ndarray]:
        right = {"ppv": hits * prevalence, "npv": cleared * (1 - prevalence)}
        wrong = {"ppv": (1 - cleared) * (1 - prevalence), "npv": (1 - hits) * prevalence}
        return {name: ratio(right[name], right[name] + wrong[name]) for name in right}

    # Both rise with each of the two, whose errors are independent and so add in squares.
    angles = np.linspace(0.02, np.pi / 2 - 0.02, 9)
    ends = values(
        np.array([sensitivity.at(Z * np.cos(angle)) for angle in angles]),
        np.array([specificity.at(Z * np.sin(angle)) for angle in angles]),
    )
    shares = values(*(np.append(one.value, one.draws) for one in (sensitivity, specificity)))
    return {
        name: Estimate(float(own[0]), own[1:], bounds=(ends[name].min(), ends[name].max()))
        for name, own in shares.items()
    }


def _reason(metric: str, has_positive: bool) -> str:
    if metric == "auc":
        return "only one class is present"
    if metric == WITHIN_SITES:
        return "no site has two classes"
    if metric in ("sensitivity", "f1") and not has_positive:
        return "no case is positive"
    if metric == "specificity":
        return "no case is negative"
    return f"no case is predicted {'positive' if metric == 'ppv' else 'negative'}"
