"""How often each kind of 95% interval holds the true value, in simulated test sets.

`python -m benchmarks.coverage folds` runs one of the cases in `CASES`, each on ridge heads that are
fitted to synthetic features. The truth is what the fitted heads score on new patients.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from fedlens.metrics.calibration import calibration_errors
from fedlens.metrics.intervals import (
    FOLD,
    Estimate,
    estimate,
    exact_values,
    mean_of,
    mean_over_sites,
)
from fedlens.metrics.tables import ALL_SITES, at_prevalence
from fedlens.params.evaluate import Evaluate
from fedlens.report.answer import GAINS, LOSES, site_verdicts
from fedlens.targets.classes import Classes, probability_columns

CLASSES, PREVALENCE = ("well", "ill"), 0.05
# Of a score's unit variance: what all models see in a patient, in an image, and each one's own.
PATIENT, IMAGE, OWN = np.sqrt([0.5, 0.3, 0.2])
_POPULATION = 100_000


class Design(NamedTuple):
    positives: int
    """Patients. Three times as many are well."""
    most_images: int
    auc: float
    overconfidence: float = 1.0


def coverage(design: Design, draws: int, resamples: int = 200) -> pd.Series:
    """By kind of interval, among the draws in which it is defined."""
    rng = np.random.default_rng(0)
    everyone = drawn_rows(design._replace(positives=_POPULATION // 4), rng)
    truth = {name: found.value for name, found in _estimates(*everyone, 2).items()}
    covered = [
        {
            name: found.interval[0] <= truth[name] <= found.interval[1]
            for name, found in _estimates(*drawn_rows(design, rng), resamples).items()
            if not np.isnan(found.value)
        }
        for _ in range(draws)
    ]
    return pd.DataFrame(covered).astype(float).mean()


def drawn_rows(design: Design, rng: np.random.Generator) -> list[pd.DataFrame]:
    """For three models: a good one, one that is nearly as good, and a poor one."""
    patients = 4 * design.positives
    group = np.repeat(np.arange(patients), rng.integers(1, design.most_images + 1, patients))
    is_ill, separation = group < design.positives, 2**0.5 * stats.norm.ppf(design.auc)
    shared = PATIENT * rng.normal(size=patients)[group] + IMAGE * rng.normal(size=len(group))
    tables = []
    for own in (separation, 0.9 * separation, 0.5 * separation):
        scores = shared + OWN * rng.normal(size=len(group)) + own * is_ill
        ill = special.expit(design.overconfidence * (own * (scores - own / 2) - np.log(3)))
        label = np.where(is_ill, "ill", "well")
        tables.append(
            pd.DataFrame({"group": group, "label": label, "p_well": 1 - ill, "p_ill": ill})
        )
    return tables


def _estimates(
    rows: pd.DataFrame, near: pd.DataFrame, far: pd.DataFrame, resamples: int
) -> dict[str, Estimate]:
    found = estimate(rows, Classes(CLASSES, "ill"), resamples)
    ill = rows[rows["label"] == "ill"]
    return {
        **found,
        **calibration_errors(rows, Classes(CLASSES, "ill"), resamples),
        **{f"{name} at 5%": own for name, own in at_prevalence(found, PREVALENCE).items()},
        "small gain": found["auc"] - estimate(near, Classes(CLASSES, "ill"), resamples)["auc"],
        "large gain": found["auc"] - estimate(far, Classes(CLASSES, "ill"), resamples)["auc"],
        "mean share": mean_of(ill["p_ill"], ill["group"], resamples),
    }


def gain_found(
    positives: int, aucs: tuple[float, float], correlation: float, rng: np.random.Generator
) -> bool:
    """In one study with a patient for each image, and three times as many who are well."""
    is_ill = np.arange(4 * positives) < positives
    noise = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], len(is_ill))
    scores = special.expit(noise + np.outer(is_ill, 2**0.5 * stats.norm.ppf(aucs)))
    rows = pd.DataFrame({"group": range(len(is_ill)), "label": np.where(is_ill, "ill", "well")})
    alone, together = (
        estimate(rows.assign(p_well=1 - ill, p_ill=ill), Classes(CLASSES), 200)["auc"]
        for ill in scores.T
    )
    return (together - alone).interval[0] > 0


class Task(NamedTuple):
    """One site's patients, each with one image of normal features around their class's mean."""

    tested: tuple[int, ...]
    """Of each class. Without folds, twice as many more train."""
    features: int
    distance: float
    """Between two classes' means, in deviations."""
    folds: int = 1

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple("abcdefg"[: len(self.tested)])

    @property
    def means(self) -> np.ndarray:
        return self.distance / 2**0.5 * np.eye(len(self.tested), self.features)

    def patients(self) -> tuple[np.ndarray, np.ndarray]:
        """Each one's label, and the fold that tests them; -1 for one who only trains."""
        labels = np.repeat(np.arange(len(self.tested)), self.tested)
        folds = np.arange(len(labels)) % self.folds
        if self.folds > 1:
            return labels, folds
        return np.tile(labels, 3), np.append(folds, np.full(2 * len(labels), -1))

    def drawn(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.means[labels] + rng.normal(size=(len(labels), self.features))


class Head(NamedTuple):
    weights: np.ndarray
    centre: np.ndarray

    @classmethod
    def fitted(cls, features: np.ndarray, labels: np.ndarray) -> "Head":
        """By ridge regression, with the classes weighted alike and a penalty of the width."""
        counts, width = np.bincount(labels), features.shape[1]
        share = len(labels) / len(counts) / counts[labels]
        centre = np.average(features, axis=0, weights=share)
        weighted = (features - centre).T * share
        gram = weighted @ (features - centre) + width * np.eye(width)
        return cls(np.linalg.solve(gram, weighted @ np.eye(len(counts))[labels]), centre)

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return special.softmax(4 * (features - self.centre) @ self.weights, axis=1)

    def true_auc(self, task: Task) -> float:
        """Exactly, for two classes."""
        direction = self.weights[:, 1] - self.weights[:, 0]
        distance = (task.means[1] - task.means[0]) @ direction / np.linalg.norm(direction)
        return float(special.ndtr(distance / 2**0.5))


def _estimated(task: Task, features: np.ndarray, heads: Sequence[Head]) -> dict[str, Estimate]:
    """From one site's test patients, each scored by their fold's head."""
    labels, folds = task.patients()
    scores = np.array([head.probabilities(features) for head in heads])
    (at,) = np.nonzero(folds >= 0)
    columns = {"group": at, "label": np.array(task.classes)[labels[at]], FOLD: folds[at]}
    rows = pd.DataFrame(columns | probability_columns(scores[folds[at], at], task.classes))
    return estimate(rows, Classes(task.classes, task.classes[1]), 200)


def _heads(task: Task, features: np.ndarray) -> list[Head]:
    """For each fold, from the other patients."""
    labels, folds = task.patients()
    return [Head.fitted(features[folds != f], labels[folds != f]) for f in range(task.folds)]


Trial = tuple[str, float, float, float, float]
"""A figure's name, its value, the ends of its interval, and the truth."""


def _trial(name: str, found: Estimate, truth: float) -> Trial:
    return name, found.value, *found.interval, truth


def summary(trials: Iterator[Trial]) -> pd.DataFrame:
    """`width` is the mean width over the least that holds the truth in 95% of these trials."""
    table = pd.DataFrame(trials, columns=["figure", "value", "low", "high", "truth"]).dropna()

    def of_figure(own: pd.DataFrame) -> pd.Series:
        needed = np.ptp((own["value"] - own["truth"]).quantile([0.025, 0.975]))
        covered = own["truth"].between(own["low"], own["high"]).mean()
        return pd.Series({"coverage": covered, "width": (own["high"] - own["low"]).mean() / needed})

    return table.groupby("figure", sort=False).apply(of_figure)


def one_site(task: Task, draws: int, names: Sequence[str]) -> Iterator[Trial]:
    """With folds, the truth is the mean of the folds' heads."""
    rng, (labels, _) = np.random.default_rng(0), task.patients()
    new_labels = np.repeat(
        np.arange(len(task.tested)), np.array(task.tested) * 8000 // sum(task.tested)
    )
    for draw in range(draws):
        if draw % 20 == 0:  # So that the luck of one population does not run through all trials.
            new = task.drawn(new_labels, rng)
        heads = _heads(task, features := task.drawn(labels, rng))
        target = Classes(task.classes, task.classes[1])
        scored = (target.scored(new_labels, np.log(head.probabilities(new))) for head in heads)
        truth = pd.DataFrame(exact_values(one, target, Evaluate()) for one in scored).mean()
        found = _estimated(task, features, heads)
        yield from (_trial(name, found[name], truth[name]) for name in names)


def federation(tasks: Sequence[Task], draws: int) -> Iterator[Trial]:
    """Each site's own head against one from all sites' patients."""
    rng, patients = np.random.default_rng(0), [task.patients() for task in tasks]
    labels, folds = np.hstack(patients)
    for _ in range(draws):
        features = [task.drawn(own, rng) for task, (own, _) in zip(tasks, patients, strict=True)]
        pooled = np.vstack(features)
        shared = [
            Head.fitted(pooled[folds != f], labels[folds != f]) for f in range(tasks[0].folds)
        ]
        alone, gains, truths = [], [], []
        for task, own in zip(tasks, features, strict=True):
            heads = _heads(task, own)
            before, after = (np.mean([h.true_auc(task) for h in one]) for one in (heads, shared))
            alone.append(_estimated(task, own, heads)["auc"])
            gains.append(_estimated(task, own, shared)["auc"] - alone[-1])
            truths.append((before, after - before))
            yield _trial(f"gain at a site of {task.tested[1]}", gains[-1], after - before)
        level, gain = np.mean(truths, axis=0)
        yield _trial("overall gain", mean_over_sites(gains), gain)
        yield _trial("mean AUC alone", mean_over_sites(alone), level)


def equal_sites(task: Task, count: int) -> pd.DataFrame:
    """Rows of a gain table for sites at which two methods are equally good.

    Their heads are fitted to the same patients, on features that share half of their noise.
    """
    rng, (labels, _), rows = np.random.default_rng(0), task.patients(), []
    for site in range(count):
        common, *own = rng.normal(size=(3, len(labels), task.features)) / 2**0.5
        views = (task.means[labels] + common + noise for noise in own)
        first, second = (_estimated(task, view, _heads(task, view))["auc"] for view in views)
        sizes = {"site": str(site), "rarest_class_groups": min(task.tested)}
        rows.append(sizes | (second - first).named("gain"))
    return pd.DataFrame(rows)


def false_verdicts(rows: pd.DataFrame, sites: int) -> float:
    """The share of reports, each of this many of these sites, in which any gains or loses."""
    overall = pd.DataFrame({"site": [ALL_SITES]})
    reports = (pd.concat([own, overall]) for _, own in rows.groupby(rows.index // sites))
    return float(np.mean([bool({GAINS, LOSES} & {*site_verdicts(r).values()}) for r in reports]))


def _shown(trials: dict[str, Iterator[Trial]]) -> bool:
    table = pd.concat({name: summary(own) for name, own in trials.items()})
    print(table.round(3).to_string(), flush=True)
    return bool(table["coverage"].min() >= 0.92 and table["width"].max() <= 1.3)


def folds() -> bool:
    tasks = {
        "stable head": Task((70, 30), 5, 1.5, 5),
        "wide features": Task((70, 30), 100, 1.5, 5),
        "weak signal": Task((140, 60), 50, 0.7, 5),
    }
    names = ("auc", "sensitivity", "specificity", "accuracy")
    return _shown({name: one_site(task, 800, names) for name, task in tasks.items()})


def macro() -> bool:
    tasks = {
        "3 even classes": Task((30, 30, 30), 20, 2),
        "3 uneven classes": Task((60, 25, 8), 20, 2),
        "7 even classes": Task((20,) * 7, 20, 2.5),
        "7 classes, 2 rare": Task((130, 25, 22, 12, 7, 3, 2), 20, 2.5),
        "3 classes in folds": Task((90, 40, 20), 50, 2, 5),
    }
    names = ("auc", "recall_macro", "precision_macro", "f1_macro")
    return _shown({name: one_site(task, 600, names) for name, task in tasks.items()})


def overall_gains(folds: int) -> bool:
    cases = {"2 sites": (20, 20), "4 sites": (10, 10, 20, 40), "10 sites": (10, 20) * 5}
    tasks = {name: [Task((3 * n, n), 30, 1.5, folds) for n in own] for name, own in cases.items()}
    return _shown({name: federation(own, 1000 // len(own) + 200) for name, own in tasks.items()})


def verdicts(folds: int) -> bool:
    rows = equal_sites(Task((60, 30), 30, 1.5, folds), 4000)
    shares = {sites: false_verdicts(rows, sites) for sites in (2, 4, 10)}
    for sites, share in shares.items():
        print(f"{sites} sites: a verdict in {share:.1%} of {len(rows) // sites:,} reports")
    return max(shares.values()) <= 0.06


CASES: dict[str, Callable[[], bool]] = {
    "folds": folds,
    "macro": macro,
    "gains": partial(overall_gains, 1),
    "gains-in-folds": partial(overall_gains, 5),
    "verdicts": partial(verdicts, 1),
    "verdicts-in-folds": partial(verdicts, 5),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"There is no case {', '.join(unknown)}. The cases are {', '.join(CASES)}.")
    for case in sys.argv[1:] or CASES:
        print(f"{case}: {'met' if CASES[case]() else 'MISSED'}", flush=True)
