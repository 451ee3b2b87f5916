"""The section on the lesion: whether the model finds it, and whether it relies on it."""

import pandas as pd

from fedlens.display.plots.explanations import outlined_cases
from fedlens.display.plots.style import short
from fedlens.display.sections import Linked, Section
from fedlens.display.table import EstimateCell, Table, on_synthetic
from fedlens.errors import listed
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.lesions import AS_IS, FALSE_OUTLINES, HIDDEN, relies_on_something_else

TITLE, CASES = "Does the model use the lesion?", "Best, middle and worst cases"


def cases(evaluation: Evaluation) -> Section:
    section, is_embedded = Section(CASES, local=True), evaluation.settings.report_images
    if evaluation.run.deployed:
        return Section(CASES, {"none": "No case is shown, since the images stay at the sites."})
    section.items["about-cases"] = (
        "Blue is the mask, and orange is the model's outline. A volume is shown by the slice that "
        "has most of its mask."
    ) + (not is_embedded) * (
        " These pictures lie outside the report's folder, so a copy of the report shows no "
        "patient. To embed them, set evaluate.report_images=true."
    )
    for number, (site, own) in enumerate(evaluation.cases.items(), 1):
        chart = outlined_cases(short(site, 40), own, evaluation.run.bundle.synthetic)
        section.items[f"{'gallery' if is_embedded else 'cases'}-{number}"] = (
            chart if is_embedded else Linked(chart)
        )
    return section


def lesions(evaluation: Evaluation) -> Section:
    if evaluation.run.params.segments:
        return cases(evaluation)
    section, measured = Section(TITLE), evaluation.lesions
    if measured.empty:
        section.items["none"] = "Too few held-out images have a lesion mask to tell."
        return section
    suffix = on_synthetic(evaluation.run.bundle.synthetic)
    if len(rows := _rows(measured, {"pointing": "pointing", "dice": "Dice", "iou": "IoU"})):
        note = (
            "Over the images that have a lesion, in their own pixels. Pointing: how often the "
            "map's peak lies on the lesion. Dice and IoU compare its outline with the mask."
        )
        section.items["lesion-head"] = Table(f"The lesion head{suffix}", rows, (note,), main="Dice")
    if len(rows := _rows(measured, {FALSE_OUTLINES: "get an outline"})):
        note = "Over the images whose mask is empty."
        section.items["false-outlines"] = Table(f"False outlines{suffix}", rows, (note,))
    if len(rows := _rows(measured, {AS_IS: "as they are", HIDDEN: "lesion hidden"})):
        by_set = measured.groupby("images_of", sort=False)
        finding = (
            "Without the lesion, the model loses most of its lead, or is not surely above 0.5."
        )
        if names := [name for name, figures in by_set if relies_on_something_else(figures)]:
            finding = (
                f"Finding: the model still scores well without the lesion ({listed(names)}). It "
                "seems to use something else, such as calipers, text, the scanner or the tissue "
                "around the lesion. Look at its maps, and test it at another site."
            )
        method = (
            "Images are matched across the classes, and matched images have all their lesions "
            "painted out alike, so a hole's shape tells nothing."
        )
        title, notes = f"Audit: AUC with the lesion hidden{suffix}", (finding, method)
        section.items["lesion-hidden"] = Table(title, rows, notes, main="lesion hidden")
    return section


def _rows(measured: pd.DataFrame, headings: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(
        {"set": f"{name} ({part['images'].iloc[0]:,})"}
        | {headings[r.measure]: EstimateCell(r.value, r.low, r.high) for r in part.itertuples()}
        for name, part in measured[measured["measure"].isin(headings)].groupby(
            "images_of", sort=False
        )
    )
