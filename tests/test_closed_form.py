import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import Ridge

import fedlens
from fedlens import FedlensError
from fedlens.data.images.store import image_refs
from fedlens.methods.closed_form import RIDGES
from tests.helpers import simulated, tiny_params, write_class_folders

CLOSED = {"train.strategy": "closed_form"}
CLASSES = ["a", "b", "c"]
SCORES = [f"p_{name}" for name in CLASSES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("three"), CLASSES, each=30)


def scikit_learn(params, engine, ridge, weights=None):
    """The centralized ridge regression's outputs for the held-out rows."""
    manifest = fedlens.prepare(params).manifest
    features = torch.cat(list(engine.features(image_refs(manifest)))).double().numpy()
    train = (manifest["split"] == "train").to_numpy()
    if params.model.standardize:
        variance = features[train].var(axis=0)
        features = features / np.sqrt(variance + 0.01 * variance.mean())
    weights = np.ones(train.sum()) if weights is None else weights(manifest[train])
    variance = np.cov(features[train].T, aweights=weights, ddof=0).diagonal().mean()
    model = Ridge(alpha=ridge * variance * weights.sum())
    targets = manifest["label"].to_numpy()[:, None] == np.array(CLASSES)
    return model.fit(features[train], targets[train].astype(float), weights).predict(
        features[~train]
    )


@pytest.mark.parametrize(("clients", "alpha"), [(2, 100), (2, 0.01), (5, 0.1), (13, 1), (20, 0.01)])
def test_it_is_the_centralized_ridge_head_under_any_skew(folder, clients, alpha):
    partition = {"kind": "dirichlet", "clients": clients, "alpha": alpha}
    params = tiny_params(folder, CLOSED | {"data.partition": partition})
    outcome, engine = simulated(params)
    alone, _ = simulated(tiny_params(folder, CLOSED | {"data.partition.clients": 1}))
    assert outcome.chosen == alone.chosen
    outputs = scikit_learn(params, engine, outcome.chosen["closed_form/ridge"])
    expected = softmax(outputs * outcome.chosen["closed_form/scale"], axis=1)
    assert np.ptp(expected) > 0.3
    np.testing.assert_allclose(outcome.predictions[SCORES], expected, atol=1e-4)
    assert outcome.history["round"].tolist() == [1]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"model.standardize": False}, None),
        (
            {"train.weighting": "uniform"},
            lambda r: 1 / r.groupby("client")["path"].transform("size"),
        ),
        ({"train.class_weights": {"b": 4}}, lambda r: np.where(r["label"] == "b", 4.0, 1.0)),
    ],
    ids=["raw features", "uniform", "class weights"],
)
def test_weights_and_given_settings(folder, settings, weights):
    given = {"train.closed_form": {"ridge": 0.1, "scale": 3}, "data.partition.kind": "dirichlet"}
    params = tiny_params(folder, CLOSED | given | settings)
    outcome, engine = simulated(params)
    expected = softmax(3 * scikit_learn(params, engine, 0.1, weights), axis=1)
    np.testing.assert_allclose(outcome.predictions[SCORES], expected, atol=1e-4)


def test_ridge_and_scale_have_the_lowest_smoothed_validation_loss(folder):
    params = tiny_params(folder, CLOSED)
    outcome, engine = simulated(params)
    is_val = (outcome.predictions["split"] == "val").to_numpy()
    labels = torch.tensor([CLASSES.index(name) for name in outcome.predictions["label"][is_val]])

    def loss(ridge, scale):
        logits = torch.tensor(scikit_learn(params, engine, ridge)[is_val] * scale)
        return torch.nn.functional.cross_entropy(
            logits, labels, label_smoothing=2 / (len(labels) + 2)
        )

    ridge, scale = outcome.chosen.values()
    others = [(other, scale * by) for other in RIDGES[::2] for by in (10**-0.1, 1, 10**0.1)]
    assert loss(ridge, scale) <= min(loss(*other) for other in others) + 1e-6


@pytest.mark.parametrize(
    "other", [{"train.strategy": "fedprox"}, {"model.freeze": "most"}], ids=str
)
def test_another_strategy_starts_from_it(folder, other):
    raw = {"model.standardize": False, "train.select": "last"}
    alone, _ = simulated(tiny_params(folder, CLOSED | raw))
    started, _ = simulated(tiny_params(folder, other | raw | {"train.head_start": "closed_form"}))
    assert started.history["round"].tolist() == [0, 1, 2]
    losses = started.history["val/loss"]
    assert losses[0] == pytest.approx(alone.history["val/loss"][0], rel=1e-3)
    assert losses[2] != losses[0]


@pytest.mark.slow
def test_its_baselines_are_closed_form_too(folder):
    runs = fedlens.compare(fedlens.train(tiny_params(folder, CLOSED))).runs
    pooled, federated = (runs[role].predictions[SCORES] for role in ("pooled", "federated"))
    np.testing.assert_allclose(pooled, federated, atol=1e-4)
    assert "site/client-1/closed_form/ridge" in runs["alone"].metrics


def test_without_validation_images_it_says_that_nothing_was_chosen(folder):
    outcome, _ = simulated(tiny_params(folder, CLOSED | {"data.split.val": 0}))
    assert "no validation images to choose on" in outcome.notes[0]


def test_it_needs_a_frozen_backbone():
    with pytest.raises(FedlensError, match=r"model\.freeze to full.*train\.head_start"):
        tiny_params("unused", CLOSED | {"model.freeze": "most"})
