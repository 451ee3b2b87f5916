"""Clinical variables beside the images, and gaps between subgroups."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import recall_score

import fedlens
from fedlens.data.covariates import covariate_cells, without_rare_categories
from fedlens.data.encoding import ColumnSummary, agreed_encoding, encoded, plain_cells
from fedlens.errors import DataError
from fedlens.evaluation.fairness import difference
from fedlens.evaluation.subgroups import subgroups
from fedlens.metrics.intervals import mean_of
from fedlens.params.evaluate import Evaluate
from fedlens.params.target import Encoding
from tests.helpers import SOLVED, command, sweep, write_ward

RISK = {"data.target.columns": "risk", "data.positive": "high", "data.covariates": ["Age", "sex"]}


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    return write_ward(tmp_path_factory.mktemp("ward"))


def study(ward, more=None):
    return fedlens.load_params({"data": {"sites": {"a": ward}}}, SOLVED | RISK | (more or {}))


def changed(ward, folder, change):
    change(pd.read_csv(ward["sheet"])).to_csv(folder / "changed.csv", index=False)
    return ward | {"sheet": folder / "changed.csv"}


def summary(*cells):
    column = plain_cells(pd.Series(cells), "x")
    return ColumnSummary.of(column, pd.Series(range(len(cells))), "x", least=2)


def test_numbers_are_standardised_and_a_missing_one_has_a_column():
    cells = plain_cells(pd.Series(["70", "45,5", "\u221210", "", "N/A", "unknown", "999"]), "age")
    values = encoded(
        [*cells.astype(object).where(cells.notna(), None)], "age", Encoding(mean=50, deviation=20)
    )
    expected = [[1, 0], [-0.225, 0], [-3, 0], [0, 1], [0, 1], [0, 1], [5, 0]]
    np.testing.assert_allclose(values, expected)


def test_sites_that_spell_a_category_differently_encode_it_alike():
    sites = {
        "a": summary("M", "m", "F", "f"),
        "b": summary("Male", "male ", "FEMALE", "Female", "x"),
    }
    encoding = agreed_encoding("sex", sites)
    assert encoding.categories == ("female", "male")
    values = encoded(["m", "male", "f", "x", None], "sex", encoding)
    assert values.tolist() == [[0, 1], [0, 1], [1, 0], [0, 0], [0, 0]]


def test_the_agreed_mean_and_deviation_are_the_pooled_ones_to_two_digits():
    first, second = (np.random.default_rng(n).normal(50 + 20 * n, 9, 200 - 150 * n) for n in (0, 1))
    encoding = agreed_encoding("age", {"a": summary(*first), "b": summary(*second)})
    both = np.append(first, second)
    assert (encoding.mean, encoding.deviation) == (round(both.mean()), round(both.std()))
    with pytest.raises(DataError, match="numbers at a, and words at b"):
        agreed_encoding("age", {"a": summary(*first), "b": summary("old", "old")})


def test_a_real_site_sends_nothing_of_a_category_or_a_gap_that_few_patients_have(ward, tmp_path):
    def change(sheet):
        is_one = sheet["patient"] == sheet["patient"][sheet["patient"].isin(trained)].iloc[0]
        return sheet.assign(sex=sheet["sex"].mask(is_one, "other"), age=sheet["age"].mask(is_one))

    trained = fedlens.prepare(study(ward)).manifest.query("split == 'train'")["patient"]
    sexes = {"data.encoding.sex.categories": ["F", "M", "other"]}
    cohort = fedlens.prepare(study(changed(ward, tmp_path, change), sexes))
    before, after = (
        covariate_cells(rows, ["age", "sex"])
        for rows in (cohort.manifest, without_rare_categories(cohort.manifest, cohort.data, 5))
    )
    assert (before["sex"] == "other").sum() == before["age"].isna().sum() == 2
    assert after["sex"].isna().sum() == 2
    assert after["age"].notna().all()


@pytest.mark.slow
def test_the_comparison_says_what_the_images_and_the_covariates_add(ward):
    run = fedlens.train(study(ward, {"evaluate.baselines": ["standalone"]}))
    compared = fedlens.compare(run)
    table = compared.inputs.set_index("site")
    overall = table.loc["all sites"]
    assert overall["clinical"] > 0.9
    assert overall["both"] > 0.85
    assert overall["image"] < 0.7
    assert overall["clinical_adds_low"] > 0
    assert overall["image_adds_low"] < 0
    np.testing.assert_allclose(table["image_adds"], table["both"] - table["clinical"], atol=1e-9)
    images_only = fedlens.train(study(ward, {"data.covariates": []}))
    assert table.loc["north", "image"] == pytest.approx(images_only.metrics["site/north/test/auc"])
    paired = fedlens.compare(run, images_only).table.set_index("site")
    assert table["clinical_adds_high"].tolist() == pytest.approx(
        paired["difference_high"].tolist(), abs=1e-3
    )
    assert "What the images add" in fedlens.write_report(run).read_text()


METHODS = {
    "rounds": {"train.rounds": 8, "train.lr": 0.01},
    "private": {"privacy.dp": {"epsilon": 200, "reproducible": True}, "train.rounds": 10},
    "noisy head": {
        "privacy.dp": {"epsilon": 200, "reproducible": True},
        "train.strategy": "closed_form",
    },
    "exact": {"train.strategy": "closed_form"},
    "trained layers": {
        "model.freeze": "most",
        "train.rounds": 6,
        "train.lr": 0.02,
        "train.backbone_lr": 1e-5,
    },
    "warmed": {"train.strategy": "closed_form", "evaluate.calibration.warm_up": "always"},
}


@pytest.mark.parametrize("method", sweep(METHODS, 3))
def test_each_method_learns_from_a_covariate_and_predict_agrees(ward, method):
    run = fedlens.train(study(ward, METHODS[method]))
    run = fedlens.calibrate(run).run if method == "warmed" else run
    # A warm-up spoils a head on frozen features, whatever else that head sees.
    assert method == "warmed" or run.metrics["test/auc"] > 0.75
    rows = run.predictions.head(8)
    young, old = (fedlens.predict(run, rows.assign(age=age))["p_high"] for age in (35, 85))
    assert (young < old).all()
    served = fedlens.predict(run, rows["path"], sheet=ward["sheet"])
    np.testing.assert_allclose(served["p_high"], rows["p_high"], atol=1e-4)


@pytest.mark.slow
def test_a_model_with_covariates_asks_for_them(ward, tmp_path):
    run = fedlens.train(study(ward))
    rows = run.shared_predictions.head(3)
    logged = mlflow.pyfunc.load_model(run.model_uri)
    np.testing.assert_allclose(
        logged.predict(rows[["path", "age", "sex"]])["p_high"], rows["p_high"], atol=1e-4
    )
    for call in (logged.predict, lambda paths: fedlens.predict(run, paths)):
        with pytest.raises(DataError, match="also needs Age, sex"):
            call(rows["path"].tolist())
    with pytest.raises(DataError, match="must be a number, and is 'old'"):
        fedlens.predict(run, rows[["path", "sex"]].assign(age="old"))
    with pytest.raises(DataError, match=r"1 file.s. have no row in the sheet"):
        fedlens.predict(run, rows["path"], sheet=rows[["path", "age", "sex"]].head(2))
    Image.new("L", (32, 32)).save(
        stack := tmp_path / "stack.tif", save_all=True, append_images=[Image.new("L", (32, 32), 9)]
    )
    with pytest.raises(DataError, match="2 frames"):
        fedlens.predict(run, pd.DataFrame({"path": [stack], "age": [50], "sex": ["F"]}))
    out = tmp_path / "out.csv"
    command(
        "predict", run.run_id, *rows["path"], "--sheet", ward["sheet"], "--csv", out, check=True
    )
    np.testing.assert_allclose(pd.read_csv(out)["p_high"], rows["p_high"], atol=1e-4)


def test_the_audit_flags_a_covariate_that_gives_the_label_or_the_site_away(ward, tmp_path):
    def change(sheet):
        weight = np.random.default_rng(0).normal(70, 9, len(sheet))
        return sheet.assign(
            biopsy=sheet["size"].where(sheet["risk"] == "high"),
            weight=weight * np.where(sheet["site"] == "north", 1, 2.2),
        )

    names = {"data.covariates": ["sex", "biopsy", "weight"]}
    audit = fedlens.prepare(study(changed(ward, tmp_path, change), names)).audit
    flagged = audit.covariates.query("alarming")[["covariate", "gives"]].to_numpy().tolist()
    assert flagged == [["biopsy", "label"], ["weight", "site"]]
    assert "'weight' gives the site away" in repr(audit)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["agee"], "Did you mean 'age'"),
        (["risk"], "is what is predicted"),
        (["file"], "no further column"),
    ],
)
def test_a_wrong_covariate_is_refused(ward, names, message):
    with pytest.raises(DataError, match=message):
        fedlens.prepare(study(ward, {"data.covariates": names}))


def test_gaps_are_between_the_users_bands_at_the_operating_point(ward):
    more = {"data.target.columns": "dark", "data.positive": "1", "data.covariates": []}
    run = fedlens.train(study(ward, more | {"data.split": {"test": 0.6, "val": 0.1}}))
    gaps = fedlens.evaluate(run, {"evaluate.bands": {"age": [45, 80]}}).gaps
    row = gaps.query("column == 'age' and subgroup == 'under 45' and metric == 'specificity'").iloc[
        0
    ]
    rows = run.predictions.query("split == 'test'")
    young, middle = (
        recall_score(part["label"], part["prediction"], pos_label="0")
        for part in (rows.query("age < 45"), rows.query("45 <= age < 80"))
    )
    assert row["reference"] == "45 to under 80"
    assert row["gap"] == pytest.approx(young - middle)
    assert row["low"] < row["gap"] < row["high"]


def test_a_gap_has_newcombes_interval():
    """Example (a) of Newcombe 1998, method 10: 56 of 70 against 48 of 80."""
    first, second = (
        mean_of(pd.Series(np.arange(size) < hits), pd.Series(range(size)), 4000)
        for hits, size in ((56, 70), (48, 80))
    )
    assert difference(first, second) == pytest.approx((0.2, 0.0524, 0.3339), abs=0.006)


@pytest.mark.parametrize("code", [999, -1, 6100])
def test_a_code_for_unknown_among_ages_is_refused(ward, tmp_path, code):
    def change(sheet):
        return sheet.assign(age=sheet["age"].mask(sheet.index < 6, code))

    with pytest.raises(DataError, match=f"'Age' has {code}, and otherwise 3"):
        fedlens.prepare(study(changed(ward, tmp_path, change)))


def test_sites_may_spell_a_heading_and_its_values_in_their_own_ways(tmp_path):
    def spelt(sheet):
        ages = sheet.pop("age").astype(object).mask(sheet.index % 10 < 4, "Unknown")
        return sheet.assign(Age_at_scan=ages, sex=sheet["sex"].map({"F": "Female", "M": "male"}))

    north, south = (write_ward(tmp_path / n, [n], 60, s) for s, n in enumerate(("north", "south")))
    sites = {
        "north": changed(
            north, tmp_path / "north", lambda s: s.rename(columns={"age": "Age at scan"})
        ),
        "south": changed(south, tmp_path / "south", spelt),
    }
    more = {"data.covariates": ["age_at_scan"], "data.split.test": 0.5}
    run = fedlens.train(fedlens.load_params({"data": {"sites": sites}}, SOLVED | RISK | more))
    known = covariate_cells(run.manifest, ["age"])["age"].notna().groupby(run.manifest["site"])
    assert known.mean().to_dict() == {"north": 1, "south": 0.6}
    gaps = fedlens.evaluate(run, {"evaluate.bands": {"age at scan": [60]}}).gaps
    assert gaps.groupby("column")["subgroup"].nunique()[["sex", "age at scan"]].tolist() == [1, 2]


def test_a_held_out_site_has_no_part_in_the_encoding_and_a_row_of_its_own(ward, tmp_path):
    def older(sheet):
        return sheet.assign(age=sheet["age"] + 20 * (sheet["site"] == "south"))

    private = {"data.hold_out": "south", "privacy.dp.epsilon": 4, "data.covariates": ["age"]}
    first, second = (
        fedlens.prepare(study(source, private)).data.encoding
        for source in (ward, changed(ward, tmp_path, older))
    )
    assert first == second
    more = {"data.hold_out": "south", "evaluate.baselines": ["standalone"]}
    run = fedlens.train(study(ward, more))
    *_, overall, outside = (row for _, row in fedlens.compare(run).inputs.iterrows())
    assert f"better by {overall['image_adds']:+.3f}" in fedlens.write_report(run).read_text()
    assert outside["site"] == "south (external)"
    assert outside["both"] == pytest.approx(run.metrics["external/auc"])


def test_a_patients_age_and_sex_are_subgroups_and_their_number_is_none():
    columns = {"patient age": range(40), "patient_sex": [*"FM"] * 20, "patient no": range(40)}
    rows = pd.DataFrame(columns | {"labels": ["['N']", "['D']"] * 20, "group": range(40)})
    found = subgroups(rows.assign(site="a", client="a"), Evaluate())
    assert list(found) == ["patient age", "patient_sex"]
