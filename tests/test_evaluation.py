import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference

import fedlens
from fedlens import FedlensError
from fedlens.evaluation.choice import newest_run, run_for
from fedlens.evaluation.subgroups import subgroups
from fedlens.metrics.intervals import Estimate
from fedlens.metrics.patients import by_patient
from fedlens.metrics.tables import at_prevalence
from fedlens.metrics.within_site import within_site_auc
from fedlens.params.evaluate import Evaluate
from fedlens.report.cohort import characteristics
from fedlens.targets.classes import Classes
from tests.helpers import tiny_params, write_class_folders, write_clinic, write_image

HALF = {"data.split": {"val": 0.1, "test": 0.5}}


def values(evaluation, scope, metric):
    rows = evaluation.metrics.query("scope == @scope and metric == @metric")
    return dict(zip(rows["name"], rows["value"], strict=True))


@pytest.mark.slow
def test_every_scope_matches_scikit_learn(tmp_path):
    source = write_clinic(tmp_path, classes=("a", "b", "c"), sites=("north", "south"), patients=60)
    run = fedlens.train(tiny_params(source, HALF | {"data.positive": "c"}))
    evaluation, test = fedlens.evaluate(run), run.predictions.query("split == 'test'")
    columns = ["p_a", "p_b", "p_c"]

    def auc(rows):
        return reference.roc_auc_score(rows["label"], rows[columns], multi_class="ovr")

    assert values(evaluation, "pooled", "auc")["test"] == pytest.approx(auc(test))
    by_site = {site: auc(rows) for site, rows in test.groupby("client")}
    assert values(evaluation, "site", "auc") == pytest.approx(by_site)
    assert evaluation.worst_site["name"] == min(by_site, key=by_site.get)
    said = test["prediction"]
    by_class = reference.precision_recall_fscore_support(test["label"], said, zero_division=np.nan)
    for metric, theirs in zip(("ppv", "sensitivity", "f1"), by_class, strict=False):
        ours = list(values(evaluation, "class", metric).values())
        assert ours == pytest.approx(theirs, nan_ok=True)
    one_against_rest = {
        c: reference.roc_auc_score(test["label"] == c, test[f"p_{c}"]) for c in "abc"
    }
    assert values(evaluation, "class", "auc") == pytest.approx(one_against_rest)
    patients = test.groupby(["site", "patient", "label"])[columns].mean().reset_index()
    assert values(evaluation, "unit", "auc") == pytest.approx(
        {"image": auc(test), "patient": auc(patients)}
    )
    by_subgroup = values(evaluation, "subgroup", "auc")
    assert by_subgroup["sex: F"] == pytest.approx(auc(test[test["sex"] == "F"]))
    assert [name.split(":")[0] for name in by_subgroup] == ["sex"] * 2 + ["age"] * 3

    by_patients = fedlens.train(tiny_params(source, HALF | {"evaluate.unit": "patient"}))
    assert by_patients.metrics["test/auc"] == pytest.approx(auc(patients))
    assert fedlens.evaluate(run, {"evaluate.unit": "patient"}).rows["patient"].is_unique


def test_a_patient_is_in_each_subgroup_that_their_images_are(tmp_path):
    source = write_clinic(tmp_path, ("benign", "malignant"), ["a"], 40)
    sheet = pd.read_csv(source["sheet"])
    sheet.assign(view=["CC", "MLO"] * 40).to_csv(source["sheet"], index=False)
    run = fedlens.train(tiny_params(source, HALF | {"evaluate.subgroups": ["view"]}))
    by_image, by_patients = (
        fedlens.evaluate(run, {"evaluate.unit": u}) for u in ("image", "patient")
    )
    assert values(by_patients, "subgroup", "loss") == pytest.approx(
        values(by_image, "subgroup", "loss")
    )


