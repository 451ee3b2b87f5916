"""A cross-validated run as a whole."""

from dataclasses import replace

from fedlens.experiments.baselines import train_other_folds
from fedlens.experiments.recording import publish, publish_figures
from fedlens.experiments.run import SUMMARY, Run, write_summary
from fedlens.experiments.tracking import reopened
from fedlens.metrics.tables import run_metrics, too_few_notes, without_too_few
from fedlens.storage.files import writing

_OWN_FOLD = "fold/"


def as_a_whole(run: Run) -> Run:
    """Train the other folds. The test metrics then count every image, here and in MLflow."""
    train_other_folds(run)
    scores = run.scores()
    whole = {key: value for key, value in run_metrics(scores).items() if _is_of_test(key)}
    own = {_OWN_FOLD + key: value for key, value in run.metrics.items() if key.startswith("test/")}
    rest = {key: value for key, value in run.metrics.items() if not _is_of_test(key)}
    notes = without_too_few(run.notes) + too_few_notes(scores)
    notes.append(
        f"The test figures cover all {len(run.folds)} folds. The stored model, and the validation "
        "figures, are those of the first."
    )
    run = replace(run, metrics=own | rest | whole, notes=list(dict.fromkeys(notes)))
    with writing(run.folder):
        write_summary(run, run.folder / SUMMARY, run.params.model_dump(mode="json"))
    with reopened(run.run_id) as tracker:
        publish_figures(run, tracker)
        run = publish(run, tracker, with_model=True)
        tracker.finish_with(whole)
    return run


def _is_of_test(key: str) -> bool:
    return key.split("/")[-2:-1] == ["test"] and not key.startswith(_OWN_FOLD)
