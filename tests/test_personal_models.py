"""A model for each site: borrow, fine-tuning, FedPer and Ditto."""

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from sklearn.metrics import roc_auc_score

import fedlens
from fedlens import FedlensError
from fedlens.experiments.run import SUMS
from fedlens.experiments.simulation import Simulation
from fedlens.metrics.within_site import predicts_label
from fedlens.report.results import borrowing_table, metrics_table
from tests.helpers import (
    LESION,
    TINY,
    assert_identical,
    methods_text,
    simulated,
    sweep,
    write_class_folders,
    write_lesions,
)
from tests.local_sites import STUDY, LocalSites

BORROW = {"train.strategy": "borrow"}
ALONE = {"train.strategy": "standalone", "train.standalone.solve": True}
SECURE = {"privacy.secure_aggregation": True}
BRIEF = {"evaluate.baselines": [], "evaluate.calibration.warm_up": "never"}


@pytest.fixture
def three(tmp_path):
    return {n: write_class_folders(tmp_path / n, seed=seed) for seed, n in enumerate("abc")}


def params_of(sites, overrides):
    return fedlens.load_params({"data.sites": sites, "data.duplicates": "exact"}, TINY | overrides)


def scores(sites, overrides):
    return simulated(params_of(sites, overrides))[0].predictions["p_malignant"]


def own_models(sites, overrides, folder):
    params = params_of(sites, {"train.select": "last", "train.lr": 0.01} | overrides)
    simulation = Simulation(fedlens.plan_run(params))
    outcome = simulation.run(folder, lambda _: None, checkpoints=False)
    shared = outcome.kept[None].checkpoint.arrays if None in outcome.kept else {}
    return shared, {name: simulation.own_arrays(name) for name in simulation.clients_with_a_model}


def test_borrowing_nothing_is_training_alone(tmp_path):
    sites = {n: write_lesions(tmp_path / n, 12, seed) for seed, n in enumerate("ab")}
    alone = scores(sites, LESION | ALONE)
    np.testing.assert_array_equal(
        scores(sites, LESION | BORROW | {"train.borrow.amounts": [0]}), alone
    )
    assert not np.allclose(scores(sites, LESION | BORROW), alone, atol=1e-3)
    by_itself = scores({"a": sites["a"]}, LESION | ALONE | {"data.partition.clients": 1})
    np.testing.assert_allclose(by_itself, alone[: len(by_itself)], atol=1e-6)


def test_a_site_with_inverted_labels_counts_for_little_and_borrows_nothing(three, tmp_path):
    three["d"] = write_class_folders(tmp_path / "d", ("malignant", "benign"), seed=9)
    metrics = simulated(params_of(three, BORROW))[0].metrics
    assert metrics["site/d/agreement"] < 0.05 < 0.9 < metrics["site/a/agreement"]
    assert metrics["site/d/borrowed"] < 0.02 < metrics["site/a/borrowed"]


def test_by_site_takes_least_from_the_site_that_is_wrong(three, tmp_path):
    three["d"] = write_class_folders(tmp_path / "d", ("malignant", "benign"), seed=9)
    options = {"train.borrow": {"by_site": True, "agreement": False}}
    metrics = simulated(params_of(three, BORROW | options))[0].metrics
    assert metrics["site/a/borrowed_from/d"] < metrics["site/a/borrowed_from/b"]
    assert "site/a/borrowed_from/a" not in metrics


def test_a_site_with_one_class_sends_nothing_and_takes_the_others_head(three, tmp_path):
    honest = scores(three, BORROW)
    three["d"] = write_class_folders(tmp_path / "d", ("benign",), seed=9)
    three["d"] = {"path": three["d"], "levels": ["label"]}
    outcome = simulated(params_of(three, BORROW))[0]
    np.testing.assert_allclose(outcome.predictions["p_malignant"][: len(honest)], honest, atol=1e-6)
    assert outcome.metrics["site/d/borrowed"] == 1
    assert any(note.startswith("d sent no head") for note in outcome.notes)


def test_secure_sums_give_the_same_heads(three):
    plain = scores(three, BORROW)
    np.testing.assert_allclose(
        scores(three, BORROW | SECURE | {"train.borrow.agreement": True}), plain, atol=1e-4
    )
    notes = simulated(params_of(three, BORROW | SECURE))[0].notes
    assert any("no site's head is weighed down" in note for note in notes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (BORROW | {"privacy.dp": {}, "train.borrow.agreement": True}, "one head, once"),
        ({"train.strategy": "ditto", "privacy.dp": {}}, "ditto"),
        ({"train.fine_tune.epochs": 1, "privacy.dp": {}}, "fine_tune"),
        (BORROW | SECURE | {"train.borrow.by_site": True}, "by_site"),
        ({"data.split.train_images": {"z": 5}}, "train_images"),
    ],
)
def test_what_cannot_work_is_refused(three, overrides, message):
    with pytest.raises(FedlensError, match=message):
        simulated(params_of(three, overrides))


