"""A run's metrics, its long table of them, and each site's gain: for simulated and real sites."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedlens.errors import listed
from fedlens.metrics.bounds import FEWEST_GROUPS, Z, counted
from fedlens.metrics.held_out import SPLIT_NAMES, HeldOutScores, Model
from fedlens.metrics.intervals import Estimate, mean_over_sites, named
from fedlens.metrics.results import Results
from fedlens.metrics.scores import PooledScores
from fedlens.metrics.within_site import WITHIN_SITES, inflation_warnings
from fedlens.targets.classes import RANKING_METRICS
from fedlens.targets.classification import ratio
from fedlens.targets.masks import METRICS
from fedlens.targets.metric import METRIC_NAMES, Criterion

COLUMNS = ["scope", "name", "count", "groups", "metric", "value", "low", "high", "reason"]
ALL_SITES = "all sites"
ROLES: dict[str, Model] = {"alone": "alone", "federated": "trained", "pooled": "pooled"}
"""The gain table's columns for the standalone baseline, the run and the centralized baseline."""
ONE_INPUT: dict[str, Model] = {"covariates": "clinical", "images": "image"}
"""By `model.inputs`, the models that lack the other."""
TOO_LITTLE_TO_SAY = "That is too little to say anything."
RARE = "rare/"
"""In a site's answer on its gain, this precedes the name of each class with too few groups."""
_ENDS = ("", "_low", "_high")
_MOST_NAMED = 8


def run_metrics(scores: HeldOutScores) -> dict[str, float]:
    """Return `test/auc`, `test/auc_low`, `site/<name>/test/auc` and so on."""
    metrics: dict[str, float] = {}
    for split in sorted(scores.splits):
        pooled = scores.pooled(split, scores.by_unit)
        figures = named(pooled.headline | pooled.estimates)
        metrics |= {f"{split}/{key}": value for key, value in figures.items()}
        for site, values in scores.own_values(split, scores.by_unit).items():
            metrics |= {f"site/{site}/{split}/{key}": value for key, value in values.items()}
    return metrics


def results_of(scores: HeldOutScores) -> dict[str, Results]:
    return {s: with_aucs(scores.pooled(s, scores.by_unit), scores) for s in scores.splits}


def with_aucs(pooled: PooledScores, scores: HeldOutScores) -> Results:
    """Return the curves with their AUCs. Of two classes, only the positive one's is drawn."""
    results, classes = pooled.results, scores.classes
    if len(classes) == 2 and scores.positive:
        by_class = {name: pooled.estimates for name in results.curves if name == scores.positive}
    else:
        by_class = {name: pooled.of_class(classes.index(name)) for name in results.curves}
    aucs = {
        name: (by_metric["auc"].value, *by_metric["auc"].interval)
        for name, by_metric in by_class.items()
    }
    groups = {
        name: tuple(
            by_metric[k].groups / by_metric[k].widening ** 2 for k in ("specificity", "sensitivity")
        )
        for name, by_metric in by_class.items()
    }
    return results.model_copy(update={"aucs": aucs, "groups": groups})


def pooling_warnings(scores: HeldOutScores) -> list[str]:
    """Warn of a pooled AUC that comes from telling the sites apart."""
    pooled = scores.pooled(scores.splits[0], scores.by_unit)
    return [
        warning
        for holder, within in pooled.within_aucs.items()
        for warning in inflation_warnings(pooled.estimates["auc"], within, holder)
    ]


def too_few_notes(scores: HeldOutScores) -> list[str]:
    """Note any class with too few groups in the best split. This is the one rule for that."""
    if not scores.splits:
        return []
    split = scores.splits[0]
    sites = [site for site, count in scores.rarest_groups(split).items() if count < FEWEST_GROUPS]
    few = [_with_rare_classes(site, scores.among([site])) for site in sites[:_MOST_NAMED]]
    few += sites[_MOST_NAMED:]
    if scores.pooled(split, scores.by_unit).rarest_class_groups < FEWEST_GROUPS:
        few = [_with_rare_classes("all sites together", scores)]
    remedy = "Add patients." if split == "external" else "Hold out more, or use data.split.folds."
    if not few:
        return []
    return [
        f"A {scores.target.noun} has fewer than {FEWEST_GROUPS} {SPLIT_NAMES[split]} groups at "
        f"{listed(few, _MOST_NAMED)}. {TOO_LITTLE_TO_SAY} {remedy}"
    ]


def _with_rare_classes(place: str, scores: HeldOutScores) -> str:
    pooled = scores.pooled(scores.splits[0], scores.by_unit)
    sizes = zip(scores.classes, pooled.class_groups, strict=True)
    rare = [name for name, groups in sizes if 0 < groups < FEWEST_GROUPS]
    return f"{place} ({listed(rare)})" if rare else place


def left_out_notes(rare: Mapping[str, Sequence[str]]) -> list[str]:
    """Name each site's classes that have too few groups for a comparison."""
    few = [f"{site} ({listed(names)})" for site, names in rare.items() if names]
    if not few:
        return []
    return [
        f"A class has fewer than {FEWEST_GROUPS} test groups at {listed(few)}. It is left out "
        "there if two other classes have enough. Otherwise the site gets no verdict, and the mean "
        "leaves it out if two other sites have enough."
    ]


