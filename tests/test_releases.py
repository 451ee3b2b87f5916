"""What users stored with a release, and wrote against it, still works: in a project that moved."""

import inspect
import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import mlflow
import nbformat
import numpy as np
import pandas as pd
import pytest

import fedlens
from fedlens import FedlensError
from fedlens.deploy.coordinator.running import evaluate_again
from fedlens.deploy.site.check import check
from fedlens.experiments.recording import publish
from fedlens.experiments.run import TRAINED_HEAD
from fedlens.experiments.tracking import reopened
from fedlens.methods.gradient.updates import Update
from fedlens.models.bundle import Bundle
from fedlens.models.exact_statistics import has_exact_statistics
from fedlens.report.privacy import spending_table
from fedlens.storage.array_files import read_arrays
from fedlens.storage.locations import file_of
from tests import stored_project as release
from tests.helpers import REPOSITORY, charges_of, independent_epsilon, make
from tests.interface import interface, returned_objects
from tests.stored_project import params, predicted, records
from tests.stored_runs import FIXTURES
from tests.test_daily_loop import cli

# A difference was one of all images together, and is now the mean within sites.
OF_STUDIES = ("seconds", "difference")
RELEASES = sorted(path.parent for path in FIXTURES.glob("*/project"))
# Their intervals, and so verdicts, were wrong with few patients, folds or many sites.
WITH_WRONG_INTERVALS, CORRECTED = ("4743475", "0c59893"), "corrected since"


def without_intervals(record):
    wrong = [
        k for k, v in record.items() if k.endswith(("low", "high", "verdict")) and v is not None
    ]
    return record | dict.fromkeys(wrong, CORRECTED)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, project, monkeypatch):
    shutil.copytree(request.param / "project", project, dirs_exist_ok=True)
    release.write_images(project / "images")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.delitem(sys.modules, "release_methods", raising=False)
    monkeypatch.syspath_prepend(project)
    mend = without_intervals if request.param.name in WITH_WRONG_INTERVALS else None
    return json.loads((request.param / "expected.json").read_text(), object_hook=mend)


@pytest.fixture
def sites(expected, project, monkeypatch):
    for file in project.glob("sites/*/site.yaml"):  # As the staff would, after moving the images.
        file.write_text(file.read_text().replace(str(release.ORIGIN), str(project)))
    return release.open_sites(monkeypatch)


@pytest.fixture
def trained(monkeypatch):
    """The round of each update that is computed, and not just sent again."""
    honest, rounds = Update._train, []

    def train(request, *rest):
        rounds.append(request.round)
        return honest(request, *rest)

    monkeypatch.setattr(Update, "_train", train)
    return rounds


def assert_same_table(now, then, but=("seconds",), atol=1e-4):
    """Later versions may add columns and metrics."""
    now, then = pd.DataFrame(now), pd.DataFrame(then).drop(columns=list(but), errors="ignore")
    if "alone" in then:  # It was a figure of all images together, and is now the sites' mean.
        now, then = (table[table["site"] != "all sites"] for table in (now, then))
    if "metric" in then:
        now = now[now["metric"].isin(then["metric"])].reset_index(drop=True)
        # A macro mean counted a class that the images lack as 0.
        now, then = (
            t[~t["metric"].str.endswith("_macro") | (t["scope"] == "pooled")] for t in (now, then)
        )
    corrected = [column for column in then if then[column].eq(CORRECTED).any()]
    assert (now[corrected].notna() >= then[corrected].notna()).all(axis=None)
    then = then.drop(columns=corrected)
    pd.testing.assert_frame_equal(now[then.columns], then, atol=atol, check_dtype=False)


def assert_same_results(run, then):
    for name, table in release.results_of(run).items():
        if name != "thresholds":  # They are worked out anew, now at the conformal rank.
            assert_same_table(table, then[name])


@pytest.mark.slow
def test_a_run_opens_whole_predicts_and_reports(expected, trained):
    run = fedlens.load_run(expected["run"]["id"])
    assert run.params.model_dump() == params({"model.freeze": "most"}).model_dump()
    assert_same_results(run, expected["run"])
    for name, calibrated in (("raw", False), ("calibrated", True)):
        found = predicted(run.run_id, calibrated=calibrated)
        assert found == pytest.approx(expected["predictions"][name], abs=1e-4)
    page = fedlens.write_report(run).read_text()
    assert ("Deletion and insertion, 4 images" in page, "Left out" in page) == (True, False)
    assert trained == []


