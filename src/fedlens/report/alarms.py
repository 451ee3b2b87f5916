"""What a report must say first, because it would change a decision."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy.special import ndtri

from fedlens.display.sections import Lead
from fedlens.display.table import EstimateCell, metric_cell
from fedlens.errors import DataError
from fedlens.evaluation.evaluation import Evaluation
from fedlens.targets.metric import metric_name

_LEAST_GAP, _MOST_GAPS = 0.1, 3
_OF_GAPS = ("sensitivity", "specificity")


def leaks(evaluation: Evaluation) -> Iterator[Lead]:
    """Tell of a model that gives patients away, and of data that gives the labels away."""
    with suppress(DataError):  # The report's own sections say why they are left out.
        if (audit := evaluation.membership).detected:
            found = audit.metrics["tpr_at_0.01"]
            share = f", and finds {found:.0%} of them while it accuses 1% of the others"
            yield Lead(
                "The model tells something of who trained it.",
                "An attack tells its training images from others with an AUC of "
                f"{metric_cell(audit.metrics, 'auc')}{share if np.isfinite(found) else ''}. Use "
                "differential privacy before it leaves the sites.",
            )
    with suppress(DataError):
        for finding in evaluation.cohort.audit.label_leaks:
            yield Lead("The figures may be too good.", finding)


def gaps(evaluation: Evaluation) -> Iterator[Lead]:
    """Tell of the widest gaps between subgroups, and whether chance could have made them."""
    metric, rows = evaluation.run.metric, evaluation.gaps.dropna(subset="gap")
    rows = rows[rows["metric"].isin((metric.key, *_OF_GAPS))]
    values = evaluation.metrics.query("scope == 'subgroup'").set_index(["name", "metric"])["value"]
    overall = evaluation.metrics.query("scope == 'pooled' and metric == @metric.key")["value"]
    least = np.where(rows["metric"] == metric.key, metric.unit(overall.max()), 1) * _LEAST_GAP
    wide = rows[(rows["low"] * rows["high"] > 0) & (rows["gap"].abs() >= least)]
    # How many of its own errors a gap lies from zero.
    reach = (wide["gap"] - wide[["low", "high"]].abs().min(axis=1) * np.sign(wide["gap"])).abs()
    wide = wide.assign(z=ndtri(0.975) * wide["gap"].abs() / reach).sort_values("z", ascending=False)
    for row in wide.drop_duplicates(["column", "question"]).head(_MOST_GAPS).itertuples():
        gap = EstimateCell(row.gap, row.low, row.high, sign="+")
        what = metric_name(row.metric) + f" for {row.question}" * bool(row.question)
        said = f"The {what} at {row.subgroup} differs from that at {row.reference} by {gap}."
        if not row.question:
            own, other = (
                values[f"{row.column}: {one}", row.metric] for one in (row.subgroup, row.reference)
            )
            said = (
                f"The {what} is {own:.2f} for {row.subgroup} and {other:.2f} for {row.reference}, "
                f"a gap of {gap}."
            )
        if row.z > ndtri(1 - 0.025 / len(rows)):
            yield Lead(f"Results differ by {row.column}.", said)
        else:
            chance = f"Among {len(rows)} comparisons, that could be chance."
            yield Lead(f"Results may differ by {row.column}.", f"{said} {chance}")
