"""Which classes there are, in what order, and which of them is positive."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import pandas as pd

from fedlens.data.names import same_name
from fedlens.errors import DataError, listed, suggest
from fedlens.params.data import Data

_NEGATIVE = re.compile(r"benign|normal|healthy|negative|control|non.|not?(\b|_)", re.IGNORECASE)


def relabelled(
    rows: pd.DataFrame, mapping: Mapping[str, str | None], key: str | None
) -> pd.DataFrame:
    """Without the dropped classes. With a `key` to blame, each class of the mapping must exist."""
    if key:
        require_known(mapping, set(rows["label"]), key)
    by_name = {same_name(old): new for old, new in mapping.items()}
    new = {label: by_name.get(same_name(label), label) for label in rows["label"].unique()}
    return rows.assign(label=rows["label"].map(new).astype("str")).dropna(subset="label")


def one_spelling(names: pd.Series, preferred: Iterable[str | None] = ()) -> pd.Series:
    """`Benign` and `benign` are one name: the params' spelling of it, or else the commonest."""
    counts = names.value_counts()
    spelling: dict[str, str] = {}
    for name in (
        *filter(None, preferred),
        *sorted(counts.index, key=lambda n: (-counts[n], n.swapcase())),
    ):
        spelling.setdefault(same_name(name), name)
    return names.map({name: spelling[same_name(name)] for name in counts.index})


def require_known(labels: Collection[str], found: Collection[str], key: str) -> None:
    for label in labels:
        if same_name(label) not in map(same_name, found):
            raise DataError(
                f"{key} names the class '{label}', which no image has. "
                f"{suggest(label, sorted(found))}"
            )


def choose_classes(found: Collection[str], data: Data) -> tuple[str, ...]:
    if len(found) < 2:
        raise DataError(
            f"All images have one class, '{listed(list(found))}', and training needs two. Name "
            "the folder that holds one folder for each class, give a label sheet (LABELS=), or "
            "check data.relabel."
        )
    if data.classes is None:
        return tuple(sorted(found, key=str.casefold))
    if unlisted := sorted(set(found) - set(data.classes)):
        raise DataError(
            f"data.classes leaves out {listed(unlisted)}. List every class, or merge or drop "
            f"one with data.relabel, as in {{{unlisted[0]}: null}}."
        )
    require_known(data.classes, found, "data.classes")
    return data.classes


def choose_positive(classes: Sequence[str], asked: str | None) -> str | None:
    """Of two classes, the one that does not sound healthy, or else the second."""
    if asked is not None:
        require_known([asked], classes, "data.positive")
        return asked
    if len(classes) > 2:
        return None
    suspects = [name for name in classes if not _NEGATIVE.match(name)]
    return suspects[-1] if suspects else classes[1]
