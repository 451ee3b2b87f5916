"""Tables about the data."""

import pandas as pd

from fedlens.data.audit.findings import Audit
from fedlens.data.audit.precision import ASSUMED_AUC
from fedlens.data.cohort import Cohort
from fedlens.data.splits import RANKED_SPLITS
from fedlens.display.page import Section
from fedlens.display.table import Table, on_synthetic
from fedlens.experiments.evidence import Roster


def flow_table(manifest: pd.DataFrame, synthetic: bool, audit: Audit | None = None) -> Table:
    def step(name: str, rows: pd.DataFrame) -> tuple[str, str, str]:
        return name, f"{len(rows):,}", f"{rows['group'].nunique():,}"

    steps = []
    if audit:
        steps.append(
            ("Files or rows skipped as unreadable or unmatched", f"{len(audit.skipped):,}", "")
        )
        steps.append(
            step(
                "Read, in the classes that were kept",
                pd.concat([manifest, audit.dropped, audit.cut]),
            )
        )
        steps.append(step("Dropped, to keep a group on one side of the split", audit.dropped))
        if len(audit.cut):
            steps.append(step("Left out by data.split.train_images", audit.cut))
    steps.append(step("In the cohort", manifest))
    present = [split for split in RANKED_SPLITS if split in set(manifest["split"])]
    steps += [step(f"of which {split}", manifest[manifest["split"] == split]) for split in present]
    rows = pd.DataFrame(steps, columns=["step", "images", "groups"])
    note = "A group is a patient, joined with any duplicates of their images."
    return Table(f"Cohort flow{on_synthetic(synthetic)}", rows, (note,))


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
    classes = _by_class(cohort, "site")
    table = pd.concat([rows, classes], axis=1).rename_axis("site")
    return Table(repr(cohort), table.reset_index(allow_duplicates=True))


def _by_class(cohort: Cohort, *columns: str) -> pd.DataFrame:
    counts = pd.crosstab([cohort.manifest[name] for name in columns], cohort.manifest["label"])
    return counts.reindex(columns=cohort.classes, fill_value=0)


def splits_table(cohort: Cohort) -> Table:
    manifest = cohort.manifest
    cells = _by_class(cohort, "client", "split").astype(str).agg(" / ".join, axis=1)
    holders = list(dict.fromkeys([*cohort.clients, *manifest["client"].unique()]))
    splits = [split for split in RANKED_SPLITS if split in set(manifest["split"])]
    rows = cells.unstack().reindex(index=holders, columns=splits).fillna("none")
    kind = "Synthetic images" if cohort.synthetic else "Images"
    title = f"{kind} by client and split ({' / '.join(cohort.classes)})"
    return Table(title, rows.rename_axis(index="client", columns=None).reset_index())


def label_skew_table(cohort: Cohort) -> Table:
    shared = cohort.manifest[cohort.manifest["client"].isin(cohort.clients)]
    counts = pd.crosstab(shared["client"], shared["label"]).reindex(
        index=cohort.clients, columns=cohort.classes, fill_value=0
    )
    rows = counts.div(counts.sum(axis=1), axis=0).map("{:.1%}".format)
    ratio = (counts.max(axis=1) / counts.min(axis=1)).map("{:.2f}".format)
    rows.insert(rows.shape[1], "majority/minority", ratio.replace("inf", "a class is absent"), True)
    rows = rows.rename_axis(index="client", columns=None).reset_index(allow_duplicates=True)
    return Table(f"Label skew{on_synthetic(cohort.synthetic)}", rows)


def precision_table(cohort: Cohort) -> Table:
    rows = cohort.audit.precision.copy()
    for column in ("as_split", "cross_validated"):
        rows[column] = rows[column].map("±{:.2f}".format).replace("±nan", "undefined")
    title = f"The 95% interval to expect around a test AUC of {ASSUMED_AUC}"
    title += on_synthetic(cohort.synthetic)
    return Table(title, rows.rename(columns=lambda name: name.replace("_", " ")))


def audit_table(cohort: Cohort) -> Table:
    findings = [f"- {finding}" for finding in cohort.audit.findings]
    clean = "No duplicates, leaks or shortcuts were found, and every site has patient ids."
    return Table(
        f"Audit{on_synthetic(cohort.synthetic)}", pd.DataFrame(), tuple(findings or [clean])
    )


def declared_cohort(roster: Roster, synthetic: bool) -> Section:
    """Of real sites, a report knows only what they declared."""
    splits = [split for split in RANKED_SPLITS if roster.holding(split)]
    rows = pd.DataFrame(
        {"site": name}
        | {s: f"{f.images[s]:,} ({f.groups[s]:,})" if s in f.images else "none" for s in splits}
        | {"patient ids": "yes" if f.has_ids else "no", "minimum count": f.min_count}
        for name, f in roster.sites.items()
    )
    notes = (
        "A group is a patient, joined with any duplicates of their images.",
        "Each site audits its own data with fedlens site check, and keeps the findings.",
    )
    title = f"Images (groups) by site and split{on_synthetic(synthetic)}"
    return Section("Cohort", {"flow": Table(title, rows, notes)})
