import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedlens
from fedlens import FedlensError
from fedlens.experiments.workspace import run_key
from fedlens.federation.statistic import Reply
from fedlens.methods.gradient.updates import Update
from tests.helpers import (
    REPOSITORY,
    TINY,
    assert_identical,
    command,
    simulated,
    tiny_params,
    trained_state,
    weights_of,
)

*OWN_PARTS, USE_THE_THREE, LOSS, MODULE, USE = re.findall(
    r"```python\n(.*?)```", (REPOSITORY / "docs/extending.md").read_text(), re.S
)
LAST = {"train.select": "last"}


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("my_methods", None)


@pytest.fixture
def notebook(monkeypatch):
    """Runs a cell as a kernel does: in a `__main__` that has no file."""
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))

    def run_cell(source):
        exec(source, vars(main))
        return main

    return run_cell


@pytest.mark.slow
def test_the_pages_example_trains_and_another_process_predicts(images):
    Path("my_methods.py").write_text(MODULE)
    Path("params").mkdir()
    Path("params/demo.yaml").write_text(json.dumps({"data.sites.a": str(images)} | TINY))
    exec(USE, names := {})
    run = names["run"]
    assert run.state_dict()["head.weight"].shape == (2, 8)
    assert run.history["train/loss"].iloc[-1] < run.history["train/loss"].iloc[0]
    row = run.predictions.iloc[0]
    assert f"{row['p_benign']:.3f}"[:4] in command("predict", run.run_id, row["path"]).stdout
    Path("my_methods.py").unlink()
    assert "Cannot import 'my_methods'" in command("predict", run.run_id, row["path"]).stderr


def test_classes_from_a_notebook_get_their_options(images, notebook):
    cell = notebook(MODULE)
    own = LAST | {"model.backbone": cell.SmallNet, "model.freeze": "partial"}
    plain = {"train.strategy": cell.FocalMomentum, "train.options": {"gamma": "0", "momentum": 0}}
    fedavg = weights_of(tiny_params(images, own))
    assert "branch.0.backbone.blocks.2.0.weight" in fedavg
    assert "branch.0.backbone.blocks.1.0.weight" not in fedavg
    assert_identical(weights_of(tiny_params(images, own | plain)), fedavg)
    faster = weights_of(tiny_params(images, own | plain | {"train.options.momentum": 0.9}))
    assert np.abs(faster["head.weight"]).sum() > 1.1 * np.abs(fedavg["head.weight"]).sum()


def test_edited_code_is_not_served_from_the_cache_or_taken_for_the_same_run(images, notebook):
    def computed_and_key(source):
        params = tiny_params(images, {"model.backbone": notebook(source).SmallNet})
        return simulated(params)[1].views_computed > 0, run_key(params, fedlens.prepare(params))

    _, key = computed_and_key(MODULE)
    assert computed_and_key("\n" + MODULE) == (False, key)
    computed, other = computed_and_key(MODULE.replace("ReLU", "GELU"))
    assert (computed, other == key) == (True, False)


class NoPooling(fedlens.Backbone):
    def build(self, image_size):
        return [nn.Conv2d(3, 4, 3)]


class Forgetful(fedlens.Strategy):
    def server_step(self, parameters, mean_change):
        return {}


class Explosive(fedlens.Strategy):
    def server_step(self, parameters, mean_change):
        return {key: value + np.inf for key, value in parameters.items()}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.strategy": "nowhere:X"}, "Cannot import 'nowhere'"),
        ({"train.strategy": "my_methods:Focal"}, "no class Focal"),
        ({"train.strategy": "my_methods:SmallNet"}, "subclass of fedlens.Strategy"),
        ({"model.backbone": "subprocess:Popen"}, "subclass of fedlens.Backbone"),
        (
            {"train.strategy": "my_methods:FocalMomentum", "train.options.gama": 1},
            "Did you mean 'train.options.gamma'",
        ),
        (
            {"model.backbone": "my_methods:SmallNet", "model.options.width": "wide"},
            "model.options.width cannot be 'wide'",
        ),
        ({"model.backbone": "my_methods:SmallNet", "model.weights": "pretrained"}, "no pretrained"),
        ({"model.backbone": NoPooling}, "one vector for each image"),
        ({"train.strategy": Forgetful}, "Forgetful must return an array for each"),
        ({"train.strategy": Explosive}, "Explosive gave NaN"),
    ],
)
def test_mistakes_are_explained(images, settings, message):
    Path("my_methods.py").write_text(MODULE)
    with pytest.raises(FedlensError, match=message):
        simulated(tiny_params(images, settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda array: array * np.nan, "sent NaN"),
        (lambda array: array[:1], "wrong names or shapes"),
    ],
    ids=["NaN", "shape"],
)
def test_a_bad_reply_stops_the_round_and_the_last_good_checkpoint_stays(
    images, monkeypatch, spoil, message
):
    good = fedlens.train(tiny_params(images, LAST))
    params, honest = tiny_params(images, LAST | {"train.rounds": 4}), Update.handle

    def train(site, arrays, config):
        reply = honest(site, arrays, config)
        if (site.name, config["round"]) != ("client-2", 3):
            return reply
        return Reply(reply.arrays | {"head.bias": spoil(reply.arrays["head.bias"])}, reply.report)

    with monkeypatch.context() as patch, pytest.raises(FedlensError) as failure:
        patch.setattr(Update, "handle", train) or fedlens.train(params)
    folder = re.search(
        f"'client-2'.*{message}.*after round 2 stays.* in (\\S+)\\.$", str(failure.value)
    )[1]
    kept, expected = (fedlens.predict(one, images).filter(like="p_") for one in (folder, good))
    assert kept.equals(expected)
    mended = fedlens.train(params)
    assert_identical(
        {k: trained_state(mended)[k].numpy() for k in weights_of(params)}, weights_of(params)
    )


def test_the_docs_focal_loss_by_hand(notebook):
    losses = notebook(LOSS).Focal()(torch.tensor([[0.8, 0.2]] * 2).log(), torch.tensor([0, 1]))
    assert losses.tolist() == pytest.approx([-0.04 * np.log(0.8), -0.64 * np.log(0.2)], abs=1e-6)
