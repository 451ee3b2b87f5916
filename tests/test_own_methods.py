"""The method, statistic and metric of docs/extending.md, at simulated and real sites."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.neighbors import NearestCentroid

import fedlens
from fedlens import FedlensError
from fedlens.data.images.store import image_refs
from fedlens.deploy.site.check import check
from fedlens.deploy.site.sent import log_table
from fedlens.evaluation.stored_model import StoredModel
from fedlens.federation.site import create_site
from fedlens.models.checkpoint import head_inputs
from fedlens.models.engine import Engine
from tests.helpers import (
    REPOSITORY,
    TINY,
    charges_of,
    independent_epsilon,
    tiny_params,
    trained_state,
)
from tests.local_sites import WITHOUT_DP, LocalSites
from tests.test_extending import OWN_PARTS, USE_THE_THREE

MODULES = ("class_sums", "nearest_mean", "net_benefit")
PAGE = (REPOSITORY / "docs/extending.md").read_text()
POLICY = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1])["policy"]
OWN = {"train.method": "nearest_mean:NearestMean", "evaluate.metrics": ["net_benefit:NetBenefit"]}
BRIEF = {key: value for key, value in TINY.items() if not key.startswith("train.")}
STUDY = BRIEF | OWN


@pytest.fixture(autouse=True)
def own_files(project, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name, source in zip(MODULES, OWN_PARTS, strict=True):
        Path(f"{name}.py").write_text(source)
    yield
    for name in MODULES:
        sys.modules.pop(name, None)


def net_benefit(rows):
    alarms = rows[rows["prediction"] == "malignant"]
    return alarms["label"].map({"malignant": 1, "benign": -1 / 9}).sum() / len(rows)


@pytest.mark.slow
def test_the_pages_example_runs_and_its_metric_is_right():
    exec(USE_THE_THREE, names := {})
    run = names["run"]
    tested = run.predictions.query("split == 'test'")
    low, value, high = (run.metrics[f"test/net_benefit{end}"] for end in ("_low", "", "_high"))
    assert low < value < high
    assert value == pytest.approx(net_benefit(tested))
    for site, rows in tested.groupby("client"):
        assert run.metrics[f"site/{site}/test/net_benefit"] == pytest.approx(net_benefit(rows))
    page = fedlens.write_report(run).read_text()
    assert "nearest class mean, from the sums of 2 sites" in page
    assert "net benefit" in page
    assert "<td>net benefit</td>" in run._repr_html_()


def test_the_method_is_scikit_learns_and_so_is_its_pooled_baseline(images):
    run = fedlens.train(tiny_params(images, OWN))
    rows, state = run.manifest.query("split == 'train'"), trained_state(run)
    raw = torch.cat(list(StoredModel(run).engine.features(image_refs(rows)))).numpy()
    features = head_inputs(raw, {key: value.numpy() for key, value in state.items()})[:, :-1]
    centroids = NearestCentroid().fit(features, rows["label"]).centroids_ / features.shape[1] ** 0.5
    for one in (run, fedlens.compare(run).runs["pooled"]):
        np.testing.assert_allclose(trained_state(one)["head.weight"], centroids, atol=1e-4)


def test_its_private_form_has_the_stated_noise_and_spends_the_budget(images):
    private = {"privacy.dp": {"epsilon": 2, "centring": 0, "unit": "image", "reproducible": True}}
    run = fedlens.train(tiny_params(images, OWN | private))
    for entries in json.loads((run.folder / "ledgers.json").read_text())["ledgers"].values():
        assert [entry["task"] for entry in entries] == ["class_sums_ClassSums"]
        assert independent_epsilon(charges_of(entries), 1e-5) == pytest.approx(2, abs=0.05)

    cohort, params = fedlens.prepare(run.params), run.params
    site = create_site("a", cohort.manifest, cohort.target, params, Engine(params, 2), Path("a"))
    terms = np.zeros((len(site.train), 20_000))
    terms[:, 0] = 1e9
    noisy = site.noisy_sum(sys.modules["class_sums"].ClassSums(), terms, bound=3).arrays["sum"]
    deviation = 3 * run.metrics["privacy/noise_multiplier"]
    assert noisy[1:].std() == pytest.approx(deviation, rel=0.03)
    assert noisy[0] == pytest.approx(3 * len(terms), abs=4 * deviation)


@pytest.mark.slow
def test_real_sites_that_list_the_three_get_the_simulations_result(tmp_path, monkeypatch):
    sites = (
        LocalSites(tmp_path, monkeypatch, WITHOUT_DP | POLICY)
        .add("a", patients=70)
        .add("b", patients=70)
    )
    foretold = " ".join("".join(check(sites.homes["a"], None, STUDY)).split())
    assert re.search(
        r"For each class, the sum[^(]*in a secure sum \(class_sums_ClassSums", foretold
    )
    real = sites.run_params(None, STUDY)
    twin = fedlens.train(fedlens.load_params({"data": {"sites": sites.sources}}, STUDY))
    assert real.secure
    for key in ("head.weight", "head.bias"):
        np.testing.assert_allclose(trained_state(real)[key], trained_state(twin)[key], atol=1e-5)
    ours, theirs = (
        [run.metrics[f"test/net_benefit{end}"] for end in ("", "_low", "_high")]
        for run in (real, twin)
    )
    assert ours == pytest.approx(theirs, abs=0.07)
    prevalence = twin.predictions.query("split == 'test'")["label"].eq("malignant").mean()
    hits, alarms = real.metrics["test/sensitivity"], 1 - real.metrics["test/specificity"]
    assert ours[0] == pytest.approx(hits * prevalence - alarms * (1 - prevalence) / 9, abs=1e-6)
    at_site = "site/a/test/net_benefit"
    assert real.metrics[at_site] == pytest.approx(twin.metrics[at_site], abs=0.07)
    sent = log_table(sites.homes["a"]).rows.set_index("task")
    assert sent.loc["class_sums_ClassSums", "cost"].endswith("masked")


@pytest.mark.parametrize("missing", POLICY["own_classes"])
def test_a_real_site_refuses_any_of_them_that_it_has_not_listed(tmp_path, monkeypatch, missing):
    policy = WITHOUT_DP | {
        "own_classes": [name for name in POLICY["own_classes"] if name != missing]
    }
    sites = LocalSites(tmp_path, monkeypatch, policy).add("a").add("b")
    with pytest.raises(FedlensError, match=f"does not list {missing} in own_classes"):
        sites.run_params(None, STUDY)
    assert not any(arrays for _, _, arrays, _ in sites.sent)


@pytest.mark.slow
def test_a_study_compares_the_method_and_trains_it_anew_when_its_statistic_changes(images):
    variants = {"own": {"train.method": OWN["train.method"]}, "rounds": {"train.rounds": 1}}
    design = {"ablation.variants": variants, "ablation.seeds": [0]}
    params = fedlens.load_params({"data.sites.a": images}, BRIEF | design)
    runs = map(fedlens.load_run, fedlens.ablate(params).results["run_id"])
    assert [run.params.train.label for run in runs] == ["nearest_mean:NearestMean", "fedavg"]
    assert fedlens.plan_study(params).finished == 2
    Path("class_sums.py").write_text(OWN_PARTS[0].replace("[data.features", "[-data.features"))
    assert fedlens.plan_study(params).finished == 1


class Silent(fedlens.Statistic):
    pass


@pytest.mark.parametrize("listed", [(Silent,), Silent, ("ClassSums",)])
def test_a_method_lists_statistics_that_say_what_they_reveal(listed):
    with pytest.raises(FedlensError, match="state what each `reveals`"):
        type("Undeclared", (fedlens.Method,), {"statistics": listed})


class Exact(fedlens.Statistic):
    reveals = "Its number of training images"
    gives: str = "count"

    def compute(self, site):
        count = np.array(len(site.training_data(self.model).features))
        return {"count": {"sum": count}, "array": count, "NaN": {"sum": np.nan}}[self.gives]


class Noisy(Exact):
    power: float = 1

    def private(self, site):
        terms = site.training_data(self.model).features * self.power
        if self.gives == "exact":
            return {"sum": terms.sum(axis=0)}
        return site.noisy_sum(self, terms.sum(axis=0) if self.gives == "total" else terms, 1)


class Asking(fedlens.Method):
    statistics = (Noisy,)

    class Options(fedlens.Options):
        gives: str = "count"
        powers: tuple[float, ...] = (1,)

    def fit(self, federation):
        for power in self.options.powers:
            federation.sum(Noisy(gives=self.options.gives, power=power))
        return federation.with_head(np.ones((federation.width + 1, 2)))


class NotPrivate(fedlens.Method):
    statistics = (Exact,)

    def fit(self, federation):
        federation.sum(Exact)


class AddedUp(fedlens.Metric):
    name = "added_up"

    def terms(self, cases):
        return {"right": (cases.predicted == cases.labels).sum()}


ASKING, DP = {"train.method": Asking}, {"privacy.dp.epsilon": 4}


class Forgetful(fedlens.Method):
    def fit(self, federation):
        return np.zeros((federation.width + 1, 2))


class Transposed(fedlens.Method):
    def fit(self, federation):
        return federation.with_head(np.zeros((2, federation.width + 1)))


class Shadow(fedlens.Metric):
    name = "auc"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.method": NotPrivate}, r"federation.sum\(Exact\(\)\)"),
        (DP | {"train.method": NotPrivate}, "Give that statistic a method `private`"),
        (ASKING | {"train.options.gives": "array"}, "return a dict of arrays"),
        (ASKING | {"train.options.gives": "NaN"}, "_Noisy' gives NaN"),
        (ASKING | DP | {"train.options.gives": "exact"}, "not charged to the budget"),
        (ASKING | DP | {"train.options.gives": "total"}, "one term for each training image"),
        (ASKING | DP | {"train.options.powers": [1, -1]}, "one update or noisy sum in a round"),
        ({"evaluate.metrics": [AddedUp]}, "one number for each case"),
        ({"train.method": Forgetful}, "must return federation.with_head"),
        ({"train.method": Transposed}, r"needs the shape \(97, 2\)"),
        ({"train.method": Transposed, "train.options.k": 1}, "train.options.k"),
        ({"train.method": "ridge"}, "name it as module:Class"),
        (OWN | {"train.strategy": "borrow"}, "no part in borrow"),
        ({"evaluate.metrics": [Shadow]}, "that no other metric has"),
        ({"train.strategy": "fedper", "train.head_start": "closed_form"}, "shares no head"),
    ],
)
def test_a_mistake_is_named(images, settings, message):
    with pytest.raises(FedlensError, match=message):
        fedlens.train(tiny_params(images, settings))
