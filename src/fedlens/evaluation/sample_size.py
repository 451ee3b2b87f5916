"""`plan_sample`: the test patients that would decide a gain, or show a sensitivity."""

import bisect
import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special, stats

from fedlens.errors import ParamsError
from fedlens.evaluation.evaluate import evaluate
from fedlens.evaluation.evaluation import Evaluation
from fedlens.experiments.run import Run
from fedlens.metrics.bounds import FEWEST_GROUPS, Z
from fedlens.metrics.intervals import FOLD_WIDENING, UNSEEN_DIFFERENCE
from fedlens.metrics.tables import ALL_SITES, judged_sites

MOST = 1_000_000


def gain_variance(aucs: tuple[float, float], correlation: float, prevalence: float) -> float:
    """Return the variance of two AUCs' difference, times the positives, for normal scores."""

    def covariance(first: float, second: float, shared: float) -> float:
        both = stats.multivariate_normal(cov=[[1, shared / 2], [shared / 2, 1]], seed=0)
        return both.cdf(special.ndtri([first, second])) - first * second

    each = sum(covariance(auc, auc, 1) for auc in aucs) - 2 * covariance(*aucs, correlation)
    return float(each / (1 - prevalence))


def gain_power(positives: int, gain: float, variance: float, sites: int = 1) -> float:
    """Return the chance that a paired gain gets its verdict, among this many sites."""
    error = (variance / positives) ** 0.5
    stated = (variance / (positives - 1) + (UNSEEN_DIFFERENCE / positives) ** 2) ** 0.5
    bar = special.stdtrit(positives - 1, 1 - 0.025 / sites) * stated
    return float(special.ndtr((abs(gain) - bar) / max(error, 1e-12)))


def positives_for_gain(gain: float, variance: float, power: float, sites: int = 1) -> int:
    sizes = range(FEWEST_GROUPS, MOST)
    return sizes.start + bisect.bisect_left(
        sizes, power, key=lambda n: gain_power(n, gain, variance, sites)
    )


def sensitivity_power(
    positives: np.ndarray, least: float, expected: float, widening: float = 1
) -> np.ndarray:
    """Return the chance that the report's 95% interval of the sensitivity lies above `least`."""
    z = Z * widening
    # The fewest found cases that lift Wilson's lower end above it, and then Jeffreys' too.
    detected = np.floor(positives * least + z * np.sqrt(positives * least * (1 - least))) + 1
    while True:
        below = special.betainc(detected + 0.5, np.maximum(positives - detected, 0) + 0.5, least)
        if not (short := (detected < positives) & (below >= special.ndtr(-z))).any():
            return stats.binom.sf(detected - 1, positives, expected)
        detected = detected + short


