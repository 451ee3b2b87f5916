"""A run's params as a file that trains it again."""

from pathlib import Path
from typing import Any

import yaml

from fedlens.experiments.run import Run
from fedlens.params.loading import PROJECT, overlay
from fedlens.params.unused import unused_keys


def as_asked(run: Run, chosen: bool = False) -> dict[str, Any]:
    """Return what was set for it, without the keys that had no effect.

    `chosen`: with `auto`'s choices.
    """
    params = run.auto.asked(run.params) if run.auto and not chosen else run.params
    tree = params.model_dump(mode="json", exclude_unset=True, exclude={"ablation", "tuning"})
    sites = run.manifest["site"].nunique() if not run.deployed else None
    for key in reversed(unused_keys(run.params, sites)):  # The last stage first.
        *above, name = key.split(".")
        section: Any = tree
        for part in above:
            section = section.get(part) or {}
        if name.isdigit() or name in section:
            del section[int(name) if name.isdigit() else name]
    return overlay(tree, {"data.positive": run.bundle.positive} if run.bundle.positive else {})


def params_text(run: Run) -> str:
    tree = {PROJECT: str(Path.cwd()), **as_asked(run)}
    text = yaml.safe_dump(tree, allow_unicode=True, sort_keys=False)
    command = "coordinator run" if run.deployed else "train"
    return f"# Run {run.run_id}. To train it again: fedlens {command} THIS_FILE\n{text}"
