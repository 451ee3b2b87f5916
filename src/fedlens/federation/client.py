"""A site, and the ClientApp that answers for it. It keeps nothing in memory between messages."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd
import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedlens.data.images.masks import with_usable_masks
from fedlens.data.images.store import image_refs
from fedlens.errors import FederationError
from fedlens.federation.masked_images import MaskedImages
from fedlens.federation.memory import SiteMemory
from fedlens.federation.quantization import quantize
from fedlens.federation.records import IN_SECURE_SUM, pack, unpack
from fedlens.federation.server import agreement
from fedlens.federation.tasks import TASKS, Reads
from fedlens.metrics.classification import ROUND_METRICS, score
from fedlens.metrics.validation_counts import (
    class_cells,
    own_scores,
    reportable,
    rounded,
    validation_counts,
)
from fedlens.models.checkpoint import Arrays, all_finite, prefixed, under
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.schedule import RoundPlan, plan_fine_tuning, plan_round
from fedlens.progress import log
from fedlens.seeds import generator
from fedlens.storage.files import signature
from fedlens.strategies import create_strategy, personal_keys, unsent_keys
from fedlens.strategies.base import Strategy, weighted_update
from fedlens.strategies.closed_form import (
    aucs_when_left_out,
    feature_products,
    head_inputs,
    head_losses,
    logits_when_left_out,
)
from fedlens.strategies.fedavg import FedAvg
from fedlens.strategies.lesion import weighted_lesion_heads
from fedlens.strategies.own_head import TrainingSet
from fedlens.strategies.protocol import CLASS_COUNTS, EXTRA, REMEMBERS, Handlers, Reply, Report
from fedlens.strategies.standardize import feature_moments
from fedlens.training.local_round import LocalRound, LocalRule
from fedlens.training.loop import Examples, site_class_weights, train_locally

_OWN_LAYERS, _FINE_TUNED = "model", "fine-tuned"
OWN_LEFT_OUT, SHARED_LEFT_OUT = "own-left-out", "shared-left-out"
_BATCHES_IN_A_PRODUCT = 32


class Site:
    def __init__(
        self,
        name: str,
        rows: pd.DataFrame,
        classes: Sequence[str],
        params: Params,
        engine: Engine,
        memory: SiteMemory,
        min_count: int | None = None,
    ) -> None:
        """`min_count` is that of a real site's policy."""
        self.name, self._rows, self._classes, self._params = name, rows, classes, params
        self._engine, self._memory = engine, memory
        self._min_count = min_count
        self.released = released_rows(rows, params, min_count)
        """The images that its replies may depend on."""
        self._train, self._val = (self._examples(self._split(name)) for name in ("train", "val"))

    def handlers(self, more: Handlers | None = None) -> Handlers:
        """`more` are those of a real site."""
        return {
            "describe": self.describe,
            "resume": self.resume,
            "count_classes": self.count_classes,
            "lesion_products": self.lesion_products,
            "lesion_heads": self.lesion_heads,
            "healthy_peaks": self.healthy_peaks,
            "moments": self.moments,
            "products": self.products,
            "leave_out": self.leave_out,
            "leave_groups_out": self.leave_groups_out,
            "try_heads": self.try_heads,
            "train": self.train,
            "validate": self.validate,
            "fine_tune": self.fine_tune,
            **(more or {}),
        }

    def describe(self, arrays: Arrays, config: Report) -> Reply:
        counts = {"train": len(self._train), "val": len(self._val)}
        agreed = agreement(self._classes, self._engine.frozen_digest)
        return Reply(report={"name": self.name, **counts, **agreed})

    def resume(self, arrays: Arrays, config: Report) -> Reply:
        """To go on from nothing would give another model, or too small an epsilon."""
        if lost := self._lost(config):
            raise FederationError(
                f"Site '{self.name}' has lost {lost}, so the run cannot go on. Restore its folder "
                "from a copy, or delete the run's folder under runs/unfinished to begin anew. Any "
                "epsilon that it spent stays spent."
            )
        return Reply()

    def parts(self, task: str, config: Report) -> list[bool]:
        """For each part of this task's sum, whether the site really adds to it."""
        if TASKS[task].reads_masks:
            return [not self.with_masks.empty]
        split = "train" if TASKS[task].reads is Reads.TRAINING else config.get("split", "val")
        return [*map(set(self._split(str(split))["label"]).__contains__, self._classes)]

    @cached_property
    def with_masks(self) -> pd.DataFrame:
        """The images that the lesion head is fitted on."""
        most = self._params.model.most_masks
        return with_usable_masks(self._split("train"), self._min_count or 0, most)

    def count_classes(self, arrays: Arrays, config: Report) -> Reply:
        return Reply({CLASS_COUNTS: self._class_counts(self._train)})

    @cached_property
    def _masked(self) -> MaskedImages:
        if self.with_masks.empty and self._split("train")["masks"].notna().any():
            log.warning(
                f"Fewer than {self._min_count} training groups have masks, so none is used."
            )
        return MaskedImages(self.with_masks, self._engine, self._params)

    def lesion_products(self, arrays: Arrays, config: Report) -> Reply:
        self._load({}, 1, {})
        return self._finite(self._masked.products())

    def lesion_heads(self, arrays: Arrays, config: Report) -> Reply:
        self._load({}, 1, {})
        heads = self._masked.noisy_heads(_noise_secret(self.with_masks))
        channels = self._engine.network.lesion_channels
        return self._finite(weighted_lesion_heads(channels, heads, len(self.with_masks)))

    def healthy_peaks(self, arrays: Arrays, config: Report) -> Reply:
        self._load(arrays, 1, {})
        return self._finite({"peaks": self._masked.healthy_peaks(self._min_count or 0)})

    def moments(self, arrays: Arrays, config: Report) -> Reply:
        self._load(arrays, 1, {})
        batches = self._engine.features(self._train.images)
        return self._finite(feature_moments(batch.cpu().numpy() for batch in batches))

    def products(self, arrays: Arrays, config: Report) -> Reply:
        return self._finite(feature_products(self._training_batches(arrays)))

    def leave_out(self, arrays: Arrays, config: Report) -> Reply:
        own = list(self._training_batches(arrays))
        return self._finite(aucs_when_left_out(own, **under(EXTRA, arrays)))

    def leave_groups_out(self, arrays: Arrays, config: Report) -> Reply:
        rows, batches = self._split("train"), self._training_batches(arrays)
        logits = logits_when_left_out(
            batches, pd.factorize(rows["group"])[0], **under(EXTRA, arrays)
        )
        self._keep_left_out(SHARED_LEFT_OUT, rows, logits)
        return Reply()

    def try_heads(self, arrays: Arrays, config: Report) -> Reply:
        self._load(arrays, 1, {})
        batches = self._regression_batches(self._val, arrays)
        losses = head_losses(batches, **under(EXTRA, arrays))
        if self._min_count and not config.get(IN_SECURE_SUM):
            losses = {key: rounded(array, bits=12) for key, array in losses.items()}
        return self._finite(losses)

    def train(self, arrays: Arrays, config: Report) -> Reply:
        network, number = self._engine.network, int(config["round"])
        strategy, position = create_strategy(self._params.train), int(config["position"])
        personal = personal_keys(strategy, self._params.train, network)
        remembered = self._memory.recall(number - 1)
        own = under(_OWN_LAYERS, remembered)
        unshared = {key: array for key, array in own.items() if key in personal}
        plan = self._load(arrays, number, unshared)
        local = self._local_round(arrays | unshared, plan, under(EXTRA, remembered))
        report = self._optimise(strategy, local, plan, position)
        with torch.no_grad():
            extra = strategy.finish(local)

        trained = network.checkpoint()
        if rule := strategy.own_rule():
            self._load(arrays, number, own)
            self._optimise(rule, local, plan, position)
            own |= self._trained_arrays()
        else:
            own |= {key: array for key, array in trained.arrays.items() if key in personal}
        self._finite(own)
        sent = trained.without(unsent_keys(strategy, self._params, network))
        update = weighted_update(local.start_arrays, sent, self._weight(), extra)
        self._finite(update)
        if bits := self._params.train.quantized_bits:
            rng = generator(self._params.seed, position, number, "rounding")
            update = quantize(update, sent.buffers.keys(), bits, rng)
        remembered = prefixed(_OWN_LAYERS, own) | prefixed(EXTRA, local.memory)
        self._memory.keep(remembered, number, int(config["kept_round"]))
        return Reply(update, report | self._remembers(number))

    def fine_tune(self, arrays: Arrays, config: Report) -> Reply:
        number = int(config["round"])
        own, plan = self.own_layers(number), plan_fine_tuning(self._params, number, self.name)
        self._load(arrays, number, own)
        local = self._local_round(arrays | own, plan, {})
        self._optimise(FedAvg(Strategy.Options()), local, plan, int(config["position"]))
        self._memory.keep_named(_FINE_TUNED, self._finite(own | self._trained_arrays()).arrays)
        return Reply()

    def validate(self, arrays: Arrays, config: Report) -> Reply:
        number = int(config["round"])
        self._load(arrays, number, self.own_layers(number))
        labels, probabilities = self._val.labels, self._engine.probabilities(self._val.images)
        self._finite({"probabilities": probabilities})
        metrics, cells = score(labels, probabilities), None
        if self._min_count and not config.get(IN_SECURE_SUM):
            keys, groups = own_scores(labels, probabilities), self._split("val")["group"].to_numpy()
            cells = class_cells(keys, labels, groups, self._min_count)
        counts = validation_counts(labels, probabilities, cells)
        return Reply(counts, {name: metrics[name] for name in ROUND_METRICS})

    def own_layers(self, after_round: int) -> Arrays:
        """What this site has trained for itself. No task asks for it."""
        return under(_OWN_LAYERS, self._memory.recall(after_round))

    def final_layers(self, kept_round: int) -> Arrays:
        """What its own model has in place of the kept one's, once the run is over."""
        return self._memory.recall_named(_FINE_TUNED) or self.own_layers(kept_round)

    def left_out(self, shared: bool) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the training rows with left-out logits, and those: of its own or the shared model.

        Only a head that was solved for has any, and only if it has not trained on since.
        """
        train, recall = self._params.train, self._memory.recall_named
        found = (
            recall(SHARED_LEFT_OUT) if shared else recall(OWN_LEFT_OUT) or recall(SHARED_LEFT_OUT)
        )
        if not (found and train.closed_form_only and (shared or not train.fine_tunes)):
            return self._rows[:0], np.zeros((0, len(self._classes)))
        rows = self._rows[self._rows["split"] == "train"].iloc[found["places"]]
        is_released = rows.index.isin(self.released.index)
        return rows[is_released], found["logits"][is_released]

    def _keep_left_out(self, name: str, rows: pd.DataFrame, logits: np.ndarray) -> None:
        places = self._rows.index[self._rows["split"] == "train"].get_indexer(rows.index)
        self._memory.keep_named(name, {"places": places, "logits": np.ascontiguousarray(logits)})

    def _keep_own_layers(self, arrays: Arrays, number: int) -> None:
        self._memory.keep(prefixed(_OWN_LAYERS, self._finite(arrays).arrays), number, number)

    def _local_round(self, arrays: Arrays, plan: RoundPlan, memory: Arrays) -> LocalRound:
        network, untrained = self._engine.network, self._engine.untrained[plan.levels]
        start = untrained.parameters | untrained.buffers
        weights = self._class_weights(arrays, self._train)
        return LocalRound(
            network,
            {key: arrays.get(key, array) for key, array in start.items()},
            None if weights is None else network.head.feature_mean.new_tensor(weights),
            received=under(EXTRA, arrays),
            memory=memory,
        )

    def _trained_arrays(self) -> Arrays:
        trained = self._engine.network.checkpoint()
        return trained.parameters | trained.buffers

    def _split(self, name: str) -> pd.DataFrame:
        return self.released[self.released["split"] == name]

    def _examples(self, rows: pd.DataFrame) -> Examples:
        """Under DP, a class that the run lacks is -1, and its images add nothing."""
        return Examples(image_refs(rows), pd.Index(self._classes).get_indexer(rows["label"]))

    def _remembers(self, number: int) -> Report:
        return {REMEMBERS: 1} if self._memory.has(number) else {}

    def _lost(self, config: Report) -> str:
        needed = json.loads(str(config["remembered"])).get(self.name, ())
        missing = [number for number, up_to in needed if not self._memory.has(number, up_to)]
        return f"what it kept from round {missing[0]}" if missing else ""

    def _optimise(self, rule: LocalRule, local: LocalRound, plan: RoundPlan, place: int) -> Report:
        engine, examples = self._engine, self._train
        return dict(train_locally(engine, rule, local, examples, self._params, plan, place))

    def _load(self, arrays: Arrays, round_number: int, own: Arrays) -> RoundPlan:
        plan = plan_round(self._params, round_number, self.name)
        shared = {key: array for key, array in arrays.items() if "/" not in key}
        self._engine.load(shared | own, plan.levels)
        return plan

    def _weight(self) -> int:
        return self._params.train.client_weight(len(self._train))

    def _class_counts(self, examples: Examples) -> np.ndarray:
        return np.bincount(examples.labels[examples.labels >= 0], minlength=len(self._classes))

    def _class_weights(self, arrays: Arrays, examples: Examples) -> np.ndarray | None:
        counts = self._class_counts(examples)
        return site_class_weights(
            self._params.train, self._classes, counts, arrays.get(CLASS_COUNTS)
        )

    def _training_batches(
        self, arrays: Arrays
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        self._load(arrays, 1, {})
        share = self._weight() / len(self._train)
        return ((x, y, w * share) for x, y, w in self._regression_batches(self._train, arrays))

    def _regression_batches(
        self, examples: Examples, arrays: Arrays
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Head inputs, one-hot labels and image weights."""
        weights, done = self._class_weights(arrays, self._train), 0
        batches = self._engine.features(examples.images)
        while several := list(islice(batches, _BATCHES_IN_A_PRODUCT)):
            inputs = head_inputs(torch.cat(several).cpu().numpy(), arrays)
            labels, done = examples.labels[done : done + len(inputs)], done + len(inputs)
            one_hot = np.eye(len(self._classes))[labels]
            yield inputs, one_hot, np.ones(len(labels)) if weights is None else weights[labels]

    @property
    def _has_a_head(self) -> bool:
        """Whether its own training images are enough to solve for one."""
        return bool(self._split("train")[["label", "group"]].nunique().min() > 1)

    def _training_set(self, arrays: Arrays, rows: pd.DataFrame, own: Arrays) -> TrainingSet:
        self._load(arrays, 1, own)
        examples = self._examples(rows)
        features = torch.cat(list(self._engine.features(examples.images))).cpu().numpy()
        labels, weights = examples.labels, self._class_weights(arrays, examples)
        return TrainingSet(
            self._finite({"features": features}).arrays["features"].astype(np.float64),
            np.eye(len(self._classes))[labels],
            np.ones(len(labels)) if weights is None else weights[labels],
            pd.factorize(rows["group"])[0],
            _noise_secret(rows) if self._params.train.federates else None,
        )

    def _finite(self, arrays: Arrays, report: Report | None = None) -> Reply:
        if not all_finite(arrays):
            raise FederationError(
                f"Training diverged at site '{self.name}': the model gives NaN or infinity. "
                "Lower train.lr."
            )
        return Reply(arrays, report or {})


