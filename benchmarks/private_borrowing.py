"""Whether a site gains by borrowing under DP, as cases of `make acceptance`.

Each draw has a new split and new noise. A site is compared with its own best head without noise.
"""

from collections.abc import Iterator
from dataclasses import replace
from unittest.mock import patch

import pandas as pd

import fedlens
from benchmarks.common import report, with_interval
from benchmarks.joining import data_of, draws, trained
from fedlens.data.splits import beyond_limits
from fedlens.experiments.baselines import baseline_params
from fedlens.methods.base import Federation
from fedlens.methods.borrow import HEADS, SUPPORT
from fedlens.methods.private_borrow import BorrowNoisyHeads, NoisyHead, PrivateBorrow
from fedlens.models.checkpoint import Arrays, Checkpoint

EPSILONS, SMALL, LEAST_GAIN, MOST_LOSS = (4, 1), 80, 0.025, 0.005
SKIN_DRAWS = 10


class BesideTheFirst(PrivateBorrow):
    """Each site borrows what the others lent in the first run, so one run tests all small ones."""

    lent: dict[str, Arrays]

    def fit(self, federation: Federation) -> Checkpoint:
        sent = {name: reply.arrays for name, reply in federation.sites.ask(NoisyHead()).items()}
        self.lent.update(sent | self.lent)
        for name, own in sent.items():
            parts = (self.lent | {name: own}).values()
            heads, support = (sum(part[key] for part in parts) for key in (HEADS, SUPPORT))
            federation.sites.where(lambda member, name=name: member.name == name).ask(
                BorrowNoisyHeads(
                    model=federation.arrays, round=federation.round, total=heads, support=support
                )
            )
        return federation.with_head(heads / support)


def private_gains(preset: str, count: int, more: dict[str, object]) -> Iterator[pd.DataFrame]:
    """Yield each draw's AUCs, by site and size."""
    for params, full, engine in draws(data_of(preset), {"privacy.dp.epsilon": 4} | more, count):
        cut = params.data.split.model_copy(update={"train_images": SMALL})
        small = replace(full, manifest=full.manifest[~beyond_limits(full.manifest, cut)])
        sizes, alone = {"full": full, "small": small}, baseline_params(params, "standalone")
        aucs = {"alone": pd.concat({n: trained(alone, one, engine) for n, one in sizes.items()})}
        for epsilon in EPSILONS:
            private = fedlens.load_params(params, {"privacy.dp.epsilon": epsilon})
            with patch.multiple(PrivateBorrow, fit=BesideTheFirst.fit, lent={}, create=True):
                by_size = {size: trained(private, one, engine) for size, one in sizes.items()}
            aucs[f"epsilon {epsilon}"] = pd.concat(by_size)
        yield pd.DataFrame(aucs).rename_axis(["size", "site"])


def judged(by_draw: Iterator[pd.DataFrame]) -> Iterator[bool]:
    aucs = pd.concat(dict(enumerate(by_draw)), names=["draw"])
    print(aucs.groupby(["size", "site"]).mean().round(3), flush=True)
    gains = aucs.sub(aucs.pop("alone"), axis=0)
    for (size, site), own in gains.groupby(["size", "site"]):
        yield report(f"Gain at {site}, {size}, epsilon 4", own["epsilon 4"], -MOST_LOSS)
        print(f"  At epsilon 1: {with_interval(own['epsilon 1'])}", flush=True)
    small = gains.xs("small", level="size").groupby("draw").mean()
    yield report("Mean gain of the small sites, epsilon 4", small["epsilon 4"], LEAST_GAIN)
    print(f"  At epsilon 1: {with_interval(small['epsilon 1'])}", flush=True)


def private_ultrasound() -> Iterator[bool]:
    return judged(private_gains("ultrasound", 20, {}))


def private_skin() -> Iterator[bool]:
    return judged(private_gains("skin", SKIN_DRAWS, {}))


def private_without_masks() -> Iterator[bool]:
    for preset in ("ultrasound", "skin"):
        yield from judged(private_gains(preset, SKIN_DRAWS, {"model.features": ["layers"]}))


CASES = (private_ultrasound, private_skin, private_without_masks)
