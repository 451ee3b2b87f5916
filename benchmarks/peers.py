"""fedlens beside what a careful researcher would write in its place, as whole processes."""

import json
import shutil
from pathlib import Path
from statistics import median
from typing import Any

import fedlens
from benchmarks.daily import COMPARE
from benchmarks.timing import BASELINE, ROUNDS, TRAIN, timed

SCRIPT = Path(__file__).with_name("plain_script.py").absolute()
REPEATS = 3


def script(params: dict[str, Any]) -> bool:
    """The default study of BUSI, with five folds and both baselines, beside `plain_script.py`."""
    study = {"data": {"sites": params["data"]["sites"], "split": {"folds": 5}}}
    study |= {"runtime": {"device": "cpu"}}
    chosen = fedlens.plan_run(fedlens.load_params(study)).params
    folder = params["data"]["sites"]["busi"]["path"]
    peer = (str(SCRIPT), folder, chosen.model.backbone, str(chosen.data.image.size))
    cold, warm = [], []
    for repeat in range(REPEATS):  # In turn, since the machine's speed drifts.
        theirs = timed("the script", *peer).seconds
        for place in ("cache", "runs"):  # The project remembers the search for duplicates.
            shutil.rmtree(place, ignore_errors=True)
        for ratios, label, seed in ((cold, "empty", 2 * repeat), (warm, "warm", 2 * repeat + 1)):
            words = ("-c", COMPARE, json.dumps([study, {"data.split.seed": seed}]))
            ratios.append(theirs / timed(f"fedlens, {label} cache", *words).seconds)
    print(f"From an empty cache: {median(cold):.2f} times as fast; target 1.3, or 1 without bf16")
    print(f"From a warm cache, with a new split: {median(warm):.2f} times as fast; target 6")
    return median(cold) >= 1.3 and median(warm) >= 6


def cached_flower(params: dict[str, Any]) -> bool:
    """FedAvg on a frozen ResNet-18, beside a Flower app that also runs the backbone only once."""
    options = (str(BASELINE), "split.csv", f"--rounds={ROUNDS}", "--cached")
    words = ("-c", TRAIN, json.dumps([params, {"train.rounds": ROUNDS, "runtime.device": "cpu"}]))
    cold, warm = [], []
    for _ in range(REPEATS):
        shutil.rmtree("cache", ignore_errors=True)
        Path("features.pt").unlink(missing_ok=True)
        for ratios, label in ((cold, "empty"), (warm, "warm")):
            theirs = timed(f"Flower with cached features, {label} cache", *options)
            ratios.append(theirs.seconds / timed(f"fedlens, {label} cache", *words).seconds)
    print(f"Beside that Flower: {median(cold):.2f} times as fast, and {median(warm):.2f} when warm")
    return min(median(cold), median(warm)) >= 1
