"""Which columns of a label sheet hold the patient, the site, the side, a split and other groups."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from fedlens.data.names import patient_id, side_name, split_name, word, words
from fedlens.data.sources.sheets.table import Record, SheetTable
from fedlens.errors import DataError, listed
from fedlens.params.source import Sheet

_NAMES = {
    "file": "file filename filepath path image imagename imagefile imagefilename imagepath "
    "imageid img imgname imgpath imgid photo picture",
    "study": "studyuid studyinstanceuid",
    "accession": "accession accessionnumber accessionno accessionnr accno",
    "folder": "folder foldername folderpath dir directory dirname",
    "patient": "patient patientid patientno patientnumber patid pid mrn subject subjectid "
    "participant participantid case caseid",
    "label": "label labels class classname classification diagnosis dx pathology category "
    "target disease finding findinglabels outcome groundtruth",
    "site": "site siteid sitename hospital hospitalid centre center institution clinic",
    "laterality": "laterality imagelaterality side eye osod odos leftorrightbreast",
    "split": "split set subset partition",
}
NAMES = {role: frozenset(names.split()) for role, names in _NAMES.items()}
ROLES = ("patient", "site", "laterality", "split")

_ID = "(id|uid|instanceuid|no|nr|num|number|code|name|key|identifier)"
_PATIENT = re.compile(f"(patient|pat|pt|subject|subj|participant|person|donor|individual){_ID}?")
_GROUP = re.compile(
    "(lesion|study|case|exam|examination|series|accession|slide|wsi|specimen|biopsy|nodule|mole|"
    f"tumou?r|video|clip|volume|scan|encounter|visit|session|eye|group|family|original){_ID}?"
)
_BODY_SITE = re.compile(
    "face|scalp|head|neck|back|chest|trunk|torso|abdomen|arm|leg|hand|foot|ear|nose|extremity|"
    "tongue|lip|palate|buccal|gingiva|cheek|antrum|corpus|cardia|fundus|stomach|o?esophagus|"
    "duodenum|ileum|ca?ecum|colon|sigmoid|rectum|lung|lobe|liver|kidney|breast|brain|bone|skin|"
    "wrist|elbow|shoulder|hip|knee|ankle|spine|left|right|upper|lower"
)
_SOURCE = re.compile("(data|image)?(set|source|origin|cohort|collection|provenance)(name|id)?")
# `PT` is also a tumour's stage or a prothrombin time, and `case` the opposite of a control.
_SHORT_FOR_PATIENT = frozenset({"pt", "pat", "case"})
_NO_ID = re.compile(r"(?i)(y?p?t)(\d[a-d]?|is|a|x)|\d[a-d]|\d+[.,]\d*[1-9]|case|control")
_SPLIT_FLAG = re.compile(
    r"(?:is|in|for)(train|training|val|validation|test|testing|holdout)(?:set)?"
)
_MARKS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(
    ("", "0", "false", "no", "n"), False
)
_FEWEST_GROUPS, _MANY_GROUPS = 4, 10


def mark_of(cell: str) -> bool | None:
    """Return the yes or no in a cell, or None if it is neither."""
    return _MARKS.get(re.sub(r"(?<=\d)[.,]0+$", "", cell.casefold()))


def named_columns(table: SheetTable, names: str | Collection[str] | None) -> list[str]:
    return [table.column(name) for name in ([names] if isinstance(names, str) else names or ())]


def find_roles(table: SheetTable, sheet: Sheet, keys: Collection[str] = ()) -> dict[str, str]:
    """Find the column of each role, as the params name it or else as it appears."""
    roles = {role: table.column(name) for role in ROLES if (name := getattr(sheet, role))}
    given = [*roles.values(), *named_columns(table, sheet.label)]
    if len(set(given)) < len(given):
        raise DataError(
            f"One column of {table.path} is given two roles. Correct the sheet's params."
        )
    taken = {*given, *named_columns(table, sheet.ignore), *keys}
    for role in (role for role in ROLES if role not in roles):
        if column := find_role(table, role, taken):
            roles[role] = column
    return roles


def find_role(table: SheetTable, role: str, taken: Collection[str] = ()) -> str | None:
    """Find the column that appears to have a role."""
    free = {name: word(name) for name in table.columns if name not in taken}
    columns = next(filter(None, _candidates(table, free, role)), [])
    if len(columns) > 1:
        raise DataError(
            f"In {table.path}, each of {listed(columns)} could be the {role}. Name one with "
            f"sheet.{role}."
        )
    return next(iter(columns), None)


def _candidates(table: SheetTable, free: dict[str, str], role: str) -> Iterator[list[str]]:
    """Return the candidates, the surest first."""
    named = [name for name, plain in free.items() if plain in NAMES[role]]
    named = [name for name in named if _plausible(table, name, role)]
    if role == "patient":  # A patient can have several cases.
        yield [name for name in named if not free[name].startswith("case")]
    yield named
    if role == "patient":
        alike = [n for n, plain in free.items() if _PATIENT.fullmatch(plain)]
        alike = [name for name in alike if _plausible(table, name, role)]
        yield [name for name in alike if not free[name].endswith("name")]
        yield alike
    if role == "split":
        yield [name for name in free if _holds_splits(table.values[name])]
        flags = [name for name, plain in free.items() if _SPLIT_FLAG.fullmatch(plain)]
        yield [name for name in flags if None not in map(mark_of, table.values[name])]


def _plausible(table: SheetTable, name: str, role: str) -> bool:
    """Say whether the values agree with the role that a name such as `set` or `PT` suggests."""
    values = table.values[name]
    if role == "site":
        parts = sum(any(map(_BODY_SITE.fullmatch, words(value))) for value in values)
        return parts <= len(values) / 2 and bool(values)
    if role == "patient" and word(name) in _SHORT_FOR_PATIENT:
        others = sum(bool(_NO_ID.fullmatch(value)) for value in values)
        return name != "pT" and others <= len(values) / 2 and not _is_flag(values)
    return any(map({"split": split_name, "laterality": side_name}.get(role, bool), values))


def _is_flag(values: Counter[str]) -> bool:
    return all(mark_of(value.removeprefix("-")) is not None for value in filter(patient_id, values))


def _holds_splits(values: Counter[str]) -> bool:
    if len(values) > 12:
        return False
    splits = Counter(split_name(value) for value in values.elements())
    return splits.pop(None, 0) < values.total() / 2 and len(splits) > 1


def split_of(record: Record, column: str) -> str:
    """Return the cell or, in a column such as `is_test`, the split that its mark stands for."""
    cell = record.cells[column]
    if (flag := _SPLIT_FLAG.fullmatch(word(column))) and (mark := mark_of(cell)) is not None:
        marked = str(split_name(flag[1]))
        return marked if mark else "test" if marked == "train" else "train"
    return cell


def group_columns(table: SheetTable, sheet: Sheet) -> list[str]:
    """List the columns that the params, or else their own names, give as a group's id."""
    if sheet.group is not None:
        return named_columns(table, sheet.group)
    others = [*named_columns(table, sheet.label), *named_columns(table, sheet.ignore)]
    return [name for name in table.columns if name not in others and _is_group(table, name)]


