"""How many images get each kind of answer, and how good the answers are."""

import numpy as np
import pandas as pd

from fedlens.display.sections import Section
from fedlens.display.table import Table, on_synthetic
from fedlens.metrics.held_out import SPLIT_NAMES
from fedlens.metrics.tables import site_label
from fedlens.models.bundle import SHARED, Bundle, model_name
from fedlens.models.limits import LIMITS, STATUSES, read_limits
from fedlens.models.predict import ANSWERS_ANYTHING

TITLE = "When the model does not know"


def abstention(bundle: Bundle) -> Section:
    if tables := answer_tables(bundle):
        return Section(TITLE, dict(zip(("answers", "answered"), tables, strict=False)))
    if bundle.privacy and (bundle.folder / LIMITS).exists():
        return Section(TITLE, {"none": "The model has limits. Under DP, no answers are counted."})
    return Section(TITLE, {"none": f"{ANSWERS_ANYTHING} Calibrating the run adds them."})


def answer_tables(bundle: Bundle, name: str | None = None) -> list[Table]:
    """Tabulate the answers of the model of this `model_name`, or of all that serve the sites."""
    folder = bundle.limits_folder(None if name == SHARED else next(iter(bundle.clients), None))
    facts = read_limits(folder, shared=name == SHARED)[1]
    answers = facts.get("answers", [])
    if name not in (None, SHARED):
        answers = [entry for entry in answers if model_name(entry["site"]) == name]
    if not answers:
        return []
    internal = [entry for entry in answers if entry["split"] != "external"]
    counts = {site_label(e["site"], e["split"]): np.array(e["counts"]) for e in answers}
    if len(internal) > 1:
        counts["all sites"] = np.sum([entry["counts"] for entry in internal], axis=0)
    kinds = ("answered", "unsure", "unfamiliar", "poor quality")
    by_status = pd.DataFrame(
        {"site": site, "images": f"{cube.sum():,}"}
        | {kind: _share(n, cube.sum()) for kind, n in zip(kinds, cube.sum((0, 2)), strict=True)}
        for site, cube in counts.items()
    )
    quality = pd.DataFrame({"site": site} | _rates(cube, bundle) for site, cube in counts.items())
    level, split = facts["settings"]["level"], SPLIT_NAMES[answers[0]["split"]]
    promise = (
        f"The level is {level:g}: on average over new patients like those that calibrated it, at "
        "most that share of a class gets a sure, wrong answer. That holds for the sites together, "
        "and need not at each one or at a new one."
        if level
        else "No level is set, so the model is never unsure."
    )
    if bundle.outcome.kind != "classes":
        promise = "Only a model of classes is ever unsure."
    among = "Among all, an image counts with its prediction even where the model abstains."
    synthetic = on_synthetic(bundle.synthetic)
    return [
        Table(f"Answers for the {split} images{synthetic}", by_status, (promise, *facts["notes"])),
        Table(f"How good the answers are{synthetic}", quality, (among,)),
    ][: 1 + bundle.target.is_exclusive]


def _rates(cube: np.ndarray, bundle: Bundle) -> dict[str, str]:
    """Format the rates of counts by true class, status and predicted class."""
    answered, everyone = cube[:, STATUSES.index("ok")], cube.sum(axis=1)
    stages = {"answered": answered, "all": everyone}
    if (positive := bundle.positive_index) is None:
        return {
            f"accuracy, {k}": _share(np.trace(matrix), matrix.sum()) for k, matrix in stages.items()
        }
    is_positive = np.arange(len(cube)) == positive
    rates = {
        f"{name}, {stage}": _share(matrix[side][:, side].sum(), matrix[side].sum())
        for name, side in (("sensitivity", is_positive), ("specificity", ~is_positive))
        for stage, matrix in stages.items()
    }
    missed = answered[positive, ~is_positive].sum()
    return rates | {"sure misses": _share(missed, everyone[positive].sum())}


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%} ({part:,}/{whole:,})" if whole else "no images"
