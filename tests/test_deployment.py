"""A coordinator and two sites, each in a network namespace, set up as docs/deploy.md says."""

import json
import re
import shlex
import shutil
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from safetensors.numpy import load_file
from scipy.special import softmax

import fedlens
from fedlens.models.bundle import Bundle
from tests.helpers import (
    REPOSITORY,
    TINY,
    sweep,
    trained_state,
    weights_of,
    write_clinic,
)
from tests.namespaces import Host, wait_until, wire

pytestmark = [pytest.mark.deployment, pytest.mark.xdist_group("one federation")]
ADDRESS, PROXY = "10.88.0.1", "10.88.2.1"
STUDY = TINY | {"model.freeze": "most", "train.select": "last", "train.local_epochs": 1}
TRAIT = ("comorbidity", ("sarcoidosis", "amyloidosis"))
POLICY = (
    "policy.require_secure_aggregation=false",
    "policy.require_dp=false",
    "policy.approval=false",
    "policy.warm_up=true",
    "policy.exact_updates=true",
)
SECURE = {"privacy.secure_aggregation.threshold": 0.8}
BRIEF = {"evaluate.baselines": [], "evaluate.calibration.warm_up": "never"}


def documented(start, site="north"):
    text = (REPOSITORY / "docs" / "deploy.md").read_text()
    lines = (line for line in text.splitlines() if "--files" not in line)
    line = next(line for line in lines if line.startswith(f"fedlens {start}"))
    return shlex.split(
        line.replace("study.example.org", ADDRESS).replace("init north", f"init {site}")
    )


class Federation:
    def __init__(self, root, stack):
        self.hub, *hosts = (self._host(root / name, stack) for name in ("hub", "north", "south"))
        self.sites, self.records = dict(zip(("north", "south"), hosts, strict=True)), root / "sent"
        self.hub.ip(f"address add {ADDRESS}/32 dev lo")
        self.hub.run(*documented("coordinator init"))
        self.records.mkdir()
        for host in (self.hub, *hosts):
            (host.folder / "study.yaml").write_text(yaml.safe_dump(STUDY))
        for number, (name, host) in enumerate(self.sites.items(), 1):
            wire(self.hub, ADDRESS, host, number)
            write_clinic(
                host.folder, ("benign", "malignant"), [name], 50 + 6 * number, *TRAIT, number
            )
            (host.folder / "scans").rename(host.folder / "images")
            shutil.copy(self.hub.folder / "coordinator" / "invitation.json", host.folder)
            host.run(*documented("site init", name), *POLICY)
            shutil.copy(host.folder / "site" / "site.pub", self.hub.folder / f"{name}.pub")
        self.checked = hosts[0].run(*documented("site check"))
        self.hub.run(*documented("coordinator add"))
        script = REPOSITORY / "tests" / "recording_proxy.py"
        self.proxy = self.hub.start(
            sys.executable, script, PROXY, 3128, "coordinator", self.records
        )
        self.start_coordinator()
        self.nodes = {name: self.start_site(name) for name in self.sites}

    @staticmethod
    def _host(folder, stack):
        stack.callback((host := Host(folder)).remove)
        return host

    def start_coordinator(self):
        self.service = self.hub.start(*documented("coordinator start")).wait_for("Listening")

    def start_site(self, name):
        proxy = {"HTTPS_PROXY": f"http://{PROXY}:3128"} if name == "south" else {}
        return self.sites[name].start(*documented("site start"), **proxy)

    def start_run(self, overrides):
        words = [f"{key}={value}" for key, value in overrides.items()]
        return self.hub.start(*documented("coordinator run"), *words)

    def stored(self, output):
        with chdir(self.hub.folder):
            return fedlens.load_run(re.search(r"Run (\w{32})\. Its report", output)[1])

    def simulated_params(self, overrides):
        sources = {
            name: {"path": host.folder / "images", "sheet": host.folder / "labels.csv"}
            for name, host in self.sites.items()
        }
        return fedlens.load_params({"data.sites": sources}, STUDY | overrides)

    def assert_as_simulated(self, run, overrides):
        expected = weights_of(self.simulated_params(overrides))
        assert np.abs(expected["head.weight"]).max() > 1e-3
        state = trained_state(run)
        for key, array in expected.items():
            np.testing.assert_allclose(state[key], array, rtol=0, atol=1e-5, err_msg=key)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with ExitStack() as stack:
        yield Federation(tmp_path_factory.mktemp("hosts"), stack)


