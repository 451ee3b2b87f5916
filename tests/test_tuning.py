import pandas as pd
import pytest
import timm
import torch
from sklearn.metrics import log_loss

import fedlens
from fedlens import FedlensError
from fedlens.errors import ModelError
from fedlens.studies import tuning
from fedlens.studies.space import check_space
from tests.helpers import REPOSITORY, tiny_params
from tests.test_ablation import children

SPACE = {
    "train.lr": {"low": 1e-5, "high": 1, "log": True},
    "train.local_epochs": {"low": 1, "high": 3, "integer": True},
    "train.class_weights": ["none", {"benign": 2}],
}
SEARCH = {"tuning.space": SPACE, "train.select_metric": "loss", "train.rounds": 4}


@pytest.mark.slow
def test_a_search_prunes_and_its_best_file_trains_to_the_best_value(images):
    search = fedlens.tune(tiny_params(images, SEARCH | {"tuning.trials": 10}))
    trials = search.trials
    assert (trials.query("state == 'pruned'")["rounds"] < 4).tolist() != []
    assert (trials.query("state == 'pruned'")["rounds"] < 4).all()
    best = trials.loc[trials.query("state == 'complete'")["value"].idxmin()]
    run = fedlens.train(fedlens.load_params(search.best_file))
    val = run.predictions.query("split == 'val'")
    assert run.params.train.lr == best["train.lr"]
    assert log_loss(val["label"], val[["p_benign", "p_malignant"]]) == pytest.approx(
        best["value"], 1e-5
    )
    assert sum(search.importance.values()) == pytest.approx(1)
    tracked = children(search)
    assert [run.info.status for run in tracked] == ["FINISHED"] * 10
    assert not any("test" in key for run in tracked for key in run.data.metrics)


@pytest.mark.slow
def test_an_interrupted_or_extended_search_equals_a_straight_one(images, monkeypatch):
    params, honest = tiny_params(images, SEARCH | {"tuning.trials": 7}), tuning.run_rounds
    straight = fedlens.tune(fedlens.load_params(params, {"tuning.name": "straight?%"}))

    def interrupted(simulation, workspace, tracker, on_round):
        def stop(row):
            raise KeyboardInterrupt

        return honest(simulation, workspace, tracker, stop)

    fedlens.tune(fedlens.load_params(params, {"tuning.trials": 5}))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tuning, "run_rounds", interrupted) or fedlens.tune(params)
    resumed = fedlens.tune(params)
    pd.testing.assert_frame_equal(*(s.trials.drop(columns="run_id") for s in (resumed, straight)))
    assert len(children(resumed)) == 7


def test_a_failed_trial_is_recorded_and_the_search_goes_on(images):
    space = {
        "tuning.space": {"train.lr": [0.001, 1e30]},
        "tuning.trials": 4,
        "model.freeze": "none",
    }
    search = fedlens.tune(tiny_params(images, space))
    assert set(search.trials["state"]) == {"complete", "fail"}
    assert all("diverged" in reason for reason in search.failures.values())
    assert search.best_params.train.lr == 0.001


def test_weights_that_cannot_be_had_use_up_no_trial(images, monkeypatch):
    def offline(*_):
        raise ModelError("Cannot get the weights.")

    params = tiny_params(images, SEARCH | {"tuning.trials": 1})
    with monkeypatch.context() as patch, pytest.raises(FedlensError, match=r"^Cannot get"):
        patch.setattr("fedlens.experiments.simulation.Engine", offline) or fedlens.tune(params)
    assert fedlens.tune(params).trials["state"].tolist() == ["complete"]


@pytest.mark.slow
def test_test_labels_change_no_choice(images, tmp_path, monkeypatch):
    fedlens.prepare(tiny_params(images)).export(tmp_path / "true.csv")
    rows = pd.read_csv(tmp_path / "true.csv")
    is_test = rows["split"] == "test"
    rows.loc[is_test, "label"] = rows["label"].map({"benign": "malignant", "malignant": "benign"})
    rows.to_csv(tmp_path / "flipped.csv", index=False)

    def choices_and_test_auc(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(
            tmp_path / name
        )  # Or the second search would find the first one's trials.
        base = {
            "train.patience": 1,
            "train.head_start": "closed_form",
            "train.class_weights": "balanced",
        }
        params = tiny_params(tmp_path / f"{name}.csv", SEARCH | base | {"tuning.trials": 6})
        search = fedlens.tune(params)
        study = fedlens.ablate(
            fedlens.load_params(params, {"ablation.axes": {"train.lr": [0.001, 0.1]}})
        )
        chosen = study.results.filter(regex="kept_round|closed_form|convergence|^val/").to_dict()
        weights = study.winner.state_dict()["head.weight"].tolist()
        drawn = search.trials.drop(columns="run_id").to_csv()
        return (drawn, chosen, study.summary["rank"].tolist(), weights), study.summary["auc"]

    (true, auc), (flipped, flipped_auc) = map(choices_and_test_auc, ("true", "flipped"))
    assert flipped == true
    assert flipped_auc.tolist() == pytest.approx((1 - auc).tolist())
    assert (auc != 0.5).all()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({}, "nothing to tune"),
        ({"seed": [1, 2]}, "cannot be tuned"),
        ({"data.split.seed": [1, 2]}, "cannot be tuned"),
        ({"train.lr": {"low": 1, "high": 0.1}}, "a greater high"),
        ({"train.lr": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"train.lr": {"low": 0, "high": 1}}, "train.lr cannot be 0"),
        ({"train.optimiser": ["adam"]}, "Did you mean 'train.optimizer'"),
    ],
)
def test_a_wrong_space(space, message):
    with pytest.raises(FedlensError, match=message):
        fedlens.tune(tiny_params("unused", {"tuning.space": space}))


def test_a_search_needs_validation_images(images):
    with pytest.raises(FedlensError, match=r"Raise data\.split\.val"):
        fedlens.tune(tiny_params(images, SEARCH | {"data.split.val": 0}))


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY.glob("params/tuning/*.yaml")), ids=lambda p: p.stem
)
def test_shipped_spaces_are_valid(path):
    params = fedlens.load_study(path.stem, tiny_params("unused"))
    check_space(params)
    assert params.tuning.name == path.stem


def test_a_path_inside_a_searched_section_is_not_shared(images, tmp_path):
    file = tmp_path / "private.pt"
    torch.save(timm.create_model("test_resnet").state_dict(), file)
    second = {"backbone": "test_resnet", "weights": str(file), "normalize": "none"}
    tuning = {"space": {"model.second": [second]}, "trials": 1}
    search = fedlens.tune(tiny_params(images, {"tuning": tuning}))
    assert search.trials["model.second"].tolist() == ["#1"]
