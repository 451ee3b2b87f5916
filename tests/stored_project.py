"""A project with every stored format in it, as a release left it, and that release's notebooks.

`python -m tests.stored_project` keeps the checked-out commit's in tests/fixtures/<commit>. It works
in /study, so that the stored paths are nobody's. Never change a folder that is there.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedlens
from fedlens.deploy.site.folder import SiteFolder
from fedlens.methods.gradient.updates import Update
from tests.helpers import REPOSITORY
from tests.interface import interface, members, returned_objects
from tests.local_sites import WITHOUT_DP, LocalSites
from tests.stored_runs import FIXTURES, noise

ORIGIN = Path("/study")
SITES = ("north", "south")
PROBES = ["images/north/benign/p000-0.bmp", "images/south/malignant/p119-1.bmp"]
METHODS = '''\
"""A user's own classes. The backbone's weights are a formula, and so the same on any machine."""

import torch
from torch import nn

import fedlens


class Net(fedlens.Backbone):
    class Options(fedlens.Options):
        width: int = 6

    def build(self, image_size):
        width = self.options.width
        for inputs in (3, width, width):
            yield nn.Sequential(nn.Conv2d(inputs, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU())
        yield nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def load_pretrained(self):
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                steps = torch.arange(layer.weight.numel()) ** 2 % 61 - 28
                layer.weight.data = steps.view(layer.weight.shape) / 128
                layer.bias.data.fill_(0.125)


class Momentum(fedlens.Strategy):
    """It has state at the server and at each site."""

    class Options(fedlens.Options):
        momentum: float = 0.5

    def objective(self, batch):
        drift = (batch.features - batch.start_features).square().mean()
        return batch.losses.mean() + drift + 0 * batch.logits[:, 0] @ batch.labels.float()

    def adjust_gradients(self, local):
        local.memory["steps"] = local.memory.get("steps", torch.zeros(1).numpy()) + 1
        for name, value in local.parameters.items():
            local.gradient(name).add_((value - local.start[name]) / local.memory["steps"][0])

    def server_step(self, parameters, mean_change):
        for key, change in mean_change.items():
            self.state[key] = self.options.momentum * self.state.get(key, 0) + change
        return {key: value + self.state[key] for key, value in parameters.items()}
'''
PARAMS = """\
data:
  sites:
    north: {path: images/north, patient_pattern: '^(p\\d+)'}
    south: {path: images/south, patient_pattern: '^(p\\d+)'}
  positive: malignant
  image: {size: 24}
  split: {val: 0.3, test: 0.3}
  duplicates: exact
model: {backbone: 'release_methods:Net'}
train: {rounds: 3, local_epochs: 1, batch_size: 16, lr: 0.02, select: last}
evaluate:
  resamples: 100
  explained_images: 4
  calibration: {warm_up: always, sensitivity: 0.8}
export: {formats: [onnx]}
runtime: {device: cpu}
"""
OWN_STRATEGY = {"train.strategy": "release_methods:Momentum"}
BY_IMAGE = {"unit": "image"}  # The default before 0.3.0.
INTERRUPTED = OWN_STRATEGY | {"privacy.dp": {"epsilon": 4, "reproducible": True} | BY_IMAGE}
STUDY = {"ablation": {"name": "rates", "axes": {"train.lr": [0.02, 0.002]}}}
HALF_STUDY = {"ablation": {"name": "epochs", "axes": {"train.local_epochs": [1, 2]}}}
SEARCH = {"tuning": {"space": {"train.lr": {"low": 0.001, "high": 0.1}}, "trials": 2}}
DEPLOYED = {"privacy": {"dp": {"epsilon": 2} | BY_IMAGE, "secure_aggregation": {}}}
HALF_DEPLOYED = OWN_STRATEGY | {"privacy.dp": {"epsilon": 2} | BY_IMAGE}
CEILING = 4
BORROW = {"train.strategy": "borrow", "model.features": ["layers", "lesion"]}
FOLDS = {"train.strategy": "closed_form", "data.split.folds": 3}
LATER_SITE = {"path": "images/east", "patient_pattern": r"^(p\d+)"}


def params(changes=None):
    return fedlens.load_params("params/study.yaml", changes)


def write_images(root):
    """As BMP, whose bytes depend on no compressor."""
    for site in (*SITES, "east"):
        for index, label in enumerate(("benign", "malignant")):
            (root / site / label).mkdir(parents=True)
            for number in range(40):
                name = f"p{index}{number // 2:02}-{number % 2}.bmp"
                low = 60 + 25 * index + 3 * (number // 2)
                pixels = low + np.rint(255 * noise(site + name, 24 * 20 * 3)) // 4
                image = Image.fromarray(pixels.reshape(24, 20, 3).astype(np.uint8))
                image.save(root / site / label / name)


def write_masks(root):
    """Outside the images' folders, so that only the runs that name them find them."""
    for site in SITES:
        (root / site).mkdir(parents=True)
        for file in (root.parent / "images" / site).glob("*/*.bmp"):
            with Image.open(file) as image:
                grey = np.asarray(image).mean(axis=2)
            rows = grey.mean(axis=1, keepdims=True)
            Image.fromarray((rows > rows.mean()).repeat(20, axis=1)).save(root / site / file.name)