@pytest.fixture(scope="module")
def plain(federation):
    return federation.stored(
        federation.start_run({"evaluate.calibration.warm_up": "auto"}).finish()
    )


def test_a_deployed_run_has_the_simulations_weights(federation, plain):
    federation.assert_as_simulated(plain, {})
    assert "The classes benign, malignant" in federation.checked
    assert (plain.folder / "report" / "report.html").exists()
    status = federation.hub.run(*documented("coordinator status"))
    assert "north: online" in status
    assert "south: online" in status


def test_no_pixel_path_id_or_score_is_in_what_a_site_sends(federation, plain):
    sent = b"".join(file.read_bytes() for file in federation.records.iterdir())
    home = federation.sites["south"].folder
    own = home / "site" / "runs" / plain.run_id
    assert b'"malignant"' in sent
    assert len(sent) > plain.metrics["bytes/up"] / 3

    rows = pd.read_parquet(own / "manifest.parquet")
    texts = {str(home), "labels.csv", *(Path(path).name for path in rows["path"])}
    texts |= {text for column in ("patient", "image_id", "digest") for text in rows[column]}
    texts |= {TRAIT[0], *TRAIT[1], *(home / "site" / "site.key").read_text().splitlines()[-3:-2]}
    secrets = {text.encode() for text in texts if len(text) > 4}
    for path in rows["path"][::4]:
        pixels = fedlens.load_image(path)
        secrets |= {pixels[20].tobytes()[:12], Path(path).read_bytes()[200:212]}
        secrets.add((pixels[20, :3] / np.float32(255)).tobytes())
    for model in ("trained", "alone", "warmed"):
        logits = load_file(own / f"{model}-logits.safetensors")["logits"].astype(float)
        for scores in (logits[:, 1], softmax(logits, axis=1)[:, 1], np.diff(logits)[:, 0]):
            secrets |= {score.tobytes() for score in scores}
            secrets |= {repr(float(score))[:12].encode() for score in scores}
            # Four bytes would turn up by chance among millions, so two scores in a row.
            secrets |= {scores[at : at + 2].astype("f4").tobytes() for at in range(len(scores) - 1)}
        secrets |= {pair.astype("f4").tobytes() for pair in logits}
    assert [secret for secret in secrets if secret in sent] == []


@pytest.mark.release
def test_secure_aggregation_has_them_too(federation):
    overrides = SECURE
    run = federation.stored(federation.start_run(overrides | BRIEF).finish())
    assert run.secure
    federation.assert_as_simulated(run, overrides)


@pytest.mark.parametrize("privacy", sweep([{}, SECURE], [SECURE]))
def test_each_site_borrows_its_way_to_the_simulations_head(federation, privacy):
    overrides = privacy | BRIEF | {"train.strategy": "borrow", "model.freeze": "full"}
    run = federation.stored(federation.start_run(overrides).finish())
    federation.assert_as_simulated(run, overrides)
    twin = fedlens.train(federation.simulated_params(overrides))
    for name, host in federation.sites.items():
        own = Bundle.open(host.folder / "site" / "runs" / run.run_id / "model").state_dict()
        assert not np.allclose(own["head.weight"], run.state_dict()["head.weight"], atol=1e-3)
        for key, tensor in twin.state_dict(name).items():
            np.testing.assert_allclose(own[key], tensor, rtol=0, atol=1e-5, err_msg=key)


def test_an_unknown_key_and_a_wrong_certificate_are_refused(federation):
    host = federation.sites["north"]
    host.run(*documented("site init", "stranger"), "--folder", "stranger")
    refusal = host.run(*documented("site start"), "--folder", "stranger", status=1)
    assert "does not know this site's key" in refusal

    host.run(*documented("coordinator init"), "--folder", "other")
    shutil.copy(host.folder / "other" / "invitation.json", host.folder / "stranger")
    refusal = host.run(*documented("site start"), "--folder", "stranger", status=1)
    assert "certificate fails the check" in refusal