def test_pooling_patients_by_hand():
    rows = pd.DataFrame(
        {
            "site": list("aaaab"),
            "patient": ["P1", "p1", "P2", "P2", "P1"],
            "label": ["no", "yes", "no", "no", "no"],
            "p_yes": [0.2, 0.6, 0.1, 0.3, 0.9],
        }
    ).eval("p_no = 1 - p_yes")
    for pooling, expected in (("mean", [0.4, 0.2, 0.9]), ("max", [0.6, 0.3, 0.9])):
        pooled = by_patient(rows, Classes(("no", "yes"), "yes"), pooling)
        assert pooled["label"].tolist() == ["yes", "no", "no"]
        assert pooled["p_yes"].tolist() == pytest.approx(expected)
    assert len(by_patient(rows, Classes(("no", "yes")), "mean")) == 4
    with pytest.raises(FedlensError, match=r"Set data\.positive"):
        by_patient(rows, Classes(("no", "yes")), "max")


def test_ppv_and_npv_at_a_prevalence_by_hand():
    found = {
        "sensitivity": Estimate(0.9, np.array([1.0])),
        "specificity": Estimate(0.95, np.array([0.5])),
    }
    ppv, npv = at_prevalence(found, 0.01).values()
    # Of 10,000: 90 of 100 cases are found, and 495 of 9,900 others are flagged.
    assert (ppv.value, npv.value) == pytest.approx((90 / 585, 9405 / 9415))
    assert (ppv.draws[0], npv.draws[0]) == pytest.approx((100 / 5050, 1))


def test_the_auc_within_sites_counts_only_their_own_pairs():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"label": rng.choice(["0", "1"], 90), "group": range(90), "p_1": rng.random(90).round(1)}
    )
    rows["p_0"], site = 1 - rows["p_1"], pd.Series(rng.integers(3, size=90))
    pairs = (
        rows.assign(site=site)
        .query("label == '1'")
        .merge(rows.assign(site=site).query("label == '0'"), on="site")
    )
    slow = (np.sign(pairs["p_1_x"] - pairs["p_1_y"]).mean() + 1) / 2
    assert within_site_auc(rows, site, ("0", "1"), 100).value == pytest.approx(slow)


@pytest.mark.slow
def test_a_pooled_auc_that_tells_sites_apart_is_flagged(tmp_path, images):
    for site, brightness, rare in (("dark", 60, "malignant"), ("bright", 190, "benign")):
        common = ({"benign", "malignant"} - {rare}).pop()
        for number in range(60):
            label = rare if number < 10 else common
            write_image(tmp_path / site / label / f"{number}.png", (brightness, number), brightness)
    sites = {"data.sites": {site: tmp_path / site for site in ("dark", "bright")}}
    (warning,) = fedlens.evaluate(fedlens.train(tiny_params(images, HALF | sites))).warnings
    assert "owes some of its height to differences between sites" in warning
    assert not fedlens.evaluate(fedlens.train(tiny_params(images, HALF))).warnings


def test_an_undefined_metric_has_its_reason(tmp_path, images):
    healthy = write_class_folders(tmp_path / "healthy", ["benign"], seed=3)
    run = fedlens.train(
        tiny_params(images, HALF | {"data.sites": {"a": images, "healthy": healthy}})
    )
    evaluation = fedlens.evaluate(run)
    own = evaluation.metrics.query("name == 'healthy'").set_index("metric")
    assert own.loc[["auc", "sensitivity"], "reason"].tolist() == [
        "only one class is present",
        "no case is positive",
    ]
    assert evaluation.metrics["value"].isna().equals(evaluation.metrics["reason"].notna())
    assert evaluation.worst_site is None


@pytest.mark.slow
def test_each_sites_own_model_meets_each_site_and_baselines_train_once(tmp_path, images):
    sites = {"a": images, "b": write_class_folders(tmp_path / "b", seed=3)}
    sites["c"] = {"path": write_class_folders(tmp_path / "c", each=5, seed=4), "role": "test"}
    run = fedlens.train(tiny_params(images, HALF | {"data.sites": sites}))
    alone = fedlens.compare(run).runs["alone"]
    evaluation = fedlens.evaluate(fedlens.load_run(run.run_id))
    assert evaluation.comparison.runs["alone"] == alone
    grid = evaluation.cross_site.set_index(["model", "site"])["auc"]
    assert len(grid) == 3 * 3
    rows = run.predictions.query("split == 'test' and site == 'b'")
    theirs = fedlens.predict(alone.run_id, rows["path"], client="a")["p_malignant"]
    assert grid["a alone", "b"] == pytest.approx(
        reference.roc_auc_score(rows["label"] == "malignant", theirs)
    )
    assert grid["b alone", "b"] == pytest.approx(alone.metrics["site/b/test/auc"])
    assert grid["this run", "c (external)"] == run.metrics["external/auc"]