def positives_for_sensitivity(
    least: float, expected: float, power: float, widening: float = 1
) -> int | None:
    """Return the positives that are needed; None if no study of a possible size would do."""
    for most in (1000, MOST // 10) if expected > least else ():
        sizes = np.arange(1, most)
        if (enough := sensitivity_power(sizes, least, expected, widening) >= power).any():
            return int(sizes[enough.argmax()])
    return None


LEAST_GAIN, POWER = 0.02, 0.8
COLUMNS = ["site", "question", "target", "positives", "patients", "power", "reason"]

Plan = tuple[str, str, float, float, float, float, str | None]


def plan_sample(
    pilot: Run | None = None,
    *,
    gain: float | None = None,
    sensitivity: float | None = None,
    expected: float | None = None,
    auc: float = 0.85,
    correlation: float = 0.8,
    prevalence: float | None = None,
    power: float = POWER,
) -> pd.DataFrame:
    """Say how many test patients it takes to detect a gain in AUC, or to show a sensitivity.

    Args:
        pilot: A run, whose sites then give the variance, the prevalence and what to expect.
        gain: The gain to detect. With a pilot: by default each site's own, and 0.02 at least.
        sensitivity: The value that the sensitivity's 95% interval is to lie above.
        expected: The true sensitivity. By default the pilot's, or else 1: every case is found.
        auc: Without a pilot, the AUC alone.
        correlation: Without a pilot, that of the two models' scores within a class.
        prevalence: Without a pilot, the positive patients' share; 0.25 if left out.
        power: The chance that such a study succeeds.

    Returns:
        One row for each `site` and `question`, with the `positives` and all `patients` that it
        takes and their `power`, or the `reason` why there is no such number. Few whole patients
        can give more power than was asked for.

    Examples:
        >>> import fedlens
        >>> fedlens.plan_sample(sensitivity=0.9)[["positives", "patients"]].to_numpy().tolist()
        [[35.0, 140.0]]
    """
    shares = {"gain": gain, "sensitivity": sensitivity, "auc": auc, "prevalence": prevalence}
    for name, value in (shares | {"power": power}).items():
        if value is not None and not 0 < value < 1:
            raise ParamsError(f"{name} is {value:g}. Give a share between 0 and 1, such as 0.8.")
    if not (0 <= correlation < 1 and 0 < (expected if expected is not None else 1) <= 1):
        raise ParamsError("Give a correlation from 0 to under 1, and an expected share up to 1.")
    if pilot is not None:
        return from_pilot(evaluate(pilot), gain, sensitivity, expected, power)
    if gain is None and sensitivity is None:
        raise ParamsError("Give a pilot run, a gain to detect, or a sensitivity to show.")
    if gain and auc + gain >= 1:
        raise ParamsError(f"An AUC of {auc:g} cannot gain {gain:g}. Lower one of them.")
    prevalence, plans = prevalence or 0.25, list[Plan]()
    if gain:
        variance = gain_variance((auc, auc + gain), correlation, prevalence)
        plans.append(_for_gain("assumed", gain, variance, prevalence, power))
    if sensitivity:
        plans.append(_to_show("assumed", sensitivity, expected or 1, prevalence, power))
    return _table(plans)


def from_pilot(
    evaluation: Evaluation,
    gain: float | None,
    sensitivity: float | None,
    expected: float | None,
    power: float,
) -> pd.DataFrame:
    plans = [] if sensitivity and not gain else [*_to_detect(evaluation, gain, power)]
    if sensitivity:
        positive, rows = evaluation.run.bundle.positive, evaluation.metrics
        if positive is None:
            raise ParamsError(
                "A pilot's sensitivity needs a positive class. Train classes with data.positive, "
                "or give `expected` and `prevalence` in place of the pilot."
            )
        found = rows.query("scope == 'pooled' and metric == 'sensitivity'")["value"].iloc[0]
        counts = [sum(row) for row in evaluation.results[evaluation.split].confusion]
        share = counts[evaluation.run.bundle.classes.index(positive)] / sum(counts)
        widening = FOLD_WIDENING if len(evaluation.run.folds) > 1 else 1
        plans.append(_to_show(ALL_SITES, sensitivity, expected or found, share, power, widening))
    return _table(plans)


def _to_detect(evaluation: Evaluation, gain: float | None, power: float) -> Iterator[Plan]:
    """Return what it takes to detect a gain. Positives are of the site's rarest class."""
    table = evaluation.comparison.table
    if "gain" not in table:
        raise ParamsError("This pilot has no gain. Put standalone in evaluate.baselines.")
    groups = evaluation.metrics.query("scope == 'site'").groupby("name")["groups"].first()
    sites = table[table["site"].isin(groups.index) & (table["train_images"] > 0)]
    for row in sites.itertuples():
        unit = evaluation.run.metric.unit(row.alone)
        cases, target = row.rarest_class_groups, gain or max(LEAST_GAIN * unit, abs(row.gain))
        error = (row.gain_high - row.gain_low) / 2 / special.stdtrit(max(cases - 1, 1), 0.975)
        measured = error**2 - (unit * UNSEEN_DIFFERENCE / max(cases, 1)) ** 2
        if cases < FEWEST_GROUPS or not measured > 1e-12 * unit**2:
            reason = "the pilot is too small to tell, or its two models rank alike"
            yield row.site, "gain", target, math.nan, math.nan, math.nan, reason
        else:
            variance, share = measured * (cases - 1), cases / groups[row.site]
            in_units = (target / unit, variance / unit**2, share, power, judged_sites(sites))
            yield row.site, "gain", target, *_for_gain(row.site, *in_units)[3:]


def _for_gain(
    site: str, gain: float, variance: float, prevalence: float, power: float, sites: int = 1
) -> Plan:
    count = positives_for_gain(gain, variance, power, sites)
    reached = gain_power(count, gain, variance, sites)
    return site, "gain", gain, count, math.ceil(count / prevalence), reached, None


def _to_show(
    site: str, least: float, expected: float, prevalence: float, power: float, widening: float = 1
) -> Plan:
    if (count := positives_for_sensitivity(least, expected, power, widening)) is None:
        reason = "the sensitivity to expect is not clearly above it; lower the threshold"
        return site, "sensitivity", least, math.nan, math.nan, math.nan, reason
    reached = float(sensitivity_power(np.array(count), least, expected, widening))
    return site, "sensitivity", least, count, math.ceil(count / prevalence), reached, None


def _table(plans: list[Plan]) -> pd.DataFrame:
    return pd.DataFrame(plans, columns=COLUMNS).astype({"positives": float, "patients": float})
