"""Whether intervals cover, planned samples have their power, and review finds wrong labels."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

import fedlens
from benchmarks.auto import AUTO, prepared
from benchmarks.common import busi_params, report
from benchmarks.coverage import Design, coverage, gain_found
from fedlens.evaluation.review import out_of_fold, ranked
from fedlens.experiments.plan import resolve
from fedlens.metrics.bounds import IntervalModel
from fedlens.progress import quiet, track

DRAWS, LEAST_COVERAGE, FLIP_DRAWS = 600, 0.92, 3
DESIGNS = [
    Design(5, 1, 0.8),
    Design(5, 4, 0.95, 2),
    Design(10, 1, 0.95),
    Design(10, 4, 0.8, 2),
    Design(20, 4, 0.95),
    Design(50, 1, 0.8),
    Design(50, 4, 0.9, 3),
]


def intervals() -> Iterator[bool]:
    names = [" ".join(f"{value:g}" for value in design) for design in DESIGNS]
    table = pd.concat([coverage(d, DRAWS) for d in track(DESIGNS, "Designs")], axis=1, keys=names)
    print("By positives, images each, AUC and overconfidence", table.round(3).to_string(), sep="\n")
    yield (met := bool(table.min(axis=None) >= LEAST_COVERAGE))
    print(f"Least coverage: {table.min(axis=None):.3f}: {'met' if met else 'MISSED'}", flush=True)


def sample_sizes() -> Iterator[bool]:
    rng, powers = np.random.default_rng(0), {}
    for auc, gain, correlation in ((0.85, 0.05, 0.8), (0.7, 0.1, 0.8), (0.9, 0.03, 0.9)):
        plan = fedlens.plan_sample(gain=gain, auc=auc, correlation=correlation).iloc[0]
        study = (int(plan["positives"]), (auc, auc + gain), correlation, rng)
        title = f"A gain of {gain} from {auc}, {plan['positives']:.0f} positives"
        powers[title] = plan["power"], np.mean([gain_found(*study) for _ in range(DRAWS)])
    for least, expected in ((0.8, 0.9), (0.9, 0.95), (0.7, 0.9)):
        plan = fedlens.plan_sample(sensitivity=least, expected=expected).iloc[0]
        found = rng.binomial(count := int(plan["positives"]), expected, 10 * DRAWS)
        lows = [
            IntervalModel("share", count).interval(k / count, np.nan)[0] for k in range(count + 1)
        ]
        shown = np.array(lows)[found] > least
        title = f"A sensitivity of {expected} above {least}, {count} positives"
        powers[title] = plan["power"], shown.mean()
    for title, (stated, power) in powers.items():
        yield (met := abs(power - stated) <= 0.05)
        print(f"{title}: power {power:.3f}, stated {stated:.3f}: {'met' if met else 'MISSED'}")


def flipped_labels() -> Iterator[bool]:
    params, cohort = prepared(busi_params(), AUTO)
    params, rows, found = resolve(params, cohort).params, cohort.manifest, []
    other = dict(zip(cohort.classes, reversed(cohort.classes), strict=True))

    def reviewed(labels: pd.Series) -> pd.DataFrame:
        with quiet(logging.ERROR):
            scored = out_of_fold(params, replace(cohort, manifest=rows.assign(label=labels)))
            return ranked(pd.concat(scored), cohort)

    for draw in range(FLIP_DRAWS):
        flipped = rows.sample(frac=0.05, random_state=draw)
        labels = flipped["label"].map(other).reindex(rows.index).fillna(rows["label"])
        top = reviewed(labels).head(len(rows) // 10)
        found.append(flipped["path"].isin(top["path"]).mean())
    yield report("Share of the flips in the top 10%", found, 0.7)
    ranks = reviewed(rows["label"]).set_index("path")["rank"]
    best = sorted(int(ranks[paths].min()) for paths in cohort.audit.conflicts)
    print(f"Of {len(rows)}, the first rank of each set of conflicting copies: {best}", flush=True)


CASES = (intervals, sample_sizes, flipped_labels)
