"""INbreast (Moreira et al. 2012): `<file name>_<patient>_MG_R_CC_ANON.dcm`, with BI-RADS labels."""

import re

from fedlens.data.names import without_zeros
from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.sheets.table import read_columns
from fedlens.errors import DataError

_NAME = re.compile(r"(?P<file>\d+)_(?P<patient>[0-9a-f]+)_MG_[LR]_[A-Z]+_ANON", re.IGNORECASE)
_KEPT = ("Laterality", "View", "ACR", "Bi-Rads")


def matches(folder: Folder) -> bool:
    return any(_NAME.fullmatch(path.stem) for path in folder.images)


def read(folder: Folder) -> list[Sample]:
    sheets = [p for p in folder.files if re.fullmatch(r"inbreast\.(csv|xlsx?)", p.name.lower())]
    if not sheets:
        raise DataError(f"Neither INbreast.csv nor INbreast.xls is in {folder.root}. Add one.")
    records = read_columns(sheets[0], ("File Name", *_KEPT)).records
    rows = {without_zeros(r.cells["File Name"]): r for r in records if r.cells["Bi-Rads"]}
    cut, samples, seen = folder.source.birads_cut, [], set()
    for path in folder.images:
        if not (name := _NAME.fullmatch(path.stem)):
            continue  # The release also has pictures of its annotations.
        seen.add(number := without_zeros(name["file"]))
        cells = rows[number].cells if number in rows else {}
        if not re.fullmatch(r"[1-6][abc]?", cells.get("Bi-Rads", "").lower()):
            folder.refuse(path, f"{sheets[0].name} gives it no BI-RADS category")
            continue
        label = "malignant" if int(cells["Bi-Rads"][0]) >= cut else "benign"
        samples.append(Sample(path, label, name["patient"], columns={k: cells[k] for k in _KEPT}))
    folder.unmatched += [
        f"{row.where}: no image matches '{number}'"
        for number, row in rows.items()
        if number.isdigit() and number not in seen
    ]
    folder.notes.append(f"There is no pathology: BI-RADS {cut} and above counts as malignant.")
    return samples


LAYOUT = Layout(matches, read)
