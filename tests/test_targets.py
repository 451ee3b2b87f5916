"""Grades, several findings and numbers, from the sheet to the served model."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn import metrics as sk
from sklearn.linear_model import Ridge

import fedlens
from fedlens.data.inspection import inspect
from fedlens.data.outcomes import natural_order
from fedlens.errors import DataError, ModelError, ParamsError
from fedlens.experiments.served import scores_as_trained
from fedlens.metrics.from_rows import RowScores, pooled_rows
from fedlens.params.evaluate import Evaluate
from fedlens.params.target import DEFAULT_METRICS
from fedlens.targets.classes import Classes
from fedlens.targets.findings import Findings
from fedlens.targets.grades import Grades
from fedlens.targets.number import Number
from tests.helpers import OUTCOMES, SOLVED, command, sweep, tiny_params, write_image, write_ward

KINDS = list(OUTCOMES)
SETTINGS = Evaluate(resamples=200)
FINDINGS = ["dark", "green", "red"]


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    return write_ward(tmp_path_factory.mktemp("ward"))


def study(ward, kind, more=None):
    tree = {"data": {"sites": {"a": ward}, "target": OUTCOMES[kind]}}
    return fedlens.load_params(tree, SOLVED | (more or {}))


def values(rows, target, settings=SETTINGS):
    return {name: one.value for name, one in pooled_rows(rows, target, settings).estimates.items()}


def scored(target, labels, logits):
    rows = pd.DataFrame(labels).assign(group=range(len(logits)), site="a", client="a", split="test")
    return target.decided(target.with_scores(rows, logits))


# Metrics, against scikit-learn and SciPy.


def test_the_metrics_of_grades():
    rng, target = np.random.default_rng(0), Grades(tuple("01234"))
    true = rng.integers(5, size=300)
    logits = -np.abs(np.arange(5) - (true + rng.normal(size=300))[:, None])
    rows = scored(target, {"label": true.astype(str)}, logits)
    said, found = rows["prediction"].astype(int), values(rows, target)
    probabilities = rows.filter(like="p_").to_numpy()
    assert said.tolist() == np.rint(probabilities @ np.arange(5)).tolist()
    assert found["kappa"] == pytest.approx(sk.cohen_kappa_score(true, said, weights="quadratic"))
    assert found["mae"] == pytest.approx(sk.mean_absolute_error(true, said))
    assert found["balanced_accuracy"] == pytest.approx(sk.balanced_accuracy_score(true, said))
    precision = sk.average_precision_score(np.eye(5)[true], probabilities)
    assert found["average_precision"] == pytest.approx(precision)
    unordered = values(rows, Classes(target.classes))["kappa"]
    assert unordered == pytest.approx(sk.cohen_kappa_score(true, said))


@pytest.mark.parametrize("positive", ["ill", "well"])
def test_the_ranking_metrics_are_of_the_positive_class(positive):
    rng, target = np.random.default_rng(1), Classes(("ill", "well"), positive)
    true = rng.integers(2, size=200)
    logits = np.column_stack([np.zeros(200), (true + rng.normal(size=200)).round(1)])
    rows = scored(target, {"label": np.array(target.classes)[true]}, logits)
    found = values(rows, target, Evaluate(resamples=100, at_specificity=0.8))
    truth, score = rows["label"] == positive, rows[f"p_{positive}"]
    false, hits, _ = sk.roc_curve(truth, score, drop_intermediate=False)
    assert found["average_precision"] == pytest.approx(sk.average_precision_score(truth, score))
    assert found["sensitivity_at_specificity"] == pytest.approx(hits[false <= 0.2].max())


def test_the_metrics_of_findings_are_means_over_the_known_cells():
    rng, target = np.random.default_rng(2), Findings(tuple("abc"))
    true = (rng.random((240, 3)) < (0.1, 0.3, 0.5)).astype(float)
    logits = 2 * true - 1 + rng.normal(size=true.shape)
    true[rng.random(true.shape) < 0.2] = np.nan
    rows = scored(target, {f"label_{n}": t for n, t in zip("abc", true.T, strict=True)}, logits)
    pairs = [(t[~np.isnan(t)], z[~np.isnan(t)]) for t, z in zip(true.T, logits.T, strict=True)]
    expected = {
        "auc": np.mean([sk.roc_auc_score(t, z) for t, z in pairs]),
        "average_precision": np.mean([sk.average_precision_score(t, z) for t, z in pairs]),
        "sensitivity": np.mean([sk.recall_score(t, z > 0) for t, z in pairs]),
        "f1": np.mean([sk.f1_score(t, z > 0) for t, z in pairs]),
    }
    scores = RowScores({"trained": rows}, target, SETTINGS)
    for found in (values(rows, target), scores.own_values("test", scores.by_unit)["a"]):
        assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_the_metrics_of_a_number():
    rng, target = np.random.default_rng(3), Number(("number",), None, 60, 12)
    true = rng.normal(60, 12, 400)
    rows = scored(target, {"label": true}, (true[:, None] - 58) / 16 + rng.normal(0, 0.5, (400, 1)))
    said, found = rows["prediction"], pooled_rows(rows, target, Evaluate()).estimates
    assert found["mae"].value == pytest.approx(sk.mean_absolute_error(true, said))
    assert found["rmse"].value == pytest.approx(sk.root_mean_squared_error(true, said))
    pearson = stats.pearsonr(true, said)
    assert found["correlation"].value == pytest.approx(pearson.statistic)
    assert found["correlation"].interval == pytest.approx(pearson.confidence_interval(), abs=0.01)
    errors = stats.ttest_1samp(np.abs(true - said), 0).confidence_interval()
    assert found["mae"].interval == pytest.approx(errors, abs=0.06)


def test_a_rare_class_does_not_spoil_a_sites_figures_and_is_named():
    target = Classes(("a", "b", "rare"))
    labels = ["a"] * 10 + ["b"] * 10 + ["rare"]
    rows = scored(target, {"label": labels}, 5 * np.eye(3)[[0] * 10 + [1] * 10 + [0]])
    scores = RowScores({"trained": rows}, target, Evaluate(metric="balanced_accuracy"))
    own = scores.own("test", scores.by_unit)["a"]
    assert own.metrics["balanced_accuracy"] == own.gain["balanced_accuracy"] == 1
    assert scores.own_values("test", scores.by_unit)["a"]["balanced_accuracy"] == 1
    assert own.metrics["accuracy"] == pytest.approx(20 / 21)
    assert "rare/rare" in own.gain


# Fitting.


@pytest.mark.parametrize("kind", KINDS)
def test_the_federated_closed_form_is_scikit_learns_pooled_ridge(ward, kind):
    solved = {"train.strategy": "closed_form", "train.closed_form": {"ridge": 0.5, "scale": 1}}
    run = fedlens.train(study(ward, kind, solved | {"model.standardize": False}))
    table, target = fedlens.embed(run), run.bundle.target
    features, trains = table.filter(like="feature_").to_numpy(float), table["split"] == "train"
    truth = {
        "ordinal": lambda: pd.get_dummies(table["label"]).to_numpy(float),
        "multilabel": lambda: table[[f"label_{name}" for name in FINDINGS]].to_numpy() - 0.5,
        "number": lambda: target.standardized(table[["label"]].to_numpy()),
    }[kind]()
    assert np.isnan(truth).any() == (kind == "multilabel")
    state = {key: value.double().numpy() for key, value in run.state_dict().items()}
    ours = features @ state["head.weight"].T + state["head.bias"]
    for column, outputs in zip(truth.T, ours.T, strict=True):
        x, y = (one[trains & ~np.isnan(column)] for one in (features, column))
        pooled = Ridge(alpha=0.5 * x.var(axis=0).mean() * len(x)).fit(x, y)
        np.testing.assert_allclose(outputs, pooled.predict(features), atol=2e-4)


GOOD = {"ordinal": ("kappa", 0.6), "multilabel": ("auc", 0.8), "number": ("correlation", 0.7)}
METHODS = {
    "auto": {},
    "rounds": {"train.rounds": 6, "train.lr": 0.005, "train.local_epochs": 2},
    "private": {"privacy.dp": {"epsilon": 200, "reproducible": True}, "train.rounds": 8},
    "mean head": {"train.auto.goal": "new_site"},
    "exact": {"train.strategy": "closed_form", "train.closed_form.leave_groups_out": True},
    "folds": {"data.split.folds": 2},
    "ditto": {"train.strategy": "ditto", "train.rounds": 4, "train.lr": 0.005},
}
EVERY = [(kind, method) for method in METHODS for kind in KINDS]


@pytest.mark.parametrize(("kind", "method"), sweep(EVERY, [*EVERY[:9], *EVERY[10:14:3]]))
def test_each_kind_learns_and_predict_gives_what_was_scored(ward, kind, method):
    run = fedlens.train(study(ward, kind, METHODS[method]))
    metric, least = GOOD[kind]
    assert run.metrics[f"test/{metric}"] > (least - 0.15 if method == "private" else least)
    assert run.metrics[f"test/{metric}_low"] < run.metrics[f"site/north/test/{metric}"] + 0.3
    rows = run.predictions.query("client == 'north' and split == 'test'").reset_index()
    served = fedlens.predict(run, rows["path"], client="north" if run.bundle.clients else None)
    columns = run.bundle.target.answer_columns
    pd.testing.assert_frame_equal(served[columns], rows[columns], atol=1e-3, check_dtype=False)


def test_left_out_scores_of_findings_are_those_of_a_fit_without_that_patient(ward):
    options = {"ridge": 0.5, "scale": 1, "leave_groups_out": True}
    solved = {"train.strategy": "closed_form", "train.closed_form": options}
    run = fedlens.train(study(ward, "multilabel", solved | {"model.standardize": False}))
    table = fedlens.embed(run).query("split == 'train'").dropna(subset="label_red")
    x, y = table.filter(like="feature_").to_numpy(float), table["label_red"] - 0.5
    is_out = (table["group"] == table["group"].iloc[0]).to_numpy()
    ridge = Ridge(alpha=0.5 * x.var(axis=0).mean() * len(x)).fit(x[~is_out], y[~is_out])
    scores = scores_as_trained(run)["trained"].set_index("image_id")["p_red"]
    ours = stats.logistic.ppf(scores[table["image_id"][is_out]])
    np.testing.assert_allclose(ours, ridge.predict(x[is_out]), atol=1e-3)


def test_a_site_that_never_looked_for_a_finding_borrows_it(ward, tmp_path):
    sheet = pd.read_csv(ward["sheet"])
    south = sheet["site"] == "south"
    sheet.assign(red=sheet["red"].mask(south)).to_csv(tmp_path / "blank.csv", index=False)
    run = fedlens.train(study(ward | {"sheet": tmp_path / "blank.csv"}, "multilabel"))
    known = sheet[south].dropna(subset="red")
    served = fedlens.predict(run, [ward["path"] / name for name in known["file"]], client="south")
    assert sk.roc_auc_score(known["red"], served["p_red"]) > 0.8
    assert sk.recall_score(known["red"], served["prediction_red"]) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_comparison_the_report_the_audit_and_the_mlflow_model(ward, kind):
    run = fedlens.train(study(ward, kind, {"evaluate.bands": {"age": [60]}}))
    compared, target = fedlens.compare(run), run.bundle.target
    table, key = compared.table.set_index("site"), run.metric.key
    assert table.loc["north", "federated"] == pytest.approx(run.metrics[f"site/north/test/{key}"])
    better = (table["federated"] - table["alone"]) * (-1 if kind == "number" else 1)
    np.testing.assert_allclose(table["gain"], better, atol=1e-9)
    page = fedlens.write_report(run).read_text()
    assert f"Test {run.metric.title} with 95% intervals" in page
    assert "Gaps between" in page
    assert {"confidence", "margin"} <= set(fedlens.audit_membership(run).attacks["method"])
    rows = run.shared_predictions.head(4)
    logged = mlflow.pyfunc.load_model(run.model_uri).predict(rows[["path"]])
    columns = target.answer_columns
    pd.testing.assert_frame_equal(logged[columns], rows[columns], atol=1e-3, check_dtype=False)
    elsewhere = write_ward(run.folder / "other", patients=24, seed=5)
    assert np.isfinite(fedlens.validate(run, elsewhere).run.metrics[f"external/{key}"])
    assert fedlens.adapt(run, elsewhere).bundle.target == target


def test_a_cut_of_the_grades_has_its_own_threshold_and_figures(ward):
    run = fedlens.train(study(ward, "ordinal"))
    rows = run.predictions.query("split == 'test'")
    found = fedlens.evaluate(run).metrics.query("scope == 'cut' and name == 'referable'")
    found, truth = found.set_index("metric")["value"], rows["label"].astype(int) >= 2
    assert found["auc"] == pytest.approx(sk.roc_auc_score(truth, rows["p_referable"]))
    assert found["sensitivity"] == pytest.approx(
        sk.recall_score(truth, rows["prediction_referable"])
    )
    gaps = fedlens.evaluate(run).gaps.query("column == 'sex' and question == 'referable'")
    gap = gaps.set_index("metric").loc["sensitivity"]
    found = rows[truth].groupby("sex")["prediction_referable"].mean()
    assert gap["gap"] == pytest.approx(found[gap["subgroup"]] - found[gap["reference"]])
    stricter = fedlens.calibrate(run, {"evaluate.calibration.sensitivity": 0.5})
    assert stricter.run.predictions["prediction_referable"].sum() > 0
    said = run.predictions.query("split == 'test'")["prediction_referable"]
    assert said.sum() < rows["prediction_referable"].sum()


@pytest.mark.export
@pytest.mark.parametrize("kind", KINDS)
def test_onnx_gives_the_answers_of_predict(ward, kind):
    import onnxruntime

    run = fedlens.train(study(ward, kind, {"data.covariates": ["age", "sex"]}))
    exported = fedlens.export_model(run, {"export.precisions": ["float32"], "export.images": 12})
    assert not exported.failures
    assert exported.checks["changed_decisions"].tolist() == [0]
    session = onnxruntime.InferenceSession(exported.folder / "model.onnx")
    described = json.loads((exported.folder / "export.json").read_text())
    assert described["covariates"] == {"age": [], "sex": ["female", "male"]}
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    file = exported.folder / "probe.png"
    Image.fromarray(pixels).save(file)
    table = pd.DataFrame({"path": [file], "age": [None], "sex": ["M"]})
    given = {
        "image": np.float32(pixels.transpose(2, 0, 1)[None]),
        "covariates": np.float32([[np.nan, 1]]),
    }
    columns = ["prediction"] if kind == "number" else [f"p_{name}" for name in run.bundle.classes]
    np.testing.assert_allclose(
        session.run(None, given)[0], fedlens.predict(run, table)[columns], atol=2e-3
    )


@pytest.mark.export
@pytest.mark.parametrize("cuts", sweep([{"referable": 2}, {}, {"any": 1, "worst": 3}], 1))
def test_grades_export_in_every_format(ward, cuts):
    run = fedlens.train(
        study(ward, "ordinal", {"data.target": OUTCOMES["ordinal"] | {"cuts": cuts}})
    )
    exported = fedlens.export_model(run, {"export.images": 8})
    assert not exported.failures
    assert {"model.onnx", "model.mlpackage", "web", "ios"} <= {
        one.name for one in exported.folder.iterdir()
    }


# A metric and a loss of the user's own.


class FarMisses(fedlens.Metric):
    name, is_share, higher_is_better = "far_misses", True, False

    def terms(self, cases):
        return {"far": np.abs(cases.predicted - cases.labels) > 0.5, "all": 1}

    def value(self, total):
        return total["far"] / total["all"]


class Doubled(fedlens.Loss):
    def __call__(self, logits, labels):
        return 2 * torch.nn.functional.cross_entropy(logits, labels, reduction="none")


class Summed(fedlens.Loss):
    def __call__(self, logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels)


@pytest.mark.parametrize("metric", [FarMisses, "average_precision"])
def test_the_metric_selects_the_round_and_is_the_unit_of_the_gain(ward, metric):
    more = {"train.rounds": 5, "train.lr": 0.05, "evaluate.baselines": ["standalone"]}
    run = fedlens.train(study(ward, "ordinal", more | {"evaluate.metric": metric}))
    key, sign = getattr(metric, "name", metric), -1 if metric is FarMisses else 1
    curve = sign * run.history.set_index("round")[f"val/{key}"]
    assert curve.nunique() > 1
    assert curve[run.metrics["kept_round"]] == curve.max()
    north = fedlens.compare(run).table.iloc[0]
    assert north["federated"] == pytest.approx(run.metrics[f"site/north/test/{key}"])
    assert north["gain"] == pytest.approx(sign * (north["federated"] - north["alone"]))


@pytest.mark.slow
def test_an_error_drives_a_study_and_a_search_downwards(ward):
    rates = {"train.lr": [1e-6, 0.005]}
    params = study(ward, "number", {"train.rounds": 3, "evaluate.calibration.temperature": False})
    found = fedlens.ablate(fedlens.load_params(params, {"ablation": {"axes": rates}}))
    assert found.summary["rank"].tolist() == [2, 1]
    assert found.winner.params.train.lr == 0.005
    assert found.summary["verdict"].tolist() == ["reference", "better"]
    assert "MAE" in fedlens.write_report(found).read_text()
    search = fedlens.tune(fedlens.load_params(params, {"tuning": {"space": rates, "trials": 4}}))
    assert search.trials["train.lr"].nunique() == 2
    assert search.best_params.train.lr == 0.005


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold"])
def test_twice_the_loss_is_twice_the_rate(ward, strategy):
    more = {"train.strategy": strategy, "train.optimizer": "sgd", "train.rounds": 1}
    doubled, faster = (
        fedlens.train(study(ward, "ordinal", more | own)).state_dict()["head.weight"]
        for own in ({"train.loss": Doubled, "train.lr": 0.01}, {"train.lr": 0.02})
    )
    assert doubled.abs().max() > 0
    torch.testing.assert_close(doubled, faster)


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("ordinal", {"train.loss": Summed}, "a loss for each label"),
        ("number", {"evaluate.metric": "auc"}, "no metric 'auc' to judge a number by"),
        ("number", {"train.class_weights": "balanced"}, "cannot have class weights"),
        ("ordinal", {"evaluate.unit": "patient"}, "data.case=patient"),
        ("ordinal", {"data.target.cuts": {"any": 0}}, "a grade above the lowest"),
        ("number", {"privacy.dp": True, "train.strategy": "closed_form"}, "gives DP-SGD"),
    ],
)
def test_settings_that_do_not_fit_the_target_are_refused(ward, kind, more, message):
    with pytest.raises(fedlens.FedlensError, match=message):
        fedlens.train(study(ward, kind, more))


@pytest.mark.slow
@pytest.mark.parametrize("kind", sweep(KINDS, ["number"]))
def test_make_runs_its_notebooks_for_each_kind(ward, kind):
    settings = SOLVED | {"data.target": OUTCOMES[kind], "evaluate.baselines": ["standalone"]}
    words = (f"{key}={json.dumps(value)}" for key, value in settings.items())
    done = command("all", "--data", ward["path"], "--labels", ward["sheet"], *words)
    assert done.returncode == 0, done.stderr
    assert fedlens.list_runs()["metric"].tolist() == [DEFAULT_METRICS[kind]]


def test_what_needs_classes_says_so(ward):
    run = fedlens.train(study(ward, "number"))
    for tool in (fedlens.explain, fedlens.review):
        with pytest.raises(ModelError, match="cannot be had for a number"):
            tool(run)


# Sheets.


def read(tmp_path, lines, target, more=None):
    for number in range(len(lines) - 1):
        write_image(tmp_path / "images" / f"{number}.png", number)
    rows = [f"file;{lines[0]}", *(f"{n}.png;{line}" for n, line in enumerate(lines[1:]))]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    source = {"path": tmp_path / "images", "sheet": tmp_path / "labels.csv"}
    return inspect(tiny_params(source, ({"data.target": target} if target else {}) | (more or {})))


@pytest.mark.parametrize(
    "lines",
    [
        ["A;B", "1;0", "1;1", "0;0", "0;1"],
        ["a;b", "yes;No", "TRUE;1,0", "n;false", "absent;present"],
        ["A;B;sex", "x;;F", "X;x;M", ";;F", ";x;M"],
        ["findings", "A", "B|a", "No Finding", "B"],
        ["findings", "A", "A|B", "Normal", "B"],
        ["findings", "['A']", "A, B", "[]", "B"],
    ],
)
def test_findings_read_alike_however_they_are_written(tmp_path, lines):
    columns = [] if lines[0] == "findings" else ["A", "B"]
    found = read(tmp_path, lines, {"kind": "multilabel", "columns": columns})
    marks = found.intake.rows.rename(columns=str.lower)[["label_a", "label_b"]]
    assert marks.to_numpy().tolist() == [[1, 0], [1, 1], [0, 0], [0, 1]]


def test_a_blank_or_doubtful_cell_is_unknown_and_any_other_word_is_refused(tmp_path):
    target = {"kind": "multilabel", "columns": ["A", "B", "C"]}
    lines = ["A;B;C", "1;;0", "0;-1;1", "NA;1;0", "1;0;?"]
    marks = read(tmp_path, lines, target).intake.rows.filter(like="label_").fillna(9)
    assert marks.to_numpy().tolist() == [[1, 9, 0], [0, 9, 1], [9, 1, 0], [1, 0, 9]]
    with pytest.raises(DataError, match="row 3: 'mild' in 'B' is no yes or no"):
        read(tmp_path, [*lines[:2], "0;mild;1", *lines[3:]], target)


def test_numbers_as_people_write_them(tmp_path):
    target = {"kind": "number", "columns": "size"}
    found = read(tmp_path, ["Size", "1,5", " 20 ", "-3.25", "1E+02", "7,000"], target)
    assert found.intake.rows["label"].tolist() == [1.5, 20, -3.25, 100, 7]
    assert read(tmp_path / "a", ["size", "1.234", "2"], target).intake.rows["label"].min() == 1.234
    for cells, message in (
        (["1,234", "7"], "thousands or decimals"),
        (["1.234", "950"], "thousands or decimals"),
        (["12", ">90"], ">90 too"),
    ):
        with pytest.raises(DataError, match=message):
            read(tmp_path / cells[0], ["size", *cells], target)


@pytest.mark.parametrize(
    "order",
    [
        ["0", "2", "10"],
        ["G1", "G2", "G3"],
        ["BI-RADS 3", "BI-RADS 4a", "BI-RADS 4b", "BI-RADS 5"],
        ["stage I", "Stage II", "stage IV"],
        ["No_DR", "Mild", "Moderate", "Severe", "Proliferate_DR"],
        ["-2", "-1", "0"],
    ],
)
def test_the_order_of_grades_is_read_from_their_names(order):
    assert natural_order(sorted(order, reverse=True)) == tuple(order)


@pytest.mark.parametrize(
    "names", ["-1 0 1 2", "0 1 2 9", "no_data mild severe", "high_normal moderate", "early late"]
)
def test_no_order_is_guessed_where_a_name_may_mean_unknown(names):
    assert natural_order(names.split()) is None


def test_a_scale_may_have_a_grade_that_nobody_got(ward):
    scale = {"data.relabel": {"3": "4"}, "data.target.order": [0, 1, 2, 3, 4]}
    run = fedlens.train(study(ward, "ordinal", scale))
    true, said = (
        run.predictions.query("split == 'test'")[["label", "prediction"]].astype(int).T.values
    )
    expected = sk.cohen_kappa_score(true, said, labels=range(5), weights="quadratic")
    assert 0.6 < run.metrics["test/kappa"] == pytest.approx(expected)


@pytest.mark.parametrize("unfilled", ["", "?"])
def test_a_column_that_was_never_filled_in_is_unknown(tmp_path, unfilled):
    target = {"kind": "multilabel", "columns": ["A", "B", "C"]}
    read(there := tmp_path / "there", ["A;B;C", "1;1;1", "0;0;0"], target)
    second = {"data.sites.second": {"path": there / "images", "sheet": there / "labels.csv"}}
    found = read(tmp_path, ["A;B;C", f"1;x;{unfilled}", "0;;"], target, second)
    marks = found.intake.rows[["label_A", "label_B", "label_C"]].fillna(9)
    assert marks.to_numpy().tolist() == [[1, 1, 9], [0, 0, 9], [1, 1, 1], [0, 0, 0]]


def test_a_stray_number_is_refused_until_it_is_called_true(tmp_path):
    lines, target = (
        ["size", *map(str, range(20, 40)), "2500"],
        {"kind": "number", "columns": "size"},
    )
    with pytest.raises(DataError, match="has 2500, and otherwise 20 to 39"):
        read(tmp_path, lines, target)
    stated = {"data.encoding.label": {"mean": 30, "deviation": 6}}
    assert read(tmp_path, lines, target, stated).intake.rows["label"].max() == 2500


def test_inspect_proposes_the_kind(tmp_path):
    lines = dict(read(tmp_path / "a", ["grade", *"012012"], None).lines())
    assert "data.target.kind=ordinal" in lines["Target"]
    with pytest.raises(DataError, match="order of the grades"):
        read(tmp_path / "b", ["grade", "early", "late", "odd", "odd"], "ordinal")
    with pytest.raises(DataError, match=r"kind=multilabel data.target.columns=\[A,B\]"):
        read(tmp_path / "c", ["A;B", "1;1", "1;1", "0;1", "0;0"], None)
    ages = ["label", *map(str, range(30, 55))]
    with pytest.raises(DataError, match=r"data.target.kind=number"):
        read(tmp_path / "d", ages, None)
    with pytest.raises(ParamsError, match="set kind to ordinal"):
        read(tmp_path / "d", ages, {"order": [1, 2]})


@pytest.mark.parametrize("kind", KINDS)
def test_an_exported_manifest_gives_the_same_cohort(ward, kind, tmp_path):
    params = study(ward, kind, {"data.covariates": ["age", "sex"], "data.case": "patient"})
    (cohort := fedlens.prepare(params)).export(tmp_path / "manifest.csv")
    again = fedlens.load_params(params, {"data.sites": {"a": tmp_path / "manifest.csv"}})
    assert fedlens.prepare(again).fingerprint == cohort.fingerprint