def test_a_logged_model_predicts_and_follows_a_new_calibration(expected):
    def logged(run):
        model = mlflow.pyfunc.load_model(run.model_uri)
        return model.predict(release.PROBES)["p_malignant"].tolist()

    run = fedlens.load_run(expected["run"]["id"])
    assert logged(run) == pytest.approx(expected["predictions"]["calibrated"], abs=1e-4)
    version = json.loads((run.model_dir / "model.json").read_text())["format_version"]
    fedlens.calibrate(run, {"evaluate.calibration": {"warm_up": "never", "temperature": False}})
    assert logged(run) == pytest.approx(expected["predictions"]["raw"], abs=1e-4)
    assert json.loads((run.model_dir / "model.json").read_text())["format_version"] == version
    shutil.rmtree(run.folder)
    assert fedlens.load_run(run.run_id).metrics == pytest.approx(run.metrics, nan_ok=True)


def test_an_export_still_agrees_with_its_run(expected):
    from fedlens.data.images.decode import fit_square
    from fedlens.export.onnx_files import Onnx

    run = fedlens.load_run(expected["run"]["id"])
    described = json.loads((run.folder / "export" / "export.json").read_text())
    model = Onnx.open(run.folder / "export" / "model.onnx")
    squares = [fit_square(fedlens.load_image(path), run.bundle.image) for path in release.PROBES]
    found = [model(square)["probabilities"][0, described["positive"]] for square in squares]
    assert found == pytest.approx(predicted(run.run_id), abs=1e-3)


def test_a_manifest_gives_the_same_split(expected):
    changes = {"data.sites": {"all": "manifest.csv"}, "data.split.seed": 1}
    manifest, run = (
        fedlens.prepare(params(changes)).manifest,
        fedlens.load_run(expected["run"]["id"]),
    )
    columns = ["path", "site", "label", "patient", "group", "split", "client"]
    pd.testing.assert_frame_equal(manifest[columns], run.manifest[columns])


@pytest.mark.slow
def test_an_interrupted_run_goes_on_with_its_sites_state_and_ledgers(expected, trained):
    run, then = fedlens.train(params(release.INTERRUPTED)), expected["resumed"]
    assert trained == [2, 3, 3]  # One site had paid for round 2, and sends that reply again.
    assert run.run_id == then["id"]
    assert run.metrics["privacy/epsilon"] == pytest.approx(then["epsilon"], abs=1e-6)
    head = read_arrays(run.folder / TRAINED_HEAD)[0]["head.weight"]
    np.testing.assert_allclose(head, then["head"], atol=1e-5)
    assert any("trained this run up to round 1" in note for note in run.notes)


def test_a_finished_study_reports_without_training(expected, trained):
    study = fedlens.ablate(params(release.STUDY))
    assert_same_table(records(study.summary), expected["study"], but=OF_STUDIES)
    page = fedlens.write_report(study).read_text()
    assert (" had finished" in page, "Left out" in page, trained) == (True, False, [])


def test_a_half_finished_study_and_search_go_on(expected, trained):
    summary = fedlens.ablate(params(release.HALF_STUDY)).summary
    assert_same_table(records(summary), expected["half study"], but=(*OF_STUDIES, "bytes"))
    # The names of some arrays have grown by two letters.
    sent = pd.DataFrame(expected["half study"])["bytes"].tolist()
    assert summary["bytes"].tolist() == pytest.approx(sent, abs=32)
    assert_same_table(records(fedlens.tune(params(release.SEARCH)).trials), expected["search"])
    assert trained == [2, 2, 3, 3] * 2


