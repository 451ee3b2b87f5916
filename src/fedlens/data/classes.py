"""Which classes there are, in what order, and which of them is positive."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from fedlens.data.groups import join
from fedlens.data.names import folded, same_name, word, words
from fedlens.errors import DataError, listed, suggest
from fedlens.params.data import Data
from fedlens.progress import log

_HEALTHY = re.compile(
    r"benign|normal|healthy|negative|neg|control|nevus|nevi|naevus|naevi|nv|no|false|0|absent|"
    r"none|nofinding|unremarkable"
)
_DISEASED = re.compile(
    r"malignant|malignancy|cancer|cancerous|carcinoma|melanoma|mel|tumou?r|positive|pos|abnormal|"
    r"diseased?|sick|infected|pathological|yes|true|1|present"
)
_NEGATION = re.compile(r"(?:non|not|no|without|un|ab)(?:[ _-]?)(?=\w)")


def relabelled(
    rows: pd.DataFrame,
    mapping: Mapping[str, str | None],
    key: str | None,
    left_out: dict[Path, str],
) -> pd.DataFrame:
    """Without the dropped classes, whose files are added to `left_out`.

    With a `key` to blame, each class of the mapping must exist.
    """
    if key:
        require_known(mapping, set(rows["label"]), key)
    by_name = {same_name(old): new for old, new in mapping.items()}
    new = {label: by_name.get(same_name(label), label) for label in rows["label"].unique()}
    labels = rows["label"].map(new).astype("str")
    left_out |= dict.fromkeys(map(Path, rows.loc[labels.isna(), "path"]), "relabel drops its class")
    return rows.assign(label=labels).dropna(subset="label")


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


def sites_apart(classes: Mapping[str, Collection[str]]) -> str | None:
    """A warning if some sites have no class in common with the others, even by way of a third."""
    pairs = [(site, label) for site, own in classes.items() for label in own]
    sites = [site for site, _ in pairs]
    parts: dict[str, dict[str, None]] = {}
    for leader, site in zip(join(sites, [label for _, label in pairs]), sites, strict=True):
        parts.setdefault(leader, {})[site] = None
    if len(parts) < 2:
        return None
    told = [
        f"{listed(list(own))} ({listed(sorted(set().union(*map(classes.__getitem__, own))))})"
        for own in parts.values()
    ]
    return (
        f"These sites have no class in common: {'; '.join(told)}. A model would learn to tell the "
        "sites apart. If they name the same classes differently, merge them with data.relabel."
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
    """It says what it took. Where the names do not tell, that is the second, with a warning."""
    if asked is not None:
        require_known([asked], classes, "data.positive")
        return asked
    if len(classes) > 2:
        return None
    if sure := _diseased(*classes):
        log.info(f"The positive class is {sure}. data.positive changes it.")
        return sure
    log.warning(positive_doubt(classes, asked))
    return _guess(classes)


def positive_doubt(classes: Sequence[str], asked: str | None) -> str | None:
    if asked is not None or len(classes) != 2 or _diseased(*classes):
        return None
    return (
        f"Which class is positive, {classes[0]} or {classes[1]}? Their names do not tell. Set "
        f"data.positive. Until then, sensitivity is that for {_guess(classes)}."
    )


def sounds_healthy(name: str) -> bool:
    return _sound(name) < 0


def _guess(classes: Sequence[str]) -> str:
    return max(classes[::-1], key=lambda name: (_sound(name), not _negated(name)))


def _diseased(first: str, second: str) -> str | None:
    """The one of two classes that is surely the finding."""
    sounds = _sound(first), _sound(second)
    # Beside an unknown class, `tumour` is no proof: the other may be a worse one.
    if sounds[0] != sounds[1] and min(sounds) < 0:
        return first if sounds[0] > sounds[1] else second
    for one, other in ((first, second), (second, first)):
        if (rest := _negated(other)) and word(one).startswith(word(rest)):
            return one
    return None


def _sound(name: str) -> int:
    """1 for a name of disease, -1 for one of health, and 0 if it has neither or both."""
    rest = _negated(name)
    if rest and not _HEALTHY.fullmatch(word(name)) and (sound := _sound(rest)):
        return -sound
    parts = [word(name)] if name.isdecimal() else [p for p in words(name) if not p.isdecimal()]
    parts.append(word(name))
    return any(map(_DISEASED.fullmatch, parts)) - any(map(_HEALTHY.fullmatch, parts))


def _negated(name: str) -> str:
    """What `non-cancer` or `uninfected` denies."""
    found = _NEGATION.match(name := folded(name))
    return name[found.end() :] if found else ""
