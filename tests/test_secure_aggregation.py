"""The protocol, over Flower messages, against sites that answer as told."""

import json
from functools import cache
from itertools import combinations, cycle
from unittest.mock import patch

import numpy as np
import pytest
import timm
from flwr.app import Error, Message
from scipy import stats

from fedlens import FedlensError
from fedlens.federation.channel import Channel, unpack
from fedlens.federation.local import PARTITION, LocalGrid, SiteApp, run_in_process
from fedlens.federation.secure import primitives, ring
from fedlens.federation.secure.channel import SecureChannel
from fedlens.federation.secure.site import MaskingSite
from fedlens.methods.gradient.updates import Update
from fedlens.params.privacy import SecureAggregation
from tests.helpers import sweep
from tests.test_federation import Scripted

PHASES = ["query.offer_keys", "query.share_keys", "train", "query.unmask"]


class Federation(LocalGrid):
    """A site in `drops` goes silent, or fails, from that phase on."""

    def __init__(self, folder, updates, drops=(), threshold=0.8):
        self.settings, self.drops = SecureAggregation(threshold=threshold), dict(drops)
        self.updates, self.replies = updates, {phase: {} for phase in PHASES}
        self.sites = [
            MaskingSite(
                f"s{i}", Scripted(f"s{i}", update).handlers(), self.settings, folder / f"{i}.json"
            )
            for i, update in enumerate(updates)
        ]
        app = SiteApp(lambda context: self.sites[context.node_config[PARTITION]].handlers())
        super().__init__(app, len(updates))

    def send_and_receive(self, messages, *, timeout=None):
        for message in messages:
            site, kind = message.metadata.dst_node_id - 100, message.metadata.message_type
            if self.drops.get(site) == kind:
                if site % 2:
                    yield Message(Error(1, "no disk"), reply_to=message)
                continue
            (reply,) = super().send_and_receive([message])
            self.replies.get(kind, {})[site] = unpack(reply.content)
            yield reply

    def sum(self, fine=False):
        results = []

        def main(grid):
            channel = SecureChannel.over(Channel.connect(grid, {}), self.settings)
            self.notes = channel.notes
            with patch.object(Update, "high_precision", fine):
                results.append(channel.sum(Update(round=1)).arrays)

        run_in_process(main, self)
        return results[0]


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


