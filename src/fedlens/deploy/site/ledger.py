"""One ledger for all of a site's runs, under its ceiling."""

from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from fedlens.deploy.site.folder import Policy
from fedlens.deploy.site.policy import refuse
from fedlens.params.privacy import EPSILON_TO_SPARE, DifferentialPrivacy
from fedlens.privacy.accounting import Charge, epsilon_of, gaussian_noise
from fedlens.privacy.ledger import FORMAT_VERSION, Ledger
from fedlens.privacy.spending import Spending
from fedlens.storage.files import read_entry, write_document, writing

_TRAINED = "trained.json"


class SiteLedger(Ledger):
    def __init__(self, folder: Path, policy: Policy, run_id: str = "", unit: str = "") -> None:
        super().__init__(folder, {"run": run_id, "unit": unit})
        self._policy = policy

    def total(self, charges: Iterable[Charge] = (), quick: bool = False) -> float:
        """Epsilon over all runs, if this one came to these charges."""
        others = [entry for entry in self.all_entries if entry["run"] != self._marks["run"]]
        together = [*self.charges_of(others), *charges]
        return epsilon_of(together, self._policy.delta, quick) if together else 0.0

    def admits(self, charges: list[Charge]) -> bool:
        if (ceiling := self._policy.ceiling) is None:
            return True
        return self.total(charges, quick=True) <= ceiling or self.total(charges) <= ceiling

    def epsilon_left(self) -> float | None:
        """Return the most that a new run may spend under the ceiling, if there is one."""
        if (ceiling := self._policy.ceiling) is None or not self.all_entries:
            return ceiling

        def is_too_much(hundredths: int) -> bool:
            noise = gaussian_noise(hundredths / 100 / EPSILON_TO_SPARE, self._policy.delta)
            return not self.admits([Charge(noise, 1, 1)])

        return bisect_left(range(1, int(100 * ceiling) + 1), True, key=is_too_much) / 100

    def require_room(self, dp: DifferentialPrivacy, spending: Spending) -> None:
        if self._policy.ceiling and any(e["unit"] != dp.unit for e in self.all_entries):
            refuse("cannot add epsilon of two units", "Set privacy.dp.unit as in the earlier runs")
        charges = spending.whole_run
        if dp.noise_multiplier and dp.budget:  # Such a run stops by itself, at either limit.
            charges = [*charges[:-1], spending.epoch]
        if not self.admits(charges):
            refuse(
                f"caps epsilon at {self._policy.ceiling:g} over all runs. Earlier runs "
                f"have spent {self.total():.3g}, and this one would make it "
                f"{self.total(charges):.3g}",
                "Ask for a lower privacy.dp.epsilon, have its staff raise policy.epsilon_ceiling",
            )

    def require_entries_of(self, runs: set[str]) -> None:
        """Refuse a ledger that lacks any of `runs`, which the site has recorded as paid for."""
        if runs - {entry["run"] for entry in self.all_entries}:
            refuse(
                "caps epsilon over all runs, and its ledger lacks some that it has paid for",
                "Restore its ledger folder from the newest copy",
            )

    def require_untrained(self, rows: pd.DataFrame) -> None:
        """Held-out figures carry no noise, so another split would get round the ledger."""
        held_out = rows.loc[rows["split"] != "train", "digest"]
        if self._policy.demands_dp and held_out.isin(self._trained).any():
            refuse(
                "lets no image that has trained be scored without noise, and this split would",
                "Use the data.split of the earlier runs, pin the split in site.yaml",
            )

    def note_trained(self, rows: pd.DataFrame) -> None:
        self.open()
        digests = {*self._trained, *rows.loc[rows["split"] == "train", "digest"]}
        with writing(self._folder):
            write_document(self._folder / _TRAINED, FORMAT_VERSION, {"digests": sorted(digests)})

    @property
    def _trained(self) -> list[str]:
        file = self._folder / _TRAINED
        return read_entry(file, FORMAT_VERSION, "digests", list) if file.exists() else []
