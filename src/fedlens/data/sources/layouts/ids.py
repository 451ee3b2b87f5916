"""Ids that leave a doubt: those that some images lack, and those that several sites share."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from fedlens.data.names import id_key, same_name, word
from fedlens.data.sources.layouts.base import Folder, Sample
from fedlens.data.sources.layouts.levels import SOUNDS_LIKE
from fedlens.errors import DataError, listed


def without_unknown_patients(
    folder: Folder, samples: list[Sample], is_manifest: bool
) -> list[Sample]:
    """Stop, or do as `missing_patient` says, where only some of a site's images have a patient."""
    with_ids = {sample.site for sample in samples if sample.patient}
    linked = {key for sample in samples if sample.patient for key in sample.groups}
    unknown = [
        sample.path
        for sample in samples
        if sample.site in with_ids
        and not sample.patient
        and linked.isdisjoint(sample.groups)
        and not (is_manifest and sample.columns.get("group"))
    ]
    facts = folder.scanner.scan(unknown)
    unknown = [path for path in unknown if "study" not in facts[path].header]
    if not unknown or folder.source.missing_patient == "separate":
        return samples
    if folder.source.missing_patient == "leave_out":
        left_out = dict.fromkeys(unknown, "it is an image without a patient")
        folder.left_out |= left_out
        return [sample for sample in samples if sample.path not in left_out]
    choices = {"separate": "each is another patient's", "leave_out": "they are not needed"}
    if folder.source.sheet and not folder.source.missing_patient:
        choices["above"] = "a blank cell repeats the id above it"
    offers = (f"\n  {folder.setting('missing_patient', k)}    if {v}" for k, v in choices.items())
    raise DataError(
        f"In {folder.root}, {len(unknown):,} of {len(samples):,} images have no patient id: "
        f"{listed([path.name for path in unknown], 3)}. Each could land in another split than "
        f"its patient's other images. Fill in the ids, or add one of these lines:{''.join(offers)}"
    )


def with_sites_joined(folder: Folder, samples: list[Sample]) -> list[Sample]:
    """Keep together the images of a patient whom one source has at several sites."""
    ids = [(same_name(one.site or ""), id_key(one.patient or "")) for one in samples]
    pairs = {pair for pair in ids if pair[1]}
    if is_numbered_by_site(folder, "patient ids", pairs):
        return samples
    sites = Counter(patient for _, patient in pairs)
    if shared := sum(count > 1 for count in sites.values()):
        folder.notes.append(f"{shared:,} patient(s) are at several sites. Each stays in one group.")
    return [
        replace(one, groups=(*one.groups, f"patient/{patient}")) if sites[patient] > 1 else one
        for one, (_, patient) in zip(samples, ids, strict=True)
    ]


def is_numbered_by_site(folder: Folder, what: str, pairs: Collection[tuple[str, str]]) -> bool:
    """Say whether each site counts for itself, from the distinct pairs of a site and an id."""
    if folder.source.shared_ids:
        return folder.source.shared_ids == "different"
    sites, ids = Counter(site for site, _ in pairs), {value for _, value in pairs}
    repeats, most_repeats = len(pairs) - len(ids), len(pairs) - max(sites.values(), default=0)
    if repeats <= max(2, most_repeats / 4):
        return False
    numbers = [int(digits[-1]) for value in ids if (digits := re.findall(r"\d{1,30}", value))]
    is_count = len(numbers) == len(ids) and max(numbers) - min(numbers) < 3 * len(ids)
    # A column called `site` may as well hold a part of the body.
    column, sheet = folder.inferred.get("sheet", {}).get("site", ""), folder.source.sheet
    is_vague = word(column) == "site" and not (sheet and sheet.site)
    is_vague &= not all(
        re.fullmatch(r"\w\d*", s) or SOUNDS_LIKE["site"].match(s) for s in map(word, sites)
    )
    if is_count and repeats >= 0.7 * most_repeats and not is_vague:
        return True
    choices = {
        folder.setting("shared_ids", "same"): "an id means the same at every site",
        folder.setting("shared_ids", "different"): "each site has its own numbering",
    }
    if column:
        choices[folder.setting("sheet.ignore", f"[{word(column)}]")] = f"'{column}' is no hospital"
    raise DataError(
        f"In {folder.root}, many {what} are at several of the sites {listed(sorted(sites))}. Add "
        "one of these lines:" + "".join(f"\n  {line}    if {why}" for line, why in choices.items())
    )