def test_a_site_reaches_the_fleet_routes_and_nothing_else(federation):
    closed = [
        "/v1/control/start-run", "/v1/control/register-node", "/v1/fleet/register-node",
        "/v1/fleet/get-fab", "/v1/runtime/acquire-task", "/v1/fleet/../control/start-run",
        "/v1/fleet/pull-messages/%2e%2e/%2e%2e/control/start-run", "/docs",
    ]  # fmt: skip
    port = json.loads((federation.hub.folder / "coordinator" / "service.json").read_text())["port"]
    script = f"""
import http.client, json, socket, ssl, sys
context = ssl.create_default_context(cadata=json.load(open("invitation.json"))["certificate"])
for path in sys.argv[1:]:
    connection = http.client.HTTPSConnection("{ADDRESS}", 8443, context=context)
    connection.request("POST", path, b"", {{"content-type": "application/protobuf"}})
    reply = connection.getresponse()
    print(reply.status, b"nginx" in reply.read())
print(socket.socket().connect_ex(("{ADDRESS}", {port})) != 0)
"""
    north = federation.sites["north"]
    *answers, fleet, superlink_is_closed = north.run(
        sys.executable, "-c", script, *closed, "/v1/fleet/pull-messages"
    ).splitlines()
    assert answers == ["404 True"] * len(closed)
    assert fleet.endswith("False")
    assert fleet.startswith("4")
    assert superlink_is_closed == "True"
    assert north.run("ss", "-Hlntu") == ""


def test_another_account_at_the_coordinator_cannot_use_its_control_api(federation):
    folder = federation.hub.folder / "coordinator"
    service = json.loads((folder / "service.json").read_text())
    script = f"""
import http.client, ssl, sys
context = ssl.create_default_context(cafile="coordinator/ca.crt")
for path in sys.argv[1:]:
    connection = http.client.HTTPSConnection("127.0.0.1", {service["port"]}, context=context)
    connection.request("POST", path, b"", {{"content-type": "application/protobuf"}})
    print(connection.getresponse().status)
"""
    route = "/v1/control/list-nodes"
    closed = [route, f"/guess{route}", "/v1/runtime/acquire-task"]
    answers = federation.hub.run(
        sys.executable, "-c", script, *closed, f"/{service['secret']}{route}"
    )
    assert answers.split() == ["403"] * len(closed) + ["200"]
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.release
def test_a_run_outlasts_a_killed_site_a_cut_link_and_a_killed_coordinator(federation):
    overrides = {"train.rounds": 14, "privacy.dp.epsilon": 4, "privacy.dp.reproducible": True}
    file, seen = federation.sites["north"].folder / "site" / "ledger" / "ledger.json", []

    def ledger():
        entries = json.loads(file.read_text())["entries"] if file.exists() else []
        assert entries[: len(seen)] == seen
        seen[:] = entries
        return entries

    run = federation.start_run(overrides | BRIEF)
    wait_until(lambda: len(ledger()) >= 2, lambda: run.output)  # Round 2 is paid, and under way.
    federation.nodes["north"].kill()
    federation.nodes["north"] = federation.start_site("north")
    run.wait_for("round  4/")

    federation.hub.ip("link set to1 down")
    run.wait_for("for north", times=run.output.count("for north") + 1)
    federation.hub.ip("link set to1 up")
    run.wait_for(f"round {len(ledger()) + 1:2}/")

    federation.service.kill()
    assert "fedlens coordinator start, and run the same command" in run.finish(status=1)
    assert 4 < len(ledger()) < 14
    wait_until(lambda: federation.hub.processes == [federation.proxy.process.pid], "outlived")
    federation.start_coordinator()
    output = federation.start_run(overrides | BRIEF).finish()

    assert "Going on with the unfinished run" in output
    assert [entry["round"] for entry in ledger()] == list(range(1, 15))
    federation.assert_as_simulated(federation.stored(output), overrides)


def test_nobody_else_was_called_and_nothing_outlives_its_command(federation, plain):
    federation.proxy.kill()
    assert federation.hub.run(*documented("coordinator stop")) == "Stopped.\n"
    federation.service.finish()
    for node in federation.nodes.values():
        node.process.terminate()
        node.finish()
    for host in (federation.hub, *federation.sites.values()):
        assert (host.processes, host.stray_packets) == ([], 0)
    federation.hub.run("bash", "-c", "echo counted > /dev/udp/10.89.1.1/9")
    assert federation.hub.stray_packets == 1
