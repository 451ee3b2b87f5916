"""What a site does alone: read, group and split its own files."""

from dataclasses import dataclass

import pandas as pd

from fedlens.data.classes import require_known
from fedlens.data.groups import join
from fedlens.data.layouts import LAYOUTS, choose_layout
from fedlens.data.layouts.base import Folder
from fedlens.data.splits import split_site
from fedlens.data.store import file_digests
from fedlens.errors import DataError
from fedlens.params.data import Data


@dataclass(frozen=True)
class SiteData:
    rows: pd.DataFrame
    layout: str
    labels_found: frozenset[str]
    """The labels before `data.relabel`."""


def prepare_site(name: str, data: Data) -> SiteData:
    """The site's rows of the manifest. Nothing here depends on any other site."""
    source = data.sites[name]
    if source.synthetic is not None:
        from fedlens.data.phantom import generate_site  # SciPy's filters are slow to import.

        root = generate_site(name, source.synthetic)
    else:
        assert source.path is not None
        root = source.path
    folder = Folder(root)
    layout = choose_layout(folder, source.layout)
    samples = LAYOUTS[layout].read(folder)
    if not samples:
        raise DataError(
            f"There are no images in {root}. Name a folder that holds one folder of images for "
            "each class; unpack any archive first."
        )
    require_known(source.relabel, {s.label for s in samples}, f"data.sites.{name}.relabel")
    own_labels = [source.relabel.get(sample.label, sample.label) for sample in samples]
    rows = pd.DataFrame(
        {
            "image_id": [f"{name}/{s.path.relative_to(root).as_posix()}" for s in samples],
            "path": [str(sample.path) for sample in samples],
            "site": name,
            "label": [label and data.relabel.get(label, label) for label in own_labels],
            "patient": [sample.patient for sample in samples],
            "masks": ["|".join(map(str, sample.masks)) or None for sample in samples],
            "digest": file_digests(root, [sample.path for sample in samples]),
        },
        dtype="str",
    )
    rows = rows[rows["label"].notna()].reset_index(drop=True)
    if rows.empty:
        raise DataError(
            f"relabel drops every image of site '{name}'. Keep a class or drop the site."
        )
    # Named by content where there is no patient, so that moving files does not move the split.
    own_groups = f"{name}/" + rows["patient"].fillna(rows["digest"].str[:16])
    rows["group"] = join(own_groups.tolist(), rows["digest"])
    rows["split"] = split_site(rows, data.split)
    return SiteData(rows, layout, frozenset(filter(None, own_labels)))
