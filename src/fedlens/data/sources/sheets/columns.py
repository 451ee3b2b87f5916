"""Which column of a label sheet means what."""

from dataclasses import dataclass

from fedlens.data.names import side_name, split_name, word
from fedlens.data.sources.sheets.table import SheetTable, read_table
from fedlens.errors import DataError, listed
from fedlens.params.source import Sheet

# The kinds of key come first, from the most specific.
_NAMES = {
    "file": "file filename filepath path image imagename imagefile imagefilename imagepath "
    "imageid img imgname imgpath imgid photo picture",
    "study": "studyuid studyinstanceuid",
    "accession": "accession accessionnumber accessionno accessionnr accno",
    "patient": "patient patientid patientno patientnumber patid pid mrn subject subjectid "
    "participant participantid case caseid",
    "label": "label labels class classname classification diagnosis dx pathology category "
    "target disease finding findinglabels outcome groundtruth",
    "site": "site siteid sitename hospital hospitalid centre center institution clinic",
    "laterality": "laterality imagelaterality side eye osod odos leftorrightbreast",
    "split": "split set subset partition",
}
NAMES = {role: frozenset(names.split()) for role, names in _NAMES.items()}
KEY_KINDS = ("file", "study", "accession", "patient")
_VAGUE_KEYS = frozenset({"id", "name", "studyid", "examid"})


@dataclass(frozen=True)
class Columns:
    keys: list[tuple[str, str]]
    """The column and kind of each key that might join, from the most specific."""
    roles: dict[str, str]
    """The column of the label and, where there is one, the patient, site, laterality and split."""


def read_label_sheet(sheet: Sheet) -> tuple[SheetTable, Columns]:
    keys = _VAGUE_KEYS.union(*(NAMES[kind] for kind in KEY_KINDS))
    wanted = [
        keys | {word(sheet.join or "id")},
        NAMES["label"] | {word(sheet.label or "label")},
    ]
    table = read_table(
        sheet.path,
        lambda words: all(words & names for names in wanted),
        "Name the column that identifies the images with sheet.join, and the class column with "
        'sheet.label, as in SET="data.sites.data.sheet.label=Result".',
        sheet.tab,
        sheet.encoding,
    )
    return table, _map_columns(table, sheet)


def _map_columns(table: SheetTable, sheet: Sheet) -> Columns:
    ignored = {table.column(name) for name in sheet.ignore}
    roles = {
        role: table.column(name)
        for role in ("label", "patient", "site", "laterality", "split")
        if (name := getattr(sheet, role))
    }
    if len(set(roles.values())) < len(roles):
        raise DataError(
            f"One column of {table.path} is given two roles. Correct the sheet's params."
        )
    free = [name for name in table.columns if name not in ignored | set(roles.values())]
    for role in ("label", "patient", "site", "laterality", "split"):
        found = [
            name for name in free if word(name) in NAMES[role] and _plausible(table, name, role)
        ]
        if role == "patient":  # A patient can have several cases.
            found = [name for name in found if not word(name).startswith("case")] or found
        if role not in roles and len(found) > 1:
            raise DataError(
                f"In {table.path}, each of {listed(found)} could be the {role}. Name one with "
                f"sheet.{role}."
            )
        if found:
            roles.setdefault(role, found[0])
    if "label" not in roles:
        raise DataError(
            f"The class column of {table.path} is empty or ignored. Fill it in, or name "
            "another with sheet.label."
        )
    candidates = (
        [table.column(sheet.join)] if sheet.join else [*free, *filter(None, [roles.get("patient")])]
    )
    return Columns(_keys(list(dict.fromkeys(candidates)), roles, sheet), roles)


def _plausible(table: SheetTable, column: str, role: str) -> bool:
    """A column called `set` or `side` has that role only if its values agree."""
    reader = {"split": split_name, "laterality": side_name}.get(role, bool)
    return any(reader(record.cells[column]) for record in table.records)


def _keys(columns: list[str], roles: dict[str, str], sheet: Sheet) -> list[tuple[str, str]]:
    kinds = [sheet.join_on] if sheet.join_on else KEY_KINDS
    named = [
        (column, kind)
        for kind in kinds
        for column in columns
        if word(column) in NAMES[kind] or (kind == "patient" and column == roles.get("patient"))
    ]
    # A name says what a column usually holds; a patient's id can also be the file's name.
    guessed = [
        (column, kind)
        for column in columns
        for kind in kinds
        if sheet.join or word(column) in _VAGUE_KEYS or column == roles.get("patient")
    ]
    return list(dict.fromkeys(named + guessed))
