"""The sections on how well a run's model does, and for whom."""

from collections.abc import Sequence

import pandas as pd

from fedlens.display.plots import evaluation as plots
from fedlens.display.plots.cohort import feature_map
from fedlens.display.plots.evaluation import site_comparison
from fedlens.display.plots.results import (
    curves_of,
    held_out_results,
    learning_curves,
    roc_by_model,
)
from fedlens.display.plots.style import Chart
from fedlens.display.sections import Section
from fedlens.display.table import EstimateCell, Table, metric_cell, on_synthetic
from fedlens.evaluation.evaluation import FEDERATED, MOST_OWN_MODELS, Evaluation
from fedlens.evaluation.subgroups import FEWEST_GROUPS, RARE
from fedlens.experiments.baselines import Comparison
from fedlens.metrics.from_rows import at_own_site
from fedlens.metrics.held_out import SPLIT_NAMES
from fedlens.metrics.results import Results
from fedlens.metrics.tables import ROLES, with_aucs
from fedlens.metrics.within_site import HEADLINE_NOTE, WITHIN_SITES
from fedlens.report.results import borrowing_table, comparison_table, inputs_table
from fedlens.targets.metric import METRIC_NAMES, metric_name

_IN_A_FOREST = (
    "auc", "sensitivity", "specificity", "f1_macro", "kappa", "mae", "correlation", "dice",
    "lesions_missed",
)  # fmt: skip
MASK_METRICS = (
    "Masks were compared at their own resolution, and volumes as a whole. Dice and IoU are means "
    "over the labels that a case has, and then over the cases. HD95 is the larger of the two "
    "directed 95th percentiles of the distance between the edges, where both exist. A lesion is a "
    "connected region, and is missed if no outline touches it. False outlines are the share of "
    "cases with an outline that touches no lesion."
)
_MOST_ROC_PANELS = 6
_OF_A_CLASS = {
    "auc": "AUC",
    "ppv": "precision",
    "sensitivity": "recall",
    "specificity": "specificity",
    "f1": "F1",
}


def performance_table(evaluation: Evaluation) -> Table:
    bundle, unit = evaluation.run.bundle, evaluation.run.unit
    pooled = _scope(evaluation, "pooled")
    present = dict.fromkeys(pooled["metric"].replace("recall_macro", "balanced_accuracy"))
    cells = _cells(pooled).T.reindex([m for m in METRIC_NAMES | present if m in present]).fillna("")
    rows = cells.rename(metric_name).rename_axis(index="metric", columns=None).reset_index()
    sizes = pooled.drop_duplicates("name")
    counts = "; ".join(
        f"{r.name}: {r.count:,} {unit}s in {r.groups:,} groups" for r in sizes.itertuples()
    )
    notes = [f"{counts}. {evaluation.decision_rule}"]
    if "sensitivity_at_specificity" in cells.index:
        notes.append(f"The set specificity is {evaluation.settings.at_specificity:g}.")
    if not bundle.target.is_exclusive and bundle.target.questions:
        notes.append("Each figure is the mean over the findings.")
    if evaluation.run.params.segments:
        notes.append(MASK_METRICS)
    if WITHIN_SITES in cells.index:
        notes.append(HEADLINE_NOTE)
    if bundle.positive:
        notes.append(
            f"Positive class: {bundle.positive}. PPV and NPV here hold at these sets' own share of "
            "it."
        )
    title = f"All sites, with 95% intervals{on_synthetic(bundle.synthetic)}"
    return Table(title, rows, (*notes, *evaluation.warnings, *_caveats(pooled)))


def overall(evaluation: Evaluation) -> Section:
    bundle, unit = evaluation.run.bundle, evaluation.run.unit
    section = Section("Results", {"performance": performance_table(evaluation)})
    for split in dict.fromkeys((evaluation.split, "external")):
        if split_results := evaluation.results.get(split):
            section.items[f"{split}-roc-and-confusion"] = held_out_results(
                split, split_results, bundle, unit
            )
    if len(_scope(evaluation, "class")):
        title = f"By {bundle.target.noun}" + ", against the rest" * bundle.target.is_exclusive
        names = _OF_A_CLASS if bundle.outcome.has_auc else None
        section.items["by-class"] = _table(evaluation, "class", title, names)
    if cuts := bundle.outcome.cuts:
        notes = [f"{name}: grade {lowest} and above." for name, lowest in cuts.items()]
        section.items["by-cut"] = _table(
            evaluation, "cut", "Cuts of the grades", _OF_A_CLASS, notes
        )
    if len(_scope(evaluation, "unit")):
        pooling = f"A patient has the {evaluation.settings.pooling} of their images' probabilities"
        rule = "is positive if any image is" if bundle.positive else "counts once for each label"
        section.items["by-patient"] = _table(
            evaluation, "unit", "By image and by patient", notes=[f"{pooling}, and {rule}."]
        )
    elif bundle.outcome.kind == "classes":
        section.items["by-patient"] = (
            "There are no figures by patient. They need every image's patient id and, to pool by "
            "the maximum, a positive class."
        )
    if len(_scope(evaluation, "prevalence")):
        names = {key: METRIC_NAMES[key] for key in ("ppv", "npv")}
        note = "From the sensitivity and specificity above, if they hold in that population."
        section.items["at-prevalence"] = _table(
            evaluation, "prevalence", "At the stated prevalence", names, [note]
        )
    elif evaluation.settings.prevalence:
        section.items["at-prevalence"] = (
            "PPV and NPV at the stated prevalence are undefined: only one class is held out."
        )
    return section


