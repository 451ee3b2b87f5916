"""Heads in place of Gram matrices, and the real sites that insist on them."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import Ridge

import fedlens
from fedlens import FedlensError
from fedlens.deploy.site.check import check
from fedlens.deploy.site.plan import PATIENTS_PER_FEATURE
from fedlens.evaluation.stored_model import StoredModel
from fedlens.federation.statistic import STATISTICS, Size
from fedlens.methods import own_head
from fedlens.models.checkpoint import raw_head
from tests.helpers import simulated, tiny_params, write_lesions
from tests.local_sites import STUDY, WITHOUT_DP, LocalSites
from tests.test_auto import AUTO, NEW_SITE, auto_params

HEADS = {"train.strategy": "closed_form", "train.gram_matrices": False}


def by_scikit_learn(features, targets, penalty, scale):
    ridge = Ridge(penalty * features.shape[1]).fit(features / scale, targets)
    return np.vstack([(ridge.coef_ / scale).T, ridge.intercept_])


@pytest.fixture
def without_noise(monkeypatch):
    monkeypatch.setattr(own_head, "_ENOUGH_IMAGES", 1)


def test_the_head_and_its_left_out_scores_are_those_of_the_sites_mean(images, without_noise):
    options = {"penalties": [2], "scale": 3, "leave_groups_out": True}
    run = fedlens.train(tiny_params(images, HEADS | {"train.closed_form": options}))
    rows = run.manifest.query("split == 'train'").reset_index(drop=True)
    x, y = StoredModel(run).features(rows).astype(float), np.eye(2)[rows["label"].factorize()[0]]

    def mean_head(without=None):
        total = 0
        for _, own in rows.groupby("client"):
            variance, used = x[own.index].var(axis=0), own.index.difference([without])
            scale = np.sqrt(variance + 0.01 * variance.mean())
            total += len(own) * by_scikit_learn(x[used], y[used], 2 / 2, scale)
        return 3 * total / len(rows)

    inputs = np.c_[x, np.ones(len(x))]
    found = raw_head(run.bundle.trained_arrays())
    np.testing.assert_allclose(inputs @ found, inputs @ mean_head(), atol=1e-3)
    left_out = run.table("scores.parquet").query("split == 'train'").set_index("image_id")
    expected = [inputs[at] @ mean_head(without=at) for at in rows.index]
    found = left_out.loc[rows["image_id"], ["p_benign", "p_malignant"]]
    np.testing.assert_allclose(found, softmax(expected, axis=1), atol=1e-4)


def test_the_lesion_head_is_the_mean_of_the_sites_own_by_their_masks(tmp_path):
    sites = {n: write_lesions(tmp_path / n, each, each) for n, each in (("a", 8), ("b", 16))}
    more = {"model.features": "lesion", "data.split": {"val": 0, "test": 0}} | HEADS

    def head(names):
        params = auto_params({name: sites[name] for name in names}, more)
        params = fedlens.load_params(params, {"data.partition.kind": "site"})
        return simulated(params)[0].kept[None].checkpoint.arrays["branch.0.readout.lesion_weight"]

    np.testing.assert_allclose(head("ab"), (head("a") + 2 * head("b")) / 3, atol=1e-6)


def test_sites_of_one_class_each_have_no_head_to_average(images):
    rows = fedlens.prepare(tiny_params(images)).manifest
    rows.assign(site=rows["label"])[["path", "label", "site"]].to_csv("m.csv", index=False)
    with pytest.raises(FedlensError, match="none to average"):
        simulated(tiny_params("m.csv", HEADS | {"data.classes": ["benign", "malignant"]}))


@pytest.fixture
def sites(tmp_path, monkeypatch):
    """Two sites that have opted out of DP."""
    sites = LocalSites(tmp_path, monkeypatch, policy=WITHOUT_DP)
    for seed, name in enumerate("ab"):
        sites.add(name, {"data": {"path": write_lesions(tmp_path / name, 30, seed), "sheet": None}})
    return sites


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, NEW_SITE])
def test_by_default_real_sites_sum_securely_and_send_no_gram_matrix(sites, tmp_path, more):
    run = sites.run_params(None, AUTO | more | {"deployment.rejoin": 0})
    answered = {kind.removeprefix("query.") for _, kind, *_ in sites.sent}
    assert (run.secure, "lesion" in run.params.model.features) == (True, True)
    assert "lesion_heads" in answered
    assert not answered & {task.name for task in STATISTICS.values() if task.size is Size.GRAM}
    assert not answered & {"moments", "warm_up"}
    twin = fedlens.train(auto_params({name: tmp_path / name for name in "ab"}, more))
    assert run.chosen == twin.chosen
    for key, tensor in twin.state_dict().items():
        np.testing.assert_allclose(run.state_dict()[key], tensor, atol=1e-4, err_msg=key)


@pytest.mark.slow
def test_auto_does_without_masks_that_one_insisting_site_alone_has(sites, tmp_path):
    for file in (tmp_path / "b").rglob("*mask*"):
        file.unlink()
    run = sites.run_params(None, AUTO | {"deployment.rejoin": 0})
    assert run.params.model.features == ("layers",)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "reason"),
    [
        ({"train.strategy": "closed_form"}, "train.gram_matrices=false"),
        ({"train.strategy": "borrow", "model.features": "lesion"}, "train.gram_matrices=false"),
        ({"train.strategy": "fedavg", "data.split.test": 0.6}, "policy.exact_updates=true"),
        ({"train.strategy": "fedavg", "model.freeze": "most"}, "policy.exact_updates=true"),
        ({"privacy.secure_aggregation": False}, "requires secure aggregation"),
        ({"train.strategy": "median"}, "requires secure aggregation"),
    ],
)
def test_what_is_asked_for_by_name_is_refused_before_any_array_leaves(sites, named, reason):
    with pytest.raises(FedlensError, match=reason):
        sites.run(named)
    assert not any(arrays for _, _, arrays, _ in sites.sent)
    with pytest.raises(FedlensError, match=reason):
        list(check(sites.homes["a"], None, STUDY | named))


@pytest.mark.slow
def test_a_site_with_enough_patients_for_each_feature_sends_its_gram_matrix(sites, monkeypatch):
    monkeypatch.setitem(PATIENTS_PER_FEATURE, Size.GRAM, 0.3)  # 36 patients, 96 features.
    monkeypatch.setitem(PATIENTS_PER_FEATURE, Size.WIDE, 0.3)
    sites.run({"train.strategy": "closed_form"})
    assert "query.products" in {kind for _, kind, *_ in sites.sent}


@pytest.mark.slow
def test_updates_need_patients_for_all_that_trains_unless_they_have_noise(sites, monkeypatch):
    monkeypatch.setitem(PATIENTS_PER_FEATURE, Size.WIDE, 0.3)
    with pytest.raises(FedlensError, match=r"wants \d+,\d+ training patients behind 'train'"):
        sites.run({"model.freeze": "none"})
    assert sites.run({"model.freeze": "none", "privacy.dp.epsilon": 4, "train.rounds": 1}).secure
