import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

import fedlens
from fedlens import FedlensError
from fedlens.evaluation.attacks.membership import Reference, attack_metrics, attack_scores
from fedlens.evaluation.stored_model import StoredModel
from fedlens.report.privacy import membership_table
from fedlens.storage.array_files import write_arrays
from fedlens.storage.locations import file_of
from tests.helpers import tiny_params, write_image

OVERFIT = {
    "data.split": {"val": 0, "test": 0.5},
    "model.freeze": "none",
    "data.augment.recipe": "none",
    "data.partition.clients": 1,
    "train": {"rounds": 1, "local_epochs": 40, "batch_size": 128, "lr": 0.01, "select": "last"},
    "evaluate.resamples": 300,
}


def unlearnable(folder, seed):
    """Labels that have nothing to do with the images: all that a model can do is remember."""
    for number in range(200):
        write_image(folder / "ab"[number % 2] / f"{number}.png", (seed, number), size=(8, 8))
    return folder


@pytest.mark.slow
def test_the_audit_detects_overfitting_and_nothing_else(tmp_path):
    ours, theirs = (unlearnable(tmp_path / name, seed) for seed, name in enumerate("xy"))
    run, stranger = (fedlens.train(tiny_params(folder, OVERFIT)) for folder in (ours, theirs))
    audit = fedlens.audit_membership(run)
    assert audit.detected
    assert audit.metrics["auc"] > 0.7

    shutil.copy(run.folder / "manifest.parquet", stranger.folder)
    blind = fedlens.audit_membership(replace(stranger))
    assert blind.scores["path"].equals(audit.scores["path"])
    assert not blind.detected
    assert blind.metrics["auc_low"] < 0.5 < blind.metrics["auc_high"]
    assert blind.metrics["tpr_at_0.1_low"] <= 0.1

    dp = {"privacy.dp": {"epsilon": 1, "reproducible": True}, "train.local_epochs": 3}
    private = fedlens.audit_membership(fedlens.train(tiny_params(ours, OVERFIT | dp)))
    table = membership_table({"plain": audit, "<private>": private})
    assert table.rows["leak"].tolist() == ["detected", "not detected"]


@pytest.fixture
def wide(project):
    """A run with more features than training images."""
    more = {"data.split": {"val": 0.1, "test": 0.7}, "train.strategy": "closed_form"}
    more |= {"data.duplicates": "exact", "model.features": "layers"}
    return fedlens.train(tiny_params(unlearnable(project / "x", 0), more))


def test_a_stored_model_has_no_exact_statistic_and_predicts_what_was_measured(wide):
    state, attacks = wide.state_dict(), fedlens.audit_membership(wide, replies=False).attacks
    assert (state["head.feature_mean"].any(), set(state["head.feature_scale"].tolist())) == (0, {1})
    assert set(attacks["target"]) <= {"the predictions", "head.weight", "trained/centre"}
    assert set(attacks.query("target == 'head.weight'")["places"]) == {"the model folder, MLflow"}
    again = fedlens.predict(wide, wide.predictions["path"])
    np.testing.assert_allclose(again["p_a"], wide.predictions["p_a"], atol=1e-4)


@pytest.mark.parametrize(
    ("statistic", "least"),
    [(lambda x: x.T @ x, 0.99), (lambda x: x, 0.99), (lambda x: x.mean(axis=0), 0.65)],
    ids=["Gram matrix", "features", "mean"],
)
def test_a_planted_leak_is_found_where_it_lies(wide, statistic, least):
    features = StoredModel(wide).features(wide.manifest.query("split == 'train'")).astype(float)
    write_arrays(file_of(wide.model_uri) / "bundle/x.safetensors", {"planted": statistic(features)})
    audit = fedlens.audit_membership(wide, replies=False)
    (planted,) = audit.attacks.query("target == 'planted'").itertuples()
    assert (planted.places, audit.detected) == ("MLflow", True)
    assert audit.metrics["auc"] >= planted.auc > least


