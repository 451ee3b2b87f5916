"""`export.json`: all that an app needs beside the model. Each model file holds a copy."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from fedlens import __version__
from fedlens.data.classes import is_negative_label
from fedlens.data.names import same_name, words
from fedlens.errors import ParamsError, suggest
from fedlens.experiments.run import Run
from fedlens.export.graph import LESION, Graph
from fedlens.models.adjustment import read_calibration
from fedlens.models.bundle import Bundle
from fedlens.models.lesion_maps import OUTLINE, SECOND_LESION
from fedlens.models.limits import REJECT_REASONS
from fedlens.models.predict import ANSWERS_ANYTHING, Predictor
from fedlens.storage.files import file_digest, signature

FORMAT_VERSION = 1
DESCRIPTION = "export.json"
_HEALTHY = frozenset({"healthy", "normal"})


def describe(run: Run, predictor: Predictor, graph: Graph, client: str | None) -> dict[str, Any]:
    bundle, limits = run.bundle, predictor.limits
    files = [file_digest(file) for file in sorted(bundle.folder.iterdir()) if file.is_file()]
    description = {
        "format_version": FORMAT_VERSION,
        "fedlens": __version__,
        "run": run.run_id,
        "answers": predictor.name,
        "title": run.params.export.title,
        "target": bundle.outcome.kind,
        "classes": list(bundle.classes),
        "cuts": bundle.outcome.cuts,
        "covariates": {
            name: list(one.categories) for name, one in bundle.inputs.covariates.items()
        },
        **class_texts(run),
        "is_finding": [not _is_no_finding(name, bundle) for name in bundle.classes],
        "positive": bundle.positive_index,
        "threshold": predictor.adjustment.threshold,
        "priors": list(predictor.adjustment.priors),
        "temperature": predictor.adjustment.temperature,
        "calibrated": not run.params.segments and read_calibration(bundle.folder) is not None,
        "size": bundle.image.size,
        "fit": bundle.image.fit,
        "heat_map": None if graph.mapped is None else ["whole", "part"][len(bundle.backbones) > 1],
        "cautions": bundle.cautions + ([ANSWERS_ANYTHING] if limits is None else []),
        "least_side": float(limits.least_side) if limits else 0,
        "doubts": list(REJECT_REASONS),
        "outline": {"level": OUTLINE, "peak": SECOND_LESION} if LESION in graph.outputs else None,
        "language": run.params.export.language,
        "texts": run.params.export.texts.model_dump(),
    }
    identity = signature(description, files, client, run.params.export.precisions[0])
    return description | {"id": identity[:8], "date": date.today().isoformat()}


def class_texts(run: Run) -> dict[str, list[str]]:
    """Return for each class, what the apps call it, and what they tell the user to do next."""
    bundle, settings = run.bundle, run.params.export
    texts, clear = settings.texts, [_is_no_finding(name, bundle) for name in bundle.classes]

    def label(name: str, is_clear: bool) -> str:
        # A model cannot say that someone is healthy, or ill, whatever its class is called.
        if is_clear:
            return texts.no_finding if _HEALTHY & words(name) or sum(clear) == 1 else name
        is_positive = name == bundle.positive
        return texts.finding.replace("{name}", name.replace("_", " ")) if is_positive else name

    labels = list(map(label, bundle.classes, clear))
    advice = [texts.after_no_finding if is_clear else texts.after_finding for is_clear in clear]
    advice = _by_class(bundle, "advice", settings.advice, advice)
    return {
        "labels": _by_class(bundle, "labels", settings.labels, labels),
        "advice": [
            f"{texts.not_healthy} {text}" if is_clear else text
            for text, is_clear in zip(advice, clear, strict=True)
        ],
    }


def _is_no_finding(name: str, bundle: Bundle) -> bool:
    """Return whether a class means that nothing was found.

    Only a class that is known to be healthy reassures: the other may be a second disease.
    """
    return name != bundle.positive and is_negative_label(name)


def _by_class(bundle: Bundle, key: str, given: Mapping[str, str], usual: list[str]) -> list[str]:
    texts = dict(zip(map(same_name, bundle.classes), usual, strict=True))
    for name, text in given.items():
        if same_name(name) not in texts:
            raise ParamsError(
                f"export.{key} names '{name}', which is no class of this run. "
                f"{suggest(name, bundle.classes)}"
            )
        texts[same_name(name)] = text
    return list(texts.values())
