"""The table of a project's runs, and what tells them apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fedlens.experiments.redaction import flatten
from fedlens.params import Params
from fedlens.storage.moves import Moves
from fedlens.storage.run_index import StoredRun, size_of, stored_runs, stored_studies

_AUCS, _OWN = ["val_auc", "test_auc"], ["val", "test"]
_COLUMNS = ["run_id", "name", "kind", "finished", *_AUCS, "parts", "megabytes", *_OWN, "metric"]
_NOT_OF_TRAINING = ("tracking.", "export.", "deployment.", "ablation", "tuning", "runtime.cache_gb")
_MOST_IN_A_NAME = 3


def list_runs(parts: bool = False) -> pd.DataFrame:
    """List this folder's finished runs and studies, from the newest.

    Args:
        parts: Whether baselines, other folds and the runs of studies get rows of their own.

    Returns:
        A table of `run_id`, `name`, `kind`, `finished`, `val_auc`, `test_auc`, its number of
        `parts`, the `megabytes` that it takes with them, and the `val` and `test` values of its
        own `metric`. Choose a run by a validation figure: a test figure that has chosen is too
        high.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params({"tracking.run_name": "first"}))
        >>> fedlens.list_runs()["name"][0]
        'first (synthetic)'
    """
    runs, rows = stored_runs(), list[tuple[Any, ...]]()
    for run in (run for run in runs if parts or not run.auxiliary):
        aucs, own = ([run.metrics.get(f"{s}/{key}") for s in _OWN] for key in ("auc", run.metric))
        sizes = (len(run.parts), size_of([run.folder, *run.parts]) / 1e6)
        kind = "part" if run.auxiliary else "run"
        rows.append((run.id, run.name, kind, run.finished, *aucs, *sizes, *own, run.metric))
    for study in stored_studies():
        finished = max((run.finished for run in runs if run.folder in study.parts), default=None)
        sizes = (len(study.parts), size_of([study.folder, *study.parts]) / 1e6)
        rows.append((study.id, study.name, "study", finished, None, None, *sizes, None, None, ""))
    table = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_AUCS + _OWN, float))
    table["finished"] = pd.to_datetime(table["finished"], utc=True)
    return table.sort_values("finished", ascending=False, kind="stable", ignore_index=True)


def differences(trees: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return each key that these params do not agree on, with its values."""
    flat = [flatten(_with_defaults(tree)) for tree in trees]
    keys = dict.fromkeys(
        key for entry in flat for key in entry if not key.startswith(_NOT_OF_TRAINING)
    )
    values = {key: [entry.get(key, "") for entry in flat] for key in keys}
    return {key: entry for key, entry in values.items() if len(set(entry)) > 1}


def _with_defaults(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Older runs lack newer keys, and those of a moved project have its former paths."""
    try:
        return Params.model_validate(Moves.of_project().tree(dict(tree))).model_dump(mode="json")
    except ValueError:  # A newer fedlens wrote it.
        return dict(tree)


def distinct_name(
    base: str, tree: Mapping[str, Any], fingerprint: str, known: Sequence[StoredRun]
) -> str:
    """Return what differs from the first run called `base`, then `base`: MLflow cuts long names."""
    alike = [run for run in known if not run.auxiliary and f" {base} " in f" {run.name} "]
    differing = differences([tree, alike[-1].params]) if alike else {}
    if alike and alike[-1].fingerprint == fingerprint:
        # The same data can be spelt in many ways. A fingerprint leaves out the masks.
        differing = {
            key: values
            for key, values in differing.items()
            if not key.startswith("data.sites.") or key.endswith(".masks")
        }
    if "train.start_from" in differing and (earlier := tree["train"]["start_from"]):
        differing = {"train.start_from": [earlier, ""]}
    parts = [
        "other data"
        if key.startswith("data.sites.")
        else f"{key.rpartition('.')[2]}={own[:8] if key == 'train.start_from' else own[:20]}"
        for key, (own, _) in differing.items()
        if own != "null" and not key.endswith((".pin", ".weights"))
    ]
    parts = list(dict.fromkeys(parts))
    more = ["..."] if len(parts) > _MOST_IN_A_NAME else []
    name = " ".join([*parts[:_MOST_IN_A_NAME], *more, base])
    taken = {run.name for run in known}
    numbered = (name, *(f"{name} #{number}" for number in range(2, len(taken) + 3)))
    return next(one for one in numbered if one not in taken)
