"""`train.auto.backbones`."""

import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import fedlens
from fedlens import FedlensError
from fedlens.experiments.backbone_trial import left_out_errors
from fedlens.methods.closed_form import PENALTIES
from tests.helpers import SOLVED, write_class_folders
from tests.local_sites import LENIENT, LocalSites

SHARP, BLIND = (f"tests.test_choosing_backbones:{name}" for name in ("Sharp", "Blind"))
OPEN = {key: value for key, value in SOLVED.items() if key != "model.backbone"}


class Sharp(fedlens.Backbone):
    """It sees the brightness, by which the classes differ."""

    def build(self, image_size):
        yield torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten())


class Blind(Sharp):
    def forward(self, images):
        return super().forward(images - images.mean((1, 2, 3), keepdim=True))


def study(project, names, more=None):
    sites = {n: write_class_folders(project / n, seed=at) for at, n in enumerate("ab")}
    settings = OPEN | {"train.auto.backbones": names} | (more or {})
    return fedlens.load_params({"data": {"sites": sites}}, settings)


@pytest.mark.parametrize(("goal", "left_out"), [("own_sites", "patients"), ("new_site", "sites")])
@pytest.mark.parametrize("names", [[SHARP, BLIND], [BLIND, SHARP]])
def test_the_backbone_that_sees_the_classes_is_chosen(project, names, goal, left_out):
    plan = fedlens.plan_run(study(project, names, {"train.auto.goal": goal}))
    assert plan.params.model.backbone == SHARP
    assert f"errs least on {left_out} that are left out" in str(plan)


def test_the_error_is_scikit_learns(project):
    cohort = fedlens.prepare(params := study(project, [SHARP]))
    rows = fedlens.embed(
        fedlens.load_params(params, {"model.backbone": SHARP, "train.auto.backbones": []})
    )
    values, is_ill = (
        rows.filter(like="feature_").to_numpy(float),
        1.0 * (rows["label"] == "malignant"),
    )
    values = values / np.sqrt(
        (values.var(axis=0) + 0.01 * values.var(axis=0).mean()) * values.shape[1]
    )
    left_out = (
        cross_val_predict(
            Ridge(penalty), values, is_ill, groups=rows["client"], cv=LeaveOneGroupOut()
        )
        for penalty in PENALTIES
    )
    expected = min(np.square(one - is_ill).mean() for one in left_out) / is_ill.var(ddof=0)
    assert left_out_errors(cohort.manifest, params, cohort.target, "client") == pytest.approx(
        [expected], abs=1e-3
    )


@pytest.mark.parametrize(("dp", "seen"), [(None, "train"), ({"epsilon": 4}, "val")])
def test_it_looks_at_no_test_image_and_under_dp_at_no_training_image(
    project, monkeypatch, dp, seen
):
    from fedlens.experiments import backbone_trial

    splits, refs = set(), backbone_trial.image_refs
    monkeypatch.setattr(
        backbone_trial, "image_refs", lambda rows: splits.update(rows["split"]) or refs(rows)
    )
    fedlens.plan_run(study(project, [SHARP, BLIND], {"privacy.dp": dp}))
    assert splits == {seen}


def test_the_run_compares_and_sends_no_path_to_mlflow(project):
    import timm
    from mlflow import MlflowClient

    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), project / "own", safe_serialization=True
    )
    run = fedlens.train(study(project, ["local-dir:own", BLIND], {"model.weights": "random"}))
    assert run.params.model.label == "local-dir:own"
    assert {one.params.model.label for one in fedlens.compare(run).runs.values()} == {
        "local-dir:own"
    }
    client = MlflowClient()
    with open(client.download_artifacts(run.run_id, "run.json")) as file:  # noqa: PTH123
        logged = json.load(file)
    shown = [
        logged,
        client.get_run(run.run_id).data.params,
        fedlens.write_report(run).read_text("utf-8"),
    ]
    assert str(project / "own") not in json.dumps(shown)


@pytest.mark.parametrize("more", [{"train.rounds": 2}, {"train.strategy": "borrow"}])
def test_a_list_that_nothing_would_choose_from_is_refused(project, more):
    with pytest.raises(FedlensError, match="only auto chooses"):
        study(project, [SHARP, BLIND], more)


def test_a_backbone_beside_the_list_is_refused(project):
    with pytest.raises(FedlensError, match=r"Leave out model\.backbone"):
        fedlens.train(study(project, [SHARP], {"model.backbone": "test_vit"}))


@pytest.mark.slow
def test_real_sites_choose_as_simulated_ones_do(tmp_path, monkeypatch):
    sites = LocalSites(tmp_path, monkeypatch, LENIENT | {"own_classes": [SHARP, BLIND]})
    for name in "ab":
        sites.add(name)
    listed = OPEN | {"train.auto.backbones": [BLIND, SHARP], "evaluate.baselines": []}
    run = sites.run_params(None, listed)
    assert run.params.model.backbone == SHARP
