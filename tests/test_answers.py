"""From runs to an answer: folds as a whole, sites' own rows, two runs, review and the opening."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from safetensors.numpy import load_file, save_file
from sklearn.metrics import roc_auc_score

import fedlens
from fedlens import FedlensError
from fedlens.data.default_split import with_default_split
from fedlens.evaluation.learning_curve import worth_alone
from fedlens.report.answer import in_short, site_verdict, site_verdicts
from fedlens.report.cohort import characteristics
from fedlens.targets.metric import Criterion
from tests.helpers import TINY, tiny_params, write_class_folders, write_clinic, write_image

CLASSES, SOLVED = ("benign", "malignant"), {"train.strategy": "closed_form"}


@pytest.fixture
def clinic(tmp_path):
    return write_clinic(tmp_path, CLASSES, "ab", 80)


@pytest.mark.slow
def test_a_cross_validated_run_is_tracked_evaluated_and_calibrated_as_a_whole(images):
    run = fedlens.load_run(
        fedlens.train(tiny_params(images, SOLVED | {"data.split.folds": 3})).run_id
    )
    tests = [fold.predictions.query("split == 'test'") for fold in run.folds]
    pairs = [rows["label"].value_counts().prod() for rows in tests]
    auc = np.average(
        [roc_auc_score(rows["label"], rows["p_malignant"]) for rows in tests], weights=pairs
    )
    row = fedlens.evaluate(run).metrics.iloc[0]
    assert (row["count"], row["value"]) == (40, pytest.approx(auc))
    assert MlflowClient().get_run(run.run_id).data.metrics["test/auc"] == pytest.approx(auc)
    assert run.metrics["test/auc"] == pytest.approx(auc) != run.metrics["fold/test/auc"]
    own = [v for key, v in run.metrics.items() if key[:5] == "site/" and key.endswith("/test/auc")]
    assert fedlens.compare(run).table["federated"].tolist() == pytest.approx([*own, np.mean(own)])
    assert len(fedlens.calibrate(run).held_out["calibrated"]) == 40
    assert len(fedlens.evaluate(run).calibration.held_out["calibrated"]) == 40

    one = fedlens.train(tiny_params(images, SOLVED | {"data.split": {"folds": 3, "fold": 1}}))
    assert "of one fold" in " ".join(fedlens.evaluate(one).warnings)
    page = fedlens.write_report(one, {"evaluate.baselines": []}).read_text()
    assert "test: 40 images" in page


@pytest.mark.parametrize(
    ("each", "settings", "folds"),
    [
        (20, {}, 5),
        (20, {"data.split.test": 0.1}, None),
        (20, {"privacy.dp": True}, None),
        (4, {}, None),
    ],
)
def test_few_images_are_cross_validated_unless_told_otherwise(tmp_path, each, settings, folds):
    folder = write_class_folders(tmp_path / "few", each=each)
    params = fedlens.load_params({"data.sites.few": folder}, settings)
    chosen, cohort = with_default_split(params)
    assert chosen.data.split.folds == folds
    assert fedlens.prepare(params).manifest.equals(cohort.manifest)


@pytest.mark.slow
def test_a_sites_row_counts_its_own_images_and_too_few_get_a_warning(tmp_path):
    sites = {n: write_class_folders(tmp_path / n, seed=s) for s, n in enumerate(("north", "south"))}
    params = fedlens.load_params(
        {"data.sites": sites}, TINY | SOLVED | {"data.duplicates": "exact"}
    )
    tested = fedlens.prepare(params).manifest.query("site == 'north' and split == 'test'")
    for number, row in enumerate(tested.head(3).itertuples()):
        shutil.copy(row.path, sites["south"] / row.label / f"copy{number}.png")
    run = fedlens.train(params)
    own = run.predictions.query("site == 'north' and split == 'test'")
    north = fedlens.evaluate(run).metrics.query("name == 'north' and metric == 'auc'").iloc[0]
    assert north["count"] == fedlens.compare(run).table["test_images"][0] == len(own) == 8
    assert (
        north["value"]
        == run.metrics["site/north/test/auc"]
        == roc_auc_score(own["label"], own["p_malignant"])
    )
    assert "3 held-out image(s) share" in " ".join(run.notes)
    for notes in (run.notes, fedlens.evaluate(run).warnings):
        assert "too little to say anything" in " ".join(notes)


def test_identical_cells_share_a_rank_and_nobody_wins(images):
    axes = {"ablation.axes": {"evaluate.explained_images": [4, 5]}, "data.split.test": 0.4}
    study = fedlens.ablate(tiny_params(images, SOLVED | axes))
    assert study.summary[["rank", "verdict"]].to_numpy().tolist() == [[1, "reference"], [1, "tie"]]
    assert study.winner is None


@pytest.mark.parametrize("value", [np.nan, 0])
def test_a_broken_model_decides_nothing(images, value):
    run = fedlens.train(tiny_params(images, SOLVED))
    file = run.model_dir / "model.safetensors"
    save_file({key: np.full_like(a, value) for key, a in load_file(file).items()}, file)
    with pytest.raises(FedlensError, match="damaged"):
        fedlens.predict(run, images)


@pytest.mark.slow
def test_two_runs_are_compared_on_their_common_test_images(clinic, images):
    first = fedlens.train(tiny_params(clinic, SOLVED | {"data.split.test": 0.5}))
    second = fedlens.train(tiny_params(clinic, {"data.split.test": 0.3, "train.lr": 1e-6}))
    row = fedlens.compare(first, second.run_id).table.iloc[-1]
    both = [run.predictions.query("split == 'test'").set_index("path") for run in (first, second)]
    common = both[0].index.intersection(both[1].index)
    aucs = [roc_auc_score(rows["label"][common], rows["p_malignant"][common]) for rows in both]
    assert (row["test_images"], row["difference"]) == (
        len(common),
        pytest.approx(-np.diff(aucs)[0]),
    )
    assert (row["p_value"] < 0.05) == (row["difference_low"] * row["difference_high"] > 0)
    assert fedlens.compare(first, first).table.iloc[-1][["verdict", "p_value"]].tolist() == [
        "tie",
        1,
    ]
    with pytest.raises(FedlensError, match="no test image in common"):
        fedlens.compare(
            first, fedlens.train(tiny_params(write_class_folders(images / "x", seed=500), SOLVED))
        )


def test_review_puts_a_wrong_label_first_and_stays_in_the_runs_folder(tmp_path):
    for label, level in (("benign", 40), ("malignant", 200)):
        for number in range(15):
            write_image(tmp_path / "a" / label / f"{number}.png", (level, number), level + number)
    wrong = write_image(tmp_path / "a" / "benign" / "=wrong.png", 1, 205)
    run = fedlens.train(tiny_params(tmp_path / "a", SOLVED))
    found = fedlens.review(run)
    assert found.table.iloc[0][["path", "prediction"]].tolist() == [str(wrong), "malignant"]
    assert sorted(pd.read_csv(found.csv)["path"]) == sorted(run.manifest["path"])
    assert found.gallery.is_relative_to(run.folder)
    assert "review" not in str(MlflowClient().list_artifacts(run.run_id))


@pytest.mark.parametrize(
    ("groups", "low", "high", "verdict"),
    [(9, 0.01, 0.2, "gains"), (9, -0.2, -0.01, "loses"), (9, -0.1, 0.1, "undecided"),
     (9, 0, 0, "tie"), (4, 0.01, 0.2, "too little data")],
)  # fmt: skip
def test_a_sites_verdict(groups, low, high, verdict):
    row = SimpleNamespace(rarest_class_groups=groups, gain=low, gain_low=low, gain_high=high)
    assert site_verdict(row) == verdict


@pytest.mark.slow
def test_the_opening_the_plan_the_curve_and_the_patients_follow_the_run(clinic):
    more = {"data.split.test": 0.4, "evaluate.baselines": ["standalone"]}
    run = fedlens.train(tiny_params(clinic, more | {"train.strategy": "borrow"}))
    curve = fedlens.learning_curve(run).groupby(["site", "model"]).last()["auc"].unstack()
    np.testing.assert_allclose(curve, fedlens.compare(run).table[["alone", "federated"]][:2])

    fedlens.calibrate(run, {"evaluate.calibration.warm_up": "always"})
    evaluation, gains = fedlens.evaluate(run), fedlens.compare(run).table
    opening = [*map(str, in_short(evaluation).items.values())]
    assert opening[1].startswith(
        f"a: {site_verdicts(gains)['a']}. Its AUC is {gains['alone'][0]:.3f} alone"
    )
    errors = evaluation.calibration.metrics[["brier", "ece"]].iloc[[0, -1]].diff().iloc[-1]
    assert ("probabilities worse" in " ".join(opening)) == (errors > [0.002, 0.01]).any()

    small, large = (fedlens.plan_sample(run, gain=gain)["positives"] for gain in (0.01, 0.02))
    np.testing.assert_allclose(small / large, 4, rtol=0.2)

    table = characteristics(evaluation).items["characteristics"].rows.set_index("characteristic")
    patients = run.manifest.query("site == 'b'").drop_duplicates("patient")
    row = table["b"]
    assert (row["patients"], row["images"]) == (str(len(patients)), str(2 * len(patients)))
    assert row["sex: F, patients"].startswith(f"{(patients['sex'] == 'F').sum()} (")
    assert row["age, median (quartiles)"].startswith(f"{patients['age'].median():.3g} (")


def test_what_joining_is_worth_by_hand():
    curve = pd.DataFrame({"patients": [10, 40, 10, 20, 40], "auc": [0.6, 0.8, 0.5, 0.7, 0.9]})
    curve["model"] = ["alone"] * 2 + ["federated"] * 3
    assert worth_alone(curve, Criterion.built_in("auc")).tolist() == pytest.approx([0, 20, np.inf])


@pytest.mark.slow
def test_the_opening_leads_with_a_leak_and_with_a_gap_between_subgroups(tmp_path):
    source = write_clinic(tmp_path, CLASSES, "ab", 240)
    sheet = pd.read_csv(source["sheet"])
    is_malignant = sheet["label"] == "malignant"
    for number, (name, sex) in enumerate(sheet[["file", "sex"]].to_numpy()):
        is_bright = is_malignant[number] and sex == "F"  # Nothing shows the disease in a man.
        write_image(source["path"] / name, number, 80 + 90 * is_bright)
    sheet["biopsies"] = 3 * is_malignant + np.arange(len(sheet)) // 2 % 2
    sheet.to_csv(source["sheet"], index=False)

    def opening(settings):
        settings |= {"data.split.test": 0.5, "evaluate.baselines": ["standalone"]}
        run = fedlens.train(tiny_params(source, SOLVED | settings))
        return in_short(fedlens.evaluate(run, {"evaluate.subgroups": ["sex"]}))

    by_images = opening({})
    name = next(name for name in by_images.items if not name.startswith("leak"))
    assert str(by_images.items[name]).startswith("Results differ by sex.")
    assert not by_images.is_shareable(name)
    first, *_ = opening({"data.covariates": ["biopsies"]}).items.values()
    assert str(first).startswith("The figures may be too good. The covariate 'biopsies'")