def test_a_reply_with_a_gram_matrix_gives_members_and_labels_and_a_head_is_attacked_too(wide):
    audit = fedlens.audit_membership(wide)
    replies = audit.attacks.query("places == 'a reply'").set_index("target")
    assert replies.loc["a site's products: products", ["auc", "tpr_at_0.01"]].min() > 0.99
    assert (audit.labels_read, "a site's moments: first" in replies.index) == (1, True)
    heads = fedlens.train(fedlens.load_params(wide.params, {"train.gram_matrices": False}))
    audit = fedlens.audit_membership(heads)
    assert audit.attacks.query("places == 'a reply'")["target"].sort_values().tolist() == [
        "a site's count_scores",
        "a site's site_head: head",
    ]
    assert audit.labels_read is None


def test_the_whitened_product_is_that_of_the_shrunk_covariance():
    others, candidates, (mean, _) = np.split(
        np.random.default_rng(0).gamma(2, size=(30, 40)), [20, 28]
    )
    centre, scale = others.mean(0), np.sqrt(others.var(0) + 0.01 * others.var(0).mean())
    precision = np.linalg.inv(np.cov((others / scale).T, bias=True) / 2 + np.eye(40))
    towards = mean - centre * (mean @ centre) / (centre @ centre)
    expected = (candidates - centre) / scale @ precision @ (towards / scale)
    np.testing.assert_allclose(Reference(others).by_mean(candidates, mean), expected)


def scored(rng, size, shift=0.0):
    member, label = rng.random((2, size)) < 0.5
    rows = pd.DataFrame({"member": member, "label": label, "client": "a", "group": range(size)})
    return rows.assign(confidence=rng.normal(size=size).round(1) + shift * member)


def test_the_figures_match_scikit_learn():
    rows = scored(np.random.default_rng(0), 600, shift=0.5)
    rows["score"] = rows["confidence"]
    figures = attack_metrics(rows, 100)
    false, true, _ = roc_curve(rows["member"], rows["score"], drop_intermediate=False)
    assert figures["auc"].value == pytest.approx(roc_auc_score(rows["member"], rows["score"]))
    for rate in (0.01, 0.1):
        assert figures[f"tpr_at_{rate}"].value == pytest.approx(true[false <= rate].max())
    assert np.isnan(attack_metrics(rows.head(100), 100)["tpr_at_0.01"].value)


def test_a_rare_class_whose_members_all_stand_out_is_found():
    rows = scored(np.random.default_rng(0), 2000).assign(label=np.arange(2000) % 5 == 0)
    rows["confidence"] += 8 * (rows["member"] & rows["label"])
    found = attack_metrics(rows.assign(score=attack_scores(rows)), 100)["tpr_at_0.01"].value
    assert found == pytest.approx(rows.loc[rows["member"], "label"].mean(), abs=0.02)


def test_false_alarms_are_rare_even_where_an_easy_class_trained_more():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        rows = scored(rng, 200)
        rows["member"] = rng.random(200) < np.where(rows["label"], 0.8, 0.4)
        rows["confidence"] += 3 * rows["label"]
        alarms += (
            attack_metrics(rows.assign(score=attack_scores(rows)), 100)["auc"].interval[0] > 0.5
        )
    assert alarms <= 6


def test_it_needs_held_out_images_that_are_still_there(images):
    run = fedlens.train(tiny_params(images, {"train.strategy": "standalone"}))
    assert set(fedlens.audit_membership(run).scores["split"]) == {"train", "test"}
    with pytest.raises(FedlensError, match="needs held-out images"):
        fedlens.audit_membership(
            fedlens.train(tiny_params(images, {"data.split": {"val": 0, "test": 0}}))
        )
    shutil.rmtree(images / "benign")
    with pytest.raises(FedlensError, match="no longer there"):
        fedlens.audit_membership(run)
