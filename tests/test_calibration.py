import json
from functools import partial

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss

import fedlens
from fedlens import FedlensError
from fedlens.metrics.calibration import (
    calibration_errors,
    reliability,
)
from fedlens.metrics.decisions import fit_scaling, loss_derivatives
from fedlens.models.adjustment import Adjustment
from fedlens.report.calibration import calibration
from fedlens.targets.classes import Classes
from fedlens.targets.classification import auc_of
from fedlens.targets.target import DECISION
from tests.helpers import command, tiny_params, warm_up_on, write_class_folders

ROOMY = {"data.split": {"val": 0.3, "test": 0.3}, "train.lr": 0.02}


def truthful(classes, count, seed=0):
    """Logits, and labels that are drawn from them."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(count, classes))
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), logits


def fit_temperature(labels, logits):
    derivatives = partial(loss_derivatives, labels, logits)
    return fit_scaling(derivatives, np.bincount(labels), with_offsets=False).temperature


def table_of(labels, probabilities):
    columns = {f"p_{index}": column for index, column in enumerate(probabilities.T)}
    return pd.DataFrame({"label": labels.astype(str), "group": range(len(labels)), **columns})


@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize("planted", [0.2, 1, 2.5, 20])
def test_a_planted_temperature_is_recovered(classes, planted):
    labels, logits = truthful(classes, 20_000)
    assert fit_temperature(labels, logits * planted) == pytest.approx(planted, rel=0.03)


@pytest.mark.parametrize("temperature", [0.05, 3, 50])
def test_a_temperature_leaves_binary_auc_as_it_is(temperature):
    labels, logits = truthful(2, 500)
    scaled = softmax(Adjustment(temperature=temperature).logits(logits), axis=1)
    assert auc_of(labels, scaled) == auc_of(labels, softmax(logits, axis=1))


def test_a_few_right_answers_do_not_mean_certainty():
    labels = np.arange(10) % 2
    logits = np.eye(2)[labels]
    sure = softmax(logits / fit_temperature(labels, logits), axis=1).max()
    assert sure == pytest.approx(11 / 12, abs=1e-3)  # Laplace's rule of succession.


@pytest.mark.parametrize("classes", [2, 4])
def test_errors_and_bins_match_scikit_learn(classes):
    labels, logits = truthful(classes, 500)
    probabilities, names = softmax(3 * logits, axis=1), tuple(map(str, range(classes)))
    rows = table_of(labels, probabilities)
    said, true = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    if classes == 2:
        said, true = probabilities[:, 0], labels == 0
    shares, means = calibration_curve(true, said, n_bins=10)
    counts = np.trim_zeros(np.histogram(said, np.linspace(0, 1, 11))[0])
    errors = calibration_errors(rows, Classes(names, "0"), 100)
    assert errors["ece"].value == pytest.approx(np.abs(shares - means) @ counts / 500)
    assert errors["brier"].value == pytest.approx(brier_score_loss(labels, probabilities))
    np.testing.assert_allclose(reliability(rows, Classes(names, "0")).T, [means, shares, counts])


def test_a_warm_up_sets_the_statistics_of_its_images_and_no_weight():
    network = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(3))
    network[1].running_mean += 9
    inputs = 5 + 2 * torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    statistics = warm_up_on(network, inputs)
    assert statistics.keys() == {"1.running_mean", "1.running_var"}
    assert statistics["1.running_mean"] == pytest.approx(inputs.mean(dim=0).numpy())
    assert statistics["1.running_var"] == pytest.approx(
        inputs.view(2, 20, 3).var(1).mean(0).numpy()
    )
    assert not network[1].training


@pytest.fixture
def folder(tmp_path):
    return write_class_folders(tmp_path / "images", each=50)


def assert_predicts(result, rows, **options):
    predicted = fedlens.predict(result.run.model_dir, rows["path"], **options)
    assert predicted["p_benign"].to_numpy() == pytest.approx(rows["p_benign"].to_numpy(), abs=1e-3)
    if DECISION in rows:
        assert predicted["prediction"].tolist() == rows[DECISION].tolist()


@pytest.mark.slow
def test_predict_uses_all_that_was_stored_here_and_in_mlflow(folder):
    run = fedlens.train(tiny_params(folder, ROOMY))
    wanted = {"warm_up": True, "sensitivity": 0.9}
    calibrated = fedlens.calibrate(run, {"evaluate.calibration": wanted})
    own, rows = calibrated.adjustments[None], calibrated.held_out["calibrated"]
    assert (own.temperature != 1, 0 < own.threshold < 1, len(own.statistics) > 0) == (True,) * 3
    val = calibrated.predictions.query("Stage == 'calibrated' and split == 'val'")
    assert (
        val.loc[val["label"] == "malignant", DECISION] == "malignant"
    ).sum() == 15  # The rank is 1.
    assert_predicts(calibrated, rows)
    assert_predicts(calibrated, calibrated.held_out["as trained"], calibrated=False)
    logged = mlflow.pyfunc.load_model(run.model_uri).predict(rows["path"].tolist())
    assert logged["prediction"].tolist() == rows[DECISION].tolist()
    assert logged["p_benign"].to_numpy() == pytest.approx(rows["p_benign"].to_numpy(), abs=1e-3)

    again = fedlens.calibrate(run, {"evaluate.calibration.warm_up": "never"})
    assert_predicts(again, again.held_out["calibrated"])
    assert again.adjustments[None].threshold  # It was asked for before.
    assert again.metrics["auc"].tolist() == [run.metrics["test/auc"]] * 2
    assert [len(list(run.folder.glob(f"**/{p}-*"))) for p in ("calibration", "warm-up")] == [1, 0]
    stored = fedlens.evaluate(fedlens.load_run(run.run_id)).calibration
    assert stored.adjustments == again.adjustments
    pd.testing.assert_frame_equal(stored.metrics, again.metrics)


def test_test_labels_choose_nothing(folder):
    run = fedlens.train(tiny_params(folder, ROOMY | {"evaluate.calibration.sensitivity": 0.8}))
    honest = fedlens.calibrate(run)
    for name in ("scores", "manifest"):
        rows = pd.read_parquet(path := run.folder / f"{name}.parquet")
        flipped = rows["label"].map({"benign": "malignant", "malignant": "benign"})
        rows.assign(label=flipped.where(rows["split"] == "test", rows["label"])).to_parquet(path)
    again = fedlens.calibrate(fedlens.load_run(run.run_id))
    assert (again.adjustments, again.notes) == (honest.adjustments, honest.notes)
    assert again.metrics["auc"].iloc[0] == pytest.approx(1 - honest.metrics["auc"].iloc[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"train.strategy": "standalone"}, {"train.buffers": "keep", "model.freeze": "most"}],
    ids=["one model", "own models", "own statistics"],
)
def test_each_site_can_have_its_own(folder, settings):
    run = fedlens.train(tiny_params(folder, ROOMY | settings))
    wanted = {"scope": "site", "warm_up": "always", "sensitivity": 0.8}
    calibrated = fedlens.calibrate(run, {"evaluate.calibration": wanted})
    temperatures = {one.temperature for one in calibrated.adjustments.values()}
    assert len(temperatures) == 2 + run.bundle.shared
    for client, rows in calibrated.held_out["calibrated"].groupby("client"):
        assert_predicts(calibrated, rows, client=client)
    with pytest.raises(FedlensError, match="Did you mean 'client-"):
        fedlens.predict(run.model_dir, folder, client="client-7")


def test_a_site_with_too_few_images_takes_the_global_one_and_says_so(folder, tmp_path):
    sites = {"large": folder, "small": write_class_folders(tmp_path / "s", each=8, seed=5)}
    run = fedlens.train(tiny_params(folder, ROOMY | {"data.sites": sites}))
    calibrated = fedlens.calibrate(run, {"evaluate.calibration.scope": "site"})
    own = calibrated.adjustments
    assert own["small"] == own[None] != own["large"]
    assert "small has left-out scores of fewer than 10 images" in " ".join(calibrated.notes)
    assert_predicts(
        calibrated, calibrated.held_out["calibrated"].query("client == 'small'"), client="small"
    )


@pytest.mark.slow
def test_a_harmful_warm_up_is_shown_and_not_kept(folder, tmp_path):
    few = write_class_folders(tmp_path / "few", each=6, seed=9)
    sites = {"a": folder, "few": {"path": few, "role": "calibration"}}
    model = {"model.backbone": "resnet18.a1_in1k", "model.weights": "pretrained"}
    run = fedlens.train(
        tiny_params(folder, ROOMY | model | {"data.sites": sites, "train.lr": 0.001})
    )
    calibrated = fedlens.calibrate(run, {"evaluate.calibration.warm_up": "auto"})
    assert calibrated.source == "12 images of the calibration set"
    assert not calibrated.adjustments[None].statistics
    as_trained, warmed_up, final = calibrated.metrics["auc"]
    assert warmed_up < as_trained == final
    shown = " ".join(calibration(run, calibrated).items["calibration"].notes)
    assert "Warm-up harms it, and is not kept" in shown


def test_no_warm_up_is_tried_once_the_images_have_moved(images):
    run = fedlens.train(tiny_params(images))
    images.rename(images.with_name("moved"))
    notes = fedlens.calibrate(run, {"evaluate.calibration.warm_up": "auto"}).notes
    assert "images have moved" in " ".join(notes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evaluate.calibration.data": "calibration"}, "has no such set"),
        ({"evaluate.calibration": {"data": "calibration", "scope": "site"}}, "belongs to no site"),
        ({"evaluate.calibration": {"sensitivity": 0.9, "specificity": 0.9}}, "has one aim"),
        ({"train.rounds": 3}, "train.rounds cannot change a run"),
    ],
)
def test_what_cannot_be_fitted_is_refused_and_stores_nothing(images, overrides, message):
    run = fedlens.train(tiny_params(images, {"data.split.val": 0}))
    stored = (run.model_dir / "model.json").read_text()
    with pytest.raises(FedlensError, match=message):
        fedlens.calibrate(run, overrides)
    assert (run.model_dir / "model.json").read_text() == stored
    assert "too few left-out scores for an operating point" in " ".join(run.notes)


@pytest.mark.slow
def test_a_damaged_calibration_is_an_error_and_raw_still_predicts(images):
    run = fedlens.train(tiny_params(images))
    fedlens.calibrate(run)
    content = json.loads((path := run.model_dir / "model.json").read_text())
    content["calibration"]["adjustments"][0]["rule"]["temperature"] = 0
    path.write_text(json.dumps(content))
    with pytest.raises(FedlensError, match="Calibrate the run again"):
        fedlens.predict(run.run_id, images)
    assert command("predict", run.run_id, images, "--raw").stdout.count("scan") == 40
    assert fedlens.calibrate(run).adjustments.keys() == {None}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "standalone"])
def test_a_site_with_no_positive_stops_no_other(tmp_path, strategy):
    sites = {
        "all": write_class_folders(tmp_path / "a", ("benign", "malignant", "normal")),
        "healthy": write_class_folders(tmp_path / "b", ("benign", "normal"), seed=1),
    }
    settings = {"data.sites": sites, "data.positive": "malignant", "train.strategy": strategy}
    run = fedlens.train(tiny_params(".", ROOMY | settings))
    calibrated = fedlens.calibrate(
        run, {"evaluate.calibration": {"scope": "site", "sensitivity": 0.8}}
    )
    assert calibrated.adjustments["all"].threshold
    assert calibrated.adjustments["healthy"].threshold  # That of all sites together.
    assert "nan" not in repr(calibration(run, calibrated).items["calibration-by-site"]).lower()
