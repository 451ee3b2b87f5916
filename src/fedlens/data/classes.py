"""Which classes there are, in what order, and which of them is positive."""

import re
from collections.abc import Collection, Sequence

from fedlens.errors import DataError, listed, suggest
from fedlens.params.data import Data

_NEGATIVE = re.compile(r"benign|normal|healthy|negative|control|non.|not?(\b|_)", re.IGNORECASE)


def require_known(relabel: Collection[str], found: Collection[str], key: str) -> None:
    for label in relabel:
        if label not in found:
            raise DataError(
                f"{key} names the class '{label}', which no image has. "
                f"{suggest(label, sorted(found))}"
            )


def choose_classes(found: Collection[str], data: Data) -> tuple[str, ...]:
    if len(found) < 2:
        raise DataError(
            f"All images have one class, '{listed(list(found))}', and training needs two. Name "
            "the folder that holds one folder for each class, or check data.relabel."
        )
    if data.classes is None:
        return tuple(sorted(found))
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
