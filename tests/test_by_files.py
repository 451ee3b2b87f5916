"""A study by files, at sites with the default policy."""

import json
import os
import shutil
import sys
import traceback
from itertools import count

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import fedlens
from fedlens import FedlensError
from fedlens.cli import app
from fedlens.deploy.coordinator import service
from fedlens.deploy.coordinator.running import Files, evaluate_again
from fedlens.deploy.coordinator.study import Study
from fedlens.deploy.envelope import Envelope, Label
from fedlens.deploy.site.sent import entries, log_table
from fedlens.federation.secure.keys import public_key
from fedlens.models.bundle import Bundle
from tests.helpers import (
    OUTCOMES,
    assert_identical,
    charges_of,
    independent_epsilon,
    sweep,
    write_lesions,
)
from tests.local_sites import WITHOUT_DP, LocalSites
from tests.test_outcomes_at_sites import COLUMNS, sites_with

AUTO = {
    "data": {"image": {"size": 32}, "duplicates": "exact"},
    "model": {"backbone": "test_vit", "weights": "random"},
    "train.strategy": "auto",
    "evaluate.resamples": 100,
    "runtime.device": "cpu",
}
FIXED_NOISE = AUTO | {"privacy.dp": {"epsilon": 4, "reproducible": True}}


def hospitals(root, monkeypatch, policy=(), names="ab"):
    sites = LocalSites(root, monkeypatch, policy)
    for name in names:
        sites.add(name, patients=50)
    return sites


@pytest.fixture
def sites(tmp_path, monkeypatch):
    return hospitals(tmp_path, monkeypatch)


def ledger_of(home):
    return json.loads((home.ledger / "ledger.json").read_text())["entries"]


def state_of(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.suffix != ".lock"}


def models_of(sites, run):
    """The shared model and each site's own, with what they answer."""
    found, images = {}, sites.sources["a"]["path"]
    folders = {name: home.run(run.run_id) for name, home in sites.homes.items()}
    for name, folder in (folders | {"shared": run.folder}).items():
        state = Bundle.open(folder / "model").state_dict()
        found |= {f"{name}/{key}": tensor.numpy() for key, tensor in state.items()}
        answers = fedlens.predict(folder, images)[["p_malignant", "prediction"]]
        found |= {f"{name}/{key}": np.array(own.tolist()) for key, own in answers.items()}
    return found


@pytest.mark.slow
@pytest.mark.parametrize("policy", [{}, {"require_dp": False}])
def test_a_default_study_takes_four_replies(tmp_path, monkeypatch, policy):
    sites = LocalSites(tmp_path, monkeypatch, policy)
    for seed, name in enumerate("ab"):
        sites.add(name, {"data": {"path": write_lesions(tmp_path / name, 40, seed), "sheet": None}})
    run = sites.by_files(AUTO | {"data.image.size": 96})
    assert sites.exchanges == {"a": 4, "b": 4}
    assert (run.params.train.strategy, run.secure) == ("borrow", True)
    assert "lesion" in run.params.model.features
    assert fedlens.compare(run).table["federated"].min() > 0.7
    assert "Patients and images at each site" in fedlens.write_report(run).read_text()
    for name, home in sites.homes.items():
        files = sorted(path.name for path in (tmp_path / "exchange").glob(f"reply-*-{name}-*"))
        assert sorted({entry["file"] for entry in entries(home)}) == files
        assert Bundle.open(home.run(run.run_id) / "model").lacks_guarantee(None) == (not policy)
        if not policy:
            spent = independent_epsilon(charges_of(ledger_of(home)), 1e-5)
            assert spent == pytest.approx(run.metrics[f"site/{name}/privacy/epsilon"], abs=0.01)
            assert 3.9 < spent < 4.001
    assert sites.step(AUTO | {"data.image.size": 96}).run_id == run.run_id


@pytest.mark.slow
def test_with_fixed_noise_the_models_are_those_online(tmp_path, monkeypatch):
    found = []
    for way in ("files", "online"):
        sites = hospitals(tmp_path / way, monkeypatch, WITHOUT_DP)
        run = sites.by_files(FIXED_NOISE) if way == "files" else sites.run_params(None, FIXED_NOISE)
        found.append(models_of(sites, run))
        assert max(sites.exchanges.values()) <= 4
    assert_identical(*found)
    assert not np.allclose(found[0]["a/head.weight"], found[0]["b/head.weight"])


