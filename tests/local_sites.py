"""Real sites' handlers and a real coordinator in one process, with a stand-in for the SuperLink."""

import uuid
from contextlib import contextmanager

from flwr.app import Message
from flwr.supercore.task_identity import TaskIdentity

from fedlens.deploy.coordinator.admission import deployed_params
from fedlens.deploy.coordinator.folder import CoordinatorFolder
from fedlens.deploy.coordinator.running import run_deployed
from fedlens.deploy.flower.link import Presence
from fedlens.deploy.invitation import Address
from fedlens.deploy.keys import read_public_key
from fedlens.deploy.processes import Pace
from fedlens.deploy.site.folder import SiteFolder
from fedlens.deploy.site.message_handler import MessageHandler
from fedlens.deploy.wire import unwrapped
from fedlens.federation.channel import unpack
from fedlens.params.loading import overlay
from tests.helpers import TINY, write_clinic

STUDY = TINY | {"train.select": "last", "train.lr": 0.01, "deployment.rejoin": 0}
LENIENT = {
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
        self.connections, self.sent, self._replies = {}, [], {}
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
            for one in (message, copy):
                one.metadata.__dict__["_message_id"] = str(len(self.sent))
            handler, lost = self.handlers[name], self.on_message(name, copy)
            reply = handler.answer(copy)
            content = unpack(unwrapped(reply.content)) if reply.has_content() else ({}, {})
            self.sent.append((name, message.metadata.message_type, *content))
            if not lost:
                self._replies[message.metadata.message_id] = reply

    def pull_messages(self, message_ids):
        return [self._replies.pop(key) for key in message_ids if key in self._replies]
