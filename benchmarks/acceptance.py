"""The quality targets: `make acceptance`. Each seed redraws the split, or the synthetic data."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import fedlens
from benchmarks.common import busi_params, scratch_project
from fedlens.experiments.final_metrics import final_metrics
from fedlens.experiments.simulation import simulate
from fedlens.models.engine import Engine
from fedlens.progress import quiet, track

DEMO = Path(__file__).parents[1].absolute() / "params" / "demo.yaml"
BUSI_SEEDS, DEMO_SEEDS = 50, 10
BUSI_TARGETS: dict[str, tuple[dict[str, Any], float]] = {
    "BUSI test AUC, ResNet-18, FedAvg, 2 stratified clients": ({}, 0.84),
    "The same, with only identical files grouped": ({"data.duplicates": "exact"}, 0.84),
}


def metrics_of(source: Any, overrides: Mapping[str, Any]) -> dict[str, float]:
    params = fedlens.load_params(source, overrides)
    with quiet():
        cohort = fedlens.prepare(params)
        outcome = simulate(params, cohort, Engine(params, len(cohort.classes)))
    return final_metrics(outcome, cohort, resamples=100)


def report(title: str, values: list[float], target: float) -> bool:
    mean = float(np.mean(values))
    low, high = stats.t.interval(0.95, len(values) - 1, mean, stats.sem(values))
    print(
        f"{title}: {mean:.3f} (95% interval {low:.3f} to {high:.3f}, {len(values)} seeds); "
        f"target {target}: {'met' if mean >= target else 'MISSED'}",
        flush=True,
    )
    return mean >= target


def small_site_gain(seed: int) -> float:
    sites = fedlens.load_params(DEMO).data.sites
    redrawn = {"seed": seed} | {f"data.sites.{site}.synthetic.seed": seed for site in sites}
    federated, alone = (
        metrics_of(DEMO, redrawn | {"train.strategy": strategy})["site/rural/test/auc"]
        for strategy in ("fedavg", "standalone")
    )
    return federated - alone


def main() -> None:
    busi, met = busi_params(), []
    with scratch_project():
        for title, (overrides, target) in BUSI_TARGETS.items():
            aucs = [
                metrics_of(busi, overrides | {"seed": seed, "data.split.seed": seed})["test/auc"]
                for seed in track(range(BUSI_SEEDS), "BUSI")
            ]
            met.append(report(title, aucs, target))
        gains = [small_site_gain(seed) for seed in track(range(DEMO_SEEDS), "Demo")]
        met.append(report("Synthetic demo, the small site's AUC gain by federating", gains, 0.05))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
