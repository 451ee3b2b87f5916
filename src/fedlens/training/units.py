"""What differential privacy hides: single images, or patients with all their images."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlens.data.patients import patient_numbers
from fedlens.errors import DataError, listed
from fedlens.keystream import Keystream


@dataclass(frozen=True)
class Units:
    of_image: np.ndarray
    """The unit's number for each training image."""

    @classmethod
    def of(cls, rows: pd.DataFrame, unit: str) -> "Units":
        if unit == "image":
            return cls(np.arange(len(rows)))
        if len(unknown := rows.loc[rows["patient"].isna(), "site"]):
            raise DataError(
                f"privacy.dp.unit is patient, and {len(unknown):,} training image(s) from "
                f"{listed(unknown.unique().tolist())} have no patient id. Give ids with a label "
                "sheet or the site's patient_pattern, or set the unit to image."
            )
        return cls(patient_numbers(rows).to_numpy())

    def __len__(self) -> int:
        return int(self.of_image.max(initial=-1)) + 1

    def sample(self, rate: float, secret: Keystream) -> np.ndarray:
        """Each unit takes part with this chance, and then with one of its images."""
        sizes = np.bincount(self.of_image)
        drawn = secret.uniform(len(sizes)) < rate
        places = sizes.cumsum() - sizes + secret.below(sizes)
        return np.argsort(self.of_image, kind="stable")[places[drawn]]
