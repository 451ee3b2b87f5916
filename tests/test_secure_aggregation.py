"""The protocol, over Flower messages, against sites that answer as told."""

import json
from dataclasses import replace
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
import timm
from flwr.app import Error, Message
from scipy import stats

from fedlens import FedlensError
from fedlens.federation.channel import unpack
from fedlens.federation.local import PARTITION, LocalGrid, SiteApp, run_in_process
from fedlens.federation.secure import ring
from fedlens.federation.secure.channel import sites_needed
from fedlens.federation.secure.keys import simulated_key, simulated_public_key
from fedlens.federation.secure.site import MaskingSite
from fedlens.methods.gradient.updates import Update
from tests.helpers import tiny_params
from tests.test_federation import Scripted, connected


def secure(threshold=0.8):
    return tiny_params("unread", {"privacy.secure_aggregation.threshold": threshold})


class Federation(LocalGrid):
    """A site in `drops` goes silent, or fails, from its attempt of that number on."""

    def __init__(self, folder, updates, drops=(), threshold=0.8):
        self.params, self.drops, self.replies = secure(threshold), dict(drops), []
        self.sites = [
            MaskingSite(f"s{i}", simulated_key(f"s{i}"), self.params, folder / str(i)).in_front_of(
                Scripted(f"s{i}", update).handlers()
            )
            for i, update in enumerate(updates)
        ]
        super().__init__(SiteApp(lambda c: self.sites[c.node_config[PARTITION]]), len(updates))

    def send_and_receive(self, messages, *, timeout=None):
        messages = list(messages)
        if messages[0].metadata.message_type != "train":
            yield from super().send_and_receive(messages)
            return
        self.replies.append({})
        for message in messages:
            site = message.metadata.dst_node_id - 100
            if self.drops.get(site, np.inf) <= len(self.replies):
                if site % 2:
                    yield Message(Error(1, "no disk"), reply_to=message)
                continue
            (reply,) = super().send_and_receive([message])
            self.replies[-1][site] = unpack(reply.content)[0]
            yield reply

    def sum(self, fine=False, times=1, insists=False):
        results = []

        def main(grid):
            channel = connected(grid, self.params)
            nodes = {node: replace(one, insists=insists) for node, one in channel.nodes.items()}
            channel, self.notes = replace(channel, nodes=nodes), channel.notes
            with patch.object(Update, "high_precision", fine):
                results.extend(channel.sum(Update(round=1)).arrays for _ in range(times))

        run_in_process(main, self)
        return results[-1]


def powers(sites):
    """Their sum tells exactly who is in it."""
    return [{"x": np.float32([2**i, -(2.0**-i)]), "n": np.array(10**i)} for i in range(sites)]


def test_a_secure_sum_of_real_resnets_equals_the_plain_one(tmp_path):
    state = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    updates = [
        {key: np.asarray(value.numpy() * weight) for key, value in state.items()}
        for weight in (1, 317, 50_000)
    ]
    assert max(a.max() for key, a in updates[2].items() if "running_var" in key) > 1e6
    total = Federation(tmp_path, updates).sum()
    for key in state:
        exact = sum(update[key].astype(np.float64) for update in updates)
        assert total[key].shape == exact.shape
        assert (np.abs(total[key] - exact) <= 1e-8 * np.maximum(1, np.abs(exact))).all(), key


def test_a_fine_sum_keeps_tiny_values_beside_large_ones(tmp_path):
    update = {"x": np.array([1.234567e-10, -3.3e-7, 1e9 / 3]), "n": np.array(7)}
    total = Federation(tmp_path, [update] * 3).sum(fine=True)
    assert total.keys() == update.keys()
    np.testing.assert_allclose(total["x"], 3 * update["x"], rtol=1e-15, atol=1e-16)
    assert total["n"] == 21


def test_a_masked_message_is_uniform_and_new_each_time(tmp_path):
    federation = Federation(tmp_path, [{"x": np.full(40_000, 0.5), "y": np.zeros(40_000)}] * 3)
    federation.salt = "seeded"
    assert (federation.sum(times=2)["x"] == 1.5).all()
    (first, second, _), (again, _, _) = (list(one.values()) for one in federation.replies)
    both = first["x"] + second["x"]
    for words in (first["x"], first["x"] - first["y"], first["x"] - again["x"], both):
        for octets in words.view(np.uint8).reshape(-1, 8).T:
            assert stats.chisquare(np.bincount(octets, minlength=256)).pvalue > 1e-4


