"""What each level of folders names: a site, a split, a class or a patient."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fedlens.data.names import split_name, tidy, word
from fedlens.data.sources.layouts.base import Folder
from fedlens.errors import DataError, listed

_CLASS_WORDS = "benign|malignant|normal|cancer|tumou?r|healthy|disease|positive|negative|lesion"
SOUNDS_LIKE = {
    "site": re.compile(r"(site|client|centre|center)\w{0,3}$|.*(hospital|clinic(?!al)|institut)"),
    "patient": re.compile(r"(patient|pat|pt|p|subject|subj|sub|case)\d+$"),
    "label": re.compile(f".*({_CLASS_WORDS})"),
}
_MANY_PATIENTS = 10


def read_levels(folder: Folder, images: Sequence[Path], labelled: bool) -> list[dict[str, str]]:
    """Give each image the names of its folders by role. `labelled`: the class is among them."""
    depth = len(folder.root.parts)
    places = [path.parts[depth:-1] for path in images]
    roles: Sequence[str] = folder.source.levels or _infer(set(places), folder.root, labelled)
    needs_label = labelled and not (
        folder.target.kind == "mask" or any(folder.originals.masks.values())
    )
    if needs_label and folder.source.levels and "label" not in roles:
        raise DataError("levels has no label, and there is no sheet. Add one of them.")
    if any(role not in ("label", "skip") for role in roles):
        folder.inferred["levels"] = list(roles)
        folder.notes.append(f"The levels of folders are read as: {' / '.join(roles)}.")
    named = [
        {role: tidy(name) for role, name in zip(roles, place, strict=False) if role != "skip"}
        for place in places
    ]
    for names in named:
        if "split" in names:
            if (split := split_name(names["split"])) is None:
                raise DataError(
                    f"The folder '{names['split']}' lies at the level of the splits. Name it "
                    "train, val or test, or move it out of the data."
                )
            names["split"] = split
    return named


def _infer(places: set[tuple[str, ...]], root: Path, labelled: bool) -> list[str]:
    levels = [
        {place[depth] for place in places if len(place) > depth}
        for depth in range(max(map(len, places), default=0))
    ]
    roles = [_role(names) for names in levels]
    if not labelled:
        roles = ["skip" if role == "label" else role for role in roles]
    elif possible := [depth for depth, role in enumerate(roles) if role in ("label", "unknown")]:
        top = possible[0]
        for inner in possible[1:]:
            outranked = (roles[top], roles[inner]) == ("unknown", "label")
            if outranked or (_repeats(places, top, inner) and not _plainly_classes(levels[top])):
                example = ", ".join(_example(levels, roles, top, inner))
                raise DataError(
                    f"In {root}, both the folders {listed(sorted(levels[top]), 3)} and those "
                    f"inside them, {listed(sorted(levels[inner]), 3)}, could be classes. Say what "
                    "each level names with the site's levels, from site, patient, split, label "
                    f"and skip: for example levels: [{example}]."
                )
        roles[top] = "label"
    elif roles[-1:] == ["skip"]:
        roles[-1] = "label"  # A single class.
    first = {role: roles.index(role) for role in roles if role != "unknown"}
    return [role if first.get(role) == depth else "skip" for depth, role in enumerate(roles)]


def _role(names: set[str]) -> str:
    if sum(split_name(name) is not None for name in names) > len(names) / 2:
        return "split"
    if len(names) == 1:
        return "skip"
    for role, pattern in SOUNDS_LIKE.items():
        alike = sum(bool(pattern.match(word(name))) for name in names)
        if alike >= len(names) * (0.8 if role == "patient" else 0.5):
            return role
    return "unknown"


def _plainly_classes(names: set[str]) -> bool:
    """Return whether names are plainly classes, as `benign` is and `Cancer Centre` is not."""
    return all(re.fullmatch(f"(non|no|ab)?(({_CLASS_WORDS})s?)+", word(name)) for name in names)


def _repeats(places: set[tuple[str, ...]], upper: int, lower: int) -> bool:
    """Return whether every name at the lower level recurs, as classes do inside sites."""
    parents = defaultdict(set)
    for place in places:
        if len(place) > lower:
            parents[place[lower]].add(place[upper])
    return sum(len(above) > 1 for above in parents.values()) > len(parents) / 2


def _example(levels: Sequence[set[str]], roles: Sequence[str], top: int, label: int) -> list[str]:
    """Propose a role for each level. One with many folders is taken for the patients."""
    chosen = {"label": label} | {
        r: roles.index(r) for r in ("site", "split", "patient") if r in roles
    }
    for depth in (depth for depth in range(len(roles)) if depth not in chosen.values()):
        if len(levels[depth]) >= _MANY_PATIENTS and "patient" not in chosen:
            chosen["patient"] = depth
        elif depth == top:
            chosen.setdefault("site", depth)
    role_at = {depth: role for role, depth in chosen.items()}
    return [role_at.get(depth, "skip") for depth in range(max(role_at) + 1)]
