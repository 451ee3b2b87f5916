"""Tables about the data."""

from collections.abc import Iterator

import pandas as pd

from fedlens.data.audit.findings import Audit
from fedlens.data.audit.shortcuts import ASSUMED_AUC
from fedlens.data.cohort import Cohort
from fedlens.data.splits import RANKED_SPLITS
from fedlens.display.page import Section
from fedlens.display.table import Table, on_synthetic
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.subgroups import FEWEST_GROUPS, measurements, subgroups
from fedlens.experiments.evidence import Roster
from fedlens.report.sites import differences, table_1
from fedlens.storage.columns import IMAGES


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
    rows = pd.DataFrame(
        steps, columns=["step", "cases" if IMAGES in manifest else "images", "groups"]
    )
    note = "A group is a patient, joined with any duplicates of their images."
    return Table(f"Cohort flow{on_synthetic(synthetic)}", rows, (note,))


def sites_table(cohort: Cohort) -> Table:
    manifest = cohort.manifest
    by_site = manifest.groupby("site", sort=False)
    rows = pd.DataFrame(
        {
            "layout": pd.Series(cohort.layouts),
            f"{cohort.unit}s": by_site.size(),
            "patients": by_site["patient"].nunique().replace(0, "unknown"),
            "groups": by_site["group"].nunique(),
        }
    )
    classes = cohort.counts("site").drop(columns="cases", errors="ignore")
    table = pd.concat([rows, classes], axis=1).rename_axis("site")
    return Table(repr(cohort), table.reset_index(allow_duplicates=True))


def splits_table(cohort: Cohort) -> Table:
    manifest = cohort.manifest
    cells = (counts := cohort.counts("client", "split")).astype(str).agg(" / ".join, axis=1)
    holders = list(dict.fromkeys([*cohort.clients, *manifest["client"].unique()]))
    splits = [split for split in RANKED_SPLITS if split in set(manifest["split"])]
    rows = cells.unstack().reindex(index=holders, columns=splits).fillna("none")
    kind = f"Synthetic {cohort.unit}s" if cohort.synthetic else f"{cohort.unit.capitalize()}s"
    title = f"{kind} by site and split" + f" ({' / '.join(counts)})" * (counts.shape[1] > 1)
    return Table(title, rows.rename_axis(index="client", columns=None).reset_index())


def label_skew_table(cohort: Cohort) -> Table:
    shared = cohort.manifest[cohort.manifest["client"].isin(cohort.clients)]
    if cohort.target.kind == "number":
        by_client = shared.groupby("client")["label"].apply(_quartiles)
        rows = by_client.reindex(cohort.clients).to_frame("median (quartiles)")
    else:
        counts = cohort.counts("client").reindex(cohort.clients, fill_value=0)
        sizes = shared["client"].value_counts().reindex(cohort.clients)
        rows = counts.div(sizes, axis=0).map("{:.1%}".format)
    if cohort.target.is_exclusive:
        ratio = (counts.max(axis=1) / counts.min(axis=1)).map("{:.2f}".format)
        rows.insert(
            rows.shape[1], "majority/minority", ratio.replace("inf", "a class is absent"), True
        )
    rows = rows.rename_axis(index="client", columns=None).reset_index(allow_duplicates=True)
    return Table(f"Label skew{on_synthetic(cohort.synthetic)}", rows)


def _quartiles(values: pd.Series) -> str:
    if values.count() < FEWEST_GROUPS:
        return ""
    low, middle, high = (float(f"{value:.3g}") for value in values.quantile([0.25, 0.5, 0.75]))
    return f"{middle:g} ({low:g} to {high:g})"


def precision_table(cohort: Cohort) -> Table:
    rows = cohort.audit.precision.copy()
    if not cohort.data.target.has_auc:
        sizes = rows[["site", "test_groups"]].rename(columns={"test_groups": "test groups"})
        return Table(f"The size of each test{on_synthetic(cohort.synthetic)}", sizes)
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
    """Describe the cohort of real sites, from what they declared."""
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
    tables = {"flow": Table(title, rows, notes), "characteristics": table_1(roster.sites)}
    if found := tuple(differences(roster.sites)):
        tables["differences"] = Table("What differs between the sites", pd.DataFrame(), found)
    return Section("Cohort", dict(tables))


def characteristics(evaluation: Evaluation) -> Section:
    run, rows = evaluation.run, evaluation.run.manifest
    traits = subgroups(rows, evaluation.settings)
    traits.pop("site", None)
    numbers = {
        name: measured for name in traits if (measured := measurements(rows[name])) is not None
    }
    splits = pd.Categorical(rows["split"], RANKED_SPLITS)
    if is_whole := len(run.folds) > 1:
        splits = rows["split"].where(rows["split"].isin(["external", "calibration"]), "all folds")

    def described(part: pd.DataFrame) -> Iterator[tuple[str, object]]:
        yield from {
            "patients": f"{part['group'].nunique():,}",
            "cases" if IMAGES in rows else "images": f"{len(part):,}",
        }.items()
        patients, target = part.drop_duplicates("group").index, run.bundle.target
        if target.kind == "number":
            yield "label", _quartiles(part["label"][patients])
        for name, has in target.marks(part).items() if target.kind != "number" else ():
            yield f"{target.noun} {name}", _share(has > 0)
        for column, values in traits.items():
            name = column.removeprefix("sheet_").replace("_", " ")
            if part.loc[patients, column].count() < FEWEST_GROUPS:
                continue
            if column in numbers:
                yield name, _quartiles(numbers[column][patients])
            else:
                for value in values[patients].sort_values().unique():
                    is_so = values[patients] == value
                    is_few = is_so.sum() < FEWEST_GROUPS
                    yield f"{name}: {value}", f"under {FEWEST_GROUPS}" if is_few else _share(is_so)

    section = Section("Patients", local=True)
    for number, (site, at_site) in enumerate(rows.assign(Split=splits).groupby("site"), 1):
        by_split = at_site.groupby("Split", observed=True)
        table = pd.DataFrame({split: dict(described(part)) for split, part in by_split}).fillna("")
        table = table.rename_axis("characteristic").reset_index()
        title = f"Patients at {site}{on_synthetic(run.bundle.synthetic)}"
        section.items[f"patients-{number}"] = Table(title, table, most_rows=None, narrow=True)
    notes = [
        "A patient is a group: with any duplicates, or one image where there is no id. Classes "
        "count images. The label sheet's columns count patients, by their first image, and a "
        f"measurement has its median and quartiles. They need {FEWEST_GROUPS} patients."
    ]
    if is_whole:
        notes.append("Each patient is tested in one fold, and trains or validates in the rest.")
    section.items["characteristics"] = " ".join(notes)
    return section


def _share(is_so: pd.Series) -> str:
    return f"{is_so.sum():,} ({is_so.mean():.0%})"