def with_masks(changes):
    return changes | {f"data.sites.{site}.masks": f"masks/{site}" for site in SITES}


def open_sites(monkeypatch):
    sites = LocalSites(Path.cwd(), monkeypatch)
    for name in SITES:
        sites.join(SiteFolder.open(Path("sites", name)))
    return sites


def predicted(model, **options):
    return fedlens.predict(model, PROBES, **options)["p_malignant"].tolist()


def answers(model, client=None):
    """What `predict` says of the probes."""
    return records(fedlens.predict(model, PROBES, client).drop(columns="path"))


def outlined(model, client=None):
    """The mean of each probe's lesion map."""
    return [float(found.mean()) for found in fedlens.locate(model, PROBES, client)]


def records(table):
    return json.loads(table.to_json(orient="records", double_precision=15))


def results_of(run):
    evaluation = fedlens.evaluate(run)
    return {
        "metrics": records(evaluation.metrics),
        "gains": records(fedlens.compare(run).table),
        "calibration": records(evaluation.calibration.metrics),
        "thresholds": records(evaluation.calibration.summary.thresholds),
        "calibration by site": records(evaluation.calibration.summary.sites),
    }


@contextmanager
def _interrupted_at(answer):
    """When a site has trained this often, and before the coordinator hears of it."""
    honest, calls = Update.handle, []

    def train(site, arrays, config):
        calls.append(reply := honest(site, arrays, config))
        if len(calls) == answer:
            raise KeyboardInterrupt
        return reply

    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Update, "handle", train)
        yield
        raise SystemExit("Error: the work ended before it could be interrupted.")


def _create_sites(monkeypatch):
    invitation = LocalSites(Path.cwd(), monkeypatch).folder.invitation
    for name in SITES:
        policy = WITHOUT_DP | {"own_classes": ["release_methods:Net", "release_methods:Momentum"]}
        policy |= {"epsilon_ceiling": CEILING} if name == "south" else {}
        data = {"path": f"images/{name}", "patient_pattern": r"^(p\d+)"}
        tree = {"name": name, "data": data, "policy": policy}
        SiteFolder.create(Path("sites", name), tree, invitation)
    return open_sites(monkeypatch)


def open_lenders(monkeypatch):
    """Other sites with the same images, which have spent no budget and answer without DP."""
    sites = LocalSites(Path("lending").absolute(), monkeypatch)
    for name in SITES:
        if not (folder := sites.root / name).exists():
            data = {"path": f"images/{name}", "patient_pattern": r"^(p\d+)"}
            policy = WITHOUT_DP | {"own_classes": ["release_methods:Net"], "later_sites": True}
            tree = {"name": name, "data": data, "policy": policy}
            SiteFolder.create(folder, tree, sites.folder.invitation)
        sites.join(SiteFolder.open(folder))
    return sites


