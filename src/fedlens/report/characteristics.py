"""The table of who is in the cohort, by site and split."""

from collections.abc import Iterator

import pandas as pd

from fedlens.data.splits import RANKED_SPLITS
from fedlens.display.page import Section
from fedlens.display.table import Table, on_synthetic
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.subgroups import FEWEST_GROUPS, measurements, subgroups


def characteristics(evaluation: Evaluation) -> Section:
    run, rows = evaluation.run, evaluation.run.manifest
    traits = subgroups(rows, evaluation.settings.subgroups)
    traits.pop("site", None)
    numbers = {name: found for name in traits if (found := measurements(rows[name])) is not None}
    splits = pd.Categorical(rows["split"], RANKED_SPLITS)
    if is_whole := len(run.folds) > 1:
        splits = rows["split"].where(rows["split"].isin(["external", "calibration"]), "all folds")

    def described(own: pd.DataFrame) -> Iterator[tuple[str, object]]:
        yield from {"patients": f"{own['group'].nunique():,}", "images": f"{len(own):,}"}.items()
        for name in run.bundle.classes:
            yield f"class {name}", _share(own["label"] == name)
        patients = own.drop_duplicates("group").index
        for column, values in traits.items():
            name = column.removeprefix("sheet_").replace("_", " ")
            if own.loc[patients, column].count() < FEWEST_GROUPS:
                continue
            if column in numbers:
                low, middle, high = numbers[column][patients].quantile([0.25, 0.5, 0.75])
                yield name, "" if pd.isna(middle) else f"{middle:.3g} ({low:.3g} to {high:.3g})"
            else:
                for value in values[patients].sort_values().unique():
                    is_so = values[patients] == value
                    is_few = is_so.sum() < FEWEST_GROUPS
                    yield f"{name}: {value}", f"under {FEWEST_GROUPS}" if is_few else _share(is_so)

    section = Section("Patients", local=True)
    for number, (site, at_site) in enumerate(rows.assign(Split=splits).groupby("site"), 1):
        by_split = at_site.groupby("Split", observed=True)
        table = pd.DataFrame({split: dict(described(own)) for split, own in by_split}).fillna("")
        table = table.rename_axis("characteristic").reset_index()
        title = f"Patients at {site}{on_synthetic(run.bundle.synthetic)}"
        section.items[f"patients-{number}"] = Table(title, table, most_rows=None, narrow=True)
    notes = [
        "A patient is a group: with any duplicates, or one image where there is no id. Classes "
        "count images. The label sheet's columns count patients, by their first image, and a "
        f"measurement has its median and quartiles. They need {FEWEST_GROUPS} patients."
    ]
    notes += ["Each patient is tested in one fold, and trains or validates in the rest."] * is_whole
    section.items["characteristics"] = " ".join(notes)
    return section


def _share(is_so: pd.Series) -> str:
    return f"{is_so.sum():,} ({is_so.mean():.0%})"
