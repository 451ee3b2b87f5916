"""What calibration changes in a trained model: its decision rule, and BatchNorm's statistics.

A bundle has them under the `calibration` key of its description, and the statistics beside it.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import nn

from fedlens.errors import ModelError, StorageError
from fedlens.models.bundle import DESCRIPTION, FORMAT_VERSION, OWN_MODELS, Bundle
from fedlens.models.checkpoint import Arrays, prefixed, under
from fedlens.models.inference import Pixels
from fedlens.params.evaluate import Calibration
from fedlens.storage import migrations
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.storage.files import read_document, update_document, write_document
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import Target

_WARM_UP_BATCH = 32
_OWN_CALIBRATION = "calibration.json"


class Adjustment(DecisionRule, frozen=True, arbitrary_types_allowed=True):
    statistics: Arrays = Field(default_factory=dict, repr=False, exclude=True)
    """Those of a warm-up that was kept."""

    @classmethod
    def of(cls, rule: DecisionRule, statistics: Arrays) -> "Adjustment":
        return cls(**dict(rule.plain), statistics=statistics)

    def answers(self, logits: np.ndarray, target: Target) -> pd.DataFrame:
        if not np.isfinite(logits).all():
            raise ModelError(
                "The model gives NaN or infinity, so it decides nothing. Restore its folder from a "
                "copy, or train again."
            )
        return target.answers(logits, self)


Adjustments = dict[str | None, Adjustment]


def batch_norms(network: nn.Module) -> dict[str, nn.modules.batchnorm._BatchNorm]:
    return {
        path: module
        for path, module in network.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats
    }


@torch.no_grad()
def warm_up(network: nn.Module, pixels: Pixels, rows: pd.DataFrame) -> Arrays:
    """Give every BatchNorm, frozen ones too, the mean statistics of these images, in place."""
    layers = batch_norms(network.eval())
    for layer in layers.values():
        layer.reset_running_stats()
        layer.momentum, layer.training = None, True
    shuffled, batches = rows.sort_values("digest"), -(-len(rows) // _WARM_UP_BATCH)
    for part in np.array_split(np.arange(len(rows)), batches):  # Each batch counts the same.
        network(pixels.of(shuffled.iloc[part]))
    for layer in layers.values():
        layer.training = False
    return {
        f"{path}.{name}": getattr(layer, name).cpu().numpy().copy()
        for path, layer in layers.items()
        for name in ("running_mean", "running_var")
    }


def moments_of(statistics: Arrays) -> Arrays:
    """Return each layer's mean and mean square, which can be averaged over sites."""
    paths = (key.removesuffix(".running_mean") for key in statistics if key.endswith("_mean"))
    means = {path: statistics[f"{path}.running_mean"].astype(np.float64) for path in paths}
    return {p: np.stack([m, statistics[f"{p}.running_var"] + m**2]) for p, m in means.items()}


def statistics_from_moments(moments: Arrays) -> Arrays:
    return {
        f"{path}.{name}": values.astype(np.float32)
        for path, (mean, square) in moments.items()
        for name, values in (("running_mean", mean), ("running_var", (square - mean**2).clip(0)))
    }