@pytest.mark.slow
def test_a_deployed_run_opens_and_its_sites_answer_again(expected, sites):
    run, then = fedlens.load_run(expected["deployed"]["id"]), expected["deployed"]
    assert_same_results(run, then)
    assert "Epsilon covers the weights only" in fedlens.write_report(run).read_text()
    for model in (run.run_id, sites.homes["south"].run(run.run_id)):
        assert predicted(model) == pytest.approx(expected["predictions"]["deployed"], abs=1e-4)

    # Asked again, the sites calibrate as they do today.
    now = release.results_of(evaluate_again(sites.folder, run.run_id, {}))
    # Under DP they now send coarser histograms, and none of the model as trained.
    assert now["calibration"][0]["auc"] == pytest.approx(then["calibration"][0]["auc"], abs=0.02)
    assert_same_table(
        now["gains"], then["gains"], but=["rarest_class_groups", "federated", "gain"], atol=1e-3
    )
    assert fedlens.calibrate(fedlens.load_run(run.run_id)).adjustments[None].threshold
    assert "the calibration and the limits" in spending_table(run).notes[0]


@pytest.mark.slow
def test_a_sites_ledger_is_charged_on_top_of_what_it_had_spent(sites):
    def entries():
        return json.loads((sites.homes["south"].ledger / "ledger.json").read_text())["entries"]

    before = entries()
    run = sites.run_params("params/study.yaml", release.HALF_DEPLOYED)
    assert entries()[: len(before)] == before
    own = [(e["task"], e["round"]) for e in entries() if e["run"] == run.run_id]
    assert own == [("moments", 0), ("train", 1), ("train", 2), ("train", 3)]
    said = re.search(r"all runs: ([\d.]+)", "".join(check(sites.homes["south"], None, {})))[1]
    assert float(said) == pytest.approx(independent_epsilon(charges_of(entries()), 1e-5), abs=0.03)
    with pytest.raises(FedlensError, match=r"caps epsilon over all runs, and has 2\.\d+ left"):
        sites.run_params("params/study.yaml", {"privacy.dp": {"epsilon": 3} | release.BY_IMAGE})


@pytest.mark.export
def test_returned_objects_keep_their_members_and_say_what_they_are(expected):
    run = fedlens.load_run(expected["run"]["id"])
    study, search = fedlens.ablate(params(release.STUDY)), fedlens.tune(params(release.SEARCH))
    objects = returned_objects(run, study, search, fedlens.export_model(run))
    for name, then in expected["members"].items():
        assert set(then) <= {*dir(objects[name])}, name
    for name in objects.keys() - {"batch", "local"}:
        assert " at 0x" not in repr(objects[name]), name
        assert len(repr(objects[name])) < 1500, name
    for name in objects.keys() - {"batch", "local", "strategy", "table", "bundle"}:
        assert "\nAttributes:\n" in inspect.getdoc(objects[name]), name


@pytest.mark.parametrize(
    "file", sorted(FIXTURES.glob("*/interface.json")), ids=lambda f: f.parent.name
)
def test_nothing_has_left_the_interface(file):
    then, now = json.loads(file.read_text()), interface()
    for part in ("names", "params keys", "make targets"):
        assert set(then[part]) <= set(now[part])
    for name, arguments in then["arguments"].items():
        assert now["arguments"][name][: len(arguments)] == arguments
    for command, flags in then["commands"].items():
        assert set(flags) <= set(now["commands"][command])


def test_every_params_file_still_loads(expected):
    studies = [*Path("params").glob("ablations/*.yaml"), *Path("params").glob("tuning/*.yaml")]
    studies.append(Path("params/results/by-image.yaml"))
    loaded = [fedlens.load_study(file, "params/demo.yaml") for file in studies]
    loaded += map(fedlens.load_params, set(Path("params").rglob("*.yaml")) - set(studies))
    assert len(loaded) > 30


