"""Tables about a run."""

import json
import re
from collections.abc import Iterator, Mapping

import pandas as pd

from fedlens.display.table import EstimateCell, Table, metric_cell, on_synthetic
from fedlens.errors import listed
from fedlens.experiments.baselines import Comparison
from fedlens.experiments.run import Run
from fedlens.metrics.bounds import FEWEST_GROUPS
from fedlens.metrics.tables import ROLES, TOO_LITTLE_TO_SAY, averaged, site_rows
from fedlens.metrics.within_site import HEADLINE_NOTE, WITHIN_SITES
from fedlens.privacy.accounts import guarantee_in_words
from fedlens.report.answer import site_verdicts
from fedlens.targets.metric import METRIC_NAMES, metric_name

_METRICS = (WITHIN_SITES, "auc", "accuracy", "f1_macro", "sensitivity", "specificity")
_BORROWING = re.compile(r"site/(.+?)/(borrowed|agreement|borrowed_from/.+)")


def metrics_table(run: Run) -> Table:
    metrics = run.metrics
    target = run.bundle.target
    usual = _METRICS if target.kind == "classes" else target.headline_metrics
    many = ["balanced_accuracy"] * (target.is_exclusive and len(target.classes) > 2)
    names = [
        *dict.fromkeys(
            [*usual, *many, run.params.evaluate.metric or usual[0], *_users_metrics(metrics)]
        )
    ]
    rows = pd.DataFrame({"metric": list(map(metric_name, names))})
    for split, heading in (("val", "validation"), ("test", "test"), ("external", "external test")):
        keys = [f"{split}/{name}" for name in names]
        rows[heading] = [metric_cell(metrics, k) if k in metrics else None for k in keys]
    rows = rows.dropna(axis=1, how="all").dropna(thresh=2).fillna("")
    kept = f"round {metrics['kept_round']:.0f}" if "kept_round" in metrics else "each site's own"
    notes = [f"Positive class: {run.bundle.positive}."] if run.bundle.positive else []
    if any(key.endswith(f"/{WITHIN_SITES}") for key in metrics):
        notes.append(HEADLINE_NOTE)
    if guarantee := run.bundle.privacy:
        notes.append(f"Epsilon: {guarantee_in_words(guarantee)}, at delta {guarantee.delta:g}.")
    title = f"The kept model ({kept}){on_synthetic(run.bundle.synthetic)}"
    return Table(title, rows, (*notes, *run.notes), main="test")


def _users_metrics(metrics: Mapping[str, float]) -> list[str]:
    """Find them by their stored intervals, since their classes may not be installed here."""
    matches = (re.fullmatch(r"(?:val|test|external)/(\w+)_low", key) for key in metrics)
    return sorted({match[1] for match in matches if match} - METRIC_NAMES.keys())


def borrowing_table(run: Run) -> Table | None:
    """Tabulate what each site borrowed, in a run of `borrow` or of `adapt`."""
    matches = (_BORROWING.fullmatch(key) for key in run.metrics)
    shares = {(*key.groups(),): f"{run.metrics[key.string]:.2f}" for key in matches if key}
    if run.params.train.strategy != "borrow" or not shares:
        return None
    table = pd.Series(shares).unstack().fillna("")
    order = sorted(table, key=lambda name: (name != "borrowed", name))
    notes = [
        "Borrowed: the share of a site's scores that comes from the others' heads, from 0 to 1. "
        "Each site chose it on its own training images."
    ]
    if "agreement" in table:
        notes.append(
            "Agreement: how sure it is that the others' heads beat chance at that site. Its own "
            "head counted that much. Near 0, check its labels."
        )
    if any(name.startswith("borrowed_from/") for name in order):
        notes.append("From a site: the multiple of that site's head that was added.")
    rows = table[order].rename(columns=lambda name: name.replace("borrowed_from/", "from "))
    rows = rows.rename_axis(index="site", columns=None).reset_index()
    title = f"What each site borrowed{on_synthetic(run.bundle.synthetic)}"
    return Table(title, rows, tuple(notes))


