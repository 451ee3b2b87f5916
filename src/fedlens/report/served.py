"""The test figures of each model that `predict` and the exports can serve."""

from collections.abc import Mapping, Sequence

import pandas as pd

from fedlens.display.table import Table, metric_cell, on_synthetic
from fedlens.experiments.run import Run
from fedlens.metrics.intervals import named
from fedlens.models.adjustment import is_measured, rule_in_words
from fedlens.models.bundle import SHARED, model_name
from fedlens.targets.metric import METRIC_NAMES

_SHOWN = ("auc", "sensitivity", "specificity", "recall_macro")
_MOST_MODELS = 12


def served_table(run: Run, names: Sequence[str] | None = None) -> Table | None:
    """Tabulate the named models, or all. It is None where the run has no such figures."""
    figures = _test_figures(run, names) if is_measured(run.model_dir) else {}
    if not figures:
        return None
    shown: tuple[str, ...] = _SHOWN[:3] if run.bundle.positive else (_SHOWN[0], _SHOWN[-1])
    if run.bundle.outcome.kind != "classes":
        shown = run.bundle.target.headline_metrics[:4]
    rows = pd.DataFrame(
        {"model": name} | {METRIC_NAMES[key]: metric_cell(metrics, key) for key in shown}
        for name, metrics in figures.items()
    )
    notes = [f"Each predicts {rule_in_words(run.bundle)}, as predict and the exports do."]
    if run.bundle.clients:
        notes.append(
            "A site's own model is tested on that site's images, and answers when `client` "
            "names that site. The shared model is tested on the images of all sites."
        )
    if run.params.data.split.folds:
        notes.append("These are the stored models, each on the test images of its own fold.")
    title = f"The served model{'s' if len(rows) > 1 else ''} on test images"
    return Table(title + on_synthetic(run.bundle.synthetic), rows, tuple(notes))


def _test_figures(run: Run, names: Sequence[str] | None) -> dict[str, Mapping[str, float]]:
    if run.deployed:  # Only the shared model is at the coordinator.
        prefix = f"{SHARED}/test/" if f"{SHARED}/test/loss" in run.metrics else "test/"
        metrics = {
            k.removeprefix(prefix): v for k, v in run.metrics.items() if k.startswith(prefix)
        }
        return {model_name(None): metrics} if metrics else {}
    scores = run.scores()
    rows = pd.concat([run.shared_predictions, run.predictions]).query("split == 'test'")
    by_model = rows.drop_duplicates(["model", "image_id"]).groupby("model")
    chosen = [(name, metrics) for name, metrics in by_model if names is None or name in names]
    return {
        name: named(scores.of(scores.viewed(metrics, scores.by_unit.usual)).estimates)
        for name, metrics in chosen[:_MOST_MODELS]
    }
