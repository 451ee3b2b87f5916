"""The server's side, against sites that answer as told."""

import itertools
import tracemalloc

import numpy as np
import pytest
from flwr.app import Error, Message

import fedlens
from fedlens import FedlensError
from fedlens.experiments import simulation
from fedlens.federation.channel import connect, described, unpack
from fedlens.federation.local import PARTITION, LocalGrid, SiteApp, run_in_process
from fedlens.federation.secure.keys import simulated_public_key
from fedlens.federation.statistic import Reply
from fedlens.methods.gradient.rounds import run_round
from fedlens.methods.gradient.strategy import Strategy
from fedlens.methods.gradient.updates import Update, weighted_update
from fedlens.models.checkpoint import Checkpoint
from tests.helpers import simulated, tiny_params


class Scripted:
    def __init__(self, name, reply, classes="ab"):
        self.name, self.reply, self.classes = name, reply, classes

    def handlers(self):
        return {"describe": self.describe, "train": self.train}

    def describe(self, arrays, config):
        own = {"holdings": "[[], false, true]", "key": simulated_public_key(self.name)}
        return Reply(
            report={"name": self.name, "train": 1, "val": 0, "classes": self.classes} | own
        )

    def train(self, arrays, config):
        return Reply(self.reply(arrays) if callable(self.reply) else self.reply)


class Meddling(LocalGrid):
    """Lets a test reorder, drop or replace the replies to `train`."""

    meddle = staticmethod(list)

    def send_and_receive(self, messages, *, timeout=None):
        messages = list(messages)
        replies = list(super().send_and_receive(messages))
        if messages[0].metadata.message_type == "train":
            return self.meddle(zip(messages, replies, strict=True))
        return replies


def connected(grid, params):
    return connect(grid, params, described(grid, {"classes": "ab"}))


def on_server(sites, action, meddle=None):
    client = SiteApp(lambda context: sites[context.node_config[PARTITION]].handlers())
    grid = (Meddling if meddle else LocalGrid)(client, len(sites))
    grid.meddle, results = meddle, []
    run_in_process(lambda _: results.append(action(connected(grid, tiny_params("unread")))), grid)
    return results[0]


def add_x(channel):
    return channel.sum(Update(round=1, shapes={"x": ()})).arrays["x"]


def sites_sending(*values):
    return [Scripted(f"s{i}", {"x": np.array(value)}) for i, value in enumerate(values)]


def test_fedavg_by_hand():
    def state(weight, variance, count):
        buffers = {"var": np.float32([variance]), "count": np.array(count)}
        return Checkpoint({"w": np.float32(weight)}, buffers, {})

    sites = [
        Scripted("a", lambda start: weighted_update(start, state([2, 0], 4, 10), weight=1)),
        Scripted("b", lambda start: weighted_update(start, state([6, -4], 8, 31), weight=3)),
    ]
    new, _ = on_server(
        sites, lambda c: run_round(Strategy(None), c, state([1, 1], 1, 0), Update(round=1), 1)
    )
    np.testing.assert_array_equal(new.parameters["w"], np.float32([5, -3]), strict=True)
    np.testing.assert_array_equal(new.buffers["var"], np.float32([7]), strict=True)
    np.testing.assert_array_equal(new.buffers["count"], np.array(26), strict=True)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_sum_is_in_site_order_whatever_the_reply_order(order):
    def shuffle(pairs):
        replies = [reply for _, reply in pairs]
        return [replies[index] for index in order]

    assert on_server(sites_sending(1e17, -1e17, 1.0), add_x, shuffle) == 1


def test_the_sum_is_in_float64():
    assert on_server(sites_sending(np.float32(2**24), np.float32(1)), add_x) == 2**24 + 1


@pytest.mark.parametrize(
    ("values", "meddle", "message"),
    [
        ((1, np.nan), None, "Site 's1' sent NaN"),
        (([1, 2], 1), None, "Site 's0'.*wrong names or shapes"),
        ((1, 2, 3), lambda pairs: [r for _, r in pairs][::2], "came from s1. "),
        (
            (1,),
            lambda pairs: [Message(Error(1, "no disk"), reply_to=m) for m, _ in pairs],
            "'s0'.*no disk",
        ),
    ],
)
def test_a_failing_site_is_named(values, meddle, message):
    with pytest.raises(FedlensError, match=message):
        on_server(sites_sending(*values), add_x, meddle)


def test_sites_whose_arrays_differ_in_shape_are_both_named():
    with pytest.raises(FedlensError, match=r"'s0' and 's1' answered 'train' with arrays of diff"):
        on_server(sites_sending([1, 2], 1), lambda channel: channel.sum(Update(round=1)))


def test_a_site_with_other_classes_is_refused():
    with pytest.raises(
        FedlensError, match="Site 'odd' differs from the coordinator in its classes"
    ):
        on_server([Scripted("odd", {}, classes="ba")], add_x)


def test_memory_does_not_grow_with_the_number_of_sites():
    megabyte = np.ones(125_000)
    sites = [Scripted(f"s{i}", {"x": megabyte}) for i in range(100)]
    task = Update(model={"x": megabyte}, round=1)
    tracemalloc.start()
    total = on_server(sites, lambda channel: channel.sum(task))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total.arrays["x"][0] == 100
    assert peak < 15e6


def test_only_what_trains_travels_and_nothing_names_an_image(images, monkeypatch):
    sent = []

    class Recording(LocalGrid):
        def send_and_receive(self, messages, *, timeout=None):
            for reply in super().send_and_receive(messages):
                sent.append(unpack(reply.content))
                yield reply

    monkeypatch.setattr(simulation, "LocalGrid", Recording)
    params = tiny_params(images)
    outcome, _ = simulated(params)
    assert {key for arrays, _ in sent for key in arrays} == {
        "head.weight", "head.bias", "weight", "first", "second",
        "0/confusion", "0/loss", "0/histogram",
    }  # fmt: skip
    text = repr([report for _, report in sent])
    manifest = fedlens.prepare(params).manifest
    assert not any(value in text for value in manifest[["path", "group", "digest"]].stack())
    # Two clients get the head, its bias, and the feature mean and scale, twice in a round.
    payload = 2 * 2 * 4 * (2 * 96 + 2 + 2 * 96)
    assert payload < outcome.history["bytes/down"].iloc[-1] < 1.5 * payload
