"""Each kind of target, covariates and cases at real sites, against their simulation."""

import numpy as np
import pandas as pd
import pytest

import fedlens
from fedlens.deploy.site.folder import SiteFolder
from fedlens.errors import FederationError
from tests.helpers import OUTCOMES, SOLVED, sweep, write_ward
from tests.local_sites import LENIENT, WITHOUT_DP, LocalSites

pytestmark = pytest.mark.slow
COLUMNS = ["grade", "size", "dark", "green", "red", "age", "sex"]
STUDY = SOLVED | {"data.split": {"val": 0.25, "test": 0.35}, "deployment.rejoin": 0}


def sites_with(tmp_path, monkeypatch, policy, change=lambda name, sheet: sheet):
    sites = LocalSites(tmp_path, monkeypatch)
    for seed, name in enumerate(("north", "south")):
        source = sites.sources[name] = write_ward(tmp_path / name, [name], 130, seed)
        change(name, pd.read_csv(source["sheet"])).to_csv(source["sheet"], index=False)
        tree = {"name": name, "data": source, "policy": WITHOUT_DP | policy}
        sites.join(SiteFolder.create(tmp_path / f"site-{name}", tree, sites.folder.invitation))
    return sites


@pytest.mark.parametrize("kind", sweep(OUTCOMES, 3))
def test_real_sites_give_the_figures_of_their_simulation(tmp_path, monkeypatch, kind):
    sites = sites_with(tmp_path, monkeypatch, {"columns": COLUMNS, "min_count": 2})
    study = STUDY | {"data.target": OUTCOMES[kind], "data.case": "patient"}
    study |= {"data.covariates": ["age", "sex"] if kind == "number" else []}
    real = sites.run_params(None, study)
    simulated = fedlens.train(fedlens.load_params({"data": {"sites": sites.sources}}, study))
    assert real.secure
    assert max(sites.exchanges.values()) <= 5  # One of them chooses how to pool a case's images.
    assert real.params.data.encoding == simulated.params.data.encoding
    key, unit = real.metric.key, real.metric.unit(simulated.metrics[f"test/{real.metric.key}"])
    # The shared model is calibrated from one sum, and in a simulation from many.
    for scope, slack in (("test", 0.01), ("site/south/test", 0.01), ("shared/test", 0.02)):
        expected = simulated.metrics[name := f"{scope}/{key}"]
        assert real.metrics[name] == pytest.approx(expected, abs=slack * unit)
    ranked = {"test/average_precision", "test/average_precision_low", f"test/{key}_low"}
    for name in ranked & real.metrics.keys():
        assert real.metrics[name] == pytest.approx(simulated.metrics[name], abs=0.06 * unit)
    ours, theirs = (fedlens.compare(run) for run in (real, simulated))
    np.testing.assert_allclose(ours.table["gain"], theirs.table["gain"], atol=0.01 * unit)
    assert len(ours.inputs) == len(theirs.inputs) == 3 * (kind == "number")
    assert f"Test {real.metric.title} with" in fedlens.write_report(real).read_text()
    rows = simulated.predictions.query("client == 'north'").head(5)
    served = fedlens.predict(sites.homes["north"].run(real.run_id), rows)
    for column in served.filter(regex="^p_|^prediction$").select_dtypes(float):
        np.testing.assert_allclose(served[column], rows[column], atol=0.02 * unit)


@pytest.mark.parametrize("kind", sweep(OUTCOMES, ["multilabel"]))
def test_each_kind_trains_privately_at_real_sites(tmp_path, monkeypatch, kind):
    def change(name, sheet):
        return sheet.drop(columns="red") if name == "south" else sheet

    policy = {"columns": COLUMNS, "epsilon_ceiling": 1000, "require_secure_aggregation": False}
    sites = sites_with(tmp_path, monkeypatch, policy, change)
    private = {"data.target": OUTCOMES[kind], "privacy.dp.epsilon": 100, "train.rounds": 6}
    run = sites.run_params(None, STUDY | private)
    assert run.bundle.privacy.epsilon <= 100
    assert run.metrics["test/correlation" if kind == "number" else "test/auc"] > 0.65
    exact = {"query.try_scaling", "query.line_sums"}
    assert not exact & {task for _, task, *_ in sites.sent}


def test_a_site_offers_only_the_columns_that_it_lists(tmp_path, monkeypatch):
    sites = sites_with(tmp_path, monkeypatch, LENIENT | {"columns": ["grade"]})
    study = STUDY | {"data.target": OUTCOMES["ordinal"], "data.covariates": ["Age"]}
    with pytest.raises(FederationError, match=r"does not offer Age.*policy.columns=\[grade,Age\]"):
        sites.run_params(None, study)
    with pytest.raises(FederationError, match="does not offer every yes or no"):
        sites.run_params(None, STUDY | {"data.target": "multilabel"})
    assert not any(arrays or report for _, _, arrays, report in sites.sent)
