"""The models that a site scores its held-out images with. They and their scores stay there."""

import json
import shutil
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.data.images.store import image_refs
from fedlens.deploy.site.site_run import SiteRun
from fedlens.deploy.site.terms import refuse
from fedlens.errors import FederationError
from fedlens.experiments.baselines import baseline_params
from fedlens.experiments.calibration import Fit
from fedlens.experiments.run import MODEL
from fedlens.federation.channel import Channel
from fedlens.federation.client import Site, build_client_app
from fedlens.federation.local import LocalGrid
from fedlens.federation.model_trainer import Start
from fedlens.federation.server import Coordinator
from fedlens.federation.sites import create_site
from fedlens.metrics.from_rows import RowScores, with_logits
from fedlens.metrics.held_out import Model, Views
from fedlens.models import adjustment
from fedlens.models.adjustment import write_calibration
from fedlens.models.bundle import Bundle, Provenance
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.models.inference import Pixels
from fedlens.models.network import Network
from fedlens.params.schedule import plan_round
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.storage.files import staged, writing
from fedlens.strategies.protocol import Reply, Report


class OwnModels:
    def __init__(self, run: SiteRun) -> None:
        self._run, self._folder = run, run.folder / MODEL
        self.held_out = run.rows[run.rows["split"] != "train"]
        self._pixels = Pixels(run.engine.store, run.engine.compute.device)

    def scored(self, model: Model) -> pd.DataFrame:
        """Return the held-out rows with this model's scores, and any left-out training rows."""
        if not (file := self._file(model, "logits")).exists():
            raise FederationError("It has no scores of this model. Train again.")
        arrays, image_ids = read_arrays(file)
        places = pd.Index(image_ids).get_indexer(self.held_out["image_id"])
        if (places < 0).any():
            raise FederationError(
                "Its min_count is lower than in the run. Restore it, or run anew."
            )
        parts = [(self.held_out, arrays["logits"][places])]
        if model in ("trained", "shared"):
            parts.append(self._run.site.left_out(shared=model == "shared"))
        return pd.concat(with_logits(*part, self._run.classes) for part in parts)

    def keep_model(self, arrays: Arrays, config: Report) -> Reply:
        """Store the run's model with this site's own layers in it, as a bundle for `predict`."""
        run, number = self._run, int(config["round"])
        models: list[Model] = ["trained"]
        if config["personal"] and config["shared"]:
            write_arrays(self._file("shared", "weights"), arrays, number)
            self._score("shared", arrays, number)
            models.append("shared")
        self._score("trained", arrays | (own := run.site.final_layers(number)), number)
        provenance = Provenance.from_json(str(config["provenance"]))
        owner = run.settings.name if config["personal"] and own else None
        shutil.rmtree(self._folder, ignore_errors=True)
        with writing(run.folder), staged(self._folder) as scratch:
            Bundle.save(scratch, run.engine, provenance, run.home.weights, owner=owner)
        run.ledger.forget_replies()
        left_out = [model for model in models if (self.scored(model)["split"] == "train").any()]
        return Reply(report={"left_out": json.dumps(left_out)})

    def train_alone(self, arrays: Arrays, config: Report) -> Reply:
        run = self._run
        if not run.settings.policy.trains_alone:
            refuse("rules out a model trained alone", "Set evaluate.baselines=[]")
        if self._file("alone", "logits").exists():
            return Reply()
        params = baseline_params(run.params, "standalone", int(config.get("earlier", 0)))
        coordinator = Coordinator(params, run.classes, Start.of(params, run.engine), lambda _: None)
        with tempfile.TemporaryDirectory(dir=run.folder) as memory:
            rows = run.rows[run.rows["label"].isin(run.classes)]
            common = (run.settings.name, rows, run.classes, params, run.engine)
            site = create_site(*common, Path(memory))
            channel = Channel.connect(LocalGrid(build_client_app(lambda _: site.handlers()), 1), {})
            # With its place in the federation, it draws what the simulation's baseline draws.
            place = int(config["position"])
            nodes = {node: replace(me, position=place) for node, me in channel.nodes.items()}
            coordinator.train(replace(channel, nodes=nodes))
            kept = coordinator.trainers[0].kept
            logits = self._logits(
                kept.checkpoint.arrays | site.final_layers(kept.round), kept.round
            )
            self._keep("alone", self._calibrated(logits, site))
        return Reply()

    def _calibrated(self, logits: np.ndarray, site: Site) -> np.ndarray:
        """Calibrate as a simulation's baseline does. With several classes, that moves the AUC."""
        run = self._run
        parts = ((self.held_out, logits), site.left_out(shared=False))
        table = pd.concat(with_logits(*part, run.classes) for part in parts)
        scores = RowScores({"trained": table}, run.classes, run.positive, run.params.evaluate)
        rule = Fit(scores, run.params, (), shared=True).views[None]
        return rule.logits(logits)

    def warm_up(self, arrays: Arrays, config: Report) -> Reply:
        if not self._run.settings.policy.warm_up:
            refuse("rules out a warm-up", "Set evaluate.calibration.warm_up=never")
        rows = self._rows(str(config["split"]))
        moments = adjustment.moments_of(adjustment.warm_up(self.network(), self._pixels, rows))
        return Reply({path: len(rows) * pair for path, pair in moments.items()})

    def try_statistics(self, arrays: Arrays, config: Report) -> Reply:
        """Score with the federation's BatchNorm statistics or, given a split, with its own."""
        network = self.network()
        model: Model = "own_warmed" if "split" in config else "warmed"
        if model == "own_warmed":
            arrays = adjustment.warm_up(network, self._pixels, self._rows(str(config["split"])))
        network.restore(arrays)
        write_arrays(self._file(model, "statistics"), arrays)
        self._keep(model, self._pixels.logits(network, self.held_out))
        return Reply()

    def keep_calibration(self, arrays: Arrays, config: Report) -> Reply:
        view = Views.model_validate_json(str(config["views"])).of(self._run.settings.name)
        statistics = read_arrays(self._file(view.model, "statistics"))[0] if view.is_warmed else {}
        chosen, facts = adjustment.Adjustment.of(view, statistics), json.loads(str(config["facts"]))
        with writing(self._folder):
            write_calibration(self._folder, uuid.uuid4().hex[:12], {None: chosen}, facts)
        return Reply()

    def _score(self, model: Model, arrays: Arrays, number: int) -> None:
        self._keep(model, self._logits(arrays, number))

    def _logits(self, arrays: Arrays, number: int) -> np.ndarray:
        return self._engine_with(arrays, number).logits(image_refs(self.held_out)).numpy()

    def shared_engine(self) -> Engine:
        """Return the engine with the shared model in it, at a site that has its own too."""
        return self._engine_with(*read_arrays(self._file("shared", "weights")))

    def _engine_with(self, arrays: Arrays, number: int) -> Engine:
        self._run.engine.load(arrays, plan_round(self._run.params, number).levels, as_served=True)
        return self._run.engine

    def _keep(self, model: Model, logits: np.ndarray) -> None:
        image_ids = self.held_out["image_id"].tolist()
        write_arrays(self._file(model, "logits"), {"logits": logits}, image_ids)

    def _rows(self, split: str) -> pd.DataFrame:
        if not len(rows := self.held_out[self.held_out["split"] == split]):
            raise FederationError(f"It reports on no held-out split '{split}'. Train again.")
        return rows

    def network(self) -> Network:
        return self._run.engine.compute.place(Bundle.open(self._folder).network())

    def _file(self, model: Model, kind: str) -> Path:
        return self._run.folder / f"{model}-{kind}.safetensors"
