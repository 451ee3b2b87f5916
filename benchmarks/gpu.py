"""CUDA against the CPU, and beside plain Flower: `make bench CASES=gpu`.

It generates its images and uses random weights, so it needs no data and no network.
"""

import json
import os

import numpy as np
import torch

import fedlens
from benchmarks.common import scratch_project
from benchmarks.timing import BASELINE, TRAIN, timed

ROUNDS = 3
PARAMS = {
    "data": {"sites": {"a": {"synthetic": {"patients": 400}}}, "duplicates": "exact"},
    "model": {"weights": "random"},
    "train": {"rounds": ROUNDS},
}
CHECK = {"data.sites.a.synthetic.patients": 60, "train.optimizer": "sgd", "train.rounds": 1}


def beside_plain_flower() -> bool:
    """Whether CUDA agrees with the CPU. FEDLENS_BENCH_DEVICE=cpu tries this script without one."""
    device = os.environ.get("FEDLENS_BENCH_DEVICE", "cuda")
    if device == "cuda" and not torch.cuda.is_available():
        print("gpu: not run, since PyTorch finds no CUDA device.")
        return False
    with scratch_project():
        agrees = _agrees_with_the_cpu(device)
        manifest = fedlens.prepare(fedlens.load_params(PARAMS)).manifest
        split = manifest.query("split != 'val'").assign(site=manifest["client"])
        split[["path", "label", "site", "split"]].to_csv("split.csv", index=False)
        for freeze in ("full", "none"):
            overrides = {"model.freeze": freeze, "runtime.device": device}
            ours = timed(f"fedlens, freeze {freeze}", "-c", TRAIN, json.dumps([PARAMS, overrides]))
            options = (f"--freeze={freeze}", f"--rounds={ROUNDS}", f"--device={device}", "--random")
            theirs = timed(f"plain Flower, freeze {freeze}", str(BASELINE), "split.csv", *options)
            print(f"freeze {freeze}: {theirs.seconds / ours.seconds:.1f} times as fast")
    return agrees


def _agrees_with_the_cpu(device: str) -> bool:
    def probabilities(device: str, precision: str) -> np.ndarray:
        runtime = {"runtime": {"device": device, "precision": precision}}
        run = fedlens.train(fedlens.load_params(PARAMS, CHECK | runtime))
        return run.predictions["p_benign"].to_numpy()

    expected, agrees = probabilities("cpu", "float32"), True
    for precision, within in (("float32", 0.02), ("mixed", 0.15)):
        most = np.abs(probabilities(device, precision) - expected).max()
        print(f"{device}, {precision}: a probability differs from the CPU's by {most:.2g} at most")
        agrees &= bool(most <= within)
    return agrees
