"""`export.json`: all that an app needs beside the model. Each model file holds a copy."""

from typing import Any

from fedlens import __version__
from fedlens.data.names import same_name
from fedlens.errors import ParamsError, suggest
from fedlens.experiments.run import Run
from fedlens.export.graph import Graph
from fedlens.models.adjustment import read_calibration
from fedlens.models.predict import Predictor

FORMAT_VERSION = 1
DESCRIPTION = "export.json"


def describe(run: Run, predictor: Predictor, graph: Graph) -> dict[str, Any]:
    bundle = run.bundle
    return {
        "format_version": FORMAT_VERSION,
        "fedlens": __version__,
        "run": run.run_id,
        "title": run.params.export.title,
        "classes": list(bundle.classes),
        "labels": display_labels(run),
        "positive": bundle.positive_index,
        "threshold": predictor.adjustment.threshold,
        "temperature": predictor.adjustment.temperature,
        "calibrated": read_calibration(bundle.folder) is not None,
        "size": bundle.image.size,
        "fit": bundle.image.fit,
        "heat_map": None if graph.mapped is None else ["whole", "part"][len(bundle.backbones) > 1],
        "cautions": bundle.cautions,
    }


def display_labels(run: Run) -> list[str]:
    labels = {same_name(name): name for name in run.bundle.classes}
    for name, shown in run.params.export.labels.items():
        if same_name(name) not in labels:
            raise ParamsError(
                f"export.labels names '{name}', which is no class of this run. "
                f"{suggest(name, run.bundle.classes)}"
            )
        labels[same_name(name)] = shown
    return list(labels.values())
