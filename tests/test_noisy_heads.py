"""The closed-form head and the lesion head under differential privacy."""

import json

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import fedlens
from fedlens.experiments.auto import SiteSummary, choose
from fedlens.methods.lesion.steps import noisy_lesion_sums
from fedlens.methods.noisy_head import PRODUCTS_SHARE, discriminant, noisy_class_sums
from fedlens.privacy.noise import Keystream
from tests.helpers import (
    LESION,
    charges_of,
    independent_epsilon,
    methods_text,
    simulated,
    tiny_params,
    write_lesions,
)

KEY = bytes(32)


@pytest.mark.parametrize("with_products", [False, True])
def test_one_image_moves_the_class_sums_by_one_deviation_at_most(with_products):
    rng, share = np.random.default_rng(0), PRODUCTS_SHARE * with_products
    rows = [*(size * rng.normal(size=5) for size in (0, 1e-3, 1, 1e20)), np.full(5, np.nan)]
    shifts = []
    for row in rows:
        sums = noisy_class_sums(row[None], np.array([1]), 3, with_products, 0, Keystream())
        full = np.zeros((5, 5))
        full[np.triu_indices(5)] = sums.get("products", 0)
        full += np.triu(full, 1).T
        shifts.append((1 - share) * np.square(sums["sums"]).sum() + share * np.square(full).sum())
    assert max(shifts) == pytest.approx(1)

    noise = noisy_class_sums(
        np.zeros((0, 200)), np.zeros(0, int), 50, with_products, 2, Keystream(KEY)
    )
    assert noise["sums"].std() == pytest.approx(2 / (1 - share) ** 0.5, rel=0.03)
    if with_products:  # Off the diagonal, each is the mean of two draws.
        assert noise["products"].std() == pytest.approx(2 / (2 * share) ** 0.5, rel=0.03)


def test_one_image_moves_the_lesion_sums_by_one_deviation_at_most():
    mask, channels, shifts = torch.zeros(8, 8), {"a": 6, "b": 3000}, []
    mask[:3] = 1
    for size in (0.1, 1e6, float("nan")):
        grids = [size * torch.randn(width, 4, 4) for width in channels.values()]
        for own in (mask, None, 0 * mask, 1 + 0 * mask):
            sums = noisy_lesion_sums(channels, [(grids, own)], 0, Keystream())
            shifts.append(sum(np.square(sums[path]).sum() for path in channels) / len(channels))
    assert max(shifts) == pytest.approx(1)
    noise = noisy_lesion_sums(channels, [], 3, Keystream(KEY))
    assert noise["b"].std() == pytest.approx(3 * 2**0.5, rel=0.03)


def test_with_little_noise_it_is_fishers_discriminant():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 3 // 2
    features = rng.normal(size=(3000, 40)) * np.r_[12, 8, np.ones(38)] + 2 * labels[:, None]
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    total = noisy_class_sums(features * 40**0.5, labels, 2, True, 1e-3, Keystream(KEY))
    head, shares = discriminant(total, 3000, 1e-3)
    np.testing.assert_allclose(shares, [2 / 3, 1 / 3], atol=1e-4)
    covariance = np.cov(features.T, bias=True) + np.eye(40) / 40
    means = [features[labels == label].mean(axis=0) for label in (0, 1)]
    weights = np.linalg.solve(covariance, means[1] - means[0])
    logits = np.diff(features * 40**0.5 @ head[:-1] + head[-1])[:, 0]
    expected = (features - np.mean(means, axis=0)) @ weights
    np.testing.assert_allclose(logits / logits.std(), expected / expected.std(), atol=0.01)
    theirs = LinearDiscriminantAnalysis().fit(features, labels).decision_function(features)
    assert np.corrcoef(logits, theirs)[0, 1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("secure", [None, {}])
def test_each_sum_is_charged_once_and_the_lesion_is_found(tmp_path, secure):
    privacy = {
        "privacy": {"dp": {"epsilon": 30, "reproducible": True}, "secure_aggregation": secure}
    }
    run = fedlens.train(tiny_params(write_lesions(tmp_path / "a", 40), LESION | privacy))
    for entries in json.loads((run.folder / "ledgers.json").read_text())["ledgers"].values():
        assert [e["task"] for e in entries] == ["noisy_lesion_sums", "moments", "noisy_products"]
        assert independent_epsilon(charges_of(entries), 1e-5) == pytest.approx(30, rel=0.01)
    assert 29.8 < run.metrics["privacy/epsilon"] <= 30
    assert run.metrics["test/auc"] > 0.7
    assert fedlens.evaluate(run).lesions.set_index("measure")["value"]["pointing"] > 0.9
    assert "noisy feature sum" in methods_text(run)


def test_without_masks_the_noise_is_not_taken_for_a_lesion(images):
    outcome = simulated(tiny_params(images, LESION | {"privacy.dp.reproducible": True}))[0]
    assert (
        not outcome.kept[None]
        .checkpoint.arrays.get("branch.0.readout.lesion_weight", np.zeros(1))
        .any()
    )
    assert any("too few to find the lesion" in note for note in outcome.notes)


@pytest.mark.parametrize(
    ("epsilon", "given", "expected"),
    [
        (4, {}, ("borrow", ("layers", "lesion"))),
        (4, {"train.auto.goal": "new_site"}, ("closed_form", ("lesion",))),
        (0.3, {"train.auto.goal": "new_site"}, ("fedavg", ("last",))),
        (4, {"train.rounds": 5}, ("fedavg", ("last",))),
        (4, {"model.freeze": "most"}, ("fedavg", ("last",))),
    ],
)
def test_what_auto_takes_under_dp(epsilon, given, expected):
    asked = {"data.sites.a": "x", "train.strategy": "auto", "privacy.dp.epsilon": epsilon}
    sites = [SiteSummary(images=300, accelerated=False, masks=300, side=500)] * 2
    params = choose(fedlens.load_params(asked, given), sites, are_sites=True)[0]
    assert (params.train.strategy, params.model.features) == expected
