"""`sent.jsonl`: each reply is written down before it leaves."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import pandas as pd
from flwr.app import Message

from fedlens.deploy.site.folder import SENT, SiteFolder
from fedlens.display.table import Table
from fedlens.federation.channel import size_of
from fedlens.federation.quantization import count_numbers
from fedlens.federation.statistic import STATISTICS, Cost, Reads, Size, Statistic, name_in
from fedlens.privacy.accounts import rounded_up
from fedlens.progress import log
from fedlens.storage.files import writing

# Shares of a secure sum's seeds are of no use to a reader, and are secrets.
_SECRETS = {"keys", "sealed", "shares"}
_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*(e[+-]?\d+)?(?!\w)")


def record(home: SiteFolder, message: Message, reply: Message) -> None:
    entry: dict[str, Any] = {"at": datetime.now(UTC).isoformat(timespec="seconds")}
    entry["task"] = message.metadata.message_type.removeprefix("query.")
    entry["run"] = message.content["scalars"].get("run")
    if reply.has_error():
        entry["error"] = reply.error.reason
    else:
        arrays, report = reply.content.array_records["arrays"], dict(reply.content["scalars"])
        figures = report | dict.fromkeys(report.keys() & _SECRETS, "...")
        numbers = count_numbers({key: array.shape for key, array in arrays.items()})
        numbers += len(_NUMBER.findall(" ".join(map(str, figures.values()))))
        entry |= {"arrays": len(arrays), "numbers": numbers, "bytes": size_of(reply.content)}
        entry["figures"] = figures
    with writing(home.path), (home.path / SENT).open("a") as file:
        print(json.dumps(entry), file=file)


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


def _cost(entry: dict[str, Any], statistic: type[Statistic] | None) -> str:
    """Say what a reply has cost. A user's own statistic is not loaded here, and is None."""
    if "error" in entry:
        return "refused"
    figures, reads = entry["figures"], statistic.reads if statistic else "its images"
    masked = ", masked" if "whole" in figures else ""
    if "epsilon" in figures and (statistic is None or statistic.cost is Cost.CHARGED):
        return f"epsilon {rounded_up(figures['epsilon'])}{masked}"
    if reads is Reads.NOTHING or not (entry["arrays"] or figures):
        return "none"
    kind = "noisy" if statistic and statistic.size is Size.NOISY else "exact"
    return f"{kind}, of {reads.lower()}{masked}"
