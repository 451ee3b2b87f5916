"""Interruptions, kills, full disks and rivals."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import fedlens
from fedlens import FedlensError
from fedlens.experiments.store import open_store
from fedlens.experiments.tracking import Tracker
from fedlens.experiments.workspace import one_command
from fedlens.federation.site import SiteMemory
from fedlens.methods.gradient.updates import Update
from fedlens.storage import array_files
from tests.helpers import REPOSITORY, assert_identical, charges_of, independent_epsilon, tiny_params

STAGED = {
    "train.rounds": 5,
    "train.stages": [{"from_round": 2, "freeze": "most"}],
    "train.schedule": "cosine",
    "train.select_metric": "loss",
    "train.lr": 0.02,
    "data.partition.clients": 3,
}
STUDY = {"ablation": {"axes": {"train.strategy": ["scaffold", "fedbn"]}, "seeds": [0, 1]}}


@pytest.fixture
def experiment(tmp_path):
    return {"tracking.experiment": tmp_path.name + tmp_path.parent.name}


def tracked(experiment):
    client = MlflowClient()
    found = client.get_experiment_by_name(experiment["tracking.experiment"])
    return client.search_runs([found.experiment_id])


def assert_same_run(one, other):
    assert one.bundle.clients == other.bundle.clients
    for client in one.bundle.clients or [None]:
        assert_identical(
            *({k: v.numpy() for k, v in r.state_dict(client).items()} for r in (one, other))
        )
    pd.testing.assert_frame_equal(
        *(run.history.drop(columns=["seconds", "cache_seconds"]) for run in (one, other)),
        check_exact=True,
    )
    assert (one.predictions.equals(other.predictions), one.notes) == (True, other.notes)
    steps = [
        point.step for point in MlflowClient().get_metric_history(one.run_id, "round/val/loss")
    ]
    assert sorted(steps) == one.history["round"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"train.strategy": "fedadam", "train.class_weights": "balanced"},
        {"train.strategy": "ditto", "train.fine_tune.epochs": 1},
        {"train.strategy": "scaffold", "train.fraction": 0.7},
        {"train.strategy": "fedbn", "train.head_start": "closed_form"},
        {"train.strategy": "standalone", "train.patience": 3},
    ],
    ids=lambda settings: settings["train.strategy"],
)
def test_an_interrupted_run_goes_on_to_the_same_weights(images, monkeypatch, experiment, settings):
    straight = fedlens.train(tiny_params(images, STAGED | settings))
    params, honest, trained = tiny_params(images, STAGED | settings | experiment), Update.handle, []

    def train(site, arrays, config):
        reply = honest(site, arrays, config)  # Sites have stored a round that the server has not.
        trained.append(config["round"])
        if trained.count(4) == 2:
            raise KeyboardInterrupt
        return reply

    monkeypatch.setattr(Update, "handle", train)
    with pytest.raises(KeyboardInterrupt):
        fedlens.train(params)
    assert [run.info.status for run in tracked(experiment)] == ["KILLED"]
    assert_same_run(fedlens.train(params), straight)
    assert trained == sorted(trained)
    assert [run.info.status for run in tracked(experiment)] == ["FINISHED"]


@pytest.mark.slow
@pytest.mark.parametrize("stored_by", ["this release", "the first release"])
def test_a_round_in_which_a_site_had_nothing_to_keep_is_not_lost(images, monkeypatch, stored_by):
    # FedBN has layers of its own only from round 2, where the high rate spoils the model.
    stage = {"from_round": 2, "freeze": "most", "lr": 1.0}
    settings = {"train.strategy": "fedbn", "train.rounds": 3, "train.stages": [stage]}
    params, honest = tiny_params(images, STAGED | settings), Update.handle
    straight = fedlens.train(params)
    assert straight.metrics["kept_round"] == 1
    for stop in (2, 3):

        def train(site, arrays, config, stop=stop):
            if config["round"] == stop:
                raise KeyboardInterrupt
            return honest(site, arrays, config)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Update, "handle", train) or fedlens.train(params)
        if stored_by == "the first release":
            (path,) = Path("runs/unfinished").glob("*/checkpoint.safetensors")
            arrays, facts = array_files.read_arrays(path)
            del facts["remembers_from"]
            array_files.write_arrays(path, arrays, facts)
    assert_same_run(fedlens.train(params), straight)


def test_an_interruption_while_publishing_repeats_nothing(images, monkeypatch, experiment):
    params, honest = tiny_params(images, experiment), Tracker.log_model

    def log_model(tracker, *arguments):
        honest(tracker, *arguments)
        monkeypatch.setattr(tracker, "flush", lambda: None)  # A kill sends nothing more.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tracker, "log_model", log_model) or fedlens.train(params)
    monkeypatch.setattr(Update, "compute", None)
    run = fedlens.train(params)
    (logged,) = tracked(experiment)
    assert (logged.info.run_id, logged.info.status) == (run.run_id, "FINISHED")
    assert len(MlflowClient().search_logged_models([logged.info.experiment_id])) == 1
    assert len(MlflowClient().get_metric_history(run.run_id, "test/auc")) == 1
    assert len(MlflowClient().get_metric_history(run.run_id, "round/val/loss")) == 2


@pytest.mark.slow
def test_a_command_that_is_interrupted_in_its_baselines_keeps_what_finished(images, experiment):
    def command(fails):
        with one_command():
            run = fedlens.train(
                tiny_params(images, experiment | {"evaluate.baselines": ["centralized"]})
            )
            ids = {each.run_id for each in fedlens.compare(run).runs.values()}
            if fails:
                raise KeyboardInterrupt
        return ids

    with pytest.raises(KeyboardInterrupt):
        command(fails=True)
    assert command(fails=False) == {run.info.run_id for run in tracked(experiment)}
    assert not list(Path("runs/unfinished").glob("[!.]*"))
    command(fails=False)
    assert [run.info.status for run in tracked(experiment)] == ["FINISHED"] * 4


def test_a_site_forgets_all_but_the_rounds_that_may_be_asked_for(tmp_path):
    memory = SiteMemory(tmp_path / "site")
    for number in (1, 2, 4, 5, 7):
        memory.keep({"x": np.array(number)}, number, kept_round=min(number - 1, 3))
    assert [int(memory.recall(number)["x"]) for number in (3, 6, 9)] == [2, 5, 7]
    assert len(list((tmp_path / "site").iterdir())) == 3


def test_a_full_disk_stops_a_study_clearly_and_costs_nothing_finished(
    images, monkeypatch, experiment
):
    params = tiny_params(images, experiment | {"ablation.axes": {"train.lr": [0.001, 0.01]}})
    honest, writes = array_files.save_file, []

    def save_file(arrays, path, header):
        if "head.weight" in arrays:  # The trained head, which is no checkpoint.
            return honest(arrays, path, header)
        writes.append(path)
        if len(writes) == 4:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return honest(arrays, path, header)

    monkeypatch.setattr(array_files, "save_file", save_file)
    with pytest.raises(FedlensError, match=r"No space left on device\. Free some space"):
        fedlens.ablate(params)
    study = fedlens.ablate(params)
    assert (len(writes), study.failures) == (5, {})
    assert [run.info.status for run in tracked(experiment)] == ["FINISHED"] * 3


def test_a_store_whose_creation_is_cut_short_is_made_again(monkeypatch):
    from alembic import command

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    honest = command.upgrade

    def upgrade(config, revision):
        honest(config, "+2")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", upgrade)
        with pytest.raises(FedlensError, match="No space left"), open_store():
            pass
    assert not Path("mlruns/mlflow.db").exists()
    with open_store() as client:
        assert client.get_experiment(client.create_experiment("x")).name == "x"


def test_a_damaged_checkpoint_is_reported_and_left_alone(images, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Tracker, "log_metrics", lambda *_: 1 / 0) or fedlens.train(
            tiny_params(images)
        )
    (path,) = Path("runs/unfinished").glob("*/checkpoint.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FedlensError, match=r"checkpoint\.safetensors is missing or damaged"):
        fedlens.train(tiny_params(images))
    assert path.exists()


class Forker:
    """Starts a call in a new process, without paying for the imports each time."""

    def __init__(self):
        self.server = subprocess.Popen(
            [sys.executable, REPOSITORY / "tests" / "fork_server.py"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip

    def start(self, function, params, last_write=None):
        request = [function, params.model_dump(mode="json", exclude_unset=True), last_write]
        print(json.dumps(request), file=self.server.stdin, flush=True)
        return int(self.server.stdout.readline())

    def wait(self, pid):
        print(json.dumps(["wait", pid, None]), file=self.server.stdin, flush=True)
        return int(self.server.stdout.readline())


@pytest.fixture
def forker(project):
    forker = Forker()
    with forker.server:
        yield forker


def kill_until_it_finishes(forker, function, params, after_each=lambda: None):
    """The number of kills. Each comes at a later write, since a resumed run repeats some."""
    begun = False
    for kills in range(30):
        pid = forker.start(function, params, last_write=round(11 * 1.4**kills))
        if (status := forker.wait(pid)) != -signal.SIGKILL:
            assert status == 0
            return kills
        unfinished = any(Path("runs/unfinished").glob("[!.]*"))
        if function == "train" and begun and not unfinished:
            return kills  # Killed on its way out. Another call would rightly start a new run.
        begun = unfinished
        after_each()
    raise AssertionError("It never finished.")


@pytest.mark.release
@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again(images, forker, experiment):
    settings = STAGED | {"train.strategy": "scaffold", "train.rounds": 25}
    params = tiny_params(images, settings | experiment)
    straight = fedlens.train(tiny_params(images, settings))
    assert kill_until_it_finishes(forker, "train", params) >= 3
    (logged,) = tracked(experiment)
    assert logged.info.status == "FINISHED"
    assert_same_run(fedlens.load_run(logged.info.run_id), straight)


@pytest.mark.slow
def test_a_private_run_that_is_killed_pays_once_for_all_that_left(images, forker, experiment):
    privacy = {"privacy": {"dp": {"epsilon": 3}, "secure_aggregation": {}}}
    params = tiny_params(
        images, privacy | experiment | {"train.rounds": 25, "train.batch_size": 64}
    )
    seen = {}

    def look_at_the_ledgers():
        for path in Path("runs/unfinished").glob("[!.]*/sites/*/ledger/ledger.json"):
            entries, before = json.loads(path.read_text())["entries"], seen.get(path, [])
            assert entries[: len(before)] == before
            seen[path] = entries

    assert kill_until_it_finishes(forker, "train", params, look_at_the_ledgers) >= 3
    run = fedlens.load_run(tracked(experiment)[0].info.run_id)
    ledgers = json.loads((run.folder / "ledgers.json").read_text())["ledgers"].values()
    assert len(seen) == 2
    assert all(any(final[: len(early)] == early for final in ledgers) for early in seen.values())
    for entries in ledgers:
        assert [entry["round"] for entry in entries] == list(range(26))
        theirs = independent_epsilon(charges_of(entries), 1e-5)
        assert run.metrics["privacy/epsilon"] == pytest.approx(theirs, rel=0.001)
    assert 2.98 < run.metrics["privacy/epsilon"] <= 3


@pytest.mark.slow
def test_a_study_that_is_killed_again_and_again(images, forker, experiment):
    straight = fedlens.ablate(tiny_params(images, STAGED | STUDY))
    params = tiny_params(images, STAGED | STUDY | experiment)
    assert kill_until_it_finishes(forker, "ablate", params) >= 3
    assert [run.info.status for run in tracked(experiment)] == ["FINISHED"] * 5
    plan = fedlens.plan_study(params)
    assert plan.finished == 4
    for name in ("comparison.csv", "comparison.tex", "clients.md"):
        assert (plan.folder.folder / name).read_text() == (straight.folder / name).read_text()
    ours = pd.read_csv(plan.folder.folder / "runs.csv")["run_id"]
    for pair in zip(ours, straight.results["run_id"], strict=True):
        assert_same_run(*map(fedlens.load_run, pair))


@pytest.mark.slow
def test_a_killed_run_that_is_never_resumed_does_not_run_for_ever(images, forker, experiment):
    pid = forker.start("train", tiny_params(images, experiment | {"train.rounds": 100_000}))
    while not list(Path("runs/unfinished").glob("*/checkpoint.safetensors")):
        time.sleep(0.1)
    fedlens.train(tiny_params(images, experiment))
    assert [run.info.status for run in tracked(experiment)] == ["FINISHED", "RUNNING"]
    os.kill(pid, signal.SIGKILL)
    forker.wait(pid)
    fedlens.train(tiny_params(images, experiment))
    assert [run.info.status for run in tracked(experiment)] == ["FINISHED", "FINISHED", "KILLED"]


@pytest.mark.slow
def test_commands_at_once_in_one_folder(images, forker, experiment):
    study, run = (tiny_params(images, STAGED | experiment | own) for own in (STUDY, {}))
    calls = [("ablate", study), ("ablate", study), ("train", run), ("train", run)]
    assert [forker.wait(pid) for pid in [forker.start(*call) for call in calls]] == [0] * 4
    logged = tracked(experiment)
    assert [run.info.status for run in logged] == ["FINISHED"] * (1 + 4 + 2)
    assert fedlens.plan_study(study).finished == 4
    straight = fedlens.train(tiny_params(images, STAGED))
    for single in (run for run in logged if run.info.run_name.startswith("fedavg")):
        assert_same_run(fedlens.load_run(single.info.run_id), straight)


@pytest.mark.slow
def test_a_run_that_stops_in_a_later_fold_is_unfinished_and_goes_on(images, monkeypatch):
    from fedlens.experiments import baselines

    honest, folds = baselines.train_companion, []

    def stopping(params, *rest):
        folds.append(params.data.split.fold)
        if folds == [1, 2]:
            raise KeyboardInterrupt
        honest(params, *rest)

    monkeypatch.setattr(baselines, "train_companion", stopping)
    params = tiny_params(images, {"data.split.folds": 3})
    with pytest.raises(KeyboardInterrupt):
        fedlens.train(params)
    assert fedlens.list_runs().empty
    run = fedlens.train(params)
    assert (folds, fedlens.list_runs()["parts"].tolist()) == ([1, 2, 2], [2])
    tested = run.out_of_fold.query("split == 'test'")
    assert len(tested) == 40
    assert run.metrics["test/accuracy"] == (tested["prediction"] == tested["label"]).mean()