def rounds(evaluation: Evaluation) -> Section:
    run = evaluation.run
    of_run = (run.history, run.metrics, run.bundle.synthetic)
    section, validated = Section("Learning by round"), "val/loss" in run.history
    if len(run.history) == 1:
        section.items["none"] = "There was a single round, so there are no curves."
    else:
        section.items["learning"] = learning_curves(*of_run, shown := curves_of(run.metric))
        more = {f"val/{k}": f"Validation {metric_name(k)}" for k in run.bundle.target.round_metrics}
        if validated:
            more = {key: title for key, title in more.items() if key not in shown}
            section.items["learning-more"] = learning_curves(*of_run, more)
    return section


def sites(evaluation: Evaluation) -> Section:
    notes = list(evaluation.warnings)
    if (worst := evaluation.worst_site) is not None:
        notes.insert(
            0,
            f"The worst site is {worst['name']}, with {evaluation.run.metric.title} "
            f"{EstimateCell(*worst[['value', 'low', 'high']])}. The worst of several noisy "
            "figures is pessimistic.",
        )
    table = _table(evaluation, "site", "By site", notes=notes)
    section = Section("Sites", {"by-site": table, "sites": _forest(evaluation, "site", "By site")})
    if borrowed := borrowing_table(evaluation.run):
        section.items["borrowed"] = borrowed
    return section


def gains(evaluation: Evaluation) -> Section:
    section, comparison = Section("Does federating help?"), evaluation.comparison
    synthetic, metric = evaluation.run.bundle.synthetic, evaluation.run.metric
    if len(comparison.roles) < 2:
        why = "no site trained alone" if evaluation.run.deployed else "evaluate.baselines is empty"
        section.items["none"] = f"There is nothing to compare with: {why}."
        return section
    if comparison.table["test_images"].any():
        section.items["gain"] = comparison_table(comparison)
        if len(gained := comparison.table.filter(regex="site|gain").dropna()) and "gain" in gained:
            section.items["gain-by-site"] = plots.gain_forest(gained, metric, synthetic)
        section.items["gains"] = site_comparison(
            comparison.table, comparison.roles, metric, synthetic
        )
        if inputs := inputs_table(comparison):
            section.items["inputs"] = inputs
        positive = evaluation.run.bundle.positive
        if positive and not evaluation.run.deployed and (curves := _curves(comparison)):
            section.items["roc-by-site"] = roc_by_model(curves, positive, synthetic)
    if len(cross := evaluation.cross_site):
        cross = cross.replace({"model": {FEDERATED: evaluation.run.role}})
        cross = cross.assign(
            cell=[metric_cell(row, metric.key) for row in cross.to_dict("records")]
        )
        rows = cross.pivot(index="model", columns="site", values="cell").reindex(
            cross["model"].unique()
        )
        notes = [
            f"The {metric.title} on {SPLIT_NAMES[evaluation.split]} data. A model that does well "
            "only at home has learnt its site."
        ]
        if evaluation.run.params.data.split.folds:
            notes.append("This is of one fold.")
        if cross[metric.key].isna().any():
            notes.append("Undefined: only one class is present there.")
        if len(comparison.runs["alone"].bundle.clients) > MOST_OWN_MODELS:
            notes.append(f"These are the first {MOST_OWN_MODELS} sites.")
        title = f"Each site's own model on each site{on_synthetic(synthetic)}"
        rows = (
            rows.fillna("not scored").rename_axis(columns=None).reset_index(allow_duplicates=True)
        )
        section.items["cross-site"] = Table(title, rows, tuple(notes))
        section.items["cross-site-map"] = plots.cross_site(cross, metric, synthetic)
    return section


def _curves(comparison: Comparison) -> dict[str, dict[str, Results]]:
    scores, curves = comparison.scores, dict[str, dict[str, Results]]()
    for role in comparison.roles:
        rows = at_own_site(scores.rows("test", scores.by_unit.changed(model=ROLES[role])))
        for site, part in list(rows.groupby("client"))[:_MOST_ROC_PANELS]:
            curves.setdefault(site, {})[role] = with_aucs(scores.of(part), scores)
    return curves


