"""`validate`, and its report."""

from pathlib import Path

import pandas as pd

from fedlens import __version__
from fedlens.display.sections import Section
from fedlens.display.table import Table
from fedlens.errors import short_path
from fedlens.evaluation.choice import Overrides
from fedlens.evaluation.validation import OVERLAP, Validation, score_elsewhere
from fedlens.experiments.received import NewData
from fedlens.models.predict import PathLike, find_bundle
from fedlens.progress import log
from fedlens.report import cohort, lesions, performance
from fedlens.report.calibration import calibration
from fedlens.report.methods import methods_section
from fedlens.report.run_report import finish, if_data_is_there


def validate(
    model: PathLike, data: NewData, overrides: Overrides = None, client: str | None = None
) -> Validation:
    """Score a stored model on another hospital's labelled images, and write a report.

    It trains nothing and sends nothing. Images that the model has seen are left out.

    Args:
        model: A run, its id or its folder; or a bundle's folder.
        data: A folder of images, a manifest, an entry of `data.sites`, or params that name some.
        overrides: Keys such as `data.relabel`, `data.skip` and `evaluate.unit`.
        client: Whose model or calibration to use, where each site has its own.

    Returns:
        A validation, with its `metrics`, `calibration`, `overlap` and `report`.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params())
        >>> found = fedlens.validate(run, {"synthetic": {"scanner": "noisy", "patients": 12}})
        >>> found.report.name, len(found.overlap)
        ('report.html', 0)
    """
    validation = score_elsewhere(find_bundle(model), data, overrides, client)
    if len(validation.overlap):
        listing = short_path(validation.run.folder / OVERLAP)
        log.warning(f"{validation.notes[0]} {listing} lists them.")
    write_validation_report(validation)
    return validation


def write_validation_report(validation: Validation) -> Path:
    run, new = validation.run, validation.new
    images = {"flow": cohort.sites_table(new), "audit": checks_table(validation)}
    measured = calibration(run, validation.calibration)
    sections = [
        Section("The images", dict(images)),
        performance.overall(validation),
        *([performance.sites(validation)] if len(new.layouts) > 1 else []),
        measured,
        if_data_is_there(lesions.TITLE, lesions.lesions, validation),
        performance.subgroups(validation),
        methods_section({"Statistics": [_methods(validation)]}),
    ]
    whose = f"The model of {validation.client}" if validation.client else "A stored model"
    origin = f"{whose} ({run.params.model.label}), on other images than its run's."
    return finish(run.folder, "How good is the model here?", origin, run, sections)


def checks_table(validation: Validation) -> Table:
    notes, new = list(validation.notes), validation.new
    if skipped := len(new.audit.skipped):
        notes.append(f"data.skip left out {skipped:,} files or rows.")
    if new.audit.conflicts:
        notes.append(f"{len(new.audit.conflicts):,} set(s) of duplicates have conflicting labels.")
    if new.manifest["patient"].isna().any():
        notes.append(
            "Some images have no patient id. If one person has several, the intervals are too "
            "narrow."
        )
    if new.synthetic:
        notes.append("These images are synthetic, so nothing here speaks of patients.")
    return Table("Checks", pd.DataFrame(), tuple(notes))


def _methods(validation: Validation) -> str:
    rows, settings, bundle = validation.predictions, validation.settings, validation.run.bundle
    return (
        f"We scored {len(rows):,} images in {rows['group'].nunique():,} groups with a stored model "
        f"(a head on {validation.run.params.model.label}, trained with fedlens "
        f"{bundle.version}). Nothing was fitted to these images. {validation.decision_rule} "
        f"Metrics are per {settings.unit}, with 95% score intervals corrected by "
        f"{settings.resamples:,} bootstrap resamples of whole groups. This report was made with "
        f"fedlens {__version__}."
    )
