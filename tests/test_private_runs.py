"""Whole runs under DP and secure aggregation."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import fedlens
from fedlens import FedlensError, Strategy
from fedlens.experiments import simulation
from fedlens.federation.channel import unpack
from fedlens.federation.local import LocalGrid
from fedlens.methods.features import ClassCounts
from fedlens.methods.gradient.updates import Update
from fedlens.models.engine import Engine
from fedlens.params.unused import unused_settings
from fedlens.report.results import comparison_table, metrics_table
from tests.helpers import (
    assert_identical,
    charges_of,
    independent_epsilon,
    simulated,
    tiny_params,
    trained_state,
    weights_of,
    write_image,
)

DP = {"privacy.dp": {"epsilon": 4}, "train.batch_size": 64}
SEEDED = DP | {"privacy.dp.reproducible": True}
SECURE = {"privacy.secure_aggregation": True}
THREE = {"data.partition.clients": 3}


@pytest.fixture
def sent(monkeypatch):
    """The type, arrays and report of every reply."""
    replies = []

    class Recording(LocalGrid):
        def send_and_receive(self, messages, *, timeout=None):
            for reply in super().send_and_receive(messages):
                replies.append((reply.metadata.message_type, *unpack(reply.content)))
                yield reply

    monkeypatch.setattr(simulation, "LocalGrid", Recording)
    return replies


def assert_close(first, second):
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_allclose(first[key], second[key], rtol=1e-3, atol=2e-5, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy", ["fedavg", "fedprox", "fedadagrad", "fedyogi", "fedmri", "fedadam", "scaffold"]
)
def test_each_strategy_under_each_mechanism_and_both(images, strategy):
    def run(*settings):
        chosen = {"train.strategy": strategy, "train.select": "last"} | THREE
        for more in settings:
            chosen |= more
        outcome = simulated(tiny_params(images, chosen))[0]
        return outcome.kept[None].checkpoint.arrays, outcome.accounts

    plain, private, both = run()[0], run(SEEDED), run(SEEDED, SECURE)
    assert plain["head.weight"].any()
    assert_close(run(SECURE)[0], plain)
    assert_close(both[0], private[0])
    assert not np.allclose(private[0]["head.weight"], plain["head.weight"], atol=1e-3)
    assert 3.98 < both[1].guarantee.epsilon == private[1].guarantee.epsilon <= 4


@pytest.mark.parametrize(
    "settings",
    [
        {"train.strategy": "closed_form", "train.class_weights": "balanced"},
        {"train.strategy": "fedbn", "model.freeze": "most", "train.optimizer": "sgd"},
        {"train.fraction": 0.7, "model.freeze": "most", "train.optimizer": "sgd"},
    ],
    ids=["closed_form", "fedbn", "some clients"],
)
def test_secure_aggregation_changes_no_model_and_lets_no_array_out_bare(images, sent, settings):
    secure = weights_of(tiny_params(images, THREE | settings | SECURE))
    arrays = [array for _, arrays, _ in sent for array in arrays.values()]
    assert {array.dtype for array in arrays} == {np.dtype("uint64")}
    assert min(array.min() for array in arrays) > 2**30
    assert_close(secure, weights_of(tiny_params(images, THREE | settings)))


@pytest.mark.slow
def test_a_tracked_run_states_its_epsilon_and_what_is_outside_it(images, sent):
    run = fedlens.train(tiny_params(images, DP | {"train.rounds": 3, "train.batch_size": 5}))
    ledgers = json.loads((run.folder / "ledgers.json").read_text())["ledgers"]
    for site, entries in ledgers.items():
        assert [(e["task"], e["steps"]) for e in entries] == [("moments", 1), *[("train", 6)] * 3]
        theirs = independent_epsilon(charges_of(entries), 1e-5)
        assert theirs <= run.metrics[f"site/{site}/privacy/epsilon"] <= min(4, 1.01 * theirs)
    assert len(ledgers) == 2
    assert run.history["privacy/epsilon"].is_monotonic_increasing
    assert run.history["privacy/epsilon"].iloc[-1] == run.metrics["privacy/epsilon"] > 3.98
    assert run.bundle.privacy == (run.metrics["privacy/epsilon"], 1e-5, "group", True, False)
    assert run.metrics["kept_round"] == 3
    assert not [column for column in run.history if "train/loss" in column]
    assert {key for kind, _, report in sent if kind == "train" for key in report} == {"epsilon"}
    shown = " ".join(repr(metrics_table(run)).split())
    for words in (" per group, at delta 1e-05", "sites' sizes", "validation", "tuning"):
        assert words in shown
    assert MlflowClient().get_run(run.run_id).data.tags["privacy.guarantee"] == "per group"


def test_the_noise_is_secret_unless_the_run_gives_up_its_guarantee(images):
    first, second = (weights_of(tiny_params(images, DP)) for _ in range(2))
    assert (first["head.weight"] != second["head.weight"]).all()
    run = fedlens.train(tiny_params(images, SEEDED))
    again = weights_of(tiny_params(images, SEEDED))
    np.testing.assert_array_equal(trained_state(run)["head.weight"], again["head.weight"])
    assert (run.bundle.privacy.holds, run.metrics["privacy/guaranteed"]) == (False, 0)
    assert "carry no privacy guarantee" in run.notes[0]


@pytest.mark.parametrize("strategy", ["fedavg", "fedmri", "fedbn"])
def test_batchnorm_statistics_never_change_or_leave(images, sent, strategy):
    stages = [{"from_round": 2, "freeze": "none"}]
    settings = {"model.freeze": "most", "train.stages": stages, "train.strategy": strategy}
    params = tiny_params(images, DP | THREE | settings)
    trained, built = simulated(params)[1].network, Engine(params, 2).network
    assert_identical(*({k: v.numpy() for k, v in n.named_buffers()} for n in (trained, built)))
    stem = "branch.0.backbone.conv1.0.weight"
    assert not trained.state_dict()[stem].equal(built.state_dict()[stem])
    assert not [key for _, arrays, _ in sent for key in arrays if "running" in key]


@pytest.mark.slow
def test_each_site_stops_at_its_own_budget(images, tmp_path):
    for number in range(120):
        write_image(
            tmp_path / "large" / ["benign", "malignant"][number % 2] / f"{number}.png", number
        )
    dp = {"epsilon": 3, "noise_multiplier": 3, "centring": 0}
    sites = {"small": images, "large": tmp_path / "large"}
    settings = {"data.sites": sites, "privacy.dp": dp, "train.rounds": 30, "train.batch_size": 24}
    outcome = simulated(tiny_params(images, settings | {"train.local_epochs": 1}))[0]
    rounds = {}
    for site, entries in outcome.accounts.ledgers.items():
        charges, rounds[site] = charges_of(entries), len(entries)
        one_more = independent_epsilon([*charges, charges[-1]], 1e-5)
        assert independent_epsilon(charges, 1e-5) <= 3 < one_more
        assert f"Site '{site}' stopped after round {len(entries)}, at its" in " ".join(
            outcome.notes
        )
    assert (
        rounds["small"] < rounds["large"] == len(outcome.history) == outcome.kept[None].round < 30
    )

    secure = simulated(tiny_params(images, settings | SECURE | {"train.local_epochs": 1}))[0]
    assert len(secure.history) == rounds["small"]
    assert "a secure sum takes two sites" in " ".join(secure.notes)


@pytest.mark.parametrize("number", [1, 3])
@pytest.mark.parametrize("secure", [{}, SECURE], ids=["plain", "secure"])
def test_a_resumed_run_resends_what_it_paid_for(images, monkeypatch, number, secure):
    params = tiny_params(images, DP | secure | {"train.rounds": 3, "train.strategy": "scaffold"})
    honest, updates = Update.handle, []

    def train(site, arrays, config):
        reply = honest(site, arrays, config)
        if config["round"] == number:
            updates.append(reply.arrays)
            if len(updates) == 2:
                raise KeyboardInterrupt
        return reply

    monkeypatch.setattr(Update, "handle", train)
    with pytest.raises(KeyboardInterrupt):
        fedlens.train(params)
    run = fedlens.train(params)
    assert_identical(updates[0], updates[2])
    assert_identical(updates[1], updates[3])
    for entries in json.loads((run.folder / "ledgers.json").read_text())["ledgers"].values():
        assert [entry["round"] for entry in entries] == [0, 1, 2, 3]
    assert 3.98 < run.metrics["privacy/epsilon"] <= 4


def test_the_patient_is_the_unit_where_there_are_ids(images):
    patient = DP | {"privacy.dp.unit": "patient"}
    with pytest.raises(FedlensError, match=r"24 training image\(s\) from a have no patient id"):
        simulated(tiny_params(images, patient | {"data.partition.clients": 1}))
    for label in ("benign", "malignant"):
        for number, path in enumerate(sorted((images / label).iterdir())):
            path.rename(path.with_name(f"{label}{number // 2}-{number}.png"))
    params = tiny_params(images, patient | {"data.sites.a.patient_pattern": "(.*)-"})
    outcome = simulated(params)[0]
    assert sum(account["units"] for account in outcome.accounts.by_site.values()) == 12
    assert (outcome.accounts.guarantee.unit, "one patient" in outcome.notes[0]) == ("patient", True)


def test_by_default_dp_hides_a_patient_and_the_copies_of_an_image(images):
    rows = [(path, f"p{n // 4}") for n, path in enumerate((images / "benign").iterdir())]
    for path in list((images / "malignant").iterdir()):
        rows += [(path, None), (shutil.copy(path, path.with_name(f"again{path.name}")), None)]
    table = pd.DataFrame(rows, columns=["path", "patient"])
    table.assign(label=[path.parent.name for path in table["path"]]).to_csv("m.csv", index=False)
    source = {"path": "m.csv", "missing_patient": "separate"}
    whole = {"data.split": {"val": 0, "test": 0}, "data.duplicates": "exact"}
    accounts = simulated(tiny_params(source, DP | whole))[0].accounts
    assert sum(account["units"] for account in accounts.by_site.values()) == 20 // 4 + 20
    assert accounts.guarantee.unit == "group"


class Curious(fedlens.Method):
    statistics = (ClassCounts,)

    def fit(self, federation):
        federation.sites.ask(ClassCounts())


class Greedy(Strategy):
    def combine(self, sites, task):
        sites.sum(task)
        return sites.sum(task.model_copy(update={"model": task.model | {"x/y": np.ones(1)}}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            DP | {"train.strategy": "closed_form", "train.closed_form.leave_sites_out": True},
            "exact sums of features",
        ),
        (DP | {"train.head_start": "closed_form"}, "takes the whole budget"),
        (DP | {"train.class_weights": "per_client"}, "counts the private labels"),
        (DP | {"privacy.dp.noise_multiplier": 0.5}, "one round costs epsilon"),
        (DP | {"privacy.dp.epsilonn": 1}, "Did you mean 'privacy.dp.epsilon'"),
        (DP | {"privacy.dp.epsilon": 0}, "privacy.dp.epsilon cannot be 0"),
        (DP | {"train.method": Curious}, "refuses 'count_classes'.*no noise"),
        (
            DP | {"train.strategy": Greedy, "train.rounds": 1},
            "cannot answer 'train' within its budget",
        ),
        (SECURE | {"train.method": Curious}, "asked of a site alone"),
        (SECURE | {"train.fraction": 0.5}, "only one site trains"),
        ({"privacy.secure_aggregation.threshold": 0.5}, "greater than 0.5"),
    ],
)
def test_what_would_escape_is_refused_with_the_reason(images, settings, message):
    with pytest.raises(FedlensError, match=message):
        simulated(tiny_params(images, settings))


def test_two_sites_are_told_that_each_can_infer_the_other(images):
    two, three = (simulated(tiny_params(images, SECURE | more))[0].notes for more in ({}, THREE))
    assert "each can infer the other's update" in " ".join(two)
    assert "infer" not in " ".join(three)
    alone = tiny_params(images, SECURE | {"train.strategy": "standalone"})
    assert "privacy.secure_aggregation has no effect" in unused_settings(alone)[0]


def test_dp_has_its_own_defaults_and_gives_them_back():
    def settings(source, overrides):
        train = fedlens.load_params(source, overrides).train
        return train.select, train.batch_size, train.lr

    private = fedlens.load_params({"data": {"sites": {"a": "x"}}, "privacy": {"dp": {}}})
    assert (settings(private, {}), private.privacy.dp.budget) == (("last", 1024, 0.02), 8)
    assert settings(private, {"privacy.dp": None}) == ("best", 32, 0.001)
    assert settings(private, {"train.select": "best", "train.lr": 0.1}) == ("best", 1024, 0.1)
    assert settings(private, {"train.stages": [{"from_round": 2, "freeze": "most"}]})[2] == 0.001
    assert fedlens.load_params(private.model_dump()) == private


def test_baselines_train_without_dp_and_their_models_stay_local(images):
    run = fedlens.load_run(fedlens.train(tiny_params(images, DP)).run_id)
    compared = fedlens.compare(run)
    for role in ("alone", "pooled"):
        baseline = compared.runs[role]
        assert (baseline.bundle.privacy, baseline.model_uri) == (None, "")
        assert (baseline.params.train.lr, baseline.params.train.batch_size) == (0.001, 64)
    assert "baselines train without DP" in repr(comparison_table(compared))
