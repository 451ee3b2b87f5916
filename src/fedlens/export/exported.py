"""What an export has written, and what it has not."""

import math
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedlens.display.table import Table, metric_cell


@dataclass(frozen=True, repr=False)
class Exported:
    """What an export has written, and what it has not.

    Attributes:
        folder: Where the models, the apps and the model card are.
        checks: One row for each model `file` that was tried: size, speed and distance from PyTorch.
        failures: What is not in the folder, and why.
        source: The images of the check, in words.
    """

    folder: Path
    checks: pd.DataFrame
    failures: dict[str, str]
    source: str

    @property
    def table(self) -> Table:
        rows = pd.DataFrame(map(_shown, self.checks.to_dict("records")))
        notes = ["Time is the median for one image on this machine, and says little of a phone."]
        if "milliseconds" in self.checks and self.checks["milliseconds"].isna().any():
            notes.append(
                "Core ML was checked by replaying the saved package, without Apple's runtime."
            )
        notes += [f"{name} is not kept. {why}" for name, why in self.failures.items()]
        return Table(f"Each export against PyTorch, on {self.source}", rows.fillna(""), (*notes,))

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


def _shown(row: dict) -> dict[str, object]:
    shown: dict[str, object] = {
        "file": row["file"],
        "MB": f"{row['megabytes']:.1f}",
        "ms": "" if math.isnan(row["milliseconds"]) else f"{row['milliseconds']:.1f}",
        "most off": f"{row['largest_change']:.2g}",
        "changed decisions": f"{row['changed_decisions']:.0f}",
    }
    if "changed_statuses" in row:
        shown["changed statuses"] = f"{row['changed_statuses']:.0f}"
    if not math.isnan(row.get("auc", math.nan)):
        shown["change in AUC"] = metric_cell(row, "auc_change", 3)
    return shown | {"kept": "yes" if row["passed"] else "no"}