def without_too_few(notes: Iterable[str]) -> list[str]:
    """Drop the notes on too few groups, for a result that judges that for itself."""
    return [note for note in notes if TOO_LITTLE_TO_SAY not in note]


def metric_table(
    scores: HeldOutScores, subgroups: Iterable[tuple[str, PooledScores]] = ()
) -> pd.DataFrame:
    """Tabulate each `scope`, `name` and `metric`. An undefined one has its `reason`."""
    rows = [
        [
            *(scope, name, *size, metric, *(estimates[metric + end] for end in _ENDS)),
            _reason(metric, has_positive) if np.isnan(estimates[metric]) else None,
        ]
        for scope, name, size, has_positive, estimates in _scopes(scores, subgroups)
        for metric in estimates
        if f"{metric}_low" in estimates
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


_Scope = tuple[str, str, tuple[int, int], bool, Mapping[str, float]]


def _scopes(
    scores: HeldOutScores, subgroups: Iterable[tuple[str, PooledScores]]
) -> Iterator[_Scope]:
    def of(
        scope: str, name: str, pooled: PooledScores, estimates: Mapping[str, Estimate] | None = None
    ) -> _Scope:
        column = scores.classes.index(name) if scope == "class" else scores.column
        has_positive = column is not None and bool(pooled.class_counts[column])
        return scope, name, pooled.size, has_positive, named(estimates or pooled.estimates)

    settings, views, best = scores.settings, scores.by_unit, scores.splits[0]
    main = scores.pooled(best, views)
    for split in scores.splits:
        pooled = scores.pooled(split, views)
        yield of("pooled", SPLIT_NAMES[split], pooled, pooled.headline | pooled.estimates)
    for split in (s for s in scores.splits if s in (best, "external")):
        for site, figures in scores.own(split, views).items():
            yield (
                "site",
                site_label(site, split),
                figures.size,
                figures.has_positive,
                figures.metrics,
            )
    for column, name in enumerate(scores.classes):
        if estimates := main.of_class(column):
            yield of("class", name, main, estimates)
    for name in (name for name in scores.target.questions if name not in scores.classes):
        cut = scores.about(name).pooled(best, views)
        yield "cut", name, cut.size, bool(cut.class_counts[1]), named(cut.estimates)
    for unit in units_of(scores):
        yield of("unit", unit, scores.pooled(best, views.changed(unit=unit)))
    for name, pooled in subgroups:
        yield of("subgroup", name, pooled)
    has_both = scores.column is not None and 0 < main.class_counts[scores.column] < main.size[0]
    if (prevalence := settings.prevalence) and has_both:
        yield of("prevalence", f"{prevalence:g}", main, at_prevalence(main.estimates, prevalence))


def units_of(scores: HeldOutScores) -> tuple[str, ...]:
    """Return the units that the metrics are also given by."""
    can_pool = scores.target.kind == "classes" and (
        scores.positive or scores.settings.pooling == "mean"
    )
    return ("image", "patient") if can_pool and scores.has_ids(scores.splits[0]) else ()


def site_label(site: str, split: str) -> str:
    return f"{site} (external)" if split == "external" else site


def gain_table(
    scores: HeldOutScores,
    roles: Sequence[str],
    train_images: Mapping[str, int],
    external: Sequence[str],
) -> pd.DataFrame:
    """Return each role's `evaluate.metric` at each site, their mean, and on each external set.

    `gain` is by how much federated is better than alone, paired on the same resamples. Where a site
    has classes with too few groups, a column `rare_classes` names them.
    """
    test, outside = (_site_figures(scores, roles, split) for split in ("test", "external"))
    sites = [{"site": s, "train_images": n} | test.get(s, {}) for s, n in train_images.items()]
    rows: list[dict[str, Any]] = [
        *sites,
        {"site": ALL_SITES} | _overall(pd.DataFrame(sites), scores.metric),
        *({"site": site_label(site, "external")} | outside.get(site, {}) for site in external),
    ]
    sizes = {"train_images": 0, "test_images": 0, "rarest_class_groups": 0}
    table = pd.DataFrame(sizes | row for row in rows).astype(dict.fromkeys(sizes, int))
    columns = [name + end for name in (*ROLES, "gain") if name in table for end in _ENDS]
    return table.filter(["site", *sizes, *columns, "rare_classes"])


def _site_figures(
    scores: HeldOutScores, roles: Sequence[str], split: str
) -> dict[str, dict[str, Any]]:
    by_site: dict[str, dict[str, Any]] = {}
    for role in roles:
        sites = scores.among(scores.holding(split, ROLES[role]))
        views = scores.by_unit.changed(model=ROLES[role])
        # Of the model that it trained alone, a real site gives one figure and the gain only.
        is_paired = role == "alone" and "federated" in roles
        answers = sites.own(split, scores.by_unit, views) if is_paired else sites.own(split, views)
        for site, figures in answers.items():
            row = by_site.setdefault(site, {"test_images": figures.size[0]})
            row |= figures.gain | (
                {} if is_paired else {role + e: figures.gain[scores.metric.key + e] for e in _ENDS}
            )
            if rare := [key.removeprefix(RARE) for key in figures.gain if key.startswith(RARE)]:
                row["rare_classes"] = ", ".join(rare)
    return by_site


def inputs_table(scores: HeldOutScores, both: Model) -> pd.DataFrame:
    """Return each site's `clinical` model, `image` model and `both`, and what each input adds."""
    parts = []
    added: dict[Model, str] = {"clinical": "image_adds", "image": "clinical_adds"}
    for model, adds in added.items():
        rows, outside = (_paired_rows(scores, s, both, model) for s in ("test", "external"))
        overall = pd.DataFrame([{"site": ALL_SITES} | _overall(rows, scores.metric)])
        table = pd.concat([rows, overall, outside])
        names = {"alone": model, "federated": "both", "gain": adds}
        parts.append(table.rename(columns={k + e: v + e for k, v in names.items() for e in _ENDS}))
    columns = [
        n + e for n in ("clinical", "image", "both", "image_adds", "clinical_adds") for e in _ENDS
    ]
    first, second = (part.reset_index(drop=True) for part in parts)
    return first.combine_first(second).reindex(columns=["site", "test_images", *columns])


def _paired_rows(scores: HeldOutScores, split: str, model: Model, other: Model) -> pd.DataFrame:
    views = (scores.by_unit.changed(model=one) for one in (model, other))
    answers = scores.among(scores.holding(split, model)).own(split, *views).items()
    rows = [{"site": site_label(s, split), "test_images": a.size[0]} | a.gain for s, a in answers]
    return pd.DataFrame(rows).rename(
        columns={scores.metric.key + e: f"federated{e}" for e in _ENDS}
    )


def site_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a gain table that come before the mean: one for each site."""
    return table.iloc[: np.flatnonzero(table["site"] == ALL_SITES)[-1]]


def judged_sites(sites: pd.DataFrame) -> int:
    """Return how many of these rows have a gain that can get a verdict."""
    return int((sites["gain"].notna() & (sites["rarest_class_groups"] >= FEWEST_GROUPS)).sum())


def averaged(sites: pd.DataFrame) -> pd.Series:
    """Return which of the sites' rows the overall row is the mean of.

    All its columns have the same.
    """
    aucs = sites.filter([*ROLES, "gain"]).dropna(axis=1, how="all")
    groups = sites["rarest_class_groups"].where(aucs.notna().all(axis=1) & bool(aucs.size), 0)
    return pd.Series(counted(groups.to_numpy()), sites.index)


def _overall(sites: pd.DataFrame, metric: Criterion) -> dict[str, float]:
    """Means of the sites' own figures: an AUC of their images together rewards knowing the site."""
    totals: dict[str, float] = sites.filter(["train_images", "test_images"]).sum().to_dict()
    if "test_images" not in sites or (parts := sites[averaged(sites)].dropna(axis=1)).empty:
        return totals
    means = {
        name: mean_over_sites([_as_stated(row, name, metric) for row in parts.to_dict("records")])
        for name in parts.filter([*ROLES, "gain"])
    }
    return totals | {"rarest_class_groups": parts["rarest_class_groups"].sum()} | named(means)


def _as_stated(row: Mapping[str, float], name: str, metric: Criterion) -> Estimate:
    """Return a site's figure from its own answer, which holds no resamples."""
    value, draws = row[name], np.full(2, row[name])
    if name == "gain":
        most = metric.limits[1] - metric.limits[0]
        return Estimate(
            value, draws, None, row["gain_groups"], row["gain_error"] ** 2, (-most, most)
        )
    bounds = (row[f"{name}_low"], row[f"{name}_high"])
    return Estimate(value, draws, None, row["rarest_class_groups"], 0, metric.limits, bounds)


def gain_notes(sites: int) -> list[str]:
    return (
        ["'All sites' is the mean of the sites' own rows, in which each counts alike."]
        if sites > 1
        else []
    )


def at_prevalence(estimates: Mapping[str, Estimate], prevalence: float) -> dict[str, Estimate]:
    """PPV and NPV by Bayes' rule."""
    sensitivity, specificity = estimates["sensitivity"], estimates["specificity"]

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
        name: Estimate(
            float(estimate[0]), estimate[1:], bounds=(ends[name].min(), ends[name].max())
        )
        for name, estimate in shares.items()
    }


def _reason(metric: str, has_positive: bool) -> str:
    if metric in (*RANKING_METRICS, "kappa"):
        return "only one class is present"
    if metric == "correlation":
        return "the values do not vary"
    if metric in METRICS:
        return "no case has what it compares"
    if metric == WITHIN_SITES:
        return "no site has two classes"
    if metric in ("sensitivity", "f1") and not has_positive:
        return "no case is positive"
    if metric == "specificity":
        return "no case is negative"
    if metric not in METRIC_NAMES:
        return "its formula gives no number"
    return f"no case is predicted {'positive' if metric == 'ppv' else 'negative'}"