def read_calibration(
    folder: Path, own_folder: Path | None = None
) -> tuple[str, Adjustments, dict[str, Any]] | None:
    """Return its name, the adjustment of each site or of None, and the facts stored with it."""
    description = read_document(folder / DESCRIPTION, FORMAT_VERSION)
    if not (content := description.get("calibration")):
        return None
    if (apart := (own_folder or folder.parent / OWN_MODELS) / _OWN_CALIBRATION).exists():
        content = read_document(apart, FORMAT_VERSION)
    try:
        classes = len(description["classes"])
        name, entries = (
            content["name"],
            [*map(migrations.calibration_entry, content["adjustments"])],
        )
        rules = [DecisionRule.model_validate(entry["rule"]) for entry in entries]
        if not (re.fullmatch(r"\w+", name) and all(_is_sound(r, classes) for r in rules)):
            raise ValueError(name)
        warmed = any(entry["warmed_up"] for entry in entries)
        arrays = read_arrays(_statistics_file(folder, name))[0] if warmed else {}
        adjustments = {
            e["client"]: Adjustment.of(rules[index], under(str(index), arrays))
            for index, e in enumerate(entries)
        }
        return name, adjustments, content["facts"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StorageError(
            f"The calibration in {folder / DESCRIPTION} is damaged. Calibrate the run again."
        ) from error


def has_warm_up(folder: Path) -> bool:
    return any(folder.glob(_statistics_file(folder, "*").name))


def is_measured(folder: Path) -> bool:
    """Return whether a run's figures are those of this bundle's calibration, as from 0.3.0 on."""
    stored = read_calibration(folder)
    return bool(stored and stored[2].get("measured"))


def rule_in_words(bundle: Bundle) -> str:
    """Say how a bundle's models decide."""
    _, adjustments, facts = read_calibration(bundle.folder) or ("", {}, {})
    rules, kind = adjustments.values(), bundle.outcome.kind
    aim = Calibration(**facts.get("settings", {})).aim
    asked = (own for rule in rules for own in rule.questions.values())
    aims = any(own.threshold is not None for own in asked)
    each = f"from a threshold of its own that aims at {aim}" if aims else "above even odds"
    if kind == "multilabel":
        return f"each finding {each}"
    if kind == "mask":
        return "each region in which its map is above a half, and comes near the image's peak"
    if kind == "number":
        return "its output" + ", put on a line through left-out cases" * any(
            r.rescales for r in rules
        )
    if kind == "ordinal":
        is_cut = any(rule.cut_points for rule in rules)
        how = "stretched to the spread of the true grades and rounded" if is_cut else "rounded"
        return f"its expected grade, {how}" + "".join(
            f", and {n} {each}" for n in bundle.outcome.cuts
        )
    if any(rule.threshold is not None for rule in rules):
        return f"{bundle.positive} from the threshold that aims at {aim}"
    if any(rule.priors for rule in adjustments.values()):
        return "the class whose probability is the largest multiple of its share of the images"
    return "the most probable class"


def _is_sound(rule: DecisionRule, classes: int) -> bool:
    fits = {len(rule.offsets), len(rule.priors)} <= {0, classes}
    numbers = [*rule.offsets, *rule.cut_points, rule.threshold or 0]
    return bool(
        fits
        and len(rule.cut_points) in (0, classes - 1)
        and all(_is_sound(own, 2) for own in rule.questions.values())
        and all(x > 0 for x in (rule.temperature, *rule.priors))
        and np.isfinite(numbers).all().item()
    )


def write_calibration(
    folder: Path, name: str, adjustments: Mapping[str | None, Adjustment], facts: dict[str, Any]
) -> list[Path]:
    """Write the calibration, and return the files that it wrote, the description last."""
    entries, files = [], []
    arrays: Arrays = {}
    for index, (client, one) in enumerate(adjustments.items()):
        entries.append(
            {"client": client, "rule": one.model_dump(), "warmed_up": bool(one.statistics)}
        )
        arrays |= prefixed(str(index), one.statistics)
    if arrays:
        files.append(_statistics_file(folder, name))
        write_arrays(files[0], arrays)
    calibration = {"name": name, "adjustments": entries, "facts": facts}
    if (bundle := Bundle.open(folder)).has_exact_own_models:
        # A threshold is the score of a patient, and a note may count them.
        write_document(bundle.own_folder / _OWN_CALIBRATION, FORMAT_VERSION, calibration)
        shared = [entry for entry in entries if entry["client"] is None]
        calibration |= {"adjustments": shared, "facts": facts | {"notes": []}}
    update_document(folder / DESCRIPTION, FORMAT_VERSION, {"calibration": calibration})
    for older in set(folder.glob(_statistics_file(folder, "*").name)) - set(files):
        older.unlink()
    return [*files, folder / DESCRIPTION]


def _statistics_file(folder: Path, name: str) -> Path:
    return folder / f"warm-up-{name}.safetensors"
