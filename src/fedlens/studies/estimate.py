"""How long runs will take, from a few timed steps of each model on this machine."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from fedlens.data.cohort import Cohort
from fedlens.data.images.augment import FIRST_FRESH_VIEW, AugmentedImage, view_numbers
from fedlens.data.images.masks import with_usable_masks
from fedlens.data.images.true_masks import by_frame
from fedlens.experiments.plan import with_encoding
from fedlens.federation.examples import Examples
from fedlens.methods.gradient.local_training import train_locally
from fedlens.methods.gradient.loss import case_losses
from fedlens.methods.gradient.strategies import create_strategy
from fedlens.methods.gradient.strategy import LocalRound
from fedlens.methods.lesion.masked_images import MaskedImages
from fedlens.models.engine import Engine, cached_views, views_to_cache
from fedlens.models.inference import EVALUATION_BATCH
from fedlens.params import Params, load_params
from fedlens.params.schedule import Levels, all_levels, plan_round

# Not timed: scoring and storing a run, and packing a message, in seconds; and how often a
# client's arrays are copied in a round, counting the server's side and the checkpoint.
_PER_RUN, _PER_CLIENT_ROUND, _COPIES = 1.0, 0.01, 20
_QUICK_STEP, _QUICK_STEPS = 0.05, 20
_PRIVATE_IMAGES, _MASKS = 16, 8


@dataclass(frozen=True)
class Costs:
    step: float
    scoring_an_image: float
    client_round: float


class Estimator:
    """It remembers which activations earlier runs will have cached."""

    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}
        self._will_be_cached: set[tuple[str, AugmentedImage]] = set()
        self._will_be_summed: set[object] = set()
        self._build_seconds = 0.0
        self._will_be_stored: set[object] = set()
        self.model_bytes = 0
        """What the models of the runs that were added will take on disk."""

    def engine(self, params: Params, cohort: Cohort) -> Engine:
        parts = (
            params.model,
            params.data.image,
            params.runtime,
            all_levels(params),
            cohort.classes,
            cohort.data.encoding,
        )
        if (key := repr(parts)) not in self._engines:
            self._engines.clear()
            began = time.perf_counter()
            self._engines[key] = Engine(
                with_encoding(params, cohort.data.encoding), len(cohort.classes)
            )
            self._build_seconds = time.perf_counter() - began
        return self._engines[key]

    def seconds(self, params: Params, cohort: Cohort, runs: int) -> float:
        """Estimate the time of this many runs that differ in their seed or fold."""
        engine, train, manifest = self.engine(params, cohort), params.train, cohort.manifest
        rows = manifest[manifest["split"] == "train"]
        sizes = (by_frame(rows) if params.segments else rows).groupby("client").size()
        held_out = Counter(manifest["split"])
        # A short last batch costs between its share of a step and a whole one.
        steps = sum(n / train.batch_size + math.ceil(n / train.batch_size) for n in sizes) / 2
        if params.privacy.dp:  # Its cost goes by the image, and its batches are too large to try.
            steps = sum(sizes) / _PRIVATE_IMAGES
        plans = [plan_round(params, number) for number in range(1, train.last_round + 1)]
        each, once = _PER_RUN + self._build_seconds, 0.0
        for levels in all_levels(params):
            engine.load({}, levels)
            once += self._caching(engine, params, cohort)
            costs = _measure(engine, params, cohort, levels)
            in_stage = [plan for plan in plans if plan.levels == levels]
            epochs = 0 if not train.in_rounds else sum(plan.local_epochs for plan in in_stage)
            each += train.fraction * (
                epochs * steps * costs.step + len(in_stage) * len(sizes) * costs.client_round
            )
            each += (len(in_stage) * held_out["val"] + held_out["test"]) * costs.scoring_an_image
        own_weights = any(branch.weights == "random" for branch in params.model.branches)
        return runs * each + once * (runs if own_weights else 1)

    def lesion_seconds(self, params: Params, cohort: Cohort) -> float:
        """Estimate the time of one run's lesion sums.

        Each set of masks counts once, as it is cached.
        """
        engine, training = self.engine(params, cohort), cohort.manifest.query("split == 'train'")
        engine.load({}, all_levels(params)[0])

        def add_up(rows: pd.DataFrame) -> None:
            MaskedImages(rows, engine, params, cohort.classes).add_up()

        seconds = 0.0
        for _, own in training.groupby("client"):
            rows = with_usable_masks(own, 0, params.model.most_masks)
            digests = frozenset(rows["digest"])
            key = (*(feed.name for feed in engine.feeds), cached_views(params), digests)
            if digests and key not in self._will_be_summed:
                self._will_be_summed.add(key)
                add_up(few := rows.head(_MASKS))  # The first time may fill the cache.
                seconds += _timed(add_up, few) * len(rows) / len(few)
        return seconds

    def add_models(self, runs: Sequence[Params], cohort: Cohort) -> None:
        """Add to `model_bytes`. Frozen weights are stored once, or once for each seed if random."""
        engine, model = self.engine(runs[0], cohort), runs[0].model
        is_random = any(branch.weights == "random" for branch in model.branches)
        frozen = {(repr(model), engine.least_frozen_stage, is_random and run.seed) for run in runs}
        copies, trained = len(frozen - self._will_be_stored), engine.trainable_parameters
        self._will_be_stored |= frozen
        self.model_bytes += 4 * (len(runs) * trained + copies * (engine.parameters - trained))

    def _caching(self, engine: Engine, params: Params, cohort: Cohort) -> float:
        views, seconds = views_to_cache(cohort.manifest, params), 0.0
        for feed in engine.feeds:
            missing = [v for v in feed.missing(views) if (feed.name, v) not in self._will_be_cached]
            self._will_be_cached.update((feed.name, view) for view in missing)
            if sample := missing[: feed.chunk]:
                seconds += _timed(feed.warm, sample) * math.ceil(len(missing) / feed.chunk)
        return seconds


def _measure(engine: Engine, params: Params, cohort: Cohort, levels: Levels) -> Costs:
    size = _PRIVATE_IMAGES if params.privacy.dp else params.train.batch_size
    rows = cohort.manifest.query("split == 'train'").head(size)
    examples = Examples.of(rows, cohort.target, params.data.image)
    start = engine.untrained[levels]

    def steps(count: int) -> None:
        if not start.parameters:  # The ridge head of masks takes no steps.
            return
        short = load_params(params, {"train.local_epochs": count, "train.stages": []})
        plan = replace(plan_round(short, 1), levels=levels, lr=1e-9, backbone_lr=1e-9)
        local = LocalRound(
            engine.network,
            start.parameters | start.buffers,
            loss=case_losses(cohort.target, params.train),
        )
        work = (engine, create_strategy(params.train), local, examples, short, plan)
        if params.privacy.dp:
            from fedlens.methods.gradient.dp_sgd import train_privately
            from fedlens.privacy.accounting import Charge
            from fedlens.privacy.noise import Keystream
            from fedlens.privacy.spending import Units

            train_privately(
                *work, Units.of(examples.rows, "image"), Charge(1.0, 1.0, count), Keystream()
            )
        else:
            train_locally(*work, 0)

    if (numbers := view_numbers(params.data.augment)).start < FIRST_FRESH_VIEW:
        engine.warm((image, number) for image in examples.images for number in numbers)
    steps(1)  # The first one sets the kernels up.
    step = _timed(steps, 1)
    if step < _QUICK_STEP:
        step = _timed(steps, _QUICK_STEPS) / _QUICK_STEPS
    few = rows.head(EVALUATION_BATCH)
    engine.scores(few, cohort.target)  # It fills the cache.
    copying = _timed(lambda: [array.copy() for array in start.arrays.values()])
    scoring = _timed(engine.scores, few, cohort.target) / len(few)
    return Costs(step, scoring, _PER_CLIENT_ROUND + _COPIES * copying)


def _timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began
