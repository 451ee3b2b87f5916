"""`auto` on studies of masks, as cases of `make acceptance`."""

import logging
import resource
import time
from collections.abc import Iterator, Mapping
from typing import Any

import fedlens
from benchmarks.auto import data_folder
from benchmarks.common import scratch_project
from benchmarks.outcomes import at_least, shown
from fedlens.experiments.run import Run
from fedlens.progress import quiet

BY_FRAME = {"data.duplicates": "exact", "data.split.folds": None}
POLYPS = {"kvasir": "kvasir-seg", "clinicdb": "cvc-clinicdb"}
FIGURES = ("dice", "iou", "lesions_missed", "false_outlines")


def trained(sites: Mapping[str, str], settings: Mapping[str, Any]) -> Run:
    paths = {name: {"path": data_folder() / folder} for name, folder in sites.items()}
    with quiet(logging.ERROR):
        return fedlens.train(fedlens.load_params({"data": {"sites": paths}}, settings))


def gains(run: Run) -> dict[str, float]:
    with quiet(logging.ERROR):
        print(compared := fedlens.compare(run), flush=True)
    return compared.table.set_index("site")["gain"].to_dict()


def polyps() -> Iterator[bool]:
    """Run it by itself, since it is timed from an empty cache."""
    with scratch_project():
        began = time.perf_counter()
        gain = gains(run := trained(POLYPS, BY_FRAME))
        minutes = (time.perf_counter() - began) / 60
        gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"With its baselines: {minutes:.1f} min and {gigabytes:.2f} GB; targets 20 and 3")
        shown("Both sites", run, *FIGURES, "hd95_px")
        print(fedlens.audit_membership(run).attacks.head(4).iloc[:, :8].round(3).to_string())
    yield minutes < 20 and gigabytes < 3
    for site, target in (("kvasir", 0.9), ("clinicdb", 0.85)):
        yield at_least(f"Dice at {site}", run.metrics[f"site/{site}/test/dice"], target)
        yield at_least(f"Gain at {site}", gain[site], -0.01)


def polyps_by_video() -> Iterator[bool]:
    """No target. Folds test every video."""
    run = trained(POLYPS, {"data.split.folds": 3, "data.sites.kvasir.splits": "redraw"})
    by_site = fedlens.evaluate(run).metrics.query("scope == 'site' and metric == 'dice'")
    print(by_site.round(3).to_string(), flush=True)
    yield True


def polyps_elsewhere() -> Iterator[bool]:
    """The ridge head is the lesion head of a classifier, here without any noise."""
    for held_out in POLYPS:
        settings = BY_FRAME | {"data.hold_out": held_out}
        ours, ridge = (
            trained(POLYPS, settings | more).metrics["external/dice"]
            for more in ({}, {"train.gram_matrices": True})
        )
        print(f"Dice at {held_out}, trained at the other: {ours:.3f}; ridge head {ridge:.3f}")
        yield at_least("Lead", ours - ridge, 0.04)


def polyps_few_frames() -> Iterator[bool]:
    few = {"data.split.train_images": {"clinicdb": 30}, "evaluate.baselines": ["standalone"]}
    gain = gains(trained(POLYPS, BY_FRAME | few | {"data.split.test": 0.5}))
    yield at_least("Gain with 30 frames", gain["clinicdb"], 0.06)
    yield at_least("Gain of the large site", gain["kvasir"], -0.01)


def polyps_private() -> Iterator[bool]:
    """No target."""
    shown("Epsilon 8", trained(POLYPS, BY_FRAME | {"privacy.dp.epsilon": 8}), *FIGURES)
    shown("Ridge", trained(POLYPS, BY_FRAME | {"train.gram_matrices": False}), *FIGURES)
    yield True


def breast_masks() -> Iterator[bool]:
    run = trained({"busi": "busi"}, {"data.target.kind": "mask", "data.split.folds": 3})
    yield at_least("BUSI's Dice", shown("BUSI", run, *FIGURES, "empty_outlined")["dice"], 0.78)


def hippocampus_masks() -> Iterator[bool]:
    """No target."""
    run = trained({"a": "hippocampus"}, {"data.split.test": 0.25})
    shown("Hippocampus", run, "dice", "dice_1", "dice_2", "hd95_mm")
    yield True


CASES = (
    polyps, polyps_by_video, polyps_elsewhere, polyps_few_frames, polyps_private, breast_masks,
    hippocampus_masks,
)  # fmt: skip