def is_source_column(name: str) -> bool:
    return bool(_SOURCE.fullmatch(word(name)))


def find_sources(table: SheetTable, free: Collection[str]) -> list[str]:
    """List the columns, such as `dataset`, that may say which hospital each image is from."""
    named = filter(is_source_column, free)
    return [name for name in named if 1 < len(table.values[name]) <= len(table.body) / 2]


def is_group_name(name: str) -> bool:
    return bool(_GROUP.fullmatch(word(name)))


def _is_group(table: SheetTable, name: str) -> bool:
    """Say whether the column has a group's name, and holds neither flags nor kinds of lesion."""
    values = table.values[name]
    if not is_group_name(name) or _is_flag(values):
        return False
    numbered = sum(any(map(str.isdigit, value)) for value in values) > len(values) / 2
    return numbered or bool(re.search("id$|^(video|clip|slide|wsi)", word(name)))


def find_groups(
    table: SheetTable, sheet: Sheet, free: Collection[str], roles: dict[str, str]
) -> tuple[list[str], list[str]]:
    """List the columns whose images stay together, and those with too few values to be sure."""
    if sheet.group is not None:
        return named_columns(table, sheet.group), []
    patients = [record.cells.get(roles.get("patient", "")) for record in table.body]
    if all(map(patient_id, patients)):  # Lesions and studies are often numbered within a patient.
        return [], []
    sure: list[str] = []
    doubtful: list[str] = []
    for name in (name for name in free if _is_group(table, name)):
        ids = Counter({value: n for value, n in table.values[name].items() if patient_id(value)})
        if (largest := max(ids.values(), default=0)) > 1:
            is_even = len(ids) >= _FEWEST_GROUPS and largest <= len(table.body) * 0.4
            (sure if is_even or len(ids) >= _MANY_GROUPS else doubtful).append(name)
    return sure, doubtful
