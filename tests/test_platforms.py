"""Other systems' rules, as far as Linux can stand in for them, and services beside ours."""

import io
import json
import ntpath
import nturl2path
import os
import platform
import socket
import subprocess
import sys
import tomllib
import warnings
from contextlib import closing
from pathlib import Path, PureWindowsPath

import mlflow
import pytest
import torch
from mlflow import MlflowClient
from sqlalchemy import make_url

import fedlens
from fedlens import FedlensError, errors, progress
from fedlens.data.images import formats
from fedlens.display.plots.style import chart
from fedlens.experiments import housekeeping, tracking
from fedlens.experiments.store import open_store
from fedlens.models.device import choose_compute
from fedlens.params.schema import Runtime
from fedlens.storage import locations, moves
from fedlens.storage.files import writing
from tests.helpers import REPOSITORY, TINY_WORDS, command, tiny_params
from tests.test_cases import write_clip

AS_WINDOWS = """
import json, os, sys
faults, longest, here = [], [""], os.getcwd()

def open_files():
    for number in os.listdir("/proc/self/fd"):
        if os.path.lexists(link := f"/proc/self/fd/{number}"):
            yield os.readlink(link)

def watch(event, arguments):
    if event in ("open", "os.mkdir") and str(arguments[0]).startswith(here):
        longest[0] = max(longest[0], os.path.relpath(arguments[0], here), key=len)
    paths = {"os.remove": 1, "os.rename": 2, "shutil.rmtree": 1}.get(event, 0)
    for path in (os.path.abspath(one) for one in arguments[:paths]):
        faults.extend([event, f] for f in open_files() if f"{f}/".startswith(f"{path}/"))

sys.addaudithook(watch)
import fedlens
from fedlens.experiments import housekeeping
more = {"train.strategy": "borrow", "data.split.folds": 2, "privacy.dp.epsilon": 8}
runs = [fedlens.train(fedlens.example_params(own)) for own in ({}, more)]
fedlens.calibrate(runs[0]), fedlens.compare(runs[0]), fedlens.write_report(runs[0])
fedlens.ablate(fedlens.example_params({"ablation.axes": {"train.lr": [0.001, 0.01]}}))
space = {"train.lr": {"low": 0.001, "high": 0.1}}
fedlens.tune(fedlens.example_params({"tuning.trials": 2, "tuning.space": space}))
housekeeping.delete([runs[0].folder])
print(json.dumps([faults, longest[0]]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_no_open_file_is_deleted_or_renamed_and_paths_are_short(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    done = subprocess.run([sys.executable, "-c", AS_WINDOWS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    faults, longest = json.loads(done.stdout.splitlines()[-1])
    assert faults == []
    assert len(longest) <= 159, longest  # Windows' 260, less a project's path of 100.


def test_a_path_on_another_drive_is_shown_whole(monkeypatch):
    monkeypatch.setattr(errors.os.path, "relpath", lambda path: ntpath.relpath(path, r"C:\study"))
    assert errors.short_path(r"C:\study\runs") == "runs"
    for path in (r"D:\exchange", r"\\nas\share\exchange"):
        assert errors.short_path(path) == path


@pytest.mark.parametrize("stored", [r"D:\images\a.png", r"\\nas\share\a.png"])
def test_data_on_another_drive_stays_where_it_is_when_the_project_moves(monkeypatch, stored):
    monkeypatch.setattr(moves, "Path", PureWindowsPath)
    assert moves.Moves([PureWindowsPath(r"C:\old")]).path(stored) == stored


@pytest.mark.parametrize("file", [r"D:\a b\mlruns\mlflow.db", r"\\nas\share\100%\mlflow.db"])
def test_drives_and_shares_survive_a_uri(monkeypatch, file):
    monkeypatch.setattr(locations, "Path", PureWindowsPath)
    monkeypatch.setattr(locations, "url2pathname", nturl2path.url2pathname)
    assert locations.file_of((path := PureWindowsPath(file)).as_uri()) == path
    assert PureWindowsPath(make_url(locations.sqlite_uri(path)).database) == path


def test_a_path_too_long_for_windows_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(FedlensError, match="too long for Windows"), writing(Path("runs")):
        raise FileNotFoundError(2, "No such file or directory", "C:\\" + "x" * 260)


@pytest.fixture
def old_and_new_gpu(monkeypatch):
    answers = {"is_available": True, "device_count": 2, "get_device_name": "GTX 1080"}
    answers |= {"get_arch_list": ["sm_75", "sm_120", "compute_120"], "is_bf16_supported": True}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(6, 1), (8, 6)].__getitem__)


def test_a_gpu_without_kernels_is_not_picked_and_float32_is_whole(old_and_new_gpu):
    assert choose_compute(Runtime()).device == torch.device("cuda:1")
    assert not torch.backends.cudnn.allow_tf32
    with pytest.raises(FedlensError, match="finds only cuda:1"):
        choose_compute(Runtime(device="cuda:0"))


def test_training_leaves_the_users_random_numbers_alone(images, monkeypatch):
    before, seeds = torch.get_rng_state(), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    fedlens.train(tiny_params(images, {"model.freeze": "none"}))
    assert (seeds, torch.equal(torch.get_rng_state(), before)) == ([], True)


def test_decoders_under_the_gpl_are_an_extra_that_the_error_names(images, monkeypatch):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    needed = {line.partition("~")[0] for line in project["dependencies"]}
    assert not needed & {"av", "pillow-heif", "pylibjpeg-libjpeg"}
    write_clip(images / "benign" / "clip.mp4", [torch.zeros(32, 32).numpy()] * 2)
    monkeypatch.setattr(formats, "find_spec", lambda _: None)
    with pytest.raises(FedlensError, match=r"video clip.*fedlens\[gpl\]"):
        fedlens.prepare(tiny_params(images, {"data.skip": ["unreadable"]}))


def test_a_study_outlives_the_deletion_of_its_runs_in_mlflow(images):
    params = tiny_params(images, {"ablation.axes": {"train.lr": [0.001, 0.01]}})
    first = fedlens.ablate(params)
    for run_id in (first.winner.run_id, first.run_id):
        MlflowClient().delete_run(run_id)
        again = fedlens.ablate(params)
        assert again.results["run_id"].tolist() == first.results["run_id"].tolist()
    assert len(fedlens.compare(again.winner).table) == 3


@pytest.mark.parametrize("by_id", [True, False])
def test_a_registered_model_is_not_deleted(images, monkeypatch, by_id):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    run = fedlens.train(tiny_params(images))
    client = MlflowClient(locations.tracking_uri())
    client.create_registered_model("triage")
    client.create_model_version("triage", run.model_uri, run.run_id if by_id else None)
    with pytest.raises(FedlensError, match="version 1 of the registered model 'triage'"):
        housekeeping.delete([run.folder])
    assert mlflow.pyfunc.load_model(run.model_uri)
    client.delete_model_version("triage", "1")
    housekeeping.delete([run.folder])
    assert not run.folder.exists()


def test_a_server_that_is_down_is_said_to_be(images, monkeypatch):
    assert int(os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"]) <= 2
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    with closing(socket.socket()) as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(FedlensError, match="its server does not answer"):
            fedlens.train(tiny_params(images))


def test_two_first_runs_share_the_experiment(monkeypatch):
    with open_store() as client:
        theirs, find = client.create_experiment(str(Path.cwd())), client.get_experiment_by_name
        answers = iter([lambda _: None, find])
        monkeypatch.setattr(client, "get_experiment_by_name", lambda name: next(answers)(name))
        assert tracking._experiment_id(client, str(Path.cwd())) == theirs


@pytest.mark.slow
def test_a_users_own_python3_kernel_is_not_used(images, tmp_path):
    (theirs := tmp_path / "jupyter" / "kernels" / "python3").mkdir(parents=True)
    spec = {"argv": ["false", "{connection_file}"], "display_name": "own", "language": "python"}
    (theirs / "kernel.json").write_text(json.dumps(spec))
    environment = os.environ | {"JUPYTER_PATH": str(tmp_path / "jupyter")}
    done = command("data", f"--data={images}", *TINY_WORDS, env=environment)
    assert done.returncode == 0, done.stderr


def test_a_log_gets_a_line_a_minute(monkeypatch):
    monkeypatch.setattr(sys, "stdout", output := io.StringIO())
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    for now[0] in progress.track(range(150), "Scoring"):
        pass
    assert output.getvalue() == "Scoring: 61 of 150\nScoring: 121 of 150\n"


@pytest.mark.figures
def test_letters_without_a_font_print_no_warning():
    with warnings.catch_warnings(action="error"):
        with chart("\U00013000\U00020000", False, 3, 2) as figure:
            figure.subplots()
        assert figure._repr_png_().startswith(b"\x89PNG")
