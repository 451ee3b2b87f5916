"""Tables about privacy. Each says which unit an epsilon is for."""

from collections.abc import Mapping

import pandas as pd

from fedlens.display.table import Table, any_undefined, metric_cell, on_synthetic
from fedlens.evaluation.attacks.audit import Membership
from fedlens.evaluation.attacks.inversion import MEASURES
from fedlens.evaluation.attacks.membership import FALSE_POSITIVE_RATES
from fedlens.experiments.run import Run
from fedlens.models.adjustment import read_calibration
from fedlens.privacy.accounts import OWN_MODELS_NOTE, guarantee_in_words, rounded_up


def spending_table(run: Run) -> Table:
    guarantee, end = run.bundle.privacy, "/privacy/epsilon"
    assert guarantee
    sites = [key[: -len(end)] for key in run.metrics if key.startswith("site/") and end in key]
    columns = {
        f"{guarantee.unit}s": ("units", "{:,.0f}".format),
        "sampling rate": ("sample_rate", "{:.3g}".format),
        "steps": ("steps", "{:,.0f}".format),
        "noise multiplier": ("noise_multiplier", "{:.4g}".format),
        "epsilon": ("epsilon", rounded_up),
    }
    rows = pd.DataFrame(
        {"site": site.removeprefix("site/")}
        | {
            name: form(run.metrics[f"{site}/privacy/{key}"])
            for name, (key, form) in columns.items()
        }
        for site in sites
    )
    words = guarantee_in_words(guarantee)
    title = f"Differential privacy: epsilon {words}, at delta {guarantee.delta:g}"
    note = "Epsilon covers the weights, the calibration and the limits."
    if (stored := read_calibration(run.model_dir)) and not stored[2].get("noisy"):
        note = "Epsilon covers the weights only. Calibrate this model again to cover all of it."
    return Table(title, rows, (note, *[OWN_MODELS_NOTE] * guarantee.shared_only))


def inversion_table(similarities: pd.DataFrame, synthetic: bool) -> Table:
    """Tabulate what `audit_updates` found."""
    rows = similarities[["batch", "mechanism"]].copy()
    for name, title in MEASURES.items():
        rows[title] = [metric_cell(row, name) for row in similarities.to_dict("records")]
    notes = (
        "One site takes one step on a batch, from a new head, and the coordinator inverts what "
        "it receives. Features: the cosine between an image's features and those recovered. "
        "Labels: the share that it counts rightly. Picked out: the share of the batch that it "
        "finds, given all of the site's images. Chance is the same attack on another batch.",
        "Under DP, that one step has the whole budget. A secure sum adds a batch of each other "
        "site. Intervals cover the choice of batch. Longer updates need stronger attacks.",
    )
    title = f"What one update gives back{on_synthetic(synthetic)}"
    return Table(title, rows, notes, most_rows=None)


def membership_table(audits: Mapping[str, Membership]) -> Table:
    rates = {f"found at {rate:.0%}": f"tpr_at_{rate:g}" for rate in FALSE_POSITIVE_RATES}
    rows = pd.DataFrame(
        {
            "model": name,
            "epsilon": guarantee_in_words(audit.run.bundle.privacy),
            "worst attack": f"{audit.worst.method} of {audit.worst.target}",
            "attack AUC": metric_cell(audit.metrics, "auc"),
            **{title: metric_cell(audit.metrics, key) for title, key in rates.items()},
            "leak": "detected" if audit.detected else "not detected",
        }
        for name, audit in audits.items()
    )
    first = next(iter(audits.values()))
    members = int(first.scores["member"].sum())
    notes = [
        f"{members:,} training and {len(first.scores) - members:,} held-out images; 95% intervals "
        "by group. 'Found at 1%' is the share of training images that the attack finds while it "
        "accuses 1% of the others; chance is 0.01, and 0.5 for the AUC.",
        "Each figure is the worst of all attacks on the predictions and on the files that the run "
        "shares. They know only the held-out images. An attacker with more finds more, so "
        "'not detected' is no guarantee.",
    ]
    if any_undefined(rows):
        notes.append("Undefined: too few held-out images to measure so low a rate.")
    title = "Membership inference" + on_synthetic(first.run.bundle.synthetic)
    return Table(title, rows, tuple(notes))
