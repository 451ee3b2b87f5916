"""A person's approval of a study that comes online. It is kept in the study's folder."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from fedlens.deploy.site.folder import FORMAT_VERSION, SiteFolder
from fedlens.deploy.site.terms import Terms
from fedlens.storage.files import read_document, read_entry, reading, write_document, writing

_APPROVED, _WAITING = "approved.json", "waiting.json"


def approved_lines(study: Path) -> set[str]:
    file = study / _APPROVED
    return set(read_entry(file, FORMAT_VERSION, "lines", list)) if file.exists() else set()


def ask_for_approval(study: Path, terms: Terms) -> None:
    """Leave the terms for `fedlens site approve`. A coordinator runs one study at a time."""
    with writing(study):
        for earlier in study.parent.glob(f"*/{_WAITING}"):
            earlier.unlink(missing_ok=True)
        write_document(study / _WAITING, FORMAT_VERSION, asdict(terms))


def waiting(home: SiteFolder) -> Iterator[tuple[Path, Terms]]:
    for file in home.path.glob(f"studies/*/{_WAITING}"):
        with reading(file):
            terms = Terms(**read_document(file, FORMAT_VERSION))
        if not terms.lines <= approved_lines(file.parent):
            yield file.parent, terms


def approve(study: Path, terms: Terms) -> None:
    lines = sorted(approved_lines(study) | terms.lines)
    with writing(study):
        write_document(study / _APPROVED, FORMAT_VERSION, {"lines": lines})