def is_killed(step, command):
    """Run a command in a copy of this process, which dies before its write of that number."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 9)
        return status == 9
    writes = count(1)

    def die(event, arguments):
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens or event in ("os.rename", "os.remove")) and next(writes) == step:
            os._exit(9)

    try:
        sys.addaudithook(die)
        command()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.parametrize("growth", sweep([3, 1], 1))
def test_a_kill_at_any_step_and_a_repeat_give_the_same_result(tmp_path, monkeypatch, growth):
    calm = hospitals(tmp_path / "calm", monkeypatch, WITHOUT_DP)
    expected = calm.by_files(FIXED_NOISE)
    sites, kills = hospitals(tmp_path / "killed", monkeypatch, WITHOUT_DP), []

    def despite_kills(command):
        step = 1
        while is_killed(step, command):
            kills.append(step := growth * step + 1)
        return command()

    while isinstance(run := despite_kills(lambda: sites.step(FIXED_NOISE)), Study):
        for request in run.awaited:
            despite_kills(lambda name=request.site: sites.answer(name))
    assert len(kills) > 20
    assert_identical(models_of(sites, run), models_of(calm, expected))
    assert run.metrics["test/auc"] == expected.metrics["test/auc"]
    for name, home in sites.homes.items():
        assert charges_of(ledger_of(home)) == charges_of(ledger_of(calm.homes[name]))
        assert len(list(entries(home))) == len(list(entries(calm.homes[name])))


def test_a_person_is_told_what_would_leave_and_can_say_no(sites):
    sites.step(AUTO)
    said = sites.answer("a", agrees=False)
    assert "up to epsilon 4.00 for each training group" in said
    assert "It is with b, whose key" in said
    assert "within epsilon, in a secure sum (noisy_head)" in said
    assert said.endswith("Nothing was written, and nothing was spent.")
    assert not list(sites.root.glob("exchange/reply*"))
    assert not list(entries(sites.homes["a"]))
    sites.answer("b")
    status = "\n".join(service.status(sites.folder))
    assert "a is awaited. Send it request-1-to-a" in status
    assert "b has a reply in the folder" in status


def test_answering_twice_gives_the_same_file_and_spends_nothing(sites):
    for _ in range(2):
        sites.step(AUTO)
        for name in "ab":
            sites.answer(name)
    (file,) = sites.root.glob("exchange/reply-2-from-a-*")
    before = state_of(sites.homes["a"].path, file.parent)
    assert ledger_of(sites.homes["a"])
    file.unlink()
    assert "answered before" in sites.answer("a")
    assert state_of(sites.homes["a"].path, file.parent) == before


def flipped(place):
    return lambda data: data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "a bit of its content": flipped(-200),
    "a bit of its signature": flipped(-2),
    "its label": lambda data: data.replace(b'"number":1', b'"number":2'),
    "cut short": lambda data: data[: len(data) // 2],
    "as text": lambda data: data.replace(b"\n", b"\r\n"),
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("kind", ["request", "reply"])
def test_a_damaged_or_altered_file_is_named_and_changes_nothing(sites, kind):
    sites.step(AUTO)
    if kind == "reply":
        sites.answer("a")
    (file,) = sites.root.glob(f"exchange/{kind}-1-*-a-*")
    whole, folders = file.read_bytes(), (sites.folder.path / "studies", sites.homes["a"].path)
    assert b"malignant" not in whole
    before = state_of(*folders)
    for damage in DAMAGE.values():
        file.write_bytes(damage(whole))
        with pytest.raises(FedlensError, match=f"{file.name} is damaged.*Nothing was changed"):
            sites.step(AUTO) if kind == "reply" else sites.answer("a")
        assert state_of(*folders) == before
    file.unlink()
    file.with_name("attachment (1).dat").write_bytes(whole)
    if kind == "request":
        sites.answer("a")
    assert [request.site for request in sites.step(AUTO).awaited] == ["b"]


def test_a_file_of_another_version_study_or_coordinator_is_refused(sites, tmp_path, monkeypatch):
    sites.step(AUTO)
    sites.answer("a")
    (file,) = sites.root.glob("exchange/reply-*")
    label, home = Envelope.at(file).label, sites.homes["a"]
    for change, sender, message in (
        ({"version": "0.0.1"}, home, "made by fedlens '0.0.1'"),
        ({"study": "0" * 32}, home, "is of the study 00000000"),
        ({"request": "0" * 32}, home, "has not made"),
        ({}, sites.homes["b"], "another sender"),
    ):
        other = Label(**label.model_dump() | change)
        file.write_bytes(other.seal(b"", sender.key, sites.folder.key.public_key()))
        with pytest.raises(FedlensError, match=message):
            sites.step(AUTO)

    stranger = hospitals(tmp_path / "other", monkeypatch)
    stranger.step(AUTO)
    shutil.copy(*stranger.root.glob("exchange/request-1-to-b-*"), file.parent)
    with pytest.raises(FedlensError, match="not from the coordinator of this site's invitation"):
        sites.answer("b")


def test_a_repeated_reply_and_a_request_out_of_order_are_refused(sites):
    fresh = shutil.copytree(sites.homes["a"].path, sites.root / "fresh")
    sites.step(AUTO)
    for name in "ab":
        sites.answer(name)
    sites.step(AUTO)
    (first,) = sites.root.glob("exchange/reply-1-from-a-*")
    shutil.copy(first, again := first.with_name("from a, second.fedlens"))
    with pytest.raises(FedlensError, match=r"repeats reply 1 of a.*awaits reply 2 of a"):
        sites.step(AUTO)
    again.unlink()
    sites.homes["a"] = type(sites.homes["a"])(fresh)
    with pytest.raises(FedlensError, match="request 2 of a study whose earlier one"):
        sites.answer("a")


def test_a_carried_file_holds_only_numbers_and_text(sites):
    sites.step(AUTO)
    sites.answer("a")
    (file,) = sites.root.glob("exchange/reply-*")
    content = Envelope.at(file).open(public_key(sites.folder.sites["a"]), sites.folder.key)
    (plain := sites.root / "plain").write_bytes(content)
    assert all(array.dtype.kind in "fiu" for array in load_file(plain).values())
    assert b"IMG" not in content
    assert b"PAT" not in content


@pytest.mark.slow
@pytest.mark.parametrize("turn", sweep([2, 1, 3, 4], 1))
def test_a_silent_site_can_be_left_out_where_the_sum_allows_it(tmp_path, monkeypatch, turn):
    sites = hospitals(tmp_path, monkeypatch, names="abcde")
    study = sites.step(AUTO)
    while not (study.turn == turn and len(study.awaited) == 1):
        for request in study.awaited[: -1 if study.turn == turn else None]:
            sites.answer(request.site)
        study = sites.step(AUTO)
    with pytest.raises(FedlensError, match="No reply of 'a' is awaited"):
        sites.step(AUTO, without=["a"])
    sites.step(AUTO, without=["e"])
    run = sites.by_files(AUTO)
    assert fedlens.compare(run).table.query("test_images > 0")["site"].tolist()[:-1] == list("abcd")
    assert "e did not answer, and was left out." in run.notes
    assert all(len(ledger_of(sites.homes[name])) == 1 for name in "abcd")


def test_two_sites_cannot_do_without_one(sites):
    sites.step(AUTO)
    sites.answer("a")
    with pytest.raises(FedlensError, match=r"[Ss]ecure"):
        sites.step(AUTO, without=["b"])
    assert [request.site for request in sites.step(AUTO).awaited] == ["b"]


@pytest.mark.slow
def test_a_finished_run_can_be_asked_about_again_and_a_second_study_meets_the_ceiling(sites):
    run, files = sites.by_files(AUTO), Files(sites.root / "exchange")
    asked = (sites.folder, run.run_id, {"evaluate.prevalence": 0.02}, files)
    while isinstance(again := evaluate_again(*asked), Study):
        for request in again.awaited:
            sites.answer(request.site)
    assert again.metrics["test/auc"] == pytest.approx(run.metrics["test/auc"])
    assert len(ledger_of(sites.homes["a"])) == 1
    with pytest.raises(FedlensError, match="caps epsilon over all runs"):
        sites.by_files(AUTO | {"seed": 1})


@pytest.mark.slow
@pytest.mark.parametrize("kind", sweep(OUTCOMES, ["multilabel"]))
def test_each_kind_of_outcome_takes_four_replies(tmp_path, monkeypatch, kind):
    sites = sites_with(tmp_path, monkeypatch, {"columns": COLUMNS, "require_dp": True})
    run = sites.by_files(AUTO | {"data.target": OUTCOMES[kind]})
    assert max(sites.exchanges.values()) == 4
    assert run.metrics["test/correlation" if kind == "number" else "test/auc"] > 0.65


@pytest.mark.slow
def test_a_site_that_only_tests_takes_four_replies_too_and_the_folder_may_be_renamed(sites):
    run = sites.add("c", {"data.role": "test"}, patients=30).by_files(AUTO)
    assert sites.exchanges == dict.fromkeys("abc", 4)
    images = sites.sources["c"]["path"]
    here, there = (fedlens.predict(m, images) for m in (run, sites.homes["c"].run(run.run_id)))
    assert here.equals(there)
    (sites.root / "exchange").rename(sites.root / "done")
    assert sites.step(AUTO, exchange="done").run_id == run.run_id
    assert "exact, of training" not in repr(log_table(sites.homes["a"]))


def after_the_survey(sites, study=AUTO):
    for request in sites.step(study).awaited:
        sites.answer(request.site)
    return sites.step(study)


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ({"policy.unit": "patient"}, {}, "different units"),
        ({"policy.delta": 1e-7}, {"privacy.dp.delta": 1e-5}, "at delta 1e-07"),
        ({"policy.epsilon_ceiling": 2}, {"privacy.dp.epsilon": 4}, "has 2 left"),
    ],
)
def test_policies_that_clash_stop_a_study_before_any_site_spends(sites, policy, settings, message):
    with pytest.raises(FedlensError, match=message):
        after_the_survey(sites.add("c", policy, patients=50), AUTO | settings)


def test_a_study_that_names_its_epsilon_takes_the_strictest_delta(sites):
    sites.add("c", {"policy.delta": 1e-7}, patients=50)
    after_the_survey(sites, AUTO | {"privacy.dp.epsilon": 4})
    assert "Epsilon of all runs: 0 of 4, at delta 1e-07" in sites.answer("c")
    assert independent_epsilon(charges_of(ledger_of(sites.homes["c"])), 1e-7) < 4.001


def test_the_coordinator_is_warned_of_many_replies_and_of_no_threshold(sites, caplog):
    after_the_survey(sites, AUTO | {"train.auto.goal": "new_site"})
    assert "expect some 50 replies" in caplog.text
    assert "raise data.split.val now" in caplog.text


def test_data_that_has_changed_since_the_first_reply_is_refused(sites):
    after_the_survey(sites)
    sheet = pd.read_csv(file := sites.sources["b"]["sheet"])
    sheet.assign(label=np.roll(sheet["label"], 2)).to_csv(file, index=False)
    with pytest.raises(FedlensError, match="changed since its first reply"):
        sites.answer("b")
    sheet.to_csv(file, index=False)
    assert "The reply is signed" in sites.answer("b")


def test_the_commands_carry_a_study_to_its_second_request(project, tmp_path, capsys):
    def say(*words):
        app(list(map(str, words)), standalone_mode=False)
        return capsys.readouterr().out

    say("coordinator", "init", "--files")
    for seed, name in enumerate("ab"):
        data = write_lesions(tmp_path / name, 20, seed)
        say("site", "init", name, "--invitation=coordinator/invitation.json", f"--data={data}",
            f"--folder={name}")  # fmt: skip
    say("coordinator", "add", "a/site.pub", "b/site.pub")
    (project / "study.yaml").write_text(json.dumps(AUTO))
    run = ("coordinator", "run", "study.yaml", "--files=exchange")
    assert "a is awaited. Send it request-1-to-a" in say(*run)
    for name in "ab":
        assert "to the coordinator" in say(
            "site", "answer", "exchange", "--yes", f"--folder={name}"
        )
    assert "at exchange 2" in say(*run)
    assert "b is awaited" in say("coordinator", "status")
    assert "Side by side" in (project / "coordinator" / "sites" / "report.html").read_text()
