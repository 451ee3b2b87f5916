"""Stages, optimisers and early stopping."""

import numpy as np
import pytest

import fedlens
from fedlens import FedlensError
from fedlens.params.schedule import plan_round
from fedlens.params.unused import unused_settings
from tests.helpers import assert_identical, simulated, tiny_params, weights_of

LAST = {"train.select": "last"}
CONV = "branch.0.backbone.layer4.0.downsample.1.weight"


def test_a_stage_changes_only_what_it_names():
    stages = [
        {"from_round": 3, "freeze": "most", "backbone_lr": 1e-5},
        {"from_round": 5, "lr": 0.1},
    ]
    own = {"train.clients": {"x": {"lr": 0.002}}, "train.rounds": 6, "train.stages": stages}
    params = tiny_params(
        "unused", own | {"model.second": {"backbone": "test_vit", "freeze": "early"}}
    )
    plans = [plan_round(params, number, "x") for number in (2, 3, 6)]
    assert [plan.levels for plan in plans] == [("full", "early"), *[("most", "early")] * 2]
    assert [(plan.lr, plan.backbone_lr) for plan in plans] == [
        (2e-3, 2e-3),
        (2e-3, 2e-5),
        (0.2, 2e-5),
    ]


def test_unfreezing_goes_on_from_the_head_and_the_backbone_has_its_own_rate(images):
    one_step = LAST | {"train.batch_size": 64, "train.local_epochs": 1, "data.partition.clients": 1}
    before = weights_of(tiny_params(images, one_step))
    stage = {"from_round": 3, "freeze": "most", "lr": 1e-4, "backbone_lr": 1e-2}
    outcome, engine = simulated(
        tiny_params(images, one_step | {"train.rounds": 3, "train.stages": [stage]})
    )
    after = outcome.kept[None].checkpoint.arrays
    # Adam's first step is as long as its rate.
    assert np.abs(after["head.weight"] - before["head.weight"]).max() == pytest.approx(1e-4, 0.01)
    moved = np.abs(after[CONV] - engine.untrained[("most",)].parameters[CONV])
    assert moved.max() == pytest.approx(1e-2, 0.01)
    sent = outcome.history["bytes/up"]
    assert sent[0] < sent[2] > 2 * sent[1]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "fedyogi", "scaffold", "fedbn", "standalone"])
def test_freezing_again_keeps_what_was_learnt_and_the_cache_follows(images, strategy):
    stages = [{"from_round": 2, "freeze": "partial"}, {"from_round": 4, "freeze": "full"}]
    settings = LAST | {"train.stages": stages, "train.strategy": strategy, "train.lr": 0.01}
    client = "client-2" if strategy in ("fedbn", "standalone") else None
    runs = [fedlens.train(tiny_params(images, settings | {"train.rounds": n})) for n in (3, 5)]
    early, late = (run.state_dict(client) for run in runs)
    assert (early[CONV] == late[CONV]).all()
    assert (early["head.weight"] != late["head.weight"]).any()
    rows = runs[1].predictions.query("client == 'client-2'")
    uncached = fedlens.predict(runs[1].model_dir, rows["path"], client)
    np.testing.assert_allclose(uncached["p_benign"], rows["p_benign"], atol=1e-4)


def test_a_round_kept_from_before_unfreezing_has_the_untrained_backbone(images):
    ruin = {"train.stages": [{"from_round": 3, "freeze": "none", "lr": 0.5}], "train.rounds": 3}
    staged, plain = (
        fedlens.train(tiny_params(images, {"train.select_metric": "loss"} | settings))
        for settings in (ruin, {})
    )
    assert staged.metrics["kept_round"] == 2
    assert_identical(*({k: v.numpy() for k, v in r.state_dict().items()} for r in (staged, plain)))


@pytest.mark.parametrize(
    ("optimizer", "shrinks_to"), [("adamw", 0.95), ("sgd", 0.95), ("adam", None)]
)
def test_weight_decay_where_there_is_no_gradient(images, optimizer, shrinks_to):
    # The head starts at zero, so the first step gives the backbone no gradient.
    settings = {"model.freeze": "most", "train.optimizer": optimizer, "train.lr": 0.1}
    one_step = {"train.rounds": 1, "train.local_epochs": 1, "train.batch_size": 64}
    outcome, engine = simulated(
        tiny_params(images, settings | one_step | {"train.weight_decay": 0.5})
    )
    before = engine.untrained[("most",)].parameters[CONV]
    expected = before * shrinks_to if shrinks_to else before - 0.1 * np.sign(before)
    large = np.abs(before) > 1e-3
    np.testing.assert_allclose(
        outcome.kept[None].checkpoint.arrays[CONV][large], expected[large], atol=1e-5
    )


OVERFITS = {"train.rounds": 30, "train.lr": 0.1, "train.select_metric": "loss"}


def test_early_stopping(images):
    losses = simulated(tiny_params(images, OVERFITS))[0].history["val/loss"]
    end = next(n for n in range(1, 31) if n - (losses[:n].argmin() + 1) >= 3)
    outcome, _ = simulated(tiny_params(images, OVERFITS | {"train.patience": 3}))
    assert (len(outcome.history), outcome.kept[None].round) == (end, end - 3)
    assert f"stopped after round {end}" in outcome.notes[0]
    stage = {"train.patience": 3, "train.stages": [{"from_round": end + 5, "local_epochs": 1}]}
    assert len(simulated(tiny_params(images, OVERFITS | stage))[0].history) >= end + 7


def test_sites_alone_stop_alone(images):
    settings = OVERFITS | {"train.patience": 2, "train.strategy": "standalone"}
    settings |= {"data.partition.clients": 4, "train.lr": 0.01}
    outcome, _ = simulated(tiny_params(images, settings))
    for client, kept in outcome.kept.items():
        assert outcome.history[f"site/{client}/train/loss"].count() == min(30, kept.round + 2)
    assert len({kept.round for kept in outcome.kept.values()}) > 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.strategy": "fedprx"}, "Did you mean 'fedprox'"),
        ({"train.stages": [{"from_round": 4}, {"from_round": 3}]}, "must be in order"),
        ({"train.stages": [{"from_round": 2, "frezee": "none"}]}, "'train.stages.0.freeze'"),
        ({"train.stages": [{"from_round": 2, "second_freeze": "none"}]}, "no model.second"),
        ({"train.fedprox.muu": 1}, "'train.fedprox.mu'"),
        ({"train.class_weights": "balance"}, "^train.class_weights cannot be 'balance'. Give none"),
        ({"train.class_weights": {"bening": 2}}, "no class. Did you mean 'benign'"),
        ({"train.clients": {"client1": {"lr": 1}}}, "no client. Did you mean 'client-1'"),
        ({"data.augment.views": 0}, "^data.augment.views cannot be 0. Give a number"),
        ({"model.options": {"depth": 3}}, "timm cannot build"),
    ],
)
def test_bad_settings(images, settings, message):
    with pytest.raises(FedlensError, match=message):
        simulated(tiny_params(images, settings))


def test_settings_without_effect_are_named():
    settings = {"train.fedprox.mu": 1, "train.momentum": 0.9, "train.stages": [{"from_round": 9}]}
    assert unused_settings(tiny_params("unused", settings)) == [
        "train.fedprox has no effect, because train.strategy is fedavg.",
        "train.momentum has no effect, because train.optimizer is adam.",
        "train.stages.0 has no effect, because train.rounds is 2.",
    ]
