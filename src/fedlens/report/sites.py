"""Real sites side by side, from their answers to the survey: Table 1, and what sets one apart."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.data.names import word, words
from fedlens.data.profile import Profile
from fedlens.data.traits import in_order
from fedlens.display.page import write_page
from fedlens.display.sections import Section
from fedlens.display.table import Table, on_synthetic
from fedlens.errors import listed
from fedlens.experiments.evidence import SiteFacts

Sites = Mapping[str, SiteFacts]
# How far apart two sites must be: in a share, in years, in grey levels, and as a factor.
_SHARE, _YEARS, _GREY, _FACTOR = 0.25, 10, 35, 2
_SHORT_FORM, _SHORTEST_STEM, _LONGEST_ENDING = 3, 6, 3
_YES_OR_NO = {"yes", "no", "not", "pos", "neg"}
_IMAGES = {
    "side": "longer side of the images, median (px)",
    "brightness": "brightness, median (0 to 255)",
    "contrast": "contrast, median (0 to 255)",
}


def write_comparison(folder: Path, sites: Sites) -> Path:
    """Write the page that is read before training."""
    found = [*differences(sites)]
    if len({tuple(facts.classes) for facts in sites.values()}) > 1:
        found.insert(0, f"The sites have different classes. {remedy_for_classes(sites)}")
    said = found or ["No site stands out in these figures."]
    sections = [
        Section("What differs", {f"difference-{n}": text for n, text in enumerate(said)}),
        Section("Side by side", {"characteristics": table_1(sites)}),
    ]
    lead = ["These figures come from each site's first reply, before any training."]
    return write_page(folder, "Do the sites fit one study?", lead, sections)


def table_1(sites: Sites) -> Table:
    columns = {name: dict(_described(facts)) for name, facts in sites.items()}
    notes = [
        "Counts are of patients, rounded to each site's minimum count, and a smaller one is left "
        "blank. A patient with images of several classes counts in each. A measurement has its "
        "median and quartiles."
    ]
    if private := [name for name, f in sites.items() if f.profile and f.profile.is_held_out]:
        notes.append(
            f"Under DP, the figures of {listed(private)} are of held-out patients, who were "
            "drawn at random within each class."
        )
    if silent := [name for name, facts in sites.items() if not facts.profile]:
        notes.append(f"The policy of {listed(silent)} describes nothing.")
    return site_columns(columns, notes, any(facts.synthetic for facts in sites.values()))


def site_columns(
    columns: Mapping[str, Mapping[str, object]], notes: list[str], synthetic: bool
) -> Table:
    rows = pd.DataFrame(columns).reindex(_row_order(columns)).fillna("")
    rows = rows.rename_axis("characteristic").reset_index(allow_duplicates=True)
    title = f"Patients and images at each site{on_synthetic(synthetic)}"
    return Table(title, rows, tuple(notes), most_rows=None, narrow=len(columns) < 3)


def differences(sites: Sites) -> Iterator[str]:
    """Name each site that lies far from all the others in some figure, or both of two sites."""
    figures = {n: dict(_figures(f.profile)) for n, f in sites.items() if f.profile}
    for row in _row_order(figures):
        known = {name: own[row] for name, own in figures.items() if row in own}
        for name, (value, limit, text) in known.items():
            others = {other: figure for other, figure in known.items() if other != name}
            values = [figure[0] for figure in others.values()]
            if not values or np.abs(np.subtract(values, value)).min() < limit:
                continue
            theirs = listed([f"{figure[2]} at {other}" for other, figure in others.items()])
            if len(others) == 1:
                yield f"The sites differ in {row}: {text} at {name}, and {theirs}."
                break
            if np.ptp(values) < limit:
                yield f"{name} is the odd one out in {row}: {text}, against {theirs}."


def remedy_for_classes(sites: Sites) -> str:
    """Offer the line that gives the sites the same classes, where their names allow a guess."""
    usual = Counter(tuple(facts.classes) for facts in sites.values()).most_common(1)[0][0]
    renamed: dict[str, str] = {}
    for facts in sites.values():
        lacking = [name for name in usual if name not in facts.classes]
        extra = [name for name in facts.classes if name not in usual]
        pairs = {name: alike for name in extra for alike in lacking if _are_alike(name, alike)}
        if len(set(pairs.values())) == len(pairs):
            renamed |= pairs
    if renamed:
        return (
            f"If those are the same, add this to the command: {_setting('data.relabel', renamed)}"
        )
    every = sorted({name for facts in sites.values() for name in facts.classes})
    return (
        "If two names mean the same, merge them with data.relabel={one: other}. If a site just "
        f"lacks a class, add this to the command: {_setting('data.classes', every)}"
    )


def _are_alike(first: str, second: str) -> bool:
    """Return whether two names may be one word in two spellings, languages or lengths.

    They must begin alike, which a negation such as 'non-malignant' does not, and end so nearly
    alike that 'grade 1' is not 'grade 2', nor 'cancer' 'cancer-free'.
    """
    if (words(first) ^ words(second)) & _YES_OR_NO:
        return False
    first, second = sorted((word(first), word(second)), key=len)
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    shared = max(n for n in range(len(first) + 1) if first[:n] == second[:n])
    is_short_form = shared == len(first) == _SHORT_FORM
    return is_short_form or (shared >= _SHORTEST_STEM and len(second) - shared <= _LONGEST_ENDING)


def _setting(key: str, value: object) -> str:
    return shlex.quote(f"{key}={json.dumps(value, ensure_ascii=False)}")


def _row_order(columns: Mapping[str, Mapping[str, object]]) -> list[str]:
    """Return the rows of all sites, with those of one characteristic together."""
    rows = list(dict.fromkeys(row for own in columns.values() for row in own))
    kinds = list(dict.fromkeys(row.partition(":")[0] for row in rows))
    return sorted(rows, key=lambda row: kinds.index(row.partition(":")[0]))


def _described(facts: SiteFacts) -> Iterator[tuple[str, str]]:
    yield "patients in the study", f"{sum(facts.groups.values()):,}"
    yield "images in the study", f"{sum(facts.images.values()):,}"
    yield "classes", ", ".join(facts.classes)
    if (profile := facts.profile) is None:
        return
    yield "patients described", f"{profile.patients:,}"
    for kind, counts in ({"class": profile.classes} | profile.traits).items():
        for value in in_order(counts):
            yield f"{kind}: {value}", f"{counts[value]:,} ({counts[value] / profile.patients:.0%})"
    for name, (low, middle, high) in profile.quartiles.items():
        yield f"{name}: median", f"{middle:g} ({low:g} to {high:g})"
    yield from ((_IMAGES[name], f"{value:,}") for name, value in profile.images.items())


def _figures(profile: Profile) -> Iterator[tuple[str, tuple[float, float, str]]]:
    """Yield each figure with the distance that counts, and as text."""
    # Few patients leave a share in doubt.
    limit = max(_SHARE, 1.5 / profile.patients**0.5)
    for name, count in profile.classes.items():
        share = count / profile.patients
        yield f"the share of patients with '{name}'", (share, limit, f"{share:.0%}")
    if sexes := profile.traits.get("sex"):
        share = sexes.get("female", 0) / sum(sexes.values())
        yield "the share of women", (share, limit, f"{share:.0%}")
    if ages := profile.quartiles.get("age"):
        yield "the median age", (ages[1], _YEARS, f"{ages[1]:g}")
    for name, value in profile.images.items():
        if name == "side":
            yield "the images' size", (np.log(value), np.log(_FACTOR), f"{value:,} px")
        else:
            yield f"the images' {name}", (value, _GREY, f"{value} of 255")
