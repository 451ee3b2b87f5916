"""A site's patients and images in a few rounded figures, to compare sites by and for Table 1."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from pydantic import Field

from fedlens.data.images.store import ImageStore, image_refs
from fedlens.data.names import word
from fedlens.data.traits import AGE, ages, traits
from fedlens.storage.records import Record
from fedlens.targets.target import Target

CLASSES, IMAGES = "classes", "images"
"""What a profile can describe, beside the columns of a sheet."""
_IMAGES_TO_MEASURE, _GREY_STEP = 100, 5


class Profile(Record):
    """Each count is of patients, rounded to the site's minimum count and left out below it."""

    patients: int
    is_held_out: bool
    """Whether it is of the held-out patients alone, as under DP."""
    classes: dict[str, int] = Field(default_factory=dict)
    traits: dict[str, dict[str, int]] = Field(default_factory=dict)
    quartiles: dict[str, tuple[float, float, float]] = Field(default_factory=dict)
    """Of the age, and of a predicted number."""
    images: dict[str, int] = Field(default_factory=dict)
    """The medians of the longer `side`, and of the `brightness` and `contrast` in grey levels."""

    def __str__(self) -> str:
        parts = [
            f"by {name}, {', '.join(f'{count} {value}' for value, count in counts.items())}"
            for name, counts in ({"class": self.classes} | self.traits).items()
            if counts
        ]
        parts += [
            f"a median {name} of {middle:g}" for name, (_, middle, _) in self.quartiles.items()
        ]
        parts += [f"a median image {name} of {value}" for name, value in self.images.items()]
        whose = f"{self.patients} {'held-out ' * self.is_held_out}patients"
        return f"rounded figures of {whose}: {'; '.join(parts) or 'none'}"


def profile_of(
    rows: pd.DataFrame,
    target: Target,
    store: ImageStore,
    described: Collection[str],
    least: int,
    is_held_out: bool,
) -> Profile | None:
    """Describe what `described` names of these rows; None if that is nothing."""
    groups, names = rows["group"], set(map(word, described))
    if not names or groups.nunique() < least:
        return None

    def counted(marks: dict[str, pd.Series]) -> dict[str, int]:
        sizes = {value: groups[has].nunique() for value, has in marks.items()}
        return {value: _rounded(size, least) for value, size in sizes.items() if size >= least}

    numbers = {AGE: ages(rows)} if AGE in names else {}
    marks = {}
    if CLASSES in names and target.kind == "number":
        numbers["label"] = rows["label"].astype(float)
    elif CLASSES in names:
        marks = {name: has > 0 for name, has in target.marks(rows).items()}
    by_patient = {name: values.groupby(groups).mean().dropna() for name, values in numbers.items()}
    by_value = {
        name: counted({value: values == value for value in sorted(values.dropna().unique())})
        for name, values in traits(
            rows, (one for one in described if one not in (CLASSES, IMAGES))
        ).items()
    }
    return Profile(
        patients=_rounded(groups.nunique(), least),
        is_held_out=is_held_out,
        classes=counted(marks),
        traits={name: counts for name, counts in by_value.items() if counts},
        # With fewer, a quartile would be the value of one of the most unusual patients.
        quartiles={n: _quartiles(v) for n, v in by_patient.items() if len(v) >= 4 * least},
        images=_usual_image(rows, store) if IMAGES in names else {},
    )


def _rounded(value: float, step: int) -> int:
    return step * int(value / step + 0.5)


def _quartiles(values: pd.Series) -> tuple[float, float, float]:
    low, middle, high = (float(f"{value:.2g}") for value in values.quantile([0.25, 0.5, 0.75]))
    return low, middle, high


def _usual_image(rows: pd.DataFrame, store: ImageStore) -> dict[str, int]:
    sample = image_refs(rows.sort_values("digest").head(_IMAGES_TO_MEASURE))
    greys = [store.get(case.images[0]).mean(axis=-1) for case in sample]
    return {
        "side": int(float(f"{rows[['width', 'height']].max(axis=1).median():.2g}")),
        "brightness": _rounded(float(np.median([grey.mean() for grey in greys])), _GREY_STEP),
        "contrast": _rounded(float(np.median([grey.std() for grey in greys])), _GREY_STEP),
    }
