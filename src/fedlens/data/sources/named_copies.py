"""Augmented copies, known by the original's name within their own."""

import re
from collections import defaultdict
from dataclasses import replace

from fedlens.data.sources.layouts.base import Folder, Sample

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