def choice_table(run: Run) -> Table:
    """Tabulate what `auto` chose."""
    assert run.auto
    reasons = {key: why for keys, why in run.auto.reasons for key in keys}
    reasons["train.closed_form.ridge"] = reasons.get("train.closed_form.penalties", "It was set.")
    reasons["train.closed_form.scale"] = "It turns the head's outputs into probabilities."
    if "closed_form/left_out_auc" in run.metrics:
        auc = run.metrics["closed_form/left_out_auc"]
        reasons["train.closed_form.ridge"] += (
            f" This did best at the sites left out (AUC {auc:.2f})."
        )
    chosen = run.auto.without_paths().with_results(run.metrics, run.params)
    lines = [f"{key}: {_shown(value)}. {reasons[key]}" for key, value in chosen.items()]
    note = "No test label or score had a part in this. run.chosen has the exact values."
    return Table("What auto chose", pd.DataFrame(), (*lines, note))


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    if isinstance(value, dict):
        return ", ".join(f"{key} {json.dumps(one)}" for key, one in value.items())
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _too_rare(table: pd.DataFrame, noun: str) -> Iterator[str]:
    """Name the classes with too few test groups, and say whether a site's row does without them."""
    rare = table.reindex(columns=["rare_classes"])["rare_classes"].dropna()
    places = table["site"] + [f" ({rare[at]})" if at in rare else "" for at in table.index]
    is_too_few = table["rarest_class_groups"].between(1, FEWEST_GROUPS - 1)
    for where, outcome in (
        (is_too_few, TOO_LITTLE_TO_SAY),
        (~is_too_few & table.index.isin(rare.index), "The figures there leave it out."),
    ):
        if names := places[where].tolist():
            few = f"A {noun} has fewer than {FEWEST_GROUPS} test groups"
            yield f"{few} at {listed(names)}. {outcome}"


def comparison_table(comparison: Comparison) -> Table:
    table, runs = comparison.table, list(comparison.runs.values())
    rows = pd.DataFrame({"site": table["site"]})
    rows["train/test"] = table["train_images"].astype(str) + "/" + table["test_images"].astype(str)
    for name in (*ROLES, "gain"):
        if name in table:
            triples = table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
            sign, digits = ("+", 3) if name == "gain" else ("", 2)
            rows[name] = [EstimateCell(*row, sign=sign, digits=digits) for row in triples]
    notes = []
    if "gain" in table:
        rows["verdict"] = table["site"].map(site_verdicts(table)).fillna("")
        notes.append(
            f"Gain is {comparison.metric.gain_in_words}. Each interval holds for its own row. "
            "A verdict takes a wider one, so that the sites' verdicts hold together."
        )
    notes += _too_rare(table, runs[0].bundle.target.noun)
    sites = site_rows(table)
    if (counts := averaged(sites)).any() and not counts.all():
        notes.append(f"'All sites' leaves out {listed(sites['site'][~counts].tolist())}.")
    if table.filter(items=[*ROLES]).isna().all(axis=1).any() or not table["test_images"].all():
        notes.append(
            f"The {comparison.metric.title} is undefined where the test labels do not vary."
        )
    if "alone" in table and table["site"].str.endswith("(external)").any():
        notes.append("An external set has no model of its own, so alone and gain are undefined.")
    notes += comparison.notes
    title = (
        f"Test {comparison.metric.title} with 95% intervals{on_synthetic(runs[0].bundle.synthetic)}"
    )
    return Table(title, rows, tuple(notes), main="gain")


def inputs_table(comparison: Comparison) -> Table | None:
    """Tabulate what the images add to the covariates, where a run has both."""
    if (table := comparison.inputs).empty:
        return None
    rows, run = pd.DataFrame({"site": table["site"]}), next(iter(comparison.runs.values()))
    for name in ("clinical", "image", "both", "image_adds", "clinical_adds"):
        triples = table[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)
        sign, digits = ("+", 3) if name.endswith("adds") else ("", 2)
        rows[name.replace("_", " ")] = [EstimateCell(*r, sign=sign, digits=digits) for r in triples]
    how = "Each site trained all three alone" if run.deployed else "All three were trained alike"
    note = (
        f"The clinical model is linear in {listed(run.params.data.covariates, 20)}. {how}. What an "
        "input adds is by how much both are better than the other alone, on the same patients."
    )
    title = (
        f"What the images add: test {comparison.metric.title}{on_synthetic(run.bundle.synthetic)}"
    )
    return Table(title, rows, (note,), main="image adds")