def test_a_masked_message_is_uniform_and_new_each_time(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(primitives, "new_seed", lambda: rng.bytes(32).hex())
    federation = Federation(tmp_path, [{"x": np.full(40_000, 0.5), "y": np.zeros(40_000)}] * 3)
    messages = []
    for _ in range(2):
        assert (federation.sum()["x"] == 1.5).all()
        messages.append([federation.replies["train"][site][0] for site in range(3)])
    (first, second, third), (again, _, _) = messages
    everyone = first["x"] + second["x"] + third["x"]  # The self masks are still on it.
    for words in (first["x"], first["x"] - first["y"], first["x"] - again["x"], everyone):
        for octets in words.view(np.uint8).reshape(-1, 8).T:
            assert stats.chisquare(np.bincount(octets, minlength=256)).pvalue > 1e-4
    assert not list(tmp_path.glob("*.json"))


def assert_recovers(folder, sites, drops):
    federation = Federation(folder, powers(sites), drops)
    total = federation.sum()
    added = [i for i in range(sites) if drops.get(i, PHASES[3]) == PHASES[3]]
    assert total["x"].tolist() == [sum(2**i for i in added), -sum(2.0**-i for i in added)]
    assert total["n"] == sum(10**i for i in added)
    assert sorted(note.split("'")[1] for note in federation.notes) == [
        f"s{i}" for i in sorted(drops)
    ]


@pytest.mark.parametrize("phase", PHASES)
def test_any_dropout_of_five_gives_the_survivors_sum(tmp_path, phase):
    for site in range(5):
        assert_recovers(tmp_path, 5, {site: phase})


@pytest.mark.slow
@pytest.mark.parametrize("first", PHASES)
def test_any_two_phases_of_dropouts_among_ten(tmp_path, first):
    rng = np.random.default_rng(PHASES.index(first))
    for second in PHASES:
        one, other = rng.choice(10, 2, replace=False).tolist()
        assert_recovers(tmp_path, 10, {one: first, other: second})


@pytest.mark.slow
@pytest.mark.parametrize("phase", sweep(PHASES, ["query.unmask"]))
def test_every_pair_of_dropouts_among_ten(tmp_path, phase, monkeypatch):
    # Each sum draws the same 30 seeds, so that the slow arithmetic on them is done once.
    monkeypatch.setattr(
        primitives, "new_seed", cycle([primitives.new_seed() for _ in range(30)]).__next__
    )
    for name in ("agree", "public_key", "split"):
        monkeypatch.setattr(primitives, name, cache(getattr(primitives, name)))
    for pair in combinations(range(10), 2):
        assert_recovers(tmp_path, 10, dict.fromkeys(pair, phase))


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(("sites", "needed"), [(5, 4), (10, 8)])
def test_below_the_threshold_nothing_is_revealed(tmp_path, phase, sites, needed):
    federation = Federation(tmp_path, powers(sites), dict.fromkeys(range(needed - 1, sites), phase))
    with pytest.raises(
        FedlensError, match=rf"takes {needed} of {sites} sites, and lost s{needed - 1}"
    ):
        federation.sum()
    assert len(federation.replies[PHASES[3]]) == (needed - 1 if phase == PHASES[3] else 0)


def test_a_sum_that_shrinks_to_two_sites_says_so(tmp_path):
    federation = Federation(tmp_path, powers(3), {2: "train"}, threshold=0.6)
    assert federation.sum()["n"] == 11
    assert "each can infer the other's update" in federation.notes[-1]


def test_shares_below_the_threshold_do_not_give_the_seed():
    seed = primitives.new_seed()
    shares = dict(enumerate(primitives.split(seed, 4, 5)))
    for size in (3, 4):
        for places in combinations(shares, size):
            assert (primitives.combine({p: shares[p] for p in places}) == seed) == (size == 4)


def test_the_threshold_is_always_a_strict_majority():
    assert [primitives.sites_needed(0.8, n) for n in (2, 3, 5, 10, 15)] == [2, 3, 4, 8, 12]
    assert [primitives.sites_needed(0.5 + 1e-12, n) for n in (2, 4, 5)] == [2, 3, 3]


def waiting_to_unmask(folder):
    """The first of five sites, which has sent its masked update; and the attempt."""
    federation = Federation(folder, powers(5), {0: PHASES[3]})
    federation.sum()
    attempt = json.loads((folder / "0.json").read_text())["expected"][0]
    return federation.sites[0], attempt


def test_a_site_never_gives_both_kinds_of_share_for_a_peer(tmp_path):
    site, attempt = waiting_to_unmask(tmp_path)
    held = json.loads((tmp_path / "0.json").read_text())["held"]
    assert (tmp_path / "0.json").stat().st_mode & 0o777 == 0o600
    reply = site.unmask({}, {"attempt": attempt, "survivors": json.dumps(list("0123"))})
    expected = {peer: held[peer]["pair" if peer == "4" else "self"] for peer in "01234"}
    assert reply.report == {"shares": json.dumps(expected)}
    restarted = MaskingSite("s0", {}, SecureAggregation(), tmp_path / "0.json")
    for asked in (site, restarted):
        with pytest.raises(FedlensError, match="for a second time"):
            asked.unmask({}, {"attempt": attempt, "survivors": json.dumps(list("01234"))})


@pytest.mark.parametrize(
    ("task", "config", "message"),
    [
        ("unmask", {"survivors": json.dumps(list("012"))}, "3 of 5 sites are left"),
        ("unmask", {"survivors": json.dumps(list("0127"))}, "not that of this sum"),
        ("unmask", {"survivors": "[]", "attempt": "another"}, "out of turn"),
        ("train", {"shares": "{}"}, "for a second time"),
        ("train", {}, "asked of it alone"),
    ],
)
def test_a_site_refuses_what_would_expose_an_update(tmp_path, task, config, message):
    site, attempt = waiting_to_unmask(tmp_path)
    with pytest.raises(FedlensError, match=message):
        site.handlers()[task]({}, {"attempt": attempt} | config)


def test_a_changed_or_misdirected_share_is_refused(tmp_path, monkeypatch):
    honest = primitives.seal
    monkeypatch.setattr(primitives, "seal", lambda key, text, address: honest(key, text, "other"))
    with pytest.raises(FedlensError, match="shares were changed on the way"):
        Federation(tmp_path, powers(3)).sum()


@pytest.mark.parametrize("value", [1.2e10, -1.2e10, np.nan, np.inf, 2**62])
def test_a_value_out_of_range_is_an_error_and_never_clipped(tmp_path, value):
    with pytest.raises(FedlensError, match=r"At site 's1', 'x' holds NaN or a value beyond"):
        Federation(tmp_path, [{"x": np.array([v * value if v else v])} for v in (0, 1, 0)]).sum()


def test_the_whole_range_adds_up_without_wrapping():
    edge = {"x": np.array([1.14e10, -1.14e10, 2.0**-28])}
    words = ring.encode(edge, 28, sites=3)["x"]
    total = ring.decode({"x": words + words + words}, 28, [])
    assert total["x"].tolist() == (3 * edge["x"]).tolist()
