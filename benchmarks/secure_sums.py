"""What secure aggregation adds to a run that trains ResNet-18's last stage on BUSI."""

import json
import statistics
import time
from typing import Any
from unittest.mock import patch

import numpy as np

import fedlens
from fedlens.data.images.store import image_refs
from fedlens.experiments.rounds import Outcome
from fedlens.experiments.simulation import simulate
from fedlens.methods.gradient import updates
from fedlens.models.engine import Engine
from fedlens.progress import quiet

MOST_OVERHEAD, ROUNDS = 0.05, 2


def measure(params: dict[str, Any], secure: bool) -> tuple[Outcome, float]:
    """A run, and its seconds outside local training."""
    settings = {"model.freeze": "most", "train.rounds": ROUNDS, "runtime.device": "cpu"}
    loaded = fedlens.load_params(params, settings | {"privacy.secure_aggregation": secure})
    honest, training = updates.train_locally, []

    def timed_training(*arguments: Any) -> float:
        began = time.perf_counter()
        loss = honest(*arguments)
        training.append(time.perf_counter() - began)
        return loss

    with quiet(), patch.object(updates, "train_locally", timed_training):
        cohort = fedlens.prepare(loaded)
        engine = Engine(loaded, len(cohort.classes))
        images = image_refs(cohort.manifest)
        engine.warm((image, view) for image in images for view in (0, 1))
        outcome = simulate(loaded, cohort, engine)
    return outcome, outcome.history["seconds"].sum() - sum(training)


def overhead(params: dict[str, Any]) -> bool:
    """Local training is the same work in both, and drifts by more than 5%, so it is timed apart."""
    runs: dict[bool, list[tuple[Outcome, float]]] = {False: [], True: []}
    for secure in (False, True, True, False):
        runs[secure].append(measure(params, secure))
    figures = {}
    for secure, own in runs.items():
        histories = [outcome.history for outcome, _ in own]
        figures["secure" if secure else "plain"] = {
            "seconds a round": statistics.mean(h["seconds"].mean() for h in histories),
            "of them outside training": statistics.mean(rest for _, rest in own) / ROUNDS,
            "MB a round": (histories[0]["bytes/up"] + histories[0]["bytes/down"]).mean() / 1e6,
        }
    plain, secure = figures.values()
    added = secure["of them outside training"] - plain["of them outside training"]
    share = added / plain["seconds a round"]
    scores = (own[0][0].predictions["p_malignant"] for own in runs.values())
    print(json.dumps({k: {n: round(v, 2) for n, v in f.items()} for k, f in figures.items()}))
    print(f"Largest change in a predicted probability: {np.abs(np.subtract(*scores)).max():.2g}")
    met = share < MOST_OVERHEAD
    print(f"Secure aggregation adds {share:.1%}; target 5%: {'met' if met else 'MISSED'}")
    return met