@pytest.mark.slow
def test_every_notebook_still_runs(expected, capsys, monkeypatch):
    run_notebooks(Path("notebooks").glob("*.ipynb"), expected, capsys, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("expected", RELEASES[:1], indirect=True, ids=lambda path: path.name)
def test_todays_notebooks_run_in_an_old_project(expected, capsys, monkeypatch):
    run_notebooks(REPOSITORY.glob("notebooks/0[1-8]*.ipynb"), expected, capsys, monkeypatch)


def run_notebooks(files, expected, capsys, monkeypatch):
    """In this process. The next test and test_commands.py add the kernel."""
    brief = {"evaluate.baselines": ["standalone"], "train.rounds": 1}
    private = {"ablation": {"name": "dp", "axes": {"privacy.dp.epsilon": [1, 8]}}}
    Path("dp.yaml").write_text(json.dumps(private))
    study = {"params_file": "params/study.yaml"}
    given = {
        "01_data": study,
        "02_train": study | {"overrides": brief},
        "03_ablations": study | {"overrides": release.STUDY},
        "04_tune": study | {"overrides": release.SEARCH},
        "05_privacy": study | {"overrides": brief, "studies": ["dp.yaml"]},
        "09_study": study,
    }
    for file in sorted(files):
        # As in a kernel, whose classes are found by name.
        monkeypatch.setitem(sys.modules, "__main__", kernel := ModuleType("__main__"))
        names = vars(kernel)
        names["display"] = print
        for cell in nbformat.read(file, as_version=4).cells:
            exec(cell.source if cell.cell_type == "code" else "", names)
            if "parameters" in cell.metadata.get("tags", ()):
                names |= given.get(file.stem, {"run_id": expected["run"]["id"]})
    shown = capsys.readouterr().out
    for words in ("The manifest", "Where to look next", "rates: AUC", "best trials", "attack AUC"):
        assert words in shown
    for words in ("The report", "Deletion and insertion", "Each export against PyTorch"):
        assert words in shown


@pytest.mark.slow
def test_the_makefile_still_drives_the_notebooks(expected):
    result = make("explain", f"PYTHON={sys.executable}", f"RUN={expected['run']['id']}")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Deletion and insertion, 4 images" in result.stdout
    targets = ["data", "train", "ablations", "tune", "privacy", "evaluate", "export"]
    calls = make("--dry-run", *targets, "DRY_RUN=1").stdout
    assert len(re.findall(r"-m fedlens run 0\d_", calls)) == len(targets)
    assert set(re.findall(r" (--[\w-]+)", calls)) <= set(interface()["commands"]["fedlens run"])


@pytest.fixture
def solved(expected, project):
    if "borrow" not in expected:
        pytest.skip("this release had no borrow, folds as one run, or adapt")
    release.write_masks(project / "masks")
    return expected


@pytest.mark.slow
def test_a_borrow_run_keeps_each_sites_head_outlines_and_limits(solved, trained):
    run, then = fedlens.load_run(solved["borrow"]["id"]), solved["borrow"]
    for name, answers in then["answers"].items():
        client = None if name == "shared" else name
        assert_same_table(release.answers(run, client), answers)
        assert release.outlined(run, client) == pytest.approx(then["outlines"][name], abs=1e-3)
    assert_same_table(records(fedlens.evaluate(run).metrics), then["metrics"])
    assert_same_table(records(fedlens.compare(run).table), then["gains"])
    assert ("Left out" in fedlens.write_report(run).read_text(), trained) == (False, [])


def test_a_sites_export_still_agrees_with_its_head(solved):
    from fedlens.data.images.decode import fit_square
    from fedlens.export.onnx_files import Onnx

    run = fedlens.load_run(solved["borrow"]["id"])
    model = Onnx.open(run.folder / solved["borrow"]["export"] / "model.onnx")
    squares = [fit_square(fedlens.load_image(path), run.bundle.image) for path in release.PROBES]
    found = [model(square)["probabilities"][0, 1] for square in squares]
    assert found == pytest.approx(predicted(run, client="south"), abs=1e-3)


def test_a_run_with_folds_opens_with_all_of_them(solved):
    run = fedlens.load_run(solved["folds"]["id"])
    tested = run.out_of_fold.query("split == 'test'")
    assert (len(run.folds), sorted(tested["image_id"])) == (3, sorted(run.manifest["image_id"]))
    assert_same_table(records(fedlens.evaluate(run).metrics), solved["folds"]["metrics"])


def test_an_adapted_run_opens_and_the_stored_sums_give_its_head_again(solved):
    run, origin = (fedlens.load_run(solved[name]["id"]) for name in ("adapted", "borrow"))
    assert run.adapted_from == origin.model_dir
    assert_same_table(release.answers(run), solved["adapted"]["answers"])
    again = fedlens.adapt(origin, release.LATER_SITE, {"data.split.test": 0.3})
    assert predicted(again, calibrated=False) == pytest.approx(
        predicted(run, calibrated=False), abs=1e-4
    )


@pytest.mark.slow
def test_a_deployed_borrow_run_opens_and_its_sites_remember_what_they_released(
    solved, project, monkeypatch
):
    for file in project.glob("lending/*/site.yaml"):
        file.write_text(file.read_text().replace(str(release.ORIGIN), str(project)))
    sites, then = release.open_lenders(monkeypatch), solved["deployed borrow"]
    run = fedlens.load_run(then["id"])
    assert_same_table(records(fedlens.evaluate(run).metrics), then["metrics"])
    models = {"shared": run} | {name: home.run(run.run_id) for name, home in sites.homes.items()}
    for name, model in models.items():
        assert_same_table(release.answers(model), then["answers"][name])
    again = evaluate_again(sites.folder, run.run_id, {"evaluate.calibration.warm_up": "never"})
    assert again.metrics["site/south/test/auc"] == pytest.approx(run.metrics["site/south/test/auc"])
    with pytest.raises(FedlensError, match="earlier run's figures"):
        sites.run_params("params/study.yaml", {"data.split.train_images": 26})


def test_calibrating_an_old_run_gives_each_of_its_models_an_operating_point(solved):
    run = fedlens.load_run(solved["borrow"]["id"])
    fedlens.calibrate(run, {"evaluate.calibration.warm_up": "never"})
    for rows in (run.predictions.query("client == 'south'"), run.shared_predictions):
        client = None if rows["model"].iloc[0] == "shared" else "south"
        said = fedlens.predict(run, rows["path"], client)
        assert said["prediction"].tolist() == rows["prediction"].tolist()
        assert rows["Threshold"].notna().all()
    cases = run.shared_predictions.query("split == 'val' and label == 'malignant'")
    assert (cases["prediction"] == "malignant").mean() >= 0.8  # The run's own aim.


def exact_statistics(run):
    """Where the audit finds a mean or a whitening to attack."""
    attacks = fedlens.audit_membership(run, replies=False).attacks
    found = attacks[attacks["target"].str.contains("feature_mean|whitening")]
    return {place for places in found["places"] for place in places.split(", ")}


def test_sanitizing_takes_the_exact_statistics_and_leaves_the_scores(expected, project):
    def scores():
        return [predicted(run, client=client) for run in runs for client in owners(run)]

    def owners(run):
        return [*[None] * run.bundle.shared, *run.bundle.clients]

    if "borrow" in expected:
        release.write_masks(project / "masks")
    runs = [
        fedlens.load_run(run_id) for run_id in fedlens.list_runs()["run_id"] if "-" not in run_id
    ]
    run, before = fedlens.load_run(expected.get("borrow", expected["run"])["id"]), scores()
    if "borrow" in expected:
        assert exact_statistics(run) == {"the model folder", "MLflow", "an export"}
    assert "To delete, and export again" in cli("runs", "sanitize", "--yes")
    np.testing.assert_allclose(scores(), before, atol=1e-4)
    assert exact_statistics(run) == set()
    models = [Bundle.open(file.parent) for file in project.rglob("model.json")]
    assert not any(map(has_exact_statistics, models))
    logged = mlflow.pyfunc.load_model(run.model_uri).predict(release.PROBES)["p_malignant"]
    assert logged.tolist() == pytest.approx(predicted(run), abs=1e-6)
    assert "There is nothing to remove" in cli("runs", "sanitize")


@pytest.mark.export
def test_an_old_run_is_exported_and_logged_without_its_exact_statistics(solved):
    run = fedlens.load_run(solved["borrow"]["id"])
    for place in (*run.folder.glob("export*"), file_of(run.model_uri)):
        shutil.rmtree(place)
    assert fedlens.export_model(run, client="south").failures == {}
    with reopened(run.run_id) as tracker:
        publish(replace(run, model_uri=None), tracker, with_model=True)
    assert (file_of(run.model_uri) / "bundle/limits.safetensors").exists()
    assert exact_statistics(run) == {"the model folder"}
