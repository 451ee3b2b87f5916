"""`validate` and `adapt`."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import recall_score, roc_auc_score

import fedlens
from fedlens import FedlensError
from fedlens.cli import app
from fedlens.experiments.run import SUMS
from tests.helpers import (
    LESION,
    REPOSITORY,
    TINY,
    make,
    tiny_params,
    write_class_folders,
    write_clinic,
    write_lesions,
)

CLASSES = ("benign", "malignant")
QUICK = {"evaluate.resamples": 100}


def auc_of(validation):
    return validation.metrics.query("scope == 'pooled' and metric == 'auc'").iloc[0]


def federation(sites, overrides=None):
    settings = TINY | LESION | {"train.strategy": "borrow"} | (overrides or {})
    return fedlens.train(fedlens.load_params({"data.sites": sites}, settings))


@pytest.mark.slow
def test_validate_scores_as_predict_does_with_the_stored_threshold(images, tmp_path):
    run = fedlens.train(tiny_params(images, {"data.split.val": 0.4}))
    asked = {"evaluate.calibration": {"sensitivity": 1, "warm_up": "always"}}
    threshold = fedlens.calibrate(run, asked).adjustments[None].threshold
    source = write_clinic(tmp_path / "new", ("Benign", "MALIGNANT"), ["far"], 30, seed=1)
    found = fedlens.validate(run, source, QUICK)

    rows, auc = found.predictions, auc_of(found)
    said = fedlens.predict(run, rows["path"])
    np.testing.assert_allclose(rows["p_malignant"], said["p_malignant"], atol=1e-5)
    assert (
        auc["low"]
        < auc["value"]
        == pytest.approx(roc_auc_score(rows["label"], said["p_malignant"]))
    )
    pooled = found.metrics.query("scope == 'pooled'").set_index("metric")["value"]
    assert pooled["specificity"] == recall_score(
        rows["label"], said["prediction"], pos_label="benign"
    )
    assert found.results["external"].confusion[0][0] == round(30 * pooled["specificity"])
    assert list(found.calibration.metrics.index) == ["as trained", "calibrated"]
    page = found.report.read_text()
    assert all(words in page for words in ("No image is a copy", "ECE", "sex: F"))
    assert str(tmp_path) not in page

    patients = rows.groupby("patient").agg({"label": "first", "p_malignant": "mean"})
    by_patient = fedlens.validate(run, source, QUICK | {"evaluate.unit": "patient"}).metrics
    right = (patients["p_malignant"] >= threshold) == (patients["label"] == "malignant")
    assert by_patient.query("metric == 'accuracy'")["value"].iloc[0] == pytest.approx(right.mean())


@pytest.mark.slow
def test_copies_of_training_images_are_left_out_with_their_patients(tmp_path):
    run = fedlens.train(fedlens.example_params())
    seen, unseen = (
        run.manifest.query(f"split == '{s}'").drop_duplicates("group") for s in ("train", "test")
    )
    new = tmp_path / "new"
    new.mkdir()
    Image.open(seen["path"].iloc[0]).resize((200, 200)).save(new / "resized.jpg", quality=95)
    shutil.copy(seen["path"].iloc[1], new / "renamed.png")
    rows = pd.DataFrame(
        {"path": [new / "resized.jpg", new / "renamed.png", *unseen["path"]]}
        | {
            "label": ["benign", "benign", *unseen["label"]],
            "patient": [999, 0, *range(len(unseen))],
        }
    )
    rows.to_csv(new / "list.csv", index=False)
    found = fedlens.validate(run.run_id, new / "list.csv", QUICK)
    assert found.overlap["path"].tolist() == [*map(str, rows["path"][:3])]
    assert found.overlap["seen"].notna().tolist() == [True, True, False]
    assert len(found.predictions) == len(unseen) - 1

    alone = shutil.copytree(run.model_dir, tmp_path / "sent")
    assert "Not checked" in fedlens.validate(alone, new / "list.csv", QUICK).notes[0]
    seen[["path", "label"]].to_csv(new / "seen.csv", index=False)
    with pytest.raises(FedlensError, match="seen every one"):
        fedlens.validate(run, new / "seen.csv")


def test_other_classes_one_class_and_settings_that_cannot_change(tmp_path):
    own = write_class_folders(tmp_path / "own", (*CLASSES, "normal"))
    run = fedlens.train(tiny_params(own, {"data.relabel": {"normal": "benign"}}))
    new = write_class_folders(tmp_path / "new", ("Normal", "cancer"), each=6, seed=5)
    for step in (fedlens.validate, fedlens.adapt):
        with pytest.raises(FedlensError, match=r"also have cancer.*data\.relabel\.cancer="):
            step(run, new)
        with pytest.raises(FedlensError, match=r"data\.image\.size cannot change"):
            step(run, new, {"data": {"image": {"size": 64}}})
    found = fedlens.validate(run, new, QUICK | {"data.relabel.cancer": None})
    assert (len(found.predictions), auc_of(found)["reason"]) == (6, "only one class is present")
    with pytest.raises(FedlensError, match="two classes"):
        fedlens.adapt(run, new, {"data.relabel.cancer": None})


@pytest.mark.slow
def test_adapt_needs_only_the_model_and_the_sums(tmp_path, monkeypatch):
    sites = {n: write_lesions(tmp_path / n, 20, seed) for seed, n in enumerate("ab")}
    few, rest = write_lesions(tmp_path / "few", 5, 7), write_lesions(tmp_path / "rest", 10, 8)
    run = federation(sites)
    alone = federation(
        {"new": few},
        {"train.strategy": "standalone", "train.standalone.solve": True}
        | {"data.split": {"val": 0, "test": 0}, "data.partition.clients": 1},
    )
    shutil.copytree(run.model_dir, tmp_path / "sent" / "model")
    shutil.copy(run.folder / SUMS, tmp_path / "sent")
    for folder in (*sites.values(), run.folder):
        shutil.rmtree(folder)

    def scores(model, client=None):
        return fedlens.predict(model, rest, client)["p_malignant"]

    unborrowed = fedlens.adapt(tmp_path / "sent", few, {"train.borrow.amounts": [0]})
    np.testing.assert_allclose(scores(unborrowed), scores(alone, "client-1"), atol=1e-5)
    adapted = fedlens.load_run(fedlens.adapt(tmp_path / "sent", few).run_id)
    assert adapted.metrics["site/new/borrowed"] > 0.2 > unborrowed.metrics["site/new/borrowed"]
    assert not np.allclose(scores(adapted), scores(unborrowed), atol=0.01)
    assert not (adapted.folder / SUMS).exists()
    found = fedlens.validate(adapted, rest, QUICK)
    assert auc_of(found)["value"] > 0.8
    assert "The lesion head" in found.report.read_text()
    assert "other sites" in found.notes[1]
    assert fedlens.export_model(adapted, {"export.formats": ["onnx"]}, rest).failures == {}
    with pytest.raises(FedlensError, match="seen every one"):
        fedlens.validate(adapted, few)
    with pytest.raises(FedlensError, match="adapted already"):
        fedlens.adapt(adapted, few)


@pytest.mark.slow
def test_a_later_site_gets_the_head_that_it_would_have_got_in_the_run(tmp_path):
    sites = {n: write_class_folders(tmp_path / n, seed=seed) for seed, n in enumerate("abc")}
    plain = {"model.features": "last", "train.borrow.agreement": False}
    together = federation(sites, plain)
    late = sites.pop("c")
    split = {"data.split": {"val": 0.2, "test": 0.2}}
    adapted = fedlens.adapt(
        federation(sites, plain), {"data": {"sites": {"c": late}}}, split | QUICK
    )
    expected = together.predictions.query("client == 'c'")
    np.testing.assert_allclose(adapted.predictions["p_benign"], expected["p_benign"], atol=1e-4)
    assert "heads from an earlier run" in fedlens.write_report(adapted).read_text()


def test_without_sums_it_borrows_from_the_models_own_head(images, tmp_path):
    run = fedlens.train(tiny_params(images, {"train.strategy": "closed_form"}))
    few = write_class_folders(tmp_path / "few", each=5, seed=3)
    all_of_it = {"train.borrow": {"amounts": [1], "penalties": [1e9]}}
    adapted = fedlens.adapt(run, few, all_of_it)
    assert f"no {SUMS}" in adapted.notes[0]
    odds = [
        np.log(p["p_benign"] / p["p_malignant"])
        for p in (fedlens.predict(m, images) for m in (run, adapted))
    ]
    assert np.corrcoef(odds)[0, 1] == pytest.approx(1)


@pytest.mark.slow
def test_the_commands_take_the_newest_run_if_none_is_named(images, tmp_path, capsys):
    run = fedlens.train(tiny_params(images))
    source = write_clinic(tmp_path / "new", CLASSES, ["far"], 8)
    for _ in range(2):
        app(
            ["adapt", "", str(source["path"]), f"--labels={source['sheet']}"], standalone_mode=False
        )
        assert f"The model: runs/{run.run_id}" in capsys.readouterr().out
    rest = write_class_folders(tmp_path / "rest", seed=40)
    app(["validate", "", str(rest), "evaluate.resamples=100"], standalone_mode=False)
    said = " ".join(capsys.readouterr().out.split())
    assert run.run_id not in said
    for words in ("40 images", "ECE", "one of the 48 that", "report.html"):
        assert words in said


@pytest.mark.release
@pytest.mark.slow
def test_the_make_targets(images, tmp_path):
    run = fedlens.train(tiny_params(images))
    folder = write_class_folders(tmp_path / "it's $new", each=6, seed=4)
    for target, words in (("validate", "The report: "), ("adapt", "What each site borrowed")):
        given = (f"PYTHON={sys.executable}", f"RUN={run.run_id}", f"DATA={folder}")
        done = make("-f", REPOSITORY / "Makefile", target, *given)
        assert words in done.stdout, done.stderr