@pytest.mark.slow
def test_every_later_step_takes_each_sites_own_model(tmp_path):
    sites = {n: write_lesions(tmp_path / n, 25, seed) for seed, n in enumerate("ab")}
    more = {
        "evaluate": {"calibration": {"sensitivity": 0.8}, "explained_images": 2},
        "data.split.val": 0.3,
    }
    run = fedlens.train(params_of(sites, LESION | BORROW | more))
    rows = run.predictions.query("client == 'b'")
    own, shared = (fedlens.predict(run, rows["path"], c)["p_benign"] for c in ("b", None))
    np.testing.assert_allclose(own, rows["p_benign"], atol=2e-3)
    assert not np.allclose(own, shared, atol=0.02)

    thresholds = {n: a.threshold for n, a in fedlens.calibrate(run).adjustments.items()}
    assert len(set(thresholds.values())) == len(thresholds) == 3
    assert fedlens.explain(run).scores["other_site"].notna().any()
    exported = fedlens.export_model(run, {"export.formats": ["onnx"]}, client="b")
    assert exported.checks["passed"].tolist() == [True]
    page = fedlens.write_report(run).read_text()
    assert all(text in page for text in ("What each site borrowed", "others&#39; mean heads"))
    assert fedlens.compare(run).runs["alone"].params.train.solves_at_sites
    assert borrowing_table(run).rows["site"].tolist() == ["a", "b"]

    assert list(tmp_path.rglob(SUMS)) == [run.folder / SUMS]
    assert not list(run.model_dir.parent.glob(f"*/{SUMS}"))
    assert SUMS not in [file.path for file in MlflowClient().list_artifacts(run.run_id)]


def test_fine_tuning_is_one_more_round_that_is_not_averaged(three, tmp_path):
    sgd = {"train.optimizer": "sgd", "train.batch_size": 64, "data.augment.recipe": "none"}
    shared, own = own_models(three, sgd | {"train.fine_tune.epochs": 2}, tmp_path / "1")
    assert_identical(shared, own_models(three, sgd, tmp_path / "2")[0])
    further = own_models(three, sgd | {"train.rounds": 3}, tmp_path / "3")[0]
    mean = np.mean([arrays["head.weight"] for arrays in own.values()], axis=0)
    np.testing.assert_allclose(mean, further["head.weight"], atol=1e-6)
    assert not np.allclose(own["a"]["head.weight"], own["b"]["head.weight"], atol=1e-4)


def test_annealed_fine_tuning_takes_its_second_of_two_steps_at_half_the_rate(three, tmp_path):
    sgd = {"train.optimizer": "sgd", "train.batch_size": 64, "data.augment.recipe": "none"}
    one, two, annealed = (
        own_models(three, sgd | {"train.fine_tune": tuning}, tmp_path / str(n))[1]["a"][
            "head.weight"
        ]
        for n, tuning in enumerate([{"epochs": 1}, {"epochs": 2}, {"epochs": 2, "anneal": True}])
    )
    np.testing.assert_allclose(annealed, (one + two) / 2, atol=1e-6)
    assert not np.allclose(one, two, atol=1e-4)


def test_fedper_averages_the_body_and_keeps_each_head(three, tmp_path):
    one_round = {"model.freeze": "most", "train.rounds": 1}
    shared, own = own_models(three, one_round | {"train.strategy": "fedper"}, tmp_path / "1")
    fedavg = own_models(three, one_round, tmp_path / "2")[0]
    heads = {key: fedavg.pop(key) for key in ("head.weight", "head.bias")}
    assert_identical(shared, fedavg)
    mean = np.mean([arrays["head.weight"] for arrays in own.values()], axis=0)
    np.testing.assert_allclose(mean, heads["head.weight"], atol=1e-6)


