"""Table 1, the comparison of the sites, folds and subgroups, from real sites."""

import shlex
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml

import fedlens
from fedlens import FedlensError
from fedlens.deploy.site.sent import entries
from fedlens.report.sites import remedy_for_classes
from tests.local_sites import WITHOUT_DP, LocalSites
from tests.test_by_files import AUTO, after_the_survey, hospitals, ledger_of


def change_sheet(sites, name, change):
    change(pd.read_csv(file := sites.sources[name]["sheet"])).to_csv(file, index=False)


def page_of(sites):
    return (sites.folder.path / "sites" / "report.html").read_text()


def test_the_page_names_the_odd_one_out_and_counts_in_steps(tmp_path, monkeypatch):
    sites = hospitals(tmp_path, monkeypatch, WITHOUT_DP, ["a", "b", "<c>"])
    change_sheet(sites, "<c>", lambda sheet: sheet.assign(age=sheet["age"] // 5, sex="F"))
    change_sheet(sites, "a", lambda s: s.assign(device=np.where(s.index < 4, "Rare", "Usual")))
    after_the_survey(sites)
    page = page_of(sites)
    assert "&lt;c&gt; is the odd one out in the median age" in page
    assert "&lt;c&gt; is the odd one out in the share of women: 100%" in page
    assert page.count("odd one out") == 2
    women = pd.read_csv(sites.sources["b"]["sheet"]).query("sex == 'F'")["patient"].nunique()
    assert f"{5 * round(women / 5)} ({round(women / 5) / 10:.0%})" in page
    assert ("usual" in page.lower(), "rare" in page.lower()) == (True, False)


def test_the_offered_line_mends_a_difference_in_class_names(tmp_path, monkeypatch):
    sites = hospitals(tmp_path, monkeypatch).add("c", classes=("benigno", "maligno"), patients=50)
    with pytest.raises(FedlensError, match="add this to the command") as error:
        after_the_survey(sites)
    assert "data.relabel=" in page_of(sites)
    key, _, value = shlex.split(str(error.value).rpartition("command: ")[2])[0].partition("=")
    assert yaml.safe_load(value) == {"benigno": "benign", "maligno": "malignant"}
    assert after_the_survey(sites, AUTO | {key: yaml.safe_load(value)}).turn == 2


@pytest.mark.parametrize(
    ("ours", "theirs", "offered"),
    [
        (["benign", "malignant"], ["ben", "mal"], {"ben": "benign", "mal": "malignant"}),
        (["benign", "malignant"], ["cancer", "non-malignant"], None),
        (["abnormal", "normal"], ["healthy", "not_normal"], None),
        (["benign", "malignant"], ["benign", "normal"], None),
        (["cancer", "healthy"], ["cancer-free", "ill"], None),
        (["receptor neg", "other"], ["receptor pos", "other"], None),
        (["stage 1", "stage 2"], ["stage 1", "stage 3"], None),
    ],
)
def test_no_line_is_offered_that_could_turn_a_meaning_round(ours, theirs, offered):
    sites = {n: SimpleNamespace(classes=own) for n, own in zip("ab", (ours, theirs), strict=True)}
    key, _, value = shlex.split(remedy_for_classes(sites).rpartition("command: ")[2])[0].partition(
        "="
    )
    assert (yaml.safe_load(value) if key == "data.relabel" else None) == offered


def test_a_site_that_describes_nothing_is_said_to(tmp_path, monkeypatch):
    sites = hospitals(tmp_path, monkeypatch, {"describes": []})
    after_the_survey(sites)
    assert "The policy of a, b describes nothing" in page_of(sites)
    assert "female" not in str(list(entries(sites.homes["a"])))


@pytest.mark.slow
def test_subgroups_are_those_of_the_simulation(tmp_path, monkeypatch):
    sites = LocalSites(tmp_path, monkeypatch, WITHOUT_DP).add("a", patients=160)
    study = AUTO | {"data.split": {"val": 0.1, "test": 0.5}}
    run = sites.add("b", patients=160).by_files(study)
    twin = fedlens.train(fedlens.load_params({"data.sites": sites.sources}, study))
    ours, theirs = (
        fedlens.evaluate(one)
        .metrics.query("scope == 'subgroup' and metric == 'auc'")
        .set_index("name")
        .filter(like="sex", axis=0)
        for one in (run, twin)
    )
    assert len(ours) == 2
    assert ours["groups"].tolist() == theirs["groups"].tolist()
    np.testing.assert_allclose(ours["value"], theirs["value"], atol=0.02)
    assert max(sites.exchanges.values()) <= 4


@pytest.mark.slow
def test_folds_test_every_patient_once_for_the_budget_of_one_run(tmp_path, monkeypatch):
    sites = hospitals(tmp_path, monkeypatch)
    run = sites.by_files(AUTO | {"data.split.folds": 3})
    table = fedlens.compare(run).table
    assert table["test_images"].tolist() == [100, 100, 200]
    assert table["federated"].between(0.55, 0.95).all()
    assert max(sites.exchanges.values()) <= 4
    assert len(ledger_of(sites.homes["a"])) == 1
    assert "scored once" in fedlens.write_report(run).read_text()
