"""A site under differential privacy: all that it sends of its training images is paid for."""

import hashlib
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np

from fedlens.errors import FederationError
from fedlens.federation.client import Site
from fedlens.federation.tasks import TASKS, Cost
from fedlens.models.checkpoint import Arrays
from fedlens.params.privacy import DifferentialPrivacy
from fedlens.params.schedule import RoundPlan, plan_round
from fedlens.privacy.accounting import Charge, epsilon_of
from fedlens.privacy.dp_sgd import noisy_feature_sum, public_scale, train_privately
from fedlens.privacy.keystream import Keystream
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.spending import Spending, Units, plan_spending
from fedlens.seeds import derive_key
from fedlens.strategies.protocol import WEIGHT, Handlers, Reply, Report
from fedlens.training.local_round import LocalRound, LocalRule


class PrivateSite(Site):
    def __init__(self, dp: DifferentialPrivacy, ledger: Ledger, *site: Any) -> None:
        super().__init__(*site)
        self._dp, self.ledger = dp, ledger
        self._units = Units.of(self._rows[self._rows["split"] == "train"], dp.unit)

    @cached_property
    def spending(self) -> Spending:
        return plan_spending(self._params, self._dp, len(self._units), self.name)

    def handlers(self, more: Handlers | None = None) -> Handlers:
        """By the task table. A task to be charged is refused until it has a handler here."""
        charged = {"moments": self.moments, "train": self.train}
        return {
            task: charged.get(task, partial(self._refuse, task))
            if TASKS[task].cost in (Cost.CHARGED, Cost.REFUSED)
            else handler
            for task, handler in {**super().handlers(more), "budget": self.budget}.items()
        }

    def account(self) -> Report:
        """What it has spent so far."""
        entries = self.ledger.entries
        return {
            "epsilon": epsilon_of(self.ledger.charges, self._dp.delta),
            "noise_multiplier": self.spending.epoch.noise_multiplier,
            "sample_rate": self.spending.epoch.sample_rate,
            "steps": sum(entry["steps"] for entry in entries if entry["task"] == "train"),
            "units": len(self._units),
        }

    def budget(self, arrays: Arrays, config: Report) -> Reply:
        """Whether it can train in this round."""
        number = int(config["round"])
        paid = any((e["task"], e["round"]) == ("train", number) for e in self.ledger.entries)
        return Reply(report={"can_train": int(paid or self._affords(self._round_charge(number)))})

    def moments(self, arrays: Arrays, config: Report) -> Reply:
        if (charge := self.spending.centring) is None:
            self._refuse("moments")
        return self._charged("moments", 0, arrays, charge, lambda: self._sum(charge, config))

    def train(self, arrays: Arrays, config: Report) -> Reply:
        number, train = int(config["round"]), super().train
        charge = self._round_charge(number)
        return self._charged("train", number, arrays, charge, lambda: train(arrays, config).arrays)

    def _optimise(self, rule: LocalRule, local: LocalRound, plan: RoundPlan, place: int) -> Report:
        charge, secret = self._round_charge(plan.number), self._secret(place, plan.number)
        examples, units = self._train, self._units
        train_privately(
            self._engine, rule, local, examples, self._params, plan, units, charge, secret
        )
        return {}  # The training loss has no noise, so it stays here.

    def _sum(self, charge: Charge, config: Report) -> Arrays:
        levels, network = self._load({}, 1, {}).levels, self._engine.network
        secret, count = self._secret(int(config["position"]), 0), len(self._units)
        scale = public_scale(network)
        images = [self._train.images[row] for row in self._units.sample(1.0, secret)]
        batches = (batch.cpu().numpy() for batch in self._engine.features(images))
        total, variance = noisy_feature_sum(
            batches, scale, network.frozen_columns(levels), charge.noise_multiplier, secret
        )
        sums = {"first": total, "log_scale": np.log(scale) * count, "noise": np.array(variance)}
        return self._finite(sums | {WEIGHT: np.array(count)}).arrays

    def _charged(
        self, task: str, number: int, given: Arrays, charge: Charge, answer: Callable[[], Arrays]
    ) -> Reply:
        request = _digest(number, given)
        if (arrays := self.ledger.paid_reply(task, request)) is None:
            if not self._affords(charge):
                raise FederationError(
                    f"Site '{self.name}' cannot answer '{task}' within its budget of epsilon. "
                    "Ask each site to train once in a round, or set "
                    "privacy.dp.noise_multiplier and leave privacy.dp.epsilon out."
                )
            self.ledger.pay(task, number, request, charge, arrays := answer())
        return Reply(arrays, {"epsilon": self.spending.spent(self.ledger.charges, self._dp)})

    def _affords(self, charge: Charge) -> bool:
        charges = [*self.ledger.charges, charge]
        spent = self.spending.spent(charges, self._dp)
        return spent <= (self._dp.budget or math.inf) and self.ledger.admits(charges)

    def _round_charge(self, number: int) -> Charge:
        return self.spending.round(plan_round(self._params, number).local_epochs)

    def _secret(self, position: int, number: int) -> Keystream:
        seeded = derive_key(self._params.seed, position, number, "privacy")
        return Keystream(seeded if self._dp.reproducible else None)

    def _refuse(self, task: str, *message: object) -> NoReturn:
        raise FederationError(
            f"Site '{self.name}' refuses '{task}': the answer would leave with no noise. Use a "
            "strategy that does not ask for it, or turn privacy.dp off."
        )


def _digest(number: int, arrays: Arrays) -> str:
    digest = hashlib.sha256(str(number).encode())
    for key in sorted(arrays):
        digest.update(key.encode())
        digest.update(arrays[key].tobytes())
    return digest.hexdigest()[:32]