def subgroups(evaluation: Evaluation) -> Section:
    section = Section("Subgroups", local=True)
    if evaluation.run.deployed and not len(_scope(evaluation, "subgroup")):
        section.items["none"] = (
            "There are no subgroups: no site has enough test patients with an age, a sex, a device "
            "or another column that its policy.describes lists."
        )
        return section
    if not len(_scope(evaluation, "subgroup")):
        section.items["none"] = (
            "There are no subgroups: no label sheet has a column of few values or of numbers that "
            f"gives {FEWEST_GROUPS} held-out patients one value."
        )
        return section
    note = (
        "Numbers are cut into thirds, or at evaluate.bands. Values with fewer than "
        f"{FEWEST_GROUPS} groups are joined as {RARE}, and a row with fewer is left out, since it "
        "could show one patient's result. The intervals are not corrected for their number, so "
        "take a difference as a lead."
    )
    if evaluation.run.deployed:
        note = (
            "A site leaves out any class of a subgroup with fewer patients than its minimum count, "
            "so the rows may not add up. The intervals are not corrected for their number, so take "
            "a difference as a lead."
        )
    section.items["by-subgroup"] = _table(evaluation, "subgroup", "By subgroup", notes=[note])
    section.items["subgroups"] = _forest(evaluation, "subgroup", "By subgroup")
    for is_asked, gaps in evaluation.gaps.groupby(evaluation.gaps["question"].ne("")):
        section.items["gaps-by-question" if is_asked else "gaps"] = gaps_table(evaluation, gaps)
    return section


def gaps_table(evaluation: Evaluation, gaps: pd.DataFrame) -> Table:
    cells = [EstimateCell(*row, sign="+") for row in gaps[["gap", "low", "high"]].to_numpy(float)]
    names = gaps["column"] + ": " + gaps["subgroup"] + ", against " + gaps["reference"]
    names = names.mask(gaps["question"] != "", gaps["question"] + ", by " + names)
    rows = gaps.assign(name=names, cell=cells).pivot(index="name", columns="metric", values="cell")
    rows = rows.reindex(index=names.unique(), columns=gaps["metric"].unique())
    note = (
        "Each subgroup minus the largest of its column, with the model's own decisions. A gap "
        "whose interval lacks 0 is worth a look; among many gaps, some do so by chance."
    )
    rows = (
        rows.rename(columns=metric_name).rename_axis(index="subgroup", columns=None).reset_index()
    )
    which = ", for each finding or cut" if gaps["question"].iloc[0] else ""
    title = f"Gaps between subgroups{which}{on_synthetic(evaluation.run.bundle.synthetic)}"
    return Table(title, rows, (note,), most_rows=None)


def features(evaluation: Evaluation) -> Section:
    points, bundle = evaluation.feature_map, evaluation.run.bundle
    title = f"t-SNE of the trained model's features, {len(points):,} images"
    if bundle.target.is_exclusive:  # As the ROC's colours.
        points = points.astype({"label": pd.CategoricalDtype(bundle.classes)})
    chart = feature_map(points, title, "client", bundle.synthetic)
    return Section("Features", {"features": chart}, local=True)


def _scope(evaluation: Evaluation, scope: str) -> pd.DataFrame:
    return evaluation.metrics[evaluation.metrics["scope"] == scope]


def _headline(evaluation: Evaluation) -> dict[str, str]:
    keys = (evaluation.run.metric.key, *evaluation.run.bundle.target.headline_metrics)
    return {key: metric_name(key) for key in keys}


def _cells(scores: pd.DataFrame) -> pd.DataFrame:
    shown = [EstimateCell(*row) for row in scores[["value", "low", "high"]].to_numpy(float)]
    cells = scores.assign(cell=shown).drop_duplicates(["name", "metric"])
    return cells.pivot(index="name", columns="metric", values="cell").reindex(
        scores["name"].unique()
    )


def _table(
    evaluation: Evaluation,
    scope: str,
    title: str,
    names: dict[str, str] | None = None,
    notes: Sequence[str] = (),
) -> Table:
    names = names or _headline(evaluation)
    scores = _scope(evaluation, scope).query("metric in @names.keys()")
    rows = _cells(scores).filter(names).fillna("").rename(columns=names)
    if scope not in ("class", "cut", "prevalence"):
        rows.insert(0, "n", scores.drop_duplicates("name").set_index("name")["count"])
    title += f" ({SPLIT_NAMES[evaluation.split]}){on_synthetic(evaluation.run.bundle.synthetic)}"
    rows = rows.rename_axis(
        index=evaluation.run.bundle.target.noun if scope == "class" else scope, columns=None
    ).reset_index()
    return Table(title, rows, (*notes, *_caveats(scores, names)), most_rows=None)


def _forest(evaluation: Evaluation, scope: str, title: str) -> Chart:
    pooled = _scope(evaluation, "pooled")
    pooled = pooled[pooled["name"] == SPLIT_NAMES[evaluation.split]]
    drawn = (evaluation.run.metric.key, *_IN_A_FOREST)
    names = {key: name for key, name in _headline(evaluation).items() if key in drawn}
    title += ", with 95% intervals; the dotted line is all together"
    return plots.forest(
        title, _scope(evaluation, scope), pooled, names, evaluation.run.bundle.synthetic
    )


def _caveats(scores: pd.DataFrame, names: dict[str, str] = METRIC_NAMES) -> list[str]:
    undefined = scores.dropna(subset="reason").groupby(["metric", "reason"], sort=False)["name"]
    return [
        f"Undefined {names.get(metric, metric_name(metric))} for {', '.join(where)}: {reason}."
        for (metric, reason), where in undefined
    ]
