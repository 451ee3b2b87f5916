"""A site under differential privacy: all that it sends of its training images is paid for."""

import hashlib
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fedlens.errors import FederationError
from fedlens.federation.site import Site
from fedlens.federation.statistic import ChargedReply, Report, Statistic, require_finite
from fedlens.models.checkpoint import Arrays
from fedlens.params.privacy import DifferentialPrivacy
from fedlens.params.schedule import plan_round
from fedlens.privacy.accounting import Charge, epsilon_of
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.noise import Keystream, clipped
from fedlens.privacy.spending import Spending, Units, plan_spending
from fedlens.seeds import derive_key


class PrivateSite(Site):
    is_private = True

    def __init__(self, dp: DifferentialPrivacy, ledger: Ledger, *site: Any) -> None:
        super().__init__(*site)
        self.dp, self.ledger = dp, ledger
        self.units = Units.of(self.train.rows, dp.unit)

    @cached_property
    def spending(self) -> Spending:
        return plan_spending(
            self.params, self.dp, len(self.units), self.name, self.ledger.carried_over
        )

    @property
    def paid_rounds(self) -> set[int]:
        return {entry["round"] for entry in self.ledger.entries}

    def account(self) -> Report:
        """Return what it has spent so far."""
        entries = self.ledger.entries
        return {
            "epsilon": epsilon_of(self.ledger.charges, self.dp.delta),
            "noise_multiplier": self.spending.epoch.noise_multiplier,
            "sample_rate": self.spending.epoch.sample_rate,
            "steps": sum(entry["steps"] for entry in entries if entry["round"]),
            "units": len(self.units),
        }

    def noisy_sum(self, request: Statistic, terms: np.ndarray, bound: float) -> ChargedReply:
        """Spend the run's budget on the sum of one term for each training image, as `sum`.

        One image of each unit counts, and its term is shortened to the length `bound`.
        """
        terms = np.asarray(terms, float)
        if terms.shape[:1] != (len(self.train),) or not 0 < bound < math.inf:
            raise FederationError(
                f"'{request.name}' must give noisy_sum one term for each training image, not yet "
                "added up, and a bound above 0."
            )
        charge, secret = self.round_charge(1), self.secret(request.position, 1)

        def answer() -> Arrays:
            rows = terms[self.units.sample(1.0, secret)].reshape(len(self.units), -1)
            total = clipped(rows, bound).sum(axis=0).reshape(terms.shape[1:])
            return {"sum": total + charge.noise_multiplier * bound * secret.normal(total.shape)}

        task = request.task()
        given = task.arrays | {"fields": np.array(repr(task.config))}
        return self.charged(task.name, 1, given, charge, answer)

    def charged(
        self, task: str, number: int, given: Arrays, charge: Charge, answer: Callable[[], Arrays]
    ) -> ChargedReply:
        """Pay for an answer before it leaves. The same request again gets it for nothing."""
        request = _digest(number, given)
        if (arrays := self.ledger.paid_reply(task, request)) is None:
            if not self.affords(charge):
                raise FederationError(
                    f"Site '{self.name}' cannot answer '{task}' within its budget of epsilon. "
                    "Ask a site for one update or noisy sum in a round, or set "
                    "privacy.dp.noise_multiplier and leave privacy.dp.epsilon out."
                )
            try:
                arrays = require_finite(answer(), self.name)
            except FederationError:  # That noisy steps have diverged is a release too.
                self.ledger.pay(task, number, "diverged", charge, {})
                raise
            self.ledger.pay(task, number, request, charge, arrays)
        return ChargedReply(arrays, {"epsilon": self.spending.spent(self.ledger.charges, self.dp)})

    def affords(self, charge: Charge) -> bool:
        charges = [*self.ledger.charges, charge]
        spent = self.spending.spent(charges, self.dp)
        return spent <= (self.dp.budget or math.inf) and self.ledger.admits(charges)

    def round_charge(self, number: int) -> Charge:
        in_rounds = self.params.train.in_rounds
        return self.spending.round(plan_round(self.params, number).local_epochs if in_rounds else 1)

    def secret(self, position: int, number: int) -> Keystream:
        seeded = derive_key(self.params.seed, position, number, "privacy")
        return Keystream(seeded if self.dp.reproducible else None)


def _digest(number: int, arrays: Arrays) -> str:
    digest = hashlib.sha256(str(number).encode())
    for key in sorted(arrays):
        digest.update(key.encode())
        digest.update(arrays[key].tobytes())
    return digest.hexdigest()[:32]
