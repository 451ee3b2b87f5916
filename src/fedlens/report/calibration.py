"""The section on calibration: before, after, and what a warm-up does."""

import pandas as pd

from fedlens.analysis.calibration import BINS, reliability, threshold_for
from fedlens.analysis.intervals import DECISION, estimate, labels_and_probabilities
from fedlens.evaluation.calibrated import AS_TRAINED, CALIBRATED, WARMED_UP, Calibrated
from fedlens.evaluation.choice import SPLIT_NAMES, held_out_split
from fedlens.experiments.run import Run
from fedlens.models.adjustment import Adjustment
from fedlens.params.evaluate import Calibration
from fedlens.plots.calibration import reliability_diagrams
from fedlens.plots.style import Chart
from fedlens.report.section import Section
from fedlens.report.table import (
    METRIC_NAMES,
    Table,
    metric_with_interval,
    on_synthetic,
    with_interval,
)

_SHOWN = ("ece", "brier", "loss", "auc", "accuracy", "sensitivity", "specificity")
_TARGETS = (0.8, 0.9, 0.95)
_MOST_SITES = 40


def calibration(run: Run, calibrated: Calibrated | None) -> Section:
    section = Section("Calibration")
    if calibrated is None:
        section.items["none"] = "The model is not calibrated. To do that: make evaluate."
        calibrated = Calibrated(
            run, Calibration(), "", {}, run.predictions.assign(Stage=AS_TRAINED), []
        )
    section.items["calibration"] = _stages(calibrated)
    section.items["reliability"] = _diagrams(calibrated)
    if calibrated.adjustments:
        section.items["calibration-by-site"] = _by_site(calibrated)
    if thresholds := _thresholds(calibrated):
        section.items["thresholds"] = thresholds
    return section


def _title(calibrated: Calibrated, what: str) -> str:
    split = SPLIT_NAMES[held_out_split(calibrated.predictions)]
    return f"{what} ({split} images){on_synthetic(calibrated.run.bundle.synthetic)}"


def _stages(calibrated: Calibrated) -> Table:
    metrics, stages = calibrated.metrics, calibrated.held_out
    shown = [name for name in _SHOWN if name in metrics]
    rows = pd.DataFrame({"metric": [METRIC_NAMES[name] for name in shown]})
    for stage, figures in metrics.iterrows():
        rows[stage] = [metric_with_interval(figures, name, 3) for name in shown]
    notes = [
        f"Fitted on {calibrated.source}; the saved model predicts as in the last column."
    ] * bool(calibrated.source)
    if target := calibrated.settings.sensitivity:
        notes.append(f"That column decides by the threshold for a sensitivity of {target:g}.")
    if positive := calibrated.run.bundle.positive:
        last = stages[list(stages)[-1]]
        notes.append(
            f"The model's mean probability of {positive} is {last[f'p_{positive}'].mean():.2f}, "
            f"and the true share {last['label'].eq(positive).mean():.2f}. A temperature cannot "
            "close such a gap."
        )
    if WARMED_UP in stages:
        before, after = (calibrated.figures(stages[s])["auc"] for s in (AS_TRAINED, WARMED_UP))
        change = after - before
        verdict = " It harms the model." if change.interval[1] < 0 else ""
        notes.append(
            "The warm-up column has a temperature of its own. On these images, warm-up changes the "
            f"AUC by {with_interval(change.value, *change.interval, sign='+', digits=3)}.{verdict}"
        )
    notes += [
        *calibrated.notes,
        f"ECE has {BINS} equal bins. It errs upwards on few images, and so does its interval.",
    ]
    if (rows == "undefined").any(axis=None):
        notes.append("Undefined: only one class is present.")
    return Table(_title(calibrated, "Calibration"), rows, tuple(notes))


def _diagrams(calibrated: Calibrated) -> Chart:
    bundle, errors = calibrated.run.bundle, calibrated.metrics["ece"]
    stages = {
        f"{stage.capitalize()}: ECE {errors[stage]:.3f}": reliability(
            rows, bundle.classes, bundle.positive
        )
        for stage, rows in calibrated.held_out.items()
    }
    of = (bundle.positive or bundle.classes[1]) if len(bundle.classes) == 2 else "the top class"
    return reliability_diagrams(stages, of, bundle.synthetic)


def _by_site(calibrated: Calibrated) -> Table:
    rows, stages = [], calibrated.held_out
    for site in sorted(stages[AS_TRAINED]["client"].unique())[:_MOST_SITES]:
        own = calibrated.adjustments.get(site) or calibrated.adjustments[None]
        before, after = (
            calibrated.figures(stages[s][stages[s]["client"] == site])
            for s in (AS_TRAINED, CALIBRATED)
        )
        figures = {"ECE before": before["ece"], "ECE after": after["ece"]}
        row = {"site": site, "temperature": f"{own.temperature:.3g}"}
        row["warm-up"] = "yes" if own.statistics else "no"
        if own.threshold is not None:
            row["threshold"] = f"{own.threshold:.3g}"
            figures |= {name: after[name] for name in ("sensitivity", "specificity")}
        rows.append(
            row | {name: with_interval(e.value, *e.interval) for name, e in figures.items()}
        )
    table = pd.DataFrame(rows).fillna("")
    notes = ("Undefined: that class is absent there.",) * bool(
        (table == "undefined").any(axis=None)
    )
    return Table(_title(calibrated, "Calibration at each site"), table, notes)


def _thresholds(calibrated: Calibrated) -> Table | None:
    bundle, stage = calibrated.run.bundle, list(calibrated.held_out)[-1]
    val = calibrated.predictions.query("split == 'val' and Stage == @stage")
    is_positive, test = (val["label"] == bundle.positive).to_numpy(), calibrated.held_out[stage]
    if bundle.positive is None or not is_positive.any():
        return None
    rows, probabilities = [], labels_and_probabilities(test, bundle.classes)[1]
    for target in sorted({*_TARGETS, calibrated.settings.sensitivity or _TARGETS[0]}):
        threshold = threshold_for(target, is_positive, val[f"p_{bundle.positive}"].to_numpy())
        decided = Adjustment(threshold=threshold).decide(
            probabilities, bundle.classes.index(bundle.positive)
        )
        own = test.assign(**{DECISION: [bundle.classes[index] for index in decided]})
        found = estimate(
            own, bundle.classes, bundle.positive, calibrated.run.params.evaluate.resamples
        )
        rows.append(
            {"target sensitivity": f"{target:g}", "threshold": f"{threshold:.3g}"}
            | {
                METRIC_NAMES[m]: with_interval(found[m].value, *found[m].interval)
                for m in ("sensitivity", "specificity", "ppv", "npv")
            }
        )
    used = calibrated.settings.sensitivity
    notes = [
        f"One threshold for all sites, chosen on {is_positive.sum():,} positive validation images.",
        f"The saved model uses the target {used:g}."
        if used
        else "`predict` takes the most probable class until evaluate.calibration.sensitivity is "
        "set.",
    ]
    table = pd.DataFrame(rows)
    notes += ["Undefined: no case is, or is predicted to be, of that class."] * bool(
        (table == "undefined").any(axis=None)
    )
    return Table(_title(calibrated, "Thresholds"), table, tuple(notes))
