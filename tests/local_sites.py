"""Real sites' handlers and a real coordinator in one process, with a stand-in for the SuperLink."""

import uuid
from collections import Counter
from contextlib import contextmanager

from flwr.app import Message
from flwr.supercore.task_identity import TaskIdentity

from fedlens.deploy.coordinator.admission import deployed_params
from fedlens.deploy.coordinator.folder import CoordinatorFolder
from fedlens.deploy.coordinator.running import Files, run_deployed
from fedlens.deploy.coordinator.study import Study
from fedlens.deploy.flower.link import Presence
from fedlens.deploy.invitation import Address
from fedlens.deploy.keys import read_public_key
from fedlens.deploy.processes import Pace
from fedlens.deploy.site.files import answer_request
from fedlens.deploy.site.folder import SiteFolder
from fedlens.deploy.site.message_handler import MessageHandler
from fedlens.deploy.wire import ERROR, unwrapped
from fedlens.params.loading import overlay
from tests.helpers import TINY, write_clinic

STUDY = TINY | {"train.select": "last", "train.lr": 0.01, "deployment.rejoin": 0}
WITHOUT_DP = {"require_dp": False, "approval": False}
LENIENT = WITHOUT_DP | {
    "require_secure_aggregation": False,
    "gram_matrices": True,
    "exact_updates": True,
    "warm_up": True,
}
"""Most tests are of something else, and compare with a simulation that has no such limits."""


class LocalSites:
    def __init__(self, root, monkeypatch, policy=LENIENT):
        self.policy = dict(policy)
        self.root, self.homes, self.handlers, self.sources = root, {}, {}, {}
        if not (root / "coordinator").exists():
            CoordinatorFolder.create(root / "coordinator", Address("hub", 1), None)
        self.folder = CoordinatorFolder.open(root / "coordinator")
        self.connections, self.sent, self._replies, self.exchanges = {}, [], {}, Counter()
        self.on_message = lambda site, message: None
        """It may change the message, or return True to have the reply lost."""
        monkeypatch.setattr(CoordinatorFolder, "link", lambda _: self)
        monkeypatch.setattr(CoordinatorFolder, "is_serving", False)
        monkeypatch.setattr(Pace, "wait", lambda _: None)

    def add(self, name, settings=None, classes=("benign", "malignant"), patients=60):
        number = len(self.homes) + 1
        folder = self.root / f"data{number}"
        self.sources[name] = write_clinic(folder, classes, [name], patients, seed=number)
        tree = overlay(
            {"name": name, "data": self.sources[name], "policy": self.policy}, settings or {}
        )
        return self.join(
            SiteFolder.create(self.root / f"site{number}", tree, self.folder.invitation)
        )

    def join(self, home):
        name, key = read_public_key(home.path / "site.pub")
        self.homes[name] = home
        self.folder.add(name, key)
        self.restart(name)
        return self

    def restart(self, name):
        self.handlers[name], self.connections[name] = (
            MessageHandler(self.homes[name]),
            uuid.uuid4().hex,
        )

    def run(self, overrides=None, sites=()):
        return self.run_params(None, STUDY | (overrides or {}), sites)

    def run_params(self, file, overrides, sites=()):
        return run_deployed(self.folder, deployed_params(file, overrides, list(self.homes), sites))

    def step(self, study, without=(), exchange="exchange"):
        """Give the coordinator's command once, by files."""
        params = deployed_params(None, study, list(self.homes), ())
        return run_deployed(self.folder, params, Files(self.root / exchange, without))

    def answer(self, name, agrees=True):
        """Give a site's command, and return all that it says."""
        shown = []
        said = answer_request(
            self.homes[name], self.root / "exchange", lambda terms: shown.append(terms) or agrees
        )
        return " ".join(" ".join([*shown, said]).split())

    def by_files(self, study):
        while isinstance(found := self.step(study), Study):
            for request in found.awaited:
                self.answer(request.site)
                self.exchanges[request.site] += 1
        return found

    def sites(self):
        return {n: Presence(100 + i, self.connections[n]) for i, n in enumerate(self.homes)}

    @contextmanager
    def grid(self):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        yield self

    def push_messages(self, messages):
        for message in messages:
            name = list(self.homes)[message.metadata.dst_node_id - 100]
            copy = Message(
                message.content, message.metadata.dst_node_id, message.metadata.message_type
            )
            message_id = uuid.uuid4().hex
            for one in (message, copy):
                one.metadata.__dict__["_message_id"] = message_id
            handler, lost = self.handlers[name], self.on_message(name, copy)
            requests, reply = unwrapped(copy), handler.answer(copy)
            self.exchanges[name] += 1
            for request, part in zip(requests, unwrapped(reply), strict=False):
                content = ({}, {}) if part.kind == ERROR else part[1:]
                self.sent.append((name, request.kind, *content))
            if not lost:
                self._replies[message.metadata.message_id] = reply

    def pull_messages(self, message_ids):
        return [self._replies.pop(key) for key in message_ids if key in self._replies]
