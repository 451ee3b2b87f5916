"""The model that people take away is the one that was measured."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score, roc_auc_score

import fedlens
from fedlens.data.images.decode import fit_square
from fedlens.params.train import STRATEGY_NAMES
from tests.helpers import TINY, sweep, write_clinic

CLASSES = ("benign", "malignant")
LAYERS_TRAIN = {"model.freeze": "most", "train.rounds": 1, "train.local_epochs": 1}
METHODS = {name: {"train.strategy": name} for name in STRATEGY_NAMES}
METHODS |= {name: METHODS[name] | LAYERS_TRAIN for name in ("fedbn", "fedper", "fedmri")}
METHODS |= {
    "fine-tuned": {"train.strategy": "borrow", "train.fine_tune.epochs": 1},
    "left out": {"train.strategy": "closed_form", "train.closed_form.leave_groups_out": True},
    "private": {"privacy.dp": {"epsilon": 8, "reproducible": True}},
    "bfloat16": {"runtime.precision": "mixed"},
    "folds": {"train.strategy": "borrow", "data.split.folds": 2},
    "three classes": {"train.strategy": "borrow"},
    "three classes and a positive": {"data.positive": "malignant"},
}


def clinic_params(folder, overrides=None, classes=CLASSES, patients=90, sites=("north", "south")):
    source = write_clinic(folder, classes, sites, patients)
    settings = TINY | {"train.lr": 0.01, "data.duplicates": "exact"} | (overrides or {})
    if settings.get("train.strategy") == "auto":
        settings = {k: v for k, v in settings.items() if not k.startswith("train.")}
    return fedlens.load_params({"data": {"sites": {"all": source}}}, settings)


def served_rows(run):
    """By client, the test rows of each model that the run serves."""
    rows = pd.concat([run.predictions, run.shared_predictions]).query("split == 'test'")
    return {
        None if name == "shared" else name.removeprefix("site/"): own.reset_index(drop=True)
        for name, own in rows.groupby("model")
    }


def assert_same_answers(said, rows):
    columns = list(rows.filter(regex="^p_"))
    np.testing.assert_allclose(said[columns], rows[columns], atol=2e-3)
    assert said["prediction"].tolist() == rows["prediction"].tolist()


def assert_reported(run, client, said, labels):
    prefix = "fold/" if run.params.data.split.folds else ""
    prefix += f"site/{client}/" if client else "shared/" if run.bundle.clients else ""
    found = {"recall_macro": recall_score(labels, said["prediction"], average="macro")}
    if run.bundle.positive:
        is_case, called = labels == "malignant", said["prediction"] == "malignant"
        found |= {"sensitivity": called[is_case].mean(), "specificity": 1 - called[~is_case].mean()}
    assert {key: run.metrics[f"{prefix}test/{key}"] for key in found} == pytest.approx(found)


@pytest.mark.export
@pytest.mark.parametrize("method", sweep(METHODS, ["auto", "fedbn", "private", "three classes"]))
def test_predict_mlflow_and_onnx_give_the_runs_predictions(tmp_path, method):
    from fedlens.export.onnx_files import Onnx

    classes = (*CLASSES, "cyst") if "three" in method else CLASSES
    run = fedlens.train(clinic_params(tmp_path, METHODS[method], classes))
    models = served_rows(run)
    assert models.keys() == {*run.bundle.clients, *[None] * run.bundle.shared}
    for client, rows in models.items():
        said = fedlens.predict(run, rows["path"], client)
        logged = mlflow.pyfunc.load_model(run.model_uri, model_config={"client": client})
        for table in (said, logged.predict(rows["path"])):
            assert_same_answers(table, rows)
            assert set(table["model"]) == set(rows["model"])
        assert_reported(run, client, said, rows["label"])

    folder = fedlens.export_model(run, {"export.formats": ["onnx"]}, client=client).folder
    described, onnx = (
        json.loads((folder / "export.json").read_text()),
        Onnx.open(folder / "model.onnx"),
    )
    outputs = [onnx(fit_square(fedlens.load_image(p), run.bundle.image)) for p in rows["path"]]
    exported = pd.DataFrame(np.vstack([own["probabilities"] for own in outputs]))
    exported.columns = [f"p_{name}" for name in described["classes"]]
    exported["prediction"] = [described["classes"][own["decision"].argmax()] for own in outputs]
    assert_same_answers(exported, rows)
    assert described["answers"] == rows["model"][0]
    assert (described["threshold"] is None) == (run.bundle.positive is None)
    assert f"| {described['answers']} |" in (folder / "MODEL_CARD.md").read_text()


@pytest.mark.slow
def test_a_strongly_shrunk_head_finds_a_rare_class_by_default(tmp_path):
    rare = {"data.relabel": dict.fromkeys("abcd", "benign"), "data.split.test": 0.4}
    solved = {"train.strategy": "closed_form", "train.closed_form": {"ridge": 300, "scale": 2}}
    params = clinic_params(tmp_path, rare | solved, (*"abcd", "malignant"), patients=300)
    run = fedlens.train(fedlens.load_params(params, {"train.closed_form.leave_groups_out": True}))
    test = run.predictions.query("split == 'test'")
    assert set(fedlens.predict(run, test["path"], calibrated=False)["prediction"]) == {"benign"}
    assert run.metrics["test/sensitivity"] > 0.7 < run.metrics["test/specificity"]
    assert test["p_malignant"].mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.slow
def test_test_labels_have_no_part_in_the_calibration(tmp_path):
    def rules(source):
        changes = {"data.sites": {"all": source}, "train.strategy": "borrow"}
        return fedlens.evaluate(fedlens.train(fedlens.load_params(params, changes))).calibration

    params = clinic_params(tmp_path)
    fedlens.prepare(params).export("same.csv")
    rows = pd.read_csv("same.csv")
    swapped = rows["label"].map({"benign": "malignant", "malignant": "benign"})
    rows.assign(label=swapped.where(rows["split"] == "test", rows["label"])).to_csv("other.csv")
    first, second = rules("same.csv"), rules("other.csv")
    assert first.adjustments == second.adjustments
    assert len({rule.threshold for rule in first.adjustments.values()} - {None}) == 3


@pytest.mark.slow
def test_another_aim_changes_the_model_its_predictions_and_its_metrics_together(tmp_path):
    run = fedlens.train(clinic_params(tmp_path, {"train.strategy": "borrow"}))
    before = dict(run.metrics)
    fedlens.calibrate(run, {"evaluate.calibration": {"sensitivity": 0.95, "warm_up": "never"}})
    fedlens.calibrate(run, {"evaluate.calibration.specificity": 0.95})
    assert run.metrics["test/specificity"] > before["test/specificity"]
    assert run.metrics["site/north/test/auc"] == before["site/north/test/auc"]
    for same in (run, fedlens.load_run(run.run_id)):
        for client, rows in served_rows(same).items():
            assert_same_answers(said := fedlens.predict(same, rows["path"], client), rows)
            assert_reported(same, client, said, rows["label"])
    logged = mlflow.MlflowClient().get_run(run.run_id).data.metrics
    assert logged["test/specificity"] == run.metrics["test/specificity"]


@pytest.mark.slow
def test_an_adapted_model_has_its_own_operating_point_without_validation_images(tmp_path):
    run = fedlens.train(clinic_params(tmp_path, {"train.strategy": "borrow"}))
    later = write_clinic(tmp_path / "later", CLASSES, ["east"], 40, seed=5)
    adapted = fedlens.adapt(run, later, {"data.split.test": 0.3})
    ((client, rows),) = served_rows(adapted).items()
    assert_same_answers(said := fedlens.predict(adapted, rows["path"]), rows)
    assert (set(said["model"]), rows["Threshold"].notna().all()) == ({f"site/{client}"}, True)
    assert "left-out training images" in fedlens.evaluate(adapted).calibration.source


def test_patients_are_decided_by_their_pooled_probability_at_the_models_threshold(tmp_path):
    run = fedlens.train(clinic_params(tmp_path, {"train.strategy": "borrow"}))
    test = run.predictions.query("split == 'test' and label == 'malignant'")
    means = test.groupby("patient")[["p_malignant", "Threshold"]].mean()
    found = fedlens.evaluate(run, {"evaluate.unit": "patient"})
    rows = found.rows.query("label == 'malignant'")
    reported = found.metrics.query("name == 'test' and metric == 'sensitivity'")["value"].item()
    expected = (means["p_malignant"] >= means["Threshold"]).mean()
    assert [reported, (rows["prediction"] == "malignant").mean()] == pytest.approx([expected] * 2)


@pytest.mark.slow
def test_the_site_with_swapped_labels_is_named_and_the_others_agree(tmp_path):
    changes = {"train.strategy": "borrow", "data.partition.flipped": 1}
    params = clinic_params(tmp_path, changes, patients=240, sites=("a", "b", "c"))
    rows = pd.read_csv(sheet := tmp_path / "labels.csv")
    # The odd site is the largest, so its heads outweigh each of the others'.
    rows.assign(site=rows["site"].mask(rows.index >= 240, "c")).to_csv(sheet, index=False)
    run = fedlens.train(params)
    agreement = [run.metrics[f"site/{site}/agreement"] for site in "abc"]
    assert (min(agreement[:2]) > 0.9, agreement[2] < 0.05) == (True, True)
    assert sum("rank the images of c backwards" in note for note in run.notes) == 1
    test = run.shared_predictions.query("split == 'test'")
    assert roc_auc_score(test["label"], test["p_malignant"]) > 0.6


def test_a_sheets_column_called_model_stays_a_subgroup(tmp_path):
    source = write_clinic(tmp_path, CLASSES, ["north"], 90, column="model", values=("GE", "BK"))
    run = fedlens.train(fedlens.load_params({"data": {"sites": {"all": source}}}, TINY))
    names = set(fedlens.evaluate(run).metrics.query("scope == 'subgroup'")["name"])
    assert {name for name in names if not name.startswith(("age", "site"))} == {
        "model: GE",
        "model: BK",
    }
    assert set(run.predictions["model"]) == {"shared"}
