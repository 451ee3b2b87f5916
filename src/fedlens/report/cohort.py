"""Tables about the data."""

import pandas as pd

from fedlens.data.cohort import Cohort
from fedlens.data.splits import SPLITS
from fedlens.report.table import Table


def sites_table(cohort: Cohort) -> Table:
    manifest = cohort.manifest
    by_site = manifest.groupby("site", sort=False)
    rows = pd.DataFrame(
        {
            "layout": pd.Series(cohort.layouts),
            "images": by_site.size(),
            "patients": by_site["patient"].nunique().replace(0, "unknown"),
            "groups": by_site["group"].nunique(),
        }
    )
    classes = pd.crosstab(manifest["site"], manifest["label"])[list(cohort.classes)]
    table = pd.concat([rows, classes], axis=1).rename_axis("site")
    return Table(repr(cohort), table.reset_index(allow_duplicates=True))


def splits_table(cohort: Cohort) -> Table:
    manifest = cohort.manifest
    counts = pd.crosstab([manifest["client"], manifest["split"]], manifest["label"])
    cells = counts[list(cohort.classes)].astype(str).agg(" / ".join, axis=1)
    rows = cells.unstack().reindex(index=cohort.clients, columns=SPLITS).fillna("none")
    kind = "Synthetic images" if cohort.synthetic else "Images"
    title = f"{kind} by client and split ({' / '.join(cohort.classes)})"
    return Table(title, rows.rename_axis(index="client", columns=None).reset_index())


def audit_table(cohort: Cohort) -> Table:
    findings = cohort.audit.findings or ["No identical files, and every site has patient ids."]
    return Table("Audit", pd.DataFrame(), tuple(findings))
