"""What a site plans to spend: its units, their sampling rate, and the noise that a run allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from fedlens.data.groups import patient_numbers
from fedlens.errors import DataError, ParamsError, listed
from fedlens.params import Params
from fedlens.params.privacy import LESION_SHARE, DifferentialPrivacy
from fedlens.params.schedule import centres_features, plan_round
from fedlens.privacy.accounting import Charge, epsilon_of, gaussian_noise, least_noise
from fedlens.privacy.noise import Keystream

_ROOM = 0.98
"""With more of its budget spent, a run would add nothing but noise."""


@dataclass(frozen=True)
class Units:
    """What differential privacy hides: groups or patients with all their images, or images."""

    of_image: np.ndarray
    """The unit's number for each training image."""

    @classmethod
    def of(cls, rows: pd.DataFrame, unit: str) -> "Units":
        if unit == "image":
            return cls(pd.factorize(rows.get("image_id", rows.index))[0])  # With its frames.
        if unit == "group":
            return cls(pd.factorize(rows["group"])[0])
        if len(unknown := rows.loc[rows["patient"].isna(), "site"]):
            raise DataError(
                f"privacy.dp.unit is patient, and {len(unknown):,} training image(s) from "
                f"{listed(unknown.unique().tolist())} have no patient id. Give ids with a label "
                "sheet or the site's patient_pattern, or set the unit to group."
            )
        return cls(patient_numbers(rows).to_numpy())

    def __len__(self) -> int:
        return int(self.of_image.max(initial=-1)) + 1

    def sample(self, rate: float, secret: Keystream) -> np.ndarray:
        """Draw each unit with this chance, and then one of its images."""
        sizes = np.bincount(self.of_image)
        drawn = secret.uniform(len(sizes)) < rate
        places = sizes.cumsum() - sizes + secret.below(sizes)
        return np.argsort(self.of_image, kind="stable")[places[drawn]]


@dataclass(frozen=True)
class Spending:
    epoch: Charge
    centring: Charge | None
    epochs: int
    lesion: Charge | None = None
    earlier: tuple[Charge, ...] = ()

    def round(self, local_epochs: int) -> Charge:
        return self.epoch._replace(steps=self.epoch.steps * local_epochs)

    def spent(self, charges: list[Charge], dp: DifferentialPrivacy) -> float:
        """Return a bound on their epsilon, which is tight wherever that decides about the budget.

        A tight one takes a second, which in every round would be most of a run.
        """
        bound, plan = epsilon_of(charges, dp.delta, quick=True), self.whole_run
        steps = sum(charge.steps for charge in charges if charge[:2] == self.epoch[:2])
        others = [charge for charge in charges if charge[:2] != self.epoch[:2]]
        if steps <= plan[-1].steps and others == plan[:-1][: len(others)]:
            bound = min(bound, epsilon_of(plan, dp.delta))
        return bound if bound <= (dp.budget or math.inf) else epsilon_of(charges, dp.delta)

    @property
    def before_training(self) -> list[Charge]:
        return [*self.earlier, *filter(None, [self.lesion, self.centring])]

    @property
    def whole_run(self) -> list[Charge]:
        return [*self.before_training, self.round(self.epochs)]


def plan_spending(
    params: Params, dp: DifferentialPrivacy, units: int, site: str, earlier: Sequence[Charge] = ()
) -> Spending:
    """Plan a site's spending as if it were drawn for every round."""
    epochs = [plan_round(params, n).local_epochs for n in range(1, params.train.last_round + 1)]
    batches = math.ceil(units / params.train.batch_size)
    if not params.train.in_rounds:  # One release of all units.
        epochs, batches = [1], 1
    shares = (
        dp.centring * centres_features(params),
        LESION_SHARE * ("lesion" in params.model.features and not params.train.keeps_the_head),
    )
    if earlier and dp.budget and (spent := epsilon_of(earlier, dp.delta)) > _ROOM * dp.budget:
        raise ParamsError(
            f"At site '{site}', the run in train.start_from has spent epsilon {spent:.3g}, and "
            f"privacy.dp.epsilon, {dp.budget:g}, is for both runs together. Raise it."
        )
    if earlier and any(shares):
        raise ParamsError(
            "Under DP, a closed-form head needs a fresh start. Leave train.start_from out."
        )
    spending = _plan(dp, batches, sum(epochs), tuple(earlier), *shares)
    if dp.budget and dp.noise_multiplier:
        first = epsilon_of([*spending.before_training, spending.round(epochs[0])], dp.delta)
        if first > dp.budget:
            raise ParamsError(
                f"At site '{site}', one round costs epsilon {first:.3g}, and the budget is "
                f"{dp.budget:g}. Raise privacy.dp.noise_multiplier or privacy.dp.epsilon, or leave "
                "one of them out."
            )
    return spending


@lru_cache(1024)
def _plan(
    dp: DifferentialPrivacy, batches: int, epochs: int, earlier: tuple[Charge, ...], *shares: float
) -> Spending:
    def training(noise: float) -> Charge:
        return Charge(noise, 1 / batches, batches * epochs)

    noise = dp.noise_multiplier
    whole = gaussian_noise(
        dp.budget or epsilon_of([training(noise or 0)], dp.delta, quick=True), dp.delta
    )
    # Gaussian releases add up in 1 / noise², so that is what the share is of.
    centring, lesion = (Charge(whole / share**0.5, 1.0, 1) if share else None for share in shares)
    if noise is None:
        noise = least_noise(
            lambda tried: epsilon_of(
                filter(None, [*earlier, centring, lesion, training(tried)]), dp.delta
            ),
            dp.budget or 0,
            guess=max(whole * (epochs / batches / (1 - sum(shares))) ** 0.5, 0.5),
        )
    return Spending(Charge(noise, 1 / batches, batches), centring, epochs, lesion, earlier)
