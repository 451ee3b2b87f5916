"""A new site's policy online: what it requires, and the person who approves a study."""

import threading

import pytest
import yaml

from fedlens import FedlensError
from fedlens.deploy.site import approval
from fedlens.deploy.site.sent import entries
from tests.local_sites import WITHOUT_DP
from tests.test_by_files import AUTO, hospitals


def approving(sites):
    """Have each site's staff approve whatever is waiting, and return what they were shown."""
    shown = []

    def approve(site, message):
        for study, terms in approval.waiting(sites.homes[site]):
            shown.append((site, " ".join(str(terms).split())))
            approval.approve(study, terms)

    sites.on_message = approve
    return shown


@pytest.fixture(autouse=True)
def quick_reminders(monkeypatch):
    monkeypatch.setattr("fedlens.deploy.coordinator.retrying_grid._BETWEEN_REMINDERS", 0)


def test_nothing_leaves_before_a_person_has_approved(tmp_path, monkeypatch):
    sites = hospitals(tmp_path, monkeypatch)
    with pytest.raises(FedlensError, match=r"Site 'a'.*fedlens site approve"):
        sites.run_params(None, AUTO | {"deployment.timeout": 0.2})
    assert not list(entries(sites.homes["a"]))
    ((_, terms),) = approval.waiting(sites.homes["a"])
    assert "It spends up to epsilon 4.00 for each training group." in terms.study


@pytest.mark.slow
@pytest.mark.parametrize("policy", [{}, {"require_dp": False}])
def test_one_approval_covers_a_study_that_says_nothing_of_privacy(tmp_path, monkeypatch, policy):
    shown = approving(sites := hospitals(tmp_path, monkeypatch, policy))
    run = sites.run_params(None, AUTO)
    assert [site for site, _ in shown] == ["a", "b"]
    assert run.secure
    assert run.metrics.get("privacy/epsilon") == (None if policy else pytest.approx(4, abs=0.01))


@pytest.mark.slow
def test_a_study_that_asks_for_more_than_was_approved_is_shown_again(tmp_path, monkeypatch):
    """Site a foresees no DP, and b's policy then brings it."""
    sites = hospitals(tmp_path, monkeypatch, {"require_dp": False}, "a")
    shown = approving(sites.add("b", {"policy.require_dp": True}, patients=50))
    sites.run_params(None, AUTO)
    first, second = (terms for site, terms in shown if site == "a")
    assert "no differential privacy" in first
    assert "up to epsilon 4.00" in second


def test_a_study_cannot_turn_off_what_a_site_requires(tmp_path, monkeypatch):
    sites = hospitals(tmp_path, monkeypatch, {"approval": False})
    with pytest.raises(FedlensError, match="requires differential privacy, and this study turns"):
        sites.run_params(None, AUTO | {"privacy.dp": None})
    with pytest.raises(FedlensError, match="has 4 left"):
        sites.run_params(None, AUTO | {"privacy.dp.epsilon": 8})


@pytest.mark.parametrize("version", [{}, {"format_version": 1}])
def test_a_site_of_an_earlier_release_keeps_its_settings(tmp_path, monkeypatch, version):
    home = hospitals(tmp_path, monkeypatch, names="a").homes["a"]
    assert (home.settings.policy.ceiling, home.settings.policy.approval) == (4, True)
    tree = yaml.safe_load((file := home.path / "site.yaml").read_text())
    file.write_text(yaml.safe_dump(version | {key: tree[key] for key in ("name", "data")}))
    policy = home.settings.policy
    assert (policy.demands_dp, policy.approval, policy.describes) == (False, False, ())


@pytest.mark.slow
def test_a_cut_upload_holds_up_no_other_site(tmp_path, monkeypatch):
    """Flower's pull of a cut upload returns only after minutes."""
    sites, freed, cut = hospitals(tmp_path, monkeypatch, WITHOUT_DP), threading.Event(), []
    honest = sites.pull_messages

    def cut_first(site, message):
        if site == "a" and not cut:
            cut.append(message.metadata.message_id)

    def pull(message_ids):
        if message_ids == cut:
            sites.restart("a")
            freed.wait(300)
        return honest(message_ids)

    sites.on_message, sites.pull_messages = cut_first, pull
    try:
        run = sites.run_params(None, AUTO)
        assert sites.exchanges["a"] == sites.exchanges["b"] + 1
        assert not any("did not answer" in note for note in run.notes)
    finally:
        freed.set()
