"""Ray, in a network namespace that counts what is sent to any other host."""

import json
import re
import sys
import tempfile
from contextlib import chdir

import numpy as np
import optuna
import pandas as pd
import pytest

import fedlens
from fedlens.deploy.flwr_run import guarded_home
from tests.helpers import TINY_WORDS, tiny_params, trained_state, weights_of
from tests.namespaces import Host

pytestmark = [pytest.mark.deployment, pytest.mark.xdist_group("one cluster")]
HEAD = "10.89.0.2:6379"
DRIVER = """
import json, sys, fedlens
study, search = (fedlens.load_params(tree) for tree in json.loads(sys.argv[1]))
fedlens.ablate(study, cluster="{head}").summary.to_json("summary.json", double_precision=15)
fedlens.tune(search, cluster="{head}").trials.to_json("trials.json")
"""


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path / "host")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # For Ray's sockets.
        host.variables["RAY_TMPDIR"] = short
        yield host
        host.remove()


def start_node(host, name, *words, tries=3):
    common = ("--block", "--num-cpus=1", "--object-store-memory=100000000", "--disable-usage-stats")
    node = host.start("ray", "start", *words, *common, NODE=name)
    try:
        node.wait_for("Ray runtime started")
    except AssertionError:
        # Ray gives a node a fixed time to start, which a busy machine can miss.
        if tries == 1 or "timed out during startup" not in node.output:
            raise
        start_node(host, name, *words, tries=tries - 1)


@pytest.mark.release
def test_a_study_on_two_nodes_gives_the_local_table(host, images, tmp_path):
    (home := tmp_path / "home").mkdir()
    host.variables |= guarded_home(home) | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    del host.variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # It allows one node only.
    server = host.start(
        "mlflow", "server", "--workers=1", "--backend-store-uri=sqlite:///shared.db"
    )
    server.wait_for("Application startup complete")
    start_node(host, "head", "--head", "--include-dashboard=false")
    start_node(host, "other", f"--address={HEAD}")

    source = (
        "import os, pathlib, fedlens\n"
        "class Marking(fedlens.Strategy):\n"
        "    def finish(self, local):\n"
        "        pathlib.Path(os.environ.get('NODE', 'here') + '.node').touch()\n"
        "        return super().finish(local)\n"
    )
    for folder in (host.folder, tmp_path / "project"):
        (folder / "marking.py").write_text(source)
    design = {"ablation.axes": {"train.lr": [0.001, 0.01]}, "ablation.seeds": [0, 1]}
    study = tiny_params(images, design | {"train.strategy": "marking:Marking"})
    space = {"train.lr": {"low": 0.001, "high": 0.1}}
    search = tiny_params(images, {"tuning.space": space, "tuning.trials": 4})
    trees = json.dumps([p.model_dump(mode="json", exclude_unset=True) for p in (study, search)])
    storage = f"sqlite:///{tmp_path / 'optuna.db'}"
    shared = {"MLFLOW_TRACKING_URI": "http://127.0.0.1:5000", "FEDLENS_OPTUNA_STORAGE": storage}
    host.run(sys.executable, "-c", DRIVER.format(head=HEAD), trees, **shared)

    local, spread = fedlens.ablate(study).summary, pd.read_json(host.folder / "summary.json")
    columns = [c for c in local.select_dtypes("number") if "seconds" not in c and "cache" not in c]
    assert len(columns) > 5
    np.testing.assert_allclose(spread[columns], local[columns], atol=1e-6)
    assert {mark.stem for mark in host.folder.glob("*.node")} == {"head", "other"}
    trials = pd.read_json(host.folder / "trials.json")
    # The first trials are drawn at random, so batches make no difference to them.
    expected = fedlens.tune(search).trials
    np.testing.assert_allclose(trials[["train.lr", "value"]], expected[["train.lr", "value"]], 1e-6)
    assert [found.n_trials for found in optuna.get_all_study_summaries(storage)] == [4]
    assert not (host.folder / "mlruns" / "mlflow.db").exists()
    assert host.stray_packets == 0


def test_flwr_run_gives_the_same_weights_and_leaves_nothing_behind(host, images):
    overrides = {"train.strategy": "scaffold", "train.optimizer": "sgd", "train.select": "last"}
    words = [
        f"data.sites.a.path={images}",
        *TINY_WORDS,
        *(f"{k}={v}" for k, v in overrides.items()),
    ]
    output = host.run("fedlens", "flwr", *words)
    assert "Starting Flower Simulation" in output
    with chdir(host.folder):
        state = trained_state(fedlens.load_run(re.search(r"Run (\w{32})\n", output)[1]))
    for key, array in weights_of(tiny_params(images, overrides)).items():
        np.testing.assert_allclose(state[key], array, rtol=0, atol=1e-5, err_msg=key)
    assert (host.processes, host.stray_packets) == ([], 0)
