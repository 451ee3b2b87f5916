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
_BODY_SITES = frozenset(
    [
        "face",
        "scalp",
        "head",
        "neck",
        "back",
        "chest",
        "trunk",
        "torso",
        "abdomen",
        "arm",
        "leg",
        "hand",
        "foot",
        "ear",
        "nose",
        "extremity",
        "tongue",
        "lip",
        "palate",
        "buccal",
        "gingiva",
        "cheek",
    ]
)
_SPLIT_FLAG = re.compile(
    r"(?:is|in|for)(train|training|val|validation|test|testing|holdout)(?:set)?"
)
_MARKS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(
    ("", "0", "false", "no", "n"), False
)
_FEWEST_GROUPS = 4


def mark_of(cell: str) -> bool | None:
    """None for a cell that is neither a yes nor a no."""
    return _MARKS.get(re.sub(r"(?<=\d)[.,]0+$", "", cell.casefold()))


def named_columns(table: SheetTable, names: str | Collection[str] | None) -> list[str]:
    return [table.column(name) for name in ([names] if isinstance(names, str) else names or ())]


def find_roles(table: SheetTable, sheet: Sheet, keys: Collection[str] = ()) -> dict[str, str]:
    """The column of each role that the sheet has, as the params name it or else as it appears."""
    roles = {role: table.column(name) for role in ROLES if (name := getattr(sheet, role))}
    given = [*roles.values(), *named_columns(table, sheet.label)]
    if len(set(given)) < len(given):
        raise DataError(
            f"One column of {table.path} is given two roles. Correct the sheet's params."
        )
    taken = {*given, *named_columns(table, sheet.ignore), *keys}
    free = {name: word(name) for name in table.columns if name not in taken}
    for role in (role for role in ROLES if role not in roles):
        found = next(filter(None, _candidates(table, free, role)), [])
        if len(found) > 1:
            raise DataError(
                f"In {table.path}, each of {listed(found)} could be the {role}. Name one with "
                f"sheet.{role}."
            )
        if found:
            roles[role] = found[0]
    return roles


def _candidates(table: SheetTable, free: dict[str, str], role: str) -> Iterator[list[str]]:
    """From the surest."""
    named = [name for name, plain in free.items() if plain in NAMES[role]]
    named = [name for name in named if _plausible(table.values[name], role)]
    if role == "patient":  # A patient can have several cases.
        yield [name for name in named if not free[name].startswith("case")]
    yield named
    if role == "patient":
        alike = [n for n, plain in free.items() if _PATIENT.fullmatch(plain) and table.values[n]]
        yield [name for name in alike if not free[name].endswith("name")]
        yield alike
    if role == "split":
        yield [name for name in free if _holds_splits(table.values[name])]
        flags = [name for name, plain in free.items() if _SPLIT_FLAG.fullmatch(plain)]
        yield [name for name in flags if None not in map(mark_of, table.values[name])]


def _plausible(values: Counter[str], role: str) -> bool:
    """A column called `set`, `side` or `site` has that role only if its values agree."""
    if role == "site" and sum(bool(words(v) & _BODY_SITES) for v in values) > len(values) / 2:
        return False
    return any(map({"split": split_name, "laterality": side_name}.get(role, bool), values))


def _holds_splits(values: Counter[str]) -> bool:
    if len(values) > 12:
        return False
    splits = Counter(split_name(value) for value in values.elements())
    return splits.pop(None, 0) < values.total() / 2 and len(splits) > 1


def split_of(record: Record, column: str) -> str:
    """The cell or, in a column such as `is_test`, the split that its mark stands for."""
    cell = record.cells[column]
    if (flag := _SPLIT_FLAG.fullmatch(word(column))) and (mark := mark_of(cell)) is not None:
        marked = str(split_name(flag[1]))
        return marked if mark else "test" if marked == "train" else "train"
    return cell


def find_groups(
    table: SheetTable, sheet: Sheet, free: Collection[str], roles: dict[str, str]
) -> tuple[list[str], list[str]]:
    """The columns whose images stay together, and those that only sound as if they did."""
    if sheet.group is not None:
        return named_columns(table, sheet.group), []
    patients = [record.cells.get(roles.get("patient", "")) for record in table.body]
    if all(map(patient_id, patients)):  # Lesions and studies are often numbered within a patient.
        return [], []
    sure: list[str] = []
    doubtful: list[str] = []
    for name in (name for name in free if _GROUP.fullmatch(word(name))):
        ids = Counter({value: n for value, n in table.values[name].items() if patient_id(value)})
        largest = max(ids.values(), default=0)
        numbered = sum(any(map(str.isdigit, value)) for value in ids) > len(ids) / 2
        if largest > 1 and (numbered or word(name).endswith("id")):
            is_sure = len(ids) >= _FEWEST_GROUPS and largest <= len(table.body) * 0.4
            (sure if is_sure else doubtful).append(name)
    return sure, doubtful
