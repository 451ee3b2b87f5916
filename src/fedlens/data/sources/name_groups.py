"""What file names tell of which images belong together: one patient's, or copies of one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fedlens.data.sources.layouts.base import Folder, Sample

# A patient's id, then a count of their images or a side.
_PATIENT_PATTERNS = (
    r"^(.+?)[_ -](?i:left|right|l|r|os|od)(?:[_ -](?i:cc|mlo|\d+))?\.\w+$",
    r"^(.+)[_-]\d{1,4}\.\w+$",
)
_FEWEST_PATIENTS = 10

_CHANGE = (
    r"(?:aug(?:mented|mentation)?|[hv]?flip(?:ped)?(?:[_-]?(?:lr|ud|[hv]))?|mirror(?:ed)?|"
    r"rot(?:ated?|ation)?|zoom(?:ed)?|crop(?:ped)?|blur(?:red)?|noise|noisy|bright(?:ness)?|"
    r"contrast|shear(?:ed)?|shift(?:ed)?|copy|gt|seg|overlay)(?:[_ -]?-?\d+(?:\.\d+)?)?"
)
_COPIES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]{16,}",  # Roboflow
        r".*_original_(.+)\.\w+_[0-9a-f-]{36}",  # Augmentor
        rf"(.+?)(?:[_ -]+{_CHANGE})+",
        rf"(?:{_CHANGE}[_ -])+(.+)",
    )
]


def with_copies_grouped(folder: Folder, samples: list[Sample]) -> list[Sample]:
    """Tools that export augmented copies keep the original's name within each copy's."""
    origins = [_origin(sample.path.stem) for sample in samples]
    stems = {sample.path.stem for sample in samples}
    # In `scan_crop_1` and `scan_crop_2`, `scan` names no single picture.
    origins = [
        origin if origin in stems or re.search(r"\d", origin) or ".rf." in sample.path.stem else ""
        for sample, origin in zip(samples, origins, strict=True)
    ]
    members = defaultdict(list)
    for at, (sample, origin) in enumerate(zip(samples, origins, strict=True)):
        if not sample.patient:
            members[sample.site, sample.label, origin or sample.path.stem].append(at)
    sets = {key: own for key, own in members.items() if own[1:] and any(origins[at] for at in own)}
    grouped = list(samples)
    for key, own in sets.items():
        for at in own:
            grouped[at] = replace(samples[at], groups=(*samples[at].groups, f"copies of {key}"))
    if sets:
        folder.notes.append(
            f"By their names, {sum(map(len, sets.values())):,} images are versions of "
            f"{len(sets):,} originals. The versions of each stay together."
        )
    return grouped


def _origin(stem: str) -> str:
    found = next(filter(None, (pattern.fullmatch(stem) for pattern in _COPIES)), None)
    return (_origin(found[1]) or found[1]) if found else ""


def patient_pattern(samples: Sequence[Sample]) -> str | None:
    """A pattern for names such as `ALWI_000.png` or `10_left.jpeg`, if all names follow it.

    The counts must start anew for each patient, as they do not in `IMG_2041.jpg`.
    """
    classes = len({sample.label for sample in samples})
    for pattern, is_counted in zip(_PATIENT_PATTERNS, (False, True), strict=True):
        found = [re.search(pattern, sample.path.name) for sample in samples]
        if not all(found):
            continue
        endings = defaultdict(list)
        for match in filter(None, found):
            endings[match[1]].append(match.string[match.end(1) + 1 :].partition(".")[0])
        from_first = sum(not is_counted or min(map(int, own)) <= 1 for own in endings.values())
        has_namesakes = any(len(set(own)) < len(own) for own in endings.values())
        is_many = max(_FEWEST_PATIENTS, 2 * classes + 1) <= len(endings) < len(samples)
        if is_many and from_first >= 0.8 * len(endings) and not has_namesakes:
            return pattern
    return None