def test_ditto_lies_between_training_alone_and_the_shared_model(three, tmp_path):
    sgd = {"train.optimizer": "sgd", "train.rounds": 3, "model.standardize": False}

    def ditto(mu):
        options = {"train.strategy": "ditto", "train.ditto.mu": mu}
        return own_models(three, sgd | options, tmp_path / str(mu))

    (shared, free), (_, tied) = ditto(0), ditto(50)
    assert_identical(shared, own_models(three, sgd, tmp_path / "a1")[0])
    alone = own_models(three, sgd | {"train.strategy": "standalone"}, tmp_path / "a2")[1]
    np.testing.assert_allclose(free["a"]["head.weight"], alone["a"]["head.weight"], atol=1e-6)
    gaps = [np.abs(own["a"]["head.weight"] - own["b"]["head.weight"]).sum() for own in (tied, free)]
    assert gaps[0] < gaps[1] / 2


def test_the_methods_name_the_fine_tuning_and_the_cut(three):
    run = fedlens.train(
        params_of(three, {"train.fine_tune.epochs": 1, "data.split.train_images": {"a": 10}})
    )
    text = methods_text(run)
    assert all(
        words in text for words in ("own copy of the kept model for 1 epoch", "10 images at a")
    )
    counts = run.manifest.query("split == 'train'").groupby("site")["label"].value_counts()
    assert (counts["a"].tolist(), counts["b"].sum()) == ([5, 5], 24)
    whole = fedlens.prepare(params_of(three, {})).manifest.query("split != 'train'")
    assert set(run.predictions["path"]) == set(whole["path"])


def test_where_the_site_predicts_the_label_the_headline_is_within_sites(tmp_path):
    sites = {n: write_class_folders(tmp_path / n, each=40, seed=s) for s, n in enumerate("ab")}
    for site, rare in (("a", "benign"), ("b", "malignant")):
        for path in sorted((sites[site] / rare).iterdir())[8:]:
            path.unlink()
    run = fedlens.train(params_of(sites, BORROW | {"data.split.test": 0.5}))
    test = run.predictions.query("split == 'test'")
    aucs = [roc_auc_score(own["label"], own["p_malignant"]) for _, own in test.groupby("site")]
    assert run.metrics["test/auc_within_sites"] == pytest.approx(np.mean(aucs))
    assert "test/auc_within_sites" in repr(run)
    assert metrics_table(run).rows["metric"][0] == "AUC within sites"
    assert fedlens.evaluate(run).metrics["metric"][0] == "auc_within_sites"


def test_sites_with_like_shares_seldom_seem_to_predict_the_label():
    rng = np.random.default_rng(0)
    for sites, cases in ((2, 20), (30, 100)):
        draws = (
            {"site": rng.integers(0, sites, cases), "label": rng.random(cases) < 0.3}
            for _ in range(100)
        )
        assert (
            sum(predicts_label(pd.DataFrame(d).assign(group=range(cases)), "site") for d in draws)
            < 4
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    sweep(
        [
            BORROW,
            {"train.strategy": "ditto", "train.fine_tune.epochs": 1} | SECURE,
            BORROW | SECURE,
            {"train.strategy": "fedper", "model.freeze": "most"},
        ],
        2,
    ),
)
def test_real_sites_get_the_simulations_own_models(tmp_path, monkeypatch, overrides):
    sites = LocalSites(tmp_path, monkeypatch).add("a").add("b").add("c", patients=70)
    overrides = overrides | BRIEF | {"evaluate.baselines": ["standalone"]}
    run = sites.run(overrides)
    twin = fedlens.train(fedlens.load_params({"data.sites": sites.sources}, STUDY | overrides))
    images, own = sites.sources["c"]["path"], sites.homes["c"].run(run.run_id)
    for calibrated in (False, True):
        np.testing.assert_allclose(
            fedlens.predict(own, images, calibrated=calibrated)["p_benign"],
            fedlens.predict(twin, images, "c", calibrated)["p_benign"],
            atol=1e-4,
            err_msg=f"{calibrated=}",
        )
    np.testing.assert_allclose(
        *(fedlens.compare(r).table["gain"][:3] for r in (run, twin)), atol=1e-6
    )
    assert run.bundle.clients == ()
    assert not (run.folder / SUMS).exists()


@pytest.mark.slow
def test_sums_are_stored_only_if_every_real_site_allows_it(tmp_path, monkeypatch):
    sites = LocalSites(tmp_path, monkeypatch)
    for name in "ab":
        sites.add(name, {"policy.later_sites": True})
    assert (sites.run(BORROW | BRIEF).folder / SUMS).exists()
    run = sites.add("c").run(BORROW | BRIEF)
    assert not (run.folder / SUMS).exists()
    assert any("later_sites" in note for note in run.notes)
    with pytest.raises(FedlensError, match="by_site"):
        sites.run(BORROW | {"train.borrow.by_site": True})
