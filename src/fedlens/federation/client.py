"""A site, and the ClientApp that answers for it. It keeps nothing between messages."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedlens.analysis.metrics import score
from fedlens.analysis.tally import tally
from fedlens.data.store import image_refs
from fedlens.errors import FederationError
from fedlens.federation.records import pack, unpack
from fedlens.federation.server import agreement
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.strategies import STRATEGIES
from fedlens.strategies.base import weighted_update
from fedlens.strategies.protocol import Reply, Report
from fedlens.strategies.standardize import feature_moments
from fedlens.training.loop import train_locally


class Site:
    def __init__(
        self, name: str, rows: pd.DataFrame, classes: Sequence[str], params: Params, engine: Engine
    ) -> None:
        self.name, self._classes, self._params, self._engine = name, classes, params, engine
        splits = {split: rows[rows["split"] == split] for split in ("train", "val")}
        self._images = {split: image_refs(part) for split, part in splits.items()}
        self._labels = {
            split: np.array([classes.index(label) for label in part["label"]], np.int64)
            for split, part in splits.items()
        }

    def describe(self, arrays: Arrays, config: Report) -> Reply:
        counts = {split: len(images) for split, images in self._images.items()}
        agreed = agreement(self._classes, self._engine.frozen_digest)
        return Reply(report={"name": self.name, **counts, **agreed})

    def moments(self, arrays: Arrays, config: Report) -> Reply:
        batches = self._engine.features(self._images["train"])
        return Reply(feature_moments(batch.cpu().numpy() for batch in batches))

    def train(self, arrays: Arrays, config: Report) -> Reply:
        network, images = self._engine.network, self._images["train"]
        network.restore(arrays)
        strategy = STRATEGIES[self._params.train.strategy](self._params.train)
        loss = train_locally(
            self._engine,
            partial(strategy.objective, network),
            images,
            self._labels["train"],
            self._params,
            site=int(config["position"]),
            round_number=int(config["round"]),
        )
        update = weighted_update(arrays, network.checkpoint(), weight=len(images))
        self._require_finite(*update.values())
        return Reply(update, {"loss": loss})

    def validate(self, arrays: Arrays, config: Report) -> Reply:
        self._engine.network.restore(arrays)
        labels, probabilities = self._labels["val"], self._engine.probabilities(self._images["val"])
        self._require_finite(probabilities)
        return Reply(tally(labels, probabilities), dict(score(labels, probabilities)))

    def _require_finite(self, *arrays: np.ndarray) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            raise FederationError(
                f"Training diverged at site '{self.name}': the model gives NaN or infinity. "
                "Lower train.lr."
            )


def build_client_app(site_of: Callable[[Context], Site]) -> ClientApp:
    def answering(task: str) -> Callable[[Message, Context], Message]:
        def answer(message: Message, context: Context) -> Message:
            reply = getattr(site_of(context), task)(*unpack(message.content))
            return Message(pack(reply.arrays, reply.report), reply_to=message)

        return answer

    app = ClientApp()
    app.query("describe")(answering("describe"))
    app.query("moments")(answering("moments"))
    app.train()(answering("train"))
    app.evaluate()(answering("validate"))
    return app