def assert_recovers(folder, sites, drops):
    federation = Federation(folder, powers(sites), drops)
    total, added = federation.sum(), [i for i in range(sites) if i not in drops]
    assert total["x"].tolist() == [sum(2**i for i in added), -sum(2.0**-i for i in added)]
    assert total["n"] == sum(10**i for i in added)
    assert sorted(note.split("'")[1] for note in federation.notes) == [
        f"s{i}" for i in sorted(drops)
    ]
    assert len(federation.replies) == 1 + max(drops.values(), default=0)


@pytest.mark.parametrize("drops", [{}, *({site: 1} for site in range(5))])
def test_a_sum_takes_one_exchange_and_a_dropout_one_more(tmp_path, drops):
    assert_recovers(tmp_path, 5, drops)


@pytest.mark.slow
@pytest.mark.parametrize("attempts", [(1, 1), (1, 2)])
def test_pairs_of_dropouts_among_ten(tmp_path, attempts):
    for pair in list(combinations(range(10), 2))[::9]:
        assert_recovers(tmp_path, 10, dict(zip(pair, attempts, strict=True)))


@pytest.mark.parametrize(
    ("sites", "silent", "needed", "insists"), [(5, [2, 4], 4, False), (5, [2], 5, True)]
)
def test_below_the_threshold_nothing_is_revealed(tmp_path, sites, silent, needed, insists):
    federation = Federation(tmp_path, powers(sites), dict.fromkeys(silent, 1))
    with pytest.raises(FedlensError, match=rf"takes {needed} of {sites} sites, and lost s2"):
        federation.sum(insists=insists)
    assert len(federation.replies) == 1


def test_a_sum_that_shrinks_to_two_sites_says_so(tmp_path):
    federation = Federation(tmp_path, powers(3), {2: 1}, threshold=0.6)
    assert federation.sum()["n"] == 11
    assert "each can infer the other's update" in federation.notes[-1]


def test_the_threshold_is_always_a_strict_majority():
    assert [sites_needed(0.8, n) for n in (2, 3, 5, 10, 15)] == [2, 3, 4, 8, 12]
    assert [sites_needed(0.5 + 1e-12, n) for n in (2, 4, 5)] == [2, 3, 3]


def among(names, nonce="1"):
    roster = json.dumps([simulated_public_key(name) for name in names])
    return {"roster": roster, "nonce": nonce, "high_precision": 0}


@pytest.mark.parametrize(
    ("config", "value", "message"),
    [
        ({}, 1, "asked of it alone"),
        (among("a", "2"), 1, "no other site takes part"),
        (among("bc", "2"), 1, "not that of this study"),
        (among("abz", "2"), 1, "not that of this study"),
        (among("abb", "2"), 1, "not that of this study"),
        (among("ab", "2"), 1, "the same sites in every sum"),
        (among("abc"), 2, "these masks on other numbers"),
    ],
)
def test_a_site_refuses_what_would_expose_an_update(tmp_path, config, value, message):
    def train(config, value):
        """It is made anew each time, as after a restart."""
        peers = [simulated_public_key(name) for name in "abc"]
        site = MaskingSite("a", simulated_key("a"), secure(), tmp_path, peers, insists=True)
        handlers = site.in_front_of(Scripted("a", {"x": np.array(value)}).handlers())
        return handlers["train"]({}, config).arrays["x"]

    assert train(among("abc"), 1) == train(among("abc"), 1) != 2**28
    with pytest.raises(FedlensError, match=message):
        train(config, value)


@pytest.mark.parametrize("value", [1.2e10, -1.2e10, np.nan, np.inf, 2**62])
def test_a_value_out_of_range_is_an_error_and_never_clipped(tmp_path, value):
    with pytest.raises(FedlensError, match=r"At site 's1', 'x' holds NaN or a value beyond"):
        Federation(tmp_path, [{"x": np.array([v * value if v else v])} for v in (0, 1, 0)]).sum()


def test_the_whole_range_adds_up_without_wrapping():
    edge = {"x": np.array([1.14e10, -1.14e10, 2.0**-28])}
    words = ring.encode(edge, 28, sites=3)["x"]
    total = ring.decode({"x": words + words + words}, 28, [])
    assert total["x"].tolist() == (3 * edge["x"]).tolist()
