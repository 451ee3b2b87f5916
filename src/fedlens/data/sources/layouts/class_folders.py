"""One folder for each class, with any folders for sites, splits or patients around or inside.

Images with masks need no classes.
"""

from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.layouts.levels import MOST_CLASSES, read_levels
from fedlens.errors import DataError


def read(folder: Folder) -> list[Sample]:
    masks, segments = folder.originals.masks, folder.target.kind == "mask"
    levels = read_levels(folder, list(masks), labelled=True)
    classes = {names["label"] for names in levels if "label" in names}
    # A folder for each patient is the usual way to keep an image with its mask.
    are_patients = len(classes) > MOST_CLASSES and all(masks.values()) and not folder.source.levels
    folder.has_classes = len(classes) > 1 and not are_patients
    if not classes and any(levels) and not (segments or folder.source.masks or any(masks.values())):
        raise DataError(
            f"The folders in {folder.root} name sites, splits or patients, and none a class. "
            "Give a label sheet (LABELS=), or set the site's levels."
        )
    samples = []
    for (path, own), names in zip(masks.items(), levels, strict=True):
        if classes and "label" not in names and not segments:
            folder.refuse(path, "it is in no class folder")
            continue
        label, patient = names.get("label", folder.root.name), names.get("patient")
        if segments and not folder.has_classes:
            label, patient = folder.root.name, patient or (label if are_patients else None)
        samples.append(Sample(path, label, patient, own, names.get("site"), names.get("split")))
    return samples


LAYOUT = Layout(matches=lambda folder: True, read=read)