def test_subgroups_name_no_patient():
    rows = pd.DataFrame(
        {
            "group": range(30),
            "site": "a",
            "client": "a",
            "surname": [f"Surname{n}" for n in range(30)],
            "case id": [str(n) for n in range(30)],
            "accessionnumber": [str(n) for n in range(30)],
            "record": [str(481_000 + 7 * n) for n in range(30)],
            "age": [f"{n},5" for n in range(29)] + [None],
            "scanner": ["X"] * 20 + ["Y"] * 6 + ["Z"] * 4,
        }
    )
    found = subgroups(rows, Evaluate())
    assert found["scanner"].value_counts().to_dict() == {"X": 20, "Y": 6, "(rare values)": 4}
    thirds = {"up to 9.5": 10, "over 9.5, up to 18.5": 9, "over 18.5": 10, "(not given)": 1}
    assert (found.keys(), found["age"].value_counts(sort=False).to_dict()) == (
        {"age", "scanner"},
        thirds,
    )
    assert set(subgroups(rows, Evaluate(subgroups=("Surname",)))["surname"]) == {"(rare values)"}
    with pytest.raises(FedlensError, match="Did you mean 'scanner'"):
        subgroups(rows, Evaluate(subgroups=("scaner",)))


def test_no_table_shows_the_result_or_the_trait_of_a_few_patients(images):
    rows = [(str(path), path.parent.name, "X", None) for path in sorted(images.rglob("*.png"))]
    sheet = pd.DataFrame(rows, columns=["file", "label", "scanner", "weight"]).assign(split="test")
    sheet.loc[sheet.index % 2 == 0, "split"] = "train"
    sheet.loc[[1, 3], "scanner"] = ["Y", None]
    sheet.loc[[1, *range(0, 24, 2)], "weight"] = [137, *range(60, 72)]
    sheet.rename(columns={"file": "path"}).to_csv("manifest.csv", index=False)
    params = tiny_params("manifest.csv", {"evaluate.subgroups": ["scanner", "weight"]})
    evaluation = fedlens.evaluate(fedlens.train(params))
    assert set(values(evaluation, "subgroup", "auc")) == {"scanner: X", "weight: (not given)"}
    table = characteristics(evaluation).items["characteristics"].rows.set_index("characteristic")
    assert table.loc["scanner: (rare values), groups"].tolist() == ["under 5"]
    assert "137" not in table.to_string()


@pytest.mark.slow
def test_the_run_that_is_meant(images):
    assert newest_run() is None
    first, second = (fedlens.train(tiny_params(images, {"seed": seed})) for seed in (1, 2))
    fedlens.compare(first)
    assert newest_run() == second
    assert run_for(tiny_params(images, {"seed": 1, "evaluate.prevalence": 0.1})) == first
    write_image(images / "benign" / "new.png", 99)
    assert run_for(tiny_params(images, {"seed": 1})) not in (first, second)


def test_what_cannot_be_evaluated_is_refused(images):
    with pytest.raises(FedlensError, match="Metrics by patient need ids"):
        fedlens.train(tiny_params(images, {"evaluate.unit": "patient"}))
    with pytest.raises(FedlensError, match="no held-out images"):
        fedlens.evaluate(fedlens.train(tiny_params(images, {"data.split": {"val": 0, "test": 0}})))
    run = fedlens.train(tiny_params(images, {"data.split.test": 0}))
    shutil.rmtree(images)
    assert "no test images" in fedlens.evaluate(run).warnings[-1]
