"""What the cells of the export notebook call."""

import shlex
from collections.abc import Mapping
from typing import Any

import pandas as pd

from fedlens.display.table import Table
from fedlens.errors import FedlensError, listed, short_path
from fedlens.evaluation.calibration.calibrate import calibrate
from fedlens.evaluation.evaluate import evaluate
from fedlens.experiments.run import Run
from fedlens.export.card import CARD
from fedlens.export.exported import Exported
from fedlens.models.limits import LIMITS
from fedlens.notebook import show_evidence
from fedlens.notebook.show import present
from fedlens.progress import log


def calibration(run: Run, changes: Mapping[str, Any]) -> None:
    """Show the calibration. A stored one stays, unless other settings are given."""
    said = " ".join(f"{key} {value}" for key, value in changes.items() if "evaluate" in key)
    lacks_limits = not (run.deployed or (run.model_dir / LIMITS).exists())
    asked = "calibration" in said or "abstention" in said or lacks_limits
    if asked or (stored := evaluate(run).calibration) is None:
        log.info("Calibrating the model")
        stored = calibrate(run, changes)
    show_evidence.calibration(stored)


def checks(exported: Exported) -> None:
    present(exported.table, shareable=True)


def files(exported: Exported) -> None:
    folder = short_path(exported.folder)
    notes = [f"The models, and {CARD}: {folder}"]
    if (exported.folder / "web").exists():
        web = shlex.quote(f"{folder}/web")
        notes.append(f"Try the web app: python3 -m http.server -b 127.0.0.1 -d {web}")
        notes.append("For a phone, put that folder on a host with HTTPS. It holds the weights.")
    if (exported.folder / "ios").exists():
        notes.append(f"The iOS project, which has never been built: {folder}/ios")
    present(Table("Where it is", pd.DataFrame(), tuple(notes)))
    if exported.failures:
        raise FedlensError(f"Not kept, for the reasons above: {listed(list(exported.failures))}.")
