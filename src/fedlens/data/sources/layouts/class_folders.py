"""One folder for each class, with any folders for sites, splits or patients around or inside."""

from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.layouts.levels import read_levels
from fedlens.errors import DataError


def read(folder: Folder) -> list[Sample]:
    originals = folder.originals
    paths = list(originals.masks)
    levels = read_levels(folder, paths, labelled=True)
    if not any("label" in names for names in levels):
        if any(levels):
            raise DataError(
                f"The folders in {folder.root} name sites, splits or patients, and none a class. "
                "Give a label sheet (LABELS=), or set the site's levels."
            )
        return [Sample(path, folder.root.name, masks=originals.masks[path]) for path in paths]
    samples = []
    for path, names in zip(paths, levels, strict=True):
        if "label" in names:
            samples.append(
                Sample(
                    path,
                    names["label"],
                    names.get("patient"),
                    originals.masks[path],
                    names.get("site"),
                    names.get("split"),
                )
            )
        else:
            folder.refuse(path, "it is in no class folder")
    return samples


LAYOUT = Layout(matches=lambda folder: True, read=read)
