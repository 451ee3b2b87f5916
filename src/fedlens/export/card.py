"""The model card. It holds no image, id or path."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from fedlens.display.table import Table
from fedlens.evaluation.evaluate import evaluate
from fedlens.experiments.run import PREDICTIONS, Run
from fedlens.export.exported import Exported
from fedlens.privacy.accounts import guarantee_in_words
from fedlens.report.abstention import answer_tables
from fedlens.report.calibration import stage_table
from fedlens.report.results import metrics_table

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
    run: Run, description: Mapping[str, Any], exported: Exported, client: str | None
) -> str:
    limits = Table("Use and limits", pd.DataFrame(), (_USE, *description["cautions"]))
    tables = [limits, _facts(run, description, client), metrics_table(run)]
    tables += answer_tables(run.bundle)
    scored = description["calibrated"] and (run.deployed or (run.folder / PREDICTIONS).exists())
    if scored and (calibrated := evaluate(run).calibration):
        tables.append(stage_table(calibrated))
    return "\n".join(["# Model card\n", *(t.to_markdown() for t in [*tables, exported.table])])


def _facts(run: Run, description: Mapping[str, Any], client: str | None) -> Table:
    params, bundle, size = run.params, run.bundle, description["size"]
    names = zip(bundle.classes, description["labels"], strict=True)
    threshold = description["threshold"]
    facts = {
        "Made by": f"fedlens {description['fedlens']}, run {run.run_id}",
        "Id and date": f"{description['id']}, {description['date']}; the apps show both",
        "Model": params.model.label + (f", as {client} has it" if client else ""),
        "Training": f"{params.train.strategy}, "
        + ("on real sites" if run.deployed else "in a simulated federation"),
        "Privacy": f"Epsilon {guarantee_in_words(run.bundle.privacy)}"
        if bundle.privacy
        else "No differential privacy: the weights can leak training images",
        "Input": f"image: one upright RGB image from 0 to 255, {_FITS[description['fit']]} {size} "
        f"by {size} px with an antialiased bilinear filter. Scaling and normalisation are inside.",
        "Output": "probabilities: "
        + ", ".join(name if name == shown else f"{name} ({shown})" for name, shown in names),
        "Heat map": "heat_map: each place's part in the score of each class"
        + ", of one branch of the hybrid" * (description["heat_map"] == "part")
        if description["heat_map"]
        else "None: this model's score cannot be split up by place",
        "Lesion": "lesion: a map, with the outline at 0.5" if description["outline"] else "None",
        "Calibration": f"Temperature {description['temperature']:.3g}, inside the model"
        if description["calibrated"]
        else "None",
        "Decision": "The most probable class"
        if threshold is None
        else f"{bundle.positive} from a probability of {threshold:.4g}; the app applies this",
        "Licences": "Those of the pretrained backbone and of the training data apply",
    }
    return Table("The model", pd.DataFrame(facts.items(), columns=["what", "how"]))
