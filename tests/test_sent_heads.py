"""The noise in the heads that a site sends, and the own models that stay out of what is shared."""

import shutil
from dataclasses import replace

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import fedlens
from fedlens import FedlensError
from fedlens.evaluation.attacks.membership import Reference
from fedlens.methods.lesion.ridge import LesionRidge, lesion_products, noisy_lesion_heads
from fedlens.methods.own_head import TrainingSet
from fedlens.storage.locations import file_of
from tests.helpers import LESION, tiny_params, write_lesions

WIDTH = 1500


def patients(count, seed):
    """A few strong directions, as in a backbone's features, and one of them has the label."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    factors = rng.normal(size=(count, 8)) + np.eye(8)[0] * 2 * labels[:, None]
    directions = np.random.default_rng(0).normal(size=(8, WIDTH)) / 3
    features = factors @ directions + rng.normal(size=(count, WIDTH))
    return TrainingSet(features, np.eye(2)[labels], np.ones(count), np.arange(count), str(seed))


def test_a_sent_head_hides_its_patients_and_still_ranks():
    reference, strangers = Reference(patients(400, 1).features), patients(1000, 2)
    results = []
    for seed in range(3, 9):
        data = patients(50, seed)
        for name, own in (("exact", replace(data, secret=None)), ("noisy", data)):
            head = own.heads_to_send([np.ones(WIDTH, bool)])[-1]
            members, others = (
                reference.by_head(one.features, one.targets, head[:-1]) for one in (data, strangers)
            )
            found = (members > np.quantile(others, 0.99)).mean()
            auc = roc_auc_score(strangers.targets[:, 1], strangers.outputs(head)[:, 1])
            results.append({"head": name, "found": found, "auc": auc})
    means = pd.DataFrame(results).groupby("head").mean()
    assert means.loc["noisy", "found"] < 0.1 < 0.3 < means.loc["exact", "found"]
    assert means.loc["noisy", "auc"] > means.loc["exact", "auc"] - 0.03


def test_the_noise_is_white_in_the_normal_equations_and_as_large_as_stated():
    data, penalty = patients(40, 1), 2.0
    noisy, exact = (own.ridge(penalty).head for own in (data, replace(data, secret=None)))
    scale = data.scale * WIDTH**0.5
    rows = (data.features - data.mean) / scale
    noise = (rows.T @ rows + penalty * np.eye(WIDTH)) @ ((noisy - exact)[:-1] * scale[:, None])
    errors = data.targets - data.outputs(exact)
    typical = np.sqrt(np.mean((rows**2).sum(axis=1) * (errors**2).sum(axis=1)))
    expected = typical * (1 - 40 / 340) ** 0.5 / 1.8
    assert ((noise[:, 1] - noise[:, 0]) / 2**0.5).std() == pytest.approx(expected, rel=0.06)


def test_a_second_run_has_the_same_noise_and_a_large_site_has_none():
    small, large = patients(30, 1), patients(420, 1)
    np.testing.assert_array_equal(small.ridge(1).head, patients(30, 1).ridge(1).head)
    assert not np.allclose(small.ridge(1).head, replace(small, secret="other").ridge(1).head)
    np.testing.assert_array_equal(large.ridge(1).head, replace(large, secret=None).ridge(1).head)


def masked(count, seed, width=200):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        mask = (torch.rand(4, 4, generator=generator) < 0.4).float()
        grid = torch.randn(width, 4, 4, generator=generator) + 0.3 * mask
        yield [grid], mask.repeat_interleave(2, 0).repeat_interleave(2, 1)


def test_an_images_step_is_about_what_adding_it_does_to_the_lesion_head():
    *known, ((grid,), mask) = examples = list(masked(400, 0, width=10))
    before, after = (
        LesionRidge(lesion_products({"h": 10}, own, 1)["h"], 1e-6) for own in (known, examples)
    )
    (step,) = before.steps(before.gradient(grid, mask)[None])
    change = after.weights - before.weights
    assert np.linalg.norm(step - change) < 0.05 * np.linalg.norm(change)


def test_a_sent_lesion_head_hides_its_images():
    channels, strangers = {"h": 200}, list(masked(300, 1))
    known = LesionRidge(lesion_products(channels, masked(300, 2), 1)["h"], 3)

    def found(members, weights):
        gradients = np.stack([known.gradient(own, mask) for (own,), mask in members + strangers])
        scores = ((gradients - gradients.mean(axis=0)) * (weights.T - known.weights)).sum((1, 2))
        return (scores[: len(members)] > np.quantile(scores[len(members) :], 0.99)).mean()

    shares = []
    for seed in range(3, 9):
        products = lesion_products(channels, members := list(masked(20, seed)), 1)
        noisy = noisy_lesion_heads(channels, products, members, np.arange(20), str(seed))
        exact = LesionRidge(products["h"], 3).head("h")
        shares.append([found(members, head["h.lesion_weight"]) for head in (exact, noisy)])
    exact, noisy = np.mean(shares, axis=0)
    assert noisy < 0.15 < 0.5 < exact


def test_the_audit_attacks_the_lesion_head_where_it_lies_and_in_each_reply(tmp_path):
    more = {"train.strategy": "closed_form", "train.gram_matrices": False, "data.split.test": 0.6}
    run = fedlens.train(tiny_params(write_lesions(tmp_path / "x"), LESION | more))
    attacks = fedlens.audit_membership(run).attacks.query("method == 'gradient'")
    assert sorted(attacks["places"]) == ["a reply", "the model folder, MLflow"]
    assert attacks["auc"].between(0.2, 0.9).all()


def test_own_models_are_in_no_copy_of_the_shared_model(images, tmp_path, monkeypatch):
    run = fedlens.train(tiny_params(images, {"train.strategy": "borrow"}))
    rows = run.predictions.query("client == 'client-2'")
    for folder in (run.model_dir, file_of(run.model_uri)):
        assert not list(folder.rglob("client-*"))
    config = {"model_config": {"client": "client-2"}}
    served = mlflow.pyfunc.load_model(run.model_uri, **config).predict(rows[["path"]])
    np.testing.assert_allclose(served["p_malignant"], rows["p_malignant"], atol=1e-4)

    copy = shutil.copytree(run.model_dir, tmp_path / "handed over" / "model")
    monkeypatch.chdir(copy.parent)
    assert set(fedlens.predict(copy, rows["path"])["model"]) == {"shared"}
    with pytest.raises(FedlensError, match="tells who trained"):
        fedlens.predict(copy, rows["path"], "client-2")
    with pytest.raises(FedlensError, match="tells who trained"):
        mlflow.pyfunc.load_model(run.model_uri, **config)
