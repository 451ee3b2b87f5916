"""The model card. It holds no image, id or path."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fedlens.display.table import Table
from fedlens.evaluation.evaluate import evaluate
from fedlens.experiments.run import PREDICTIONS, Run
from fedlens.models.adjustment import rule_in_words
from fedlens.models.bundle import SHARED
from fedlens.privacy.accounts import guarantee_in_words
from fedlens.report.calibration import stage_table
from fedlens.report.results import metrics_table
from fedlens.report.served import served_table

CARD = "MODEL_CARD.md"
_USE = (
    "For research only. This is no medical device, and its output is not a diagnosis. Where it "
    "finds nothing, the patient may still be ill. Its figures hold for "
    "images and patients like those that it was tested on; other cameras, scanners and "
    "prevalences will change them."
)
_FITS = {
    "resize": "stretched to",
    "crop": "cropped about its centre and resized to",
    "pad": "resized and padded with black to",
    "center": "cropped or padded about its centre, without resizing, to",
}


def model_card(
    run: Run, description: Mapping[str, Any], more: Sequence[Table], client: str | None
) -> str:
    limits = Table("Use and limits", pd.DataFrame(), (_USE, *description["cautions"]))
    tables = [limits, _facts(run, description)]
    has_scores = run.deployed or ((run.folder / PREDICTIONS).exists() and len(run.predictions))
    if has_scores and (served := served_table(run, [description["answers"]])):
        tables.append(served)
    if client is None and not run.bundle.clients:  # Otherwise the run's figures are of others too.
        tables.append(metrics_table(run))
        if has_scores and description["calibrated"] and (calibrated := evaluate(run).calibration):
            tables.append(stage_table(calibrated))
    return "\n".join(["# Model card\n", *(t.to_markdown() for t in [*tables, *more])])


def _privacy(run: Run, model: str) -> str:
    if run.bundle.privacy and (model == SHARED or not run.bundle.privacy.shared_only):
        return f"Epsilon {guarantee_in_words(run.bundle.privacy)}"
    if model != SHARED:
        return "None. A site's own model can tell who its patients were, so keep it at that site"
    return "No differential privacy: the weights can leak training images"


def _facts(run: Run, description: Mapping[str, Any]) -> Table:
    params, bundle, size = run.params, run.bundle, description["size"]
    names = zip(bundle.classes, description["labels"], strict=True)
    threshold, rule = description["threshold"], rule_in_words(bundle)
    kind, shown = bundle.outcome.kind, ", ".join(a if a == b else f"{a} ({b})" for a, b in names)
    outputs = {
        "number": "value: the number, in the unit of the labels",
        "mask": f"label_maps: one map over the square for each of {shown}. Inside the outline, a "
        "pixel has the label whose map is highest",
    }
    facts = {
        "Made by": f"fedlens {description['fedlens']}, run {run.run_id}",
        "Id and date": f"{description['id']}, {description['date']}; the apps show both",
        "Model": f"{description['answers']}, on {params.model.label}",
        "Training": f"{params.train.label}, "
        + ("on real sites" if run.deployed else "in a simulated federation"),
        "Privacy": _privacy(run, description["answers"]),
        "Input": f"image: one upright RGB image from 0 to 255, {_FITS[description['fit']]} {size} "
        f"by {size} px with an antialiased bilinear filter. Scaling and normalisation are inside.",
        "Covariates": _covariates(description["covariates"]),
        "Output": outputs.get(kind, f"probabilities: {shown}"),
        "Cuts": f"cut_probabilities and cut_decisions: {', '.join(bundle.outcome.cuts)}"
        if bundle.outcome.cuts
        else "",
        "Heat map": "heat_map: each place's part in the score of each class"
        + (", of one branch of the hybrid" if description["heat_map"] == "part" else "")
        if description["heat_map"]
        else "None: this model's score cannot be split up by place",
        "Lesion": "lesion: a map, with the outline at 0.5" if description["outline"] else "None",
        "Calibration": "Inside the model" if description["calibrated"] else "None",
        "Decision": ""
        if kind in outputs
        else f"decision: 1 for each predicted {bundle.target.noun}. It predicts {rule}"
        + ("" if threshold is None else f", a probability of {threshold:.4g}")
        + ". Use this output, and not the largest probability.",
        "Licences": f"{_licences(run)}. That of the training data applies too",
    }
    rows = [(what, how) for what, how in facts.items() if how]
    return Table("The model", pd.DataFrame(rows, columns=["what", "how"]))


def _covariates(categories: Mapping[str, Sequence[str]]) -> str:
    each = (
        f"{name} ({', '.join(f'{at} for {one}' for at, one in enumerate(names)) or 'a number'})"
        for name, names in categories.items()
    )
    return f"covariates: {', '.join(each)}. NaN stands for a missing value." if categories else ""


def _licences(run: Run) -> str:
    pairs = zip(run.params.model.branches, run.bundle.licences, strict=True)
    unknown = "not stated in its files, so look it up before you hand this model on"
    return ". ".join(f"Of {one.backbone}: {licence or unknown}" for one, licence in pairs)
