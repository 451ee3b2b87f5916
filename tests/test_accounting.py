"""Epsilon against Google's dp-accounting, and the ledger."""

import numpy as np
import pytest

from fedlens import FedlensError, load_params
from fedlens.privacy import ledger as ledger_module
from fedlens.privacy.accounting import Charge, epsilon_of, gaussian_noise
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.spending import plan_spending
from tests.helpers import independent_epsilon

ANY_DATA = {"data": {"sites": {"a": "images"}}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("charges", "delta"),
    [
        ([Charge(8.0, 1.0, 60)], 1e-5),
        ([Charge(9.0, 1.0, 1), Charge(30.0, 1.0, 60)], 1e-7),
        ([Charge(1.1, 0.01, 2000)], 1e-5),
        ([Charge(1.0, 0.1, 30)] * 20, 1e-5),
        ([Charge(9.0, 1.0, 1), Charge(3.0, 0.1, 600)], 1e-5),
        ([Charge(40.0, 0.5, 120)], 1e-6),
        ([Charge(0.7, 0.25, 4)], 1e-3),
    ],
)
def test_epsilon_agrees_with_an_independent_accountant(charges, delta):
    theirs = independent_epsilon(charges, delta)
    assert 0.999 * theirs <= epsilon_of(charges, delta) <= 1.01 * theirs


def test_the_ends_of_the_range():
    assert epsilon_of([], 1e-5) == 0
    assert epsilon_of([Charge(1e6, 1.0, 1)], 1e-5) == 0
    assert (
        1000 < epsilon_of([Charge(0.1, 1.0, 60)], 1e-5) < epsilon_of([Charge(0.1, 0.5, 999)], 1e-5)
    )
    assert gaussian_noise(1, 1e-5) == pytest.approx(3.7306, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "batch"), [(0.1, 1024), (8, 1024), (1, 32), (8, 100)])
def test_the_planned_noise_spends_the_budget_and_no_more(epsilon, batch):
    stages = [{"from_round": 4, "local_epochs": 1}]
    settings = {"rounds": 6, "batch_size": batch, "stages": stages}
    params = load_params(ANY_DATA, {"privacy.dp.epsilon": epsilon, "train": settings})
    spending = plan_spending(params, params.privacy.dp, 300, "a")
    batches = -(-300 // batch)
    assert spending.epoch[1:] == (1 / batches, batches)
    charges = [spending.centring, spending.round(3 * 3 + 3 * 1)]
    assert 0.98 * epsilon < independent_epsilon(charges, 1e-5) <= epsilon
    if batches == 1:
        mean, steps = (charge.steps / charge.noise_multiplier**2 for charge in charges)
        assert mean / (mean + steps) == pytest.approx(0.15, abs=0.002)


@pytest.mark.slow
def test_the_running_bound_is_never_too_low_and_sees_what_was_not_planned():
    params = load_params(
        ANY_DATA, {"privacy.dp.epsilon": 2, "train": {"rounds": 2, "batch_size": 100}}
    )
    dp = params.privacy.dp
    spending = plan_spending(params, dp, 300, "a")
    mean, one_round = spending.centring, spending.round(3)
    for charges, affordable in [
        ([mean, one_round], True),
        ([mean, one_round, one_round], True),
        ([mean, one_round, one_round, spending.epoch], False),
        ([mean, mean, one_round, one_round], False),
    ]:
        assert independent_epsilon(charges, 1e-5) <= spending.spent(charges, dp)
        assert (spending.spent(charges, dp) <= 2) == affordable


def test_a_ledger_resends_what_was_paid_for_and_only_that(tmp_path, monkeypatch):
    charge, reply = Charge(2.0, 0.5, 4), {"x": np.ones(3)}
    Ledger(tmp_path).pay("train", 1, "first", charge, reply)
    ledger = Ledger(tmp_path)
    assert ledger.paid_reply("train", "first")["x"].tolist() == [1, 1, 1]
    assert ledger.paid_reply("train", "second") is None

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ledger_module, "write_document", interrupt) or ledger.pay(
            "train", 2, "second", charge, reply
        )
    assert (ledger.paid_reply("train", "second"), ledger.charges) == (None, [charge])

    ledger.pay("train", 2, "second", charge, reply)
    assert ledger.paid_reply("train", "first") is None
    ledger.pay("train", 1, "first", charge, reply)
    assert ledger.charges == [charge] * 3


def interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.parametrize("content", [None, "", '{"format_version": 1, "entries": [{}]}'])
def test_a_lost_or_damaged_ledger_is_no_fresh_start(tmp_path, content):
    ledger = Ledger(tmp_path / "ledger")
    ledger.pay("train", 1, "first", Charge(2.0, 0.5, 4), {"x": np.ones(3)})
    file = tmp_path / "ledger" / "ledger.json"
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(FedlensError, match="damaged"):
        epsilon_of(ledger.charges, 1e-5)
