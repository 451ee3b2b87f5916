"""The cases of `make bench` that are about many runs, and about many clients."""

import json
import shutil
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.timing import BASELINE, ROUNDS, TRAIN, timed

ABLATE = (
    "import fedlens, json, sys; "
    "sys.exit(len(fedlens.ablate(fedlens.load_params(*json.loads(sys.argv[1]))).failures))"
)
STRATEGIES, EPOCHS = ["fedavg", "fedprox", "fedadagrad", "fedyogi", "fedmri"], [2, 5, 10]
GRID_TARGET = 200
BASELINE_LENGTHS = [(1, 2), (2, 2), (1, 5)]
"""Rounds and epochs: enough to tell the start, a round and an epoch apart."""

CLIENTS = (10, 100, 1000)
MANY_PATIENTS = {"data": {"sites": {"generated": {"synthetic": {"patients": 2600}}}}}
SCALED = {"head, 20 rounds": ("full", 20), "last stage, 1 round": ("most", 1)}
MOST_MB_PER_CLIENT = 1


def grid(params: dict[str, Any]) -> bool:
    shutil.rmtree("cache")
    axes = {"train.strategy": STRATEGIES, "train.local_epochs": EPOCHS}
    overrides = {"ablation.axes": axes, "train.rounds": ROUNDS, "runtime.device": "cpu"}
    ours = timed("fedlens, the grid, empty cache", "-c", ABLATE, json.dumps([params, overrides]))
    seconds = [
        timed(
            f"plain Flower, {rounds} round(s) of {epochs} epochs",
            *(str(BASELINE), "split.csv", f"--rounds={rounds}", f"--epochs={epochs}"),
        ).seconds
        for rounds, epochs in BASELINE_LENGTHS
    ]
    costs = np.linalg.solve(
        [[1, rounds, rounds * epochs] for rounds, epochs in BASELINE_LENGTHS], seconds
    )
    theirs = sum(costs @ [1, ROUNDS, ROUNDS * epochs] for _, epochs in product(STRATEGIES, EPOCHS))
    print(
        f"\nThe grid: {ours.seconds:.0f} s and {ours.peak_gb:.2f} GB, against {theirs:,.0f} s "
        f"for plain Flower, extended: {theirs / ours.seconds:.0f}x (target {GRID_TARGET}x)"
    )
    return theirs / ours.seconds >= GRID_TARGET


def clients(_: dict[str, Any]) -> bool:
    common = {"data.image.size": 32, "data.duplicates": "exact", "train.local_epochs": 1}
    common |= {"runtime.device": "cpu", "data.augment.recipe": "none"}
    rows = []
    for title, (freeze, rounds) in SCALED.items():
        settings = common | {"model.freeze": freeze}
        filling = json.dumps([MANY_PATIENTS, settings | {"train.rounds": 1}])
        timed(f"{title}: filling the cache", "-c", TRAIN, filling)
        for count in CLIENTS:
            own = settings | {"train.rounds": rounds, "data.partition.clients": count}
            found = timed(
                f"{title}, {count} clients", "-c", TRAIN, json.dumps([MANY_PATIENTS, own])
            )
            rows.append(
                {"trains": title, "clients": count, "s": found.seconds, "GB": found.peak_gb}
            )
    table = pd.DataFrame(rows)
    ends = table.groupby("trains")["GB"].agg(["first", "last"])
    growth = 1000 * (ends["last"] - ends["first"]).max() / (CLIENTS[-1] - CLIENTS[0])
    print(f"\n{table.round(2).to_string(index=False)}")
    print(f"Memory grows by at most {growth:.2f} MB for each client; ResNet-18 has 45 MB.")
    return growth < MOST_MB_PER_CLIENT
