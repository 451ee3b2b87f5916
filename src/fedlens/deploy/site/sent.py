"""`sent.jsonl`: each reply is written down before it leaves."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from fedlens.deploy.site.folder import SENT, SiteFolder
from fedlens.deploy.wire import ERROR, Part
from fedlens.display.table import Table
from fedlens.federation.quantization import count_numbers
from fedlens.federation.statistic import (
    REMEMBERS,
    STATISTICS,
    Cost,
    Reads,
    Size,
    Statistic,
    name_in,
)
from fedlens.privacy.accounts import rounded_up
from fedlens.progress import log
from fedlens.storage.files import writing

_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*(e[+-]?\d+)?(?!\w)")


def record(
    home: SiteFolder, requests: Sequence[Part], replies: Sequence[Part], file: str = ""
) -> None:
    """Write down each part of a reply, and the name of any file that it leaves in."""
    if file and any(entry.get("file") == file for entry in entries(home)):
        return  # A kill came between this and the file.
    lines = [
        json.dumps(_entry(*pair) | ({"file": file} if file else {})) + "\n"
        for pair in zip(requests, replies, strict=False)
    ]
    with writing(home.path), (home.path / SENT).open("a") as stream:
        stream.write("".join(lines))


def _entry(request: Part, reply: Part) -> dict[str, Any]:
    entry: dict[str, Any] = {"at": datetime.now(UTC).isoformat(timespec="seconds")}
    entry |= {"task": request.kind.removeprefix("query."), "run": request.scalars.get("run")}
    if reply.kind == ERROR:
        return entry | {"error": reply.scalars["reason"]}
    _, arrays, figures = reply
    numbers = count_numbers({key: array.shape for key, array in arrays.items()})
    numbers += len(_NUMBER.findall(" ".join(map(str, figures.values()))))
    size = sum(array.nbytes for array in arrays.values()) + len(json.dumps(figures))
    return entry | {"arrays": len(arrays), "numbers": numbers, "bytes": size, "figures": figures}


def entries(home: SiteFolder) -> Iterator[dict[str, Any]]:
    file = home.path / SENT
    for number, line in enumerate(file.read_text().splitlines() if file.exists() else (), 1):
        try:
            yield json.loads(line)
        except ValueError:  # A kill in the middle of a line, before its reply had left.
            log.warning(f"Line {number} of {file} is damaged, and is left out.")


def charged_runs(home: SiteFolder) -> set[str]:
    return {entry["run"] for entry in entries(home) if entry.get("figures", {}).get("epsilon")}


def log_table(home: SiteFolder, run: str = "") -> Table:
    """List what the site has sent, in the runs whose id starts with `run`."""
    import fedlens.deploy.site.plan  # noqa: F401 (it defines the statistics)

    rows = [
        {
            "when (UTC)": entry["at"][:19].replace("T", " "),
            "run": (entry.get("run") or "")[:8],
            "task": name if (name := name_in(entry["task"])).isidentifier() else ascii(name),
            "numbers": f"{entry['numbers']:,}" if "numbers" in entry else "",
            "cost": _cost(entry, STATISTICS.get(name)),
        }
        for entry in entries(home)
        if (entry.get("run") or "").startswith(run)
    ]
    notes = (
        "Epsilon is the run's total so far. Exact: the reply has no noise. Noisy: it has noise, "
        "which for a head falls to none at a few hundred images. Masked: it is part of a secure "
        f"sum. fedlens site tasks says what each task reveals, and {SENT} has each figure."
        if rows
        else "Nothing.",
    )
    return Table(f"What {home.settings.name} has sent", pd.DataFrame(rows), notes, most_rows=None)


def _is_bookkeeping(entry: dict[str, Any]) -> bool:
    """Return whether a reply only says that the site has done its part."""
    said = {key for key, value in entry["figures"].items() if value != "[]"}
    return not entry["arrays"] and said <= {REMEMBERS, "epsilon", "cross_validated"}


def _cost(entry: dict[str, Any], statistic: type[Statistic] | None) -> str:
    """Say what a reply has cost. A user's own statistic is not loaded here, and is None."""
    if "error" in entry:
        return "refused"
    figures, reads = entry["figures"], statistic.reads if statistic else "its images"
    masked = ", masked" if "whole" in figures else ""
    if "epsilon" in figures and (statistic is None or statistic.cost is Cost.CHARGED):
        return f"epsilon {rounded_up(figures['epsilon'])}{masked}"
    if reads is Reads.NOTHING or _is_bookkeeping(entry):
        return "none"
    kind = "noisy" if statistic and statistic.size is Size.NOISY else "exact"
    return f"{kind}, of {reads.lower()}{masked}"