def _noise_secret(rows: pd.DataFrame) -> str:
    """Return what only the holder of all these images knows. A second run has the same noise."""
    return signature(sorted(rows["digest"]))


def released_rows(rows: pd.DataFrame, params: Params, min_count: int | None) -> pd.DataFrame:
    """An update is a sum by class too, so a real site leaves a rare class out of all it sends.

    Under DP the noise hides that class, and to count it first would give it away.
    """
    return reportable(rows, min_count, not params.privacy.dp) if min_count else rows


def answer(handlers: Handlers, task: str, arrays: Arrays, config: Report) -> Reply:
    if task not in handlers:
        raise FederationError(
            f"No site answers '{task}' in this kind of run. Leave it out of the strategy."
        )
    return handlers[task](arrays, config)


def build_client_app(
    handlers_of: Callable[[Context], Handlers], mods: Sequence[Mod] = ()
) -> ClientApp:
    def answering(task: str) -> Callable[[Message, Context], Message]:
        def on_message(message: Message, context: Context) -> Message:
            reply = answer(handlers_of(context), task, *unpack(message.content))
            return Message(pack(reply.arrays, reply.report), reply_to=message)

        return on_message

    app = ClientApp(mods=list(mods))
    for task in TASKS.values():
        action = task.message_type.partition(".")[2] or "default"
        getattr(app, task.category)(action)(answering(task.name))
    return app
