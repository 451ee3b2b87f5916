"""The many ways in which people write one thing."""

import itertools
import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_SIDE_OF = {
    **dict.fromkeys(("l", "lt", "left", "os"), "L"),
    **dict.fromkeys(("r", "rt", "right", "od"), "R"),
    **dict.fromkeys(("b", "both", "bilateral", "ou"), "B"),
}
_MISSING = re.compile(r"[-\u2013\u2014?.]*|#?n/?a|nan|null|#[a-z/0]+[!?]")
_NO_PATIENT = re.compile(
    r"anon(ym(ous|i[sz]ed))?|removed|unknown|none|missing|not (known|available|recorded)"
)


def tidy(text: str) -> str:
    """Remove stray, doubled, non-breaking and invisible spaces."""
    if text.isascii():
        return " ".join(text.split())
    return " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", text)).split())


def folded(text: str) -> str:
    return tidy(text).casefold()


def distinct_names(names: Collection[str]) -> dict[str, str]:
    """Return the names in lower case. Of `Grade` and `grade`, the first becomes `grade_2`."""
    distinct = {name: name for name in names if name == folded(name)}
    taken = set(distinct)
    for name in (name for name in names if name not in distinct):
        forms = (
            folded(name) + (f"_{number}" if number > 1 else "") for number in itertools.count(1)
        )
        distinct[name] = next(form for form in forms if form not in taken)
        taken.add(distinct[name])
    return distinct


def same_name(text: str) -> str:
    """Equal for `NON CANCER` and `non-cancer`, and not for `ER+` and `ER-`."""
    plain = unicodedata.normalize("NFKC", folded(text)).removesuffix(".")
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])", " ", plain)


def word(text: str) -> str:
    """Letters and digits alone, so that `Patient ID`, `patient_id` and `PatientID` are equal."""
    return re.sub(r"[\W_]+", "", folded(text))


def tokens(text: str) -> list[str]:
    """Return the words and numbers of `LeftEye_photo2`, each as it is written."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", tidy(text)))


def words(text: str) -> set[str]:
    return set(map(str.casefold, tokens(text)))


def without_zeros(key: str) -> str:
    """Write a number as a spreadsheet would. 007 and 7.0 become 7, and full-width digits plain."""
    key = unicodedata.normalize("NFKC", key)
    match = re.fullmatch(r"0*(\d+)(\.0)?", key)
    return match[1] if match else key


@lru_cache(2**16)
def id_key(text: str) -> str:
    """Spell an id one way: `P007`, `p-7` and `P 7` are equal, and `1-12` and `11-2` are not."""
    parts = map(without_zeros, re.findall(r"[^\W\d_]+|\d+", without_zeros(folded(text))))
    return re.sub(r"(?<=\D)-|-(?=\D)", "", "-".join(parts)) or text


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(folded(cell)))


def patient_id(text: str | None) -> str | None:
    """Return a patient's id, or None for a placeholder, which would join everybody."""
    return None if not text or is_missing(text) or _NO_PATIENT.fullmatch(folded(text)) else text


def split_name(text: str) -> str | None:
    return _SPLIT_OF.get(re.sub(r"(set|data|images)$", "", word(text)))


def side_name(text: str) -> str | None:
    return _SIDE_OF.get(re.sub(r"(breast|eye|side)$", "", word(text)))
