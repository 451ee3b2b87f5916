"""Runs of 0.1.0 with a timm model still open."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedlens
from tests.helpers import charges_of, independent_epsilon, tiny_params
from tests.stored_runs import ELSEWHERE, FIXTURES, predicted, restore


@pytest.fixture
def stored(project):
    restore(FIXTURES / "0.1.0", project)
    return json.loads(Path("predictions.json").read_text())


def leaves(tree, prefix=""):
    if not (isinstance(tree, dict) and tree):
        return {prefix: tree}
    return {
        k: v for key, inner in tree.items() for k, v in leaves(inner, f"{prefix}.{key}").items()
    }


@pytest.mark.slow
def test_runs_open_whole(stored):
    for run_id in stored:
        run = fedlens.load_run(run_id)
        written = json.loads((run.folder / "run.json").read_text())
        assert (
            leaves(written["params"]).items() <= leaves(run.params.model_dump(mode="json")).items()
        )
        assert (len(run.history), len(run.manifest)) == (2, 80)
        test = run.predictions.query("split == 'test'")
        auc = roc_auc_score(test["label"], test["p_malignant"])
        evaluation = fedlens.evaluate(run)
        found = evaluation.metrics.query("scope == 'pooled' and metric == 'auc'")["value"].iloc[0]
        assert [run.metrics["test/auc"], found] == pytest.approx([auc, auc])
        assert "temperature scaling" in fedlens.write_report(evaluation).read_text()


def test_bundles_predict_what_they_did(stored):
    for run_id, expected in stored.items():
        run = fedlens.load_run(run_id)
        assert predicted(run, calibrated=False) == pytest.approx(expected["raw"], abs=1e-4)
        assert predicted(run) == pytest.approx(expected["calibrated"], abs=1e-4)


def test_the_ledger_still_gives_the_stored_epsilon(stored):
    (run,) = (run for run in map(fedlens.load_run, stored) if run.bundle.privacy)
    ledgers = json.loads((run.folder / "ledgers.json").read_text())["ledgers"]
    spent = max(independent_epsilon(charges_of(entries), 1e-5) for entries in ledgers.values())
    assert run.bundle.privacy.epsilon == pytest.approx(spent, abs=0.03)


def test_the_params_file_and_the_manifest_give_the_same_split(stored, project):
    run = next(run for run in map(fedlens.load_run, stored) if not run.bundle.privacy)
    params = fedlens.load_params("params.yaml")
    assert params.model_dump_json().replace(str(project), ELSEWHERE) == run.params.model_dump_json()
    columns = ["image_id", "label", "patient", "group", "split", "client"]
    for changes in ({}, {"data.sites": {"clinic": "manifest.csv"}, "data.split.seed": 1}):
        manifest = fedlens.prepare(fedlens.load_params(params, changes)).manifest
        pd.testing.assert_frame_equal(manifest[columns], run.manifest[columns])


@pytest.mark.slow
def test_a_run_that_was_grouped_another_way_gets_baselines_on_its_own_split(images):
    run = fedlens.train(tiny_params(images))
    regrouped = fedlens.load_params(run.params, {"data.split.seed": 9})
    earlier = replace(run, params=regrouped, finished="")
    assert fedlens.compare(earlier).runs["alone"].manifest["split"].equals(run.manifest["split"])
