"""A site under differential privacy: all that it sends of its training images is paid for."""

import hashlib
import json
import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch

from fedlens.data.images.augment import masks_in_views
from fedlens.data.images.store import image_refs
from fedlens.errors import FederationError
from fedlens.federation.client import Site
from fedlens.federation.tasks import TASKS, Cost, Reads
from fedlens.models.checkpoint import Arrays
from fedlens.params.privacy import DifferentialPrivacy
from fedlens.params.schedule import Levels, RoundPlan, plan_round, uses_rings
from fedlens.privacy.accounting import Charge, epsilon_of
from fedlens.privacy.dp_sgd import train_privately
from fedlens.privacy.keystream import Keystream
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.noisy_sums import (
    noisy_class_sums,
    noisy_feature_sum,
    noisy_lesion_sums,
    public_scale,
)
from fedlens.privacy.spending import Spending, Units, plan_spending
from fedlens.seeds import derive_key
from fedlens.strategies.closed_form import head_inputs
from fedlens.strategies.protocol import WEIGHT, Handlers, Reply, Report
from fedlens.training.local_round import LocalRound, LocalRule


class PrivateSite(Site):
    def __init__(self, dp: DifferentialPrivacy, ledger: Ledger, *site: Any) -> None:
        super().__init__(*site)
        self._dp, self.ledger = dp, ledger
        self._units = Units.of(self._split("train"), dp.unit)

    @cached_property
    def spending(self) -> Spending:
        return plan_spending(
            self._params, self._dp, len(self._units), self.name, self.ledger.carried_over
        )

    def handlers(self, more: Handlers | None = None) -> Handlers:
        """By the task table. A task to be charged is refused until it has a handler here."""
        charged = {
            "noisy_lesion_sums": self.noisy_lesion_sums,
            "moments": self.moments,
            "noisy_products": self.noisy_products,
            "train": self.train,
        }
        return {
            task: charged.get(task, partial(self._refuse, task))
            if TASKS[task].cost in (Cost.CHARGED, Cost.REFUSED)
            else handler
            for task, handler in {
                **super().handlers(more),
                **charged,
                "budget": self.budget,
            }.items()
        }

    def account(self) -> Report:
        """What it has spent so far."""
        entries = self.ledger.entries
        return {
            "epsilon": epsilon_of(self.ledger.charges, self._dp.delta),
            "noise_multiplier": self.spending.epoch.noise_multiplier,
            "sample_rate": self.spending.epoch.sample_rate,
            "steps": sum(entry["steps"] for entry in entries if entry["round"]),
            "units": len(self._units),
        }

    def budget(self, arrays: Arrays, config: Report) -> Reply:
        """Whether it can train in this round, and with how much noise on how many units."""
        number, noise = int(config["round"]), self.spending.epoch.noise_multiplier
        can = number in self._paid_rounds or self._affords(self._round_charge(number))
        report: Report = {"noise_multiplier": noise, "units": len(self._units)}
        return Reply(report={"can_train": int(can)} | report)

    def parts(self, task: str, config: Report) -> list[bool]:
        """Its noise adds to every part, and its training labels must not show."""
        return [True] if TASKS[task].reads is Reads.TRAINING else super().parts(task, config)

    def noisy_lesion_sums(self, arrays: Arrays, config: Report) -> Reply:
        if (charge := self.spending.lesion) is None:
            self._refuse("noisy_lesion_sums")

        def answer() -> Arrays:
            self._load({}, 1, {})
            secret = self._secret(int(config["position"]), -1)
            rows = self._split("train").iloc[self._units.sample(1.0, secret)]
            has_mask = rows["masks"].notna()
            rows = pd.concat([rows[has_mask], rows[~has_mask]])
            masks = masks_in_views(rows[: has_mask.sum()], self._params.data.image, range(1))
            patches = self._engine.patches([(image, 0) for image in image_refs(rows)])
            channels, examples = self._engine.network.lesion_channels, zip_longest(patches, masks)
            sums = noisy_lesion_sums(channels, examples, charge.noise_multiplier, secret)
            return sums | {"units": np.array(len(self._units))}

        return self._charged("noisy_lesion_sums", 0, arrays, charge, answer)

    def noisy_products(self, arrays: Arrays, config: Report) -> Reply:
        if not self._params.train.closed_form_only:
            self._refuse("noisy_products")
        charge, with_products = self._round_charge(1), bool(config["products"])

        def answer() -> Arrays:
            used = np.r_[tuple(self._columns(self._load(arrays, 1, {}).levels))]
            secret = self._secret(int(config["position"]), 1)
            rows = self._units.sample(1.0, secret)
            features = self._engine.features([self._train.images[row] for row in rows])
            inputs = head_inputs(torch.cat(list(features)).cpu().numpy(), arrays)[:, used]
            labelled = (inputs, self._train.labels[rows], len(self._classes))
            return noisy_class_sums(*labelled, with_products, charge.noise_multiplier, secret)

        given = arrays | {"products": np.array(with_products)}
        return self._charged("noisy_products", 1, given, charge, answer)

    def moments(self, arrays: Arrays, config: Report) -> Reply:
        if (charge := self.spending.centring) is None:
            self._refuse("moments")
        return self._charged(
            "moments", 0, arrays, charge, lambda: self._sum(arrays, charge, config)
        )

    def train(self, arrays: Arrays, config: Report) -> Reply:
        number, train = int(config["round"]), super().train
        if self._params.train.closed_form_only:
            self._refuse("train")
        charge = self._round_charge(number)
        reply = self._charged("train", number, arrays, charge, lambda: train(arrays, config).arrays)
        return Reply(reply.arrays, reply.report | self._remembers(number))

    @property
    def _paid_rounds(self) -> set[int]:
        return {entry["round"] for entry in self.ledger.entries}

    def _lost(self, config: Report) -> str:
        trained = json.loads(str(config["trained"])).get(self.name, ())
        unpaid = set(trained) - self._paid_rounds
        return "entries of its privacy ledger" if unpaid else super()._lost(config)

    def _optimise(self, rule: LocalRule, local: LocalRound, plan: RoundPlan, place: int) -> Report:
        charge, secret = self._round_charge(plan.number), self._secret(place, plan.number)
        examples, units = self._train, self._units
        train_privately(
            self._engine, rule, local, examples, self._params, plan, units, charge, secret
        )
        return {}  # The training loss has no noise, so it stays here.

    def _columns(self, levels: Levels) -> list[slice]:
        return self._engine.network.frozen_columns(levels, uses_rings(self._params))

    def _sum(self, arrays: Arrays, charge: Charge, config: Report) -> Arrays:
        levels, network = self._load(arrays, 1, {}).levels, self._engine.network
        secret, count = self._secret(int(config["position"]), 0), len(self._units)
        scale = public_scale(network)
        images = [self._train.images[row] for row in self._units.sample(1.0, secret)]
        batches = (batch.cpu().numpy() for batch in self._engine.features(images))
        total, variance = noisy_feature_sum(
            batches, scale, self._columns(levels), charge.noise_multiplier, secret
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
            try:
                arrays = answer()
            except FederationError:  # That noisy steps have diverged is a release too.
                self.ledger.pay(task, number, "diverged", charge, {})
                raise
            self.ledger.pay(task, number, request, charge, arrays)
        return Reply(arrays, {"epsilon": self.spending.spent(self.ledger.charges, self._dp)})

    def _affords(self, charge: Charge) -> bool:
        charges = [*self.ledger.charges, charge]
        spent = self.spending.spent(charges, self._dp)
        return spent <= (self._dp.budget or math.inf) and self.ledger.admits(charges)

    def _round_charge(self, number: int) -> Charge:
        is_solved = self._params.train.closed_form_only
        return self.spending.round(
            1 if is_solved else plan_round(self._params, number).local_epochs
        )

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