def _add_solved_runs(monkeypatch):
    """Runs of `borrow`, of folds and of `adapt`, which the first release did not have."""
    run, folded = fedlens.train(params(with_masks(BORROW))), fedlens.train(params(FOLDS))
    adapted = fedlens.adapt(run, LATER_SITE, {"data.split.test": 0.3})
    exported = fedlens.export_model(run, client="south")
    sites = open_lenders(monkeypatch)
    deployed = sites.run_params("params/study.yaml", {"train.strategy": "borrow"})
    owners = {"shared": None, **{site: site for site in SITES}}
    return {
        "borrow": {
            "id": run.run_id,
            "metrics": records(fedlens.evaluate(run).metrics),
            "gains": records(fedlens.compare(run).table),
            "answers": {name: answers(run, client) for name, client in owners.items()},
            "outlines": {name: outlined(run, client) for name, client in owners.items()},
            "export": exported.folder.name,
        },
        "folds": {"id": folded.run_id, "metrics": records(fedlens.evaluate(folded).metrics)},
        "adapted": {"id": adapted.run_id, "answers": answers(adapted)},
        "deployed borrow": {
            "id": deployed.run_id,
            "metrics": records(fedlens.evaluate(deployed).metrics),
            "answers": {"shared": answers(deployed)}
            | {site: answers(sites.homes[site].run(deployed.run_id)) for site in SITES},
        },
    }


def _fill_project(monkeypatch):
    fedlens.prepare(params()).export("manifest.csv")
    solved = _add_solved_runs(monkeypatch)
    run = fedlens.train(params({"model.freeze": "most"}))
    fedlens.compare(run)
    fedlens.calibrate(run)
    scores, exported = fedlens.explain(run).scores, fedlens.export_model(run)
    study, sites = fedlens.ablate(params(STUDY)), _create_sites(monkeypatch)
    deployed = sites.run_params("params/study.yaml", DEPLOYED)
    with _interrupted_at(4):
        fedlens.train(params(INTERRUPTED))
    with _interrupted_at(10):
        fedlens.ablate(params(HALF_STUDY))
    with _interrupted_at(10):
        fedlens.tune(params(SEARCH))
    with _interrupted_at(4):
        sites.run_params("params/study.yaml", HALF_DEPLOYED)
    expected = {
        "run": {"id": run.run_id, "explained": len(scores), **results_of(run)},
        "deployed": {"id": deployed.run_id, **results_of(deployed)},
        "study": records(study.summary),
        "predictions": {
            "raw": predicted(run.run_id, calibrated=False),
            "calibrated": predicted(run.run_id),
            "deployed": predicted(deployed.run_id),
        },
    }
    return expected | solved, (run, study, exported)


def _finish_project(run, study, exported):
    """What the release itself makes of the unfinished work."""
    resumed, search = fedlens.train(params(INTERRUPTED)), fedlens.tune(params(SEARCH))
    objects = returned_objects(run, study, search, exported)
    return {
        "resumed": {
            "id": resumed.run_id,
            "epsilon": resumed.metrics["privacy/epsilon"],
            "head": resumed.state_dict()["head.weight"].tolist(),
        },
        "half study": records(fedlens.ablate(params(HALF_STUDY)).summary),
        "search": records(search.trials),
        "members": {name: members(thing) for name, thing in objects.items()},
    }


def keep_this_release():
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=REPOSITORY)
    target = FIXTURES / commit.decode().strip()
    if target.exists() or ORIGIN.exists():
        raise SystemExit(f"Error: {target} or {ORIGIN} exists. Neither is overwritten.")
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ["FEDLENS_CACHE"] = str(ORIGIN / "cache")
    subprocess.run([sys.executable, "-m", "fedlens", "init", ORIGIN], check=True)
    write_images(ORIGIN / "images")
    write_masks(ORIGIN / "masks")
    (ORIGIN / "release_methods.py").write_text(METHODS)
    (ORIGIN / "params" / "study.yaml").write_text(PARAMS)
    with chdir(ORIGIN), pytest.MonkeyPatch.context() as patch:
        expected, finished = _fill_project(patch)
        left_out = ("images", "masks", "cache", "__pycache__", "local.mk", ".gitignore", "*.png")
        ignored = shutil.ignore_patterns(*left_out, "*.lock", ".locks")
        shutil.copytree(".", target / "project", ignore=ignored)
        expected |= _finish_project(*finished)
    for name, content in {"expected": expected, "interface": interface()}.items():
        (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    shutil.rmtree(ORIGIN)


if __name__ == "__main__":
    keep_this_release()
