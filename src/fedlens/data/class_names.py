"""What the names of classes surely tell about health and disease."""

import re

from fedlens.data.names import folded, tokens

_FILLER = re.compile(r"\d+|(class|image|case|sample|patient|subject|scan|tissue|cell)e?s?|data")
_ANY_DISEASE = (
    r"malignan(t|cy)|cancer(ous)?|tumou?r|diseased?|sick|infected|infection|lesion|finding|"
    r"patholog(y|ic|ical)|abnormal(ity|ities)?|anomaly"
)
_HEALTHY = re.compile(
    r"(benign|normal|healthy)"
    r"( (control|lesion|tumou?r|mass|nodule|skin|eye|fundus|retina|mucosa|lung|brain|breast)s?)?|"
    rf"na?ev(us|i)|nv|unremarkable|(no|non|not|un|without) ?({_ANY_DISEASE})s?"
)
_DISEASE = re.compile(
    rf"({_ANY_DISEASE}|\w+(oma|itis|osis|pathy|emia|edema|plasia|megaly|thorax)|pneumonia|covid|"
    r"fractured?|demented|dementia|ulcer|polyp|nodule|cataract|effusion|ha?emorrhage|stroke|"
    r"diabetic|referable|metasta(sis|tic)|dr|amd|dme|tb)s?"
)
# The negative side of a test, which need not be a healthy one: HER2-negative is a cancer.
_NEGATIVE = frozenset({"0", "no", "false", "none", "negative", "neg", "absent", "control"})
_OPPOSITES = {
    ("positive", "negative"),
    ("pos", "neg"),
    ("+", "-"),
    ("present", "absent"),
    ("with", "without"),
    ("yes", "no"),
    ("malignant", "benign"),
    ("abnormal", "normal"),
}
# To lack one of these is the finding.
_GOOD = re.compile(
    r"stable|intact|healed|union|viable|patent|clear|good|ok|adequate|gradable|diagnostic|alive|"
    r"surviv\w+|respon\w+|improv\w+|\w*flow|perfus\w+|sliding|remission"
)


def sounds_healthy(name: str) -> bool:
    """Say whether the whole name means health. `0`, `negative` and `not melanoma` do not."""
    return bool(_HEALTHY.fullmatch(" ".join(_words(name))))


def is_finding(name: str, other: str) -> bool:
    """Say whether `name` is surely the positive one of two classes."""
    own, rest = _words(name), _words(other)
    if sounds_healthy(name) or " ".join(own) in _NEGATIVE:
        return False
    if sounds_healthy(other) or " ".join(rest) in _NEGATIVE:
        return True
    if any(map(_GOOD.fullmatch, own)):
        return False
    differences = [pair for pair in zip(own, rest, strict=False) if pair[0] != pair[1]]
    if len(own) == len(rest) and len(differences) == 1 and differences[0] in _OPPOSITES:
        return True
    # `non` and `un` also deny what is good, as in `unstable`, so they need a known disease.
    denials = (
        "no",
        "not",
        "without",
        *(("non", "un") if any(map(_DISEASE.fullmatch, own)) else ()),
    )
    return any("".join(rest) == denial + "".join(own) for denial in denials)


def _words(name: str) -> list[str]:
    """List the words that carry meaning, and a final sign: `1_ER+` has `er` and `+`."""
    found = [token.casefold() for token in tokens(name)]
    sign = re.findall(r"[+-](?=\)?$)", folded(name))
    return [word for word in found if not _FILLER.fullmatch(word)] + sign or found
