"""Borrowing under DP: the lent head's sensitivity and accounting, and the own model's guard."""

import json
from unittest.mock import patch

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedlens
from fedlens import FedlensError
from fedlens.evaluation.attacks import audit
from fedlens.methods import private_borrow
from fedlens.methods.private_borrow import SHARES, STEPS, noisy_descent
from fedlens.privacy.accounting import gaussian_noise
from fedlens.privacy.noise import Keystream
from fedlens.targets.classes import Classes
from tests.helpers import charges_of, independent_epsilon, write_lesions
from tests.test_by_files import AUTO

TWO = Classes(("a", "b"), "b")
PRIVATE = AUTO | {"data.image.size": 96, "privacy.dp.epsilon": 4, "data.split.test": 0.3}


def patients(count, seed, width=30):
    rng = np.random.default_rng(seed)
    labels = rng.random(count) < 0.3
    signal = 0.5 * (np.arange(width) < 8) * (-1) ** np.arange(width)
    return 3 + rng.normal(size=(count, width)) + labels[:, None] * signal, labels


def test_the_noisy_head_ranks_about_as_logistic_regression_does():
    (features, labels), (new, truth) = patients(1500, 0), patients(4000, 1)
    given = (features, features[:, :0], np.eye(2)[labels * 1], np.arange(len(labels)), TWO)
    head = noisy_descent(*given, gaussian_noise(4, 1e-5), Keystream(bytes(32))).head
    exact = LogisticRegression().fit(features, labels).decision_function(new)
    found = np.diff(new @ head[:-1])[:, 0]
    assert roc_auc_score(truth, found) > roc_auc_score(truth, exact) - 0.02


def test_its_releases_compose_to_the_one_that_is_charged():
    noise = gaussian_noise(4, 1e-5)
    single = [(noise / SHARES[part] ** 0.5, 1, 1) for part in ("centre", "length", "targets")]
    steps = (noise / (SHARES["steps"] / STEPS) ** 0.5, 1, STEPS)
    assert independent_epsilon([*single, steps], 1e-5) == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize("kind", ["classes", "multilabel", "number"])
@pytest.mark.parametrize("scale", [1, 1e6, np.nan])
def test_one_patient_moves_each_release_by_one_at_most(kind, scale):
    """The second fit is given the first one's releases, so that both ask the same questions."""
    (features, labels), units = patients(40, 2), np.arange(40).clip(max=35)
    targets = np.eye(2)[labels * 1] if kind != "number" else labels[:, None] * 1.0
    features[35:] *= scale
    targets[35:] *= 1e6 if kind == "number" else 1
    target = type("Target", (), {"kind": kind, "is_exclusive": kind == "classes", "classes": "ab"})
    honest, sums = private_borrow.noisy_mean, []

    def fit(rows, mean):
        given = (features[rows], features[rows, :2], targets[rows], units[rows])
        with patch.object(private_borrow, "noisy_mean", mean):
            noisy_descent(*given, target, 2.0, Keystream(bytes(32)))

    def recorded(total, share, *rest):
        sums.append((total, share, honest(total, share, *rest)))
        return sums[-1][2]

    def compared(total, share, *_):
        without, _, released = sums.pop(0)
        assert np.linalg.norm(total - without) <= 1 + 1e-9
        return released

    with patch.object(private_borrow, "unit_count", lambda _: 36):
        fit(slice(35), recorded)
        assert sum(share for _, share, _ in sums) < 1 + 1e-9
        fit(slice(40), compared)
    assert not sums


@pytest.fixture
def run(tmp_path):
    sites = {name: write_lesions(tmp_path / name, 40, seed) for seed, name in enumerate("ab")}
    return fedlens.train(fedlens.load_params({"data.sites": sites}, PRIVATE))


@pytest.mark.slow
def test_auto_borrows_within_the_budget_and_keeps_the_own_models_apart(run, tmp_path):
    assert run.params.train.strategy == "borrow"
    for entries in json.loads((run.folder / "ledgers.json").read_text())["ledgers"].values():
        assert [entry["task"] for entry in entries] == ["noisy_lesion_sums", "noisy_head"]
        spent = independent_epsilon(charges_of(entries), 1e-5)
        assert spent == pytest.approx(run.metrics["privacy/epsilon"], abs=0.01)
    assert fedlens.compare(run).table["gain"].min() > -0.05
    assert "no privacy guarantee" in fedlens.write_report(run).read_text()
    with pytest.raises(FedlensError, match="own model has no noise"):
        fedlens.export_model(run, client="a")
    assert not any("own" in file.name for file in run.model_dir.iterdir())
    assert set(fedlens.predict(run, tmp_path / "a", "a")["model"]) == {"site/a"}


@pytest.mark.slow
def test_the_audit_attacks_held_out_histograms_and_would_catch_a_fine_one(run, monkeypatch):
    def histogram_auc():
        attacks = fedlens.audit_membership(run).attacks
        return attacks.query("method == 'histogram'")["auc"].item()

    coarse = histogram_auc()
    monkeypatch.setattr(audit, "_as_sent", lambda bins, *_: np.bincount(bins, minlength=4096))
    assert histogram_auc() > max(0.85, coarse + 0.1)
