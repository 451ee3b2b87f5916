"""`train.strategy: auto`: from a few facts about each site's training images to plain params.

Rules settle what would cost a pass over the images to try. The closed-form head then chooses the
rest within the run, so that the choice is resumed, summed securely and made anew in each fold.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedlens.data.images.masks import own_mask, with_usable_masks
from fedlens.data.images.true_masks import by_frame
from fedlens.errors import listed
from fedlens.experiments.auto_rules import LEAVE_GROUPS_OUT, RARE_SHARE, MaskRules, Rules
from fedlens.experiments.backbone_trial import left_out_errors
from fedlens.experiments.redaction import as_settings
from fedlens.models.device import choose_compute
from fedlens.params import Params, load_params
from fedlens.params.model import public_name
from fedlens.storage.columns import IMAGES
from fedlens.storage.records import Record
from fedlens.targets.target import Target

_MASKS_TO_MEASURE = 60
_OPTIONS = ("train.closed_form", "train.standalone")
_SECTIONS = ("model", "train", "data.image", "data.augment")


class SiteSummary(Record):
    """Of its training images. Under DP, masks and sizes are judged from held-out images."""

    images: int
    accelerated: bool
    masks: int = 0
    side: int = 0
    """The median of the images' longer sides."""
    lesion_share: float = 0
    """The mean share of an image that its mask covers. It is measured only for a new site."""
    has_rare_class: bool = False
    has_one_class: bool = False
    has_cases: bool = False
    """Whether a case has several images or frames."""
    exact_updates: bool = True
    """Whether its policy lets a decoder's updates leave without noise."""
    own_models: bool = True
    """Whether its policy lets it report, under DP, the figures of a model without noise."""

    backbone_errors: tuple[float, ...] = ()
    """For each of `train.auto.backbones`, its left-out error. Under DP, on validation images."""
    left_out: str = "patients"
    """What those errors have left out."""

    def __str__(self) -> str:
        facts = {
            f"about {self.masks:,} masks": self.masks,
            f"images of about {self.side} px": self.side,
            f"lesions that cover {self.lesion_share:.0%} of an image": self.lesion_share,
            "a rare class": self.has_rare_class,
            "one class only": self.has_one_class,
            "cases with several images": self.has_cases,
            f"errors of {listed(self.backbone_errors)} with the backbones": self.backbone_errors,
            "a GPU" if self.accelerated else "no GPU": True,
        }
        return f"that it has {', '.join(filter(facts.get, facts))}"

    @classmethod
    def of(
        cls, manifest: pd.DataFrame, params: Params, target: Target, min_count: int = 0
    ) -> "SiteSummary":
        rows = manifest[manifest["split"] == "train"]
        accelerated = choose_compute(params.runtime).device.type != "cpu"
        seen = manifest[manifest["split"] != "train"] if params.privacy.dp else rows
        if rows.empty or seen.empty:
            return cls(images=len(rows), accelerated=accelerated)
        side = int(seen[["width", "height"]].max(axis=1).median())
        if params.segments:  # Each slice of a volume is an image to learn from.
            images = _units(rows, params) if params.privacy.dp else len(by_frame(rows))
            return cls(images=images, accelerated=accelerated, side=side)
        shares = seen["label"].value_counts(normalize=True)
        are_classes = params.data.target.kind == "classes"
        is_measured = params.train.auto.goal == "new_site" and seen is rows
        masked = with_usable_masks(rows, min_count, _MASKS_TO_MEASURE) if is_measured else rows[:0]
        areas = [own_mask(row, params.data.image.frame).mean() for _, row in masked.iterrows()]
        return cls(
            images=len(rows),
            accelerated=accelerated,
            lesion_share=round(sum(areas) / max(len(areas), 1), 2),
            masks=len(with_usable_masks(seen, min_count)) * _units(rows, params) // len(seen),
            side=side,
            has_rare_class=seen is rows and are_classes and shares.min() < RARE_SHARE,
            has_one_class=seen is rows and len(shares) < 2,
            has_cases=IMAGES in seen and seen[IMAGES].notna().any(),
            backbone_errors=left_out_errors(
                tried_on(manifest, params), params, target, "group", min_count
            ),
        )


def tried_on(manifest: pd.DataFrame, params: Params) -> pd.DataFrame:
    """Return the rows that backbones are tried on. Under DP no training image may decide that."""
    return manifest[manifest["split"] == ("val" if params.privacy.dp else "train")]


def _units(rows: pd.DataFrame, params: Params) -> int:
    """Count the images that a sum has: under DP, one of each unit."""
    if (dp := params.privacy.dp) is None:
        return len(rows)
    from fedlens.privacy.spending import Units  # Opacus is slow to import.

    return len(Units.of(rows, dp.unit))


class Choice(Record):
    settings: dict[str, Any]
    """The dotted keys that the rules have set."""
    reasons: list[tuple[list[str], str]]
    """Some of those keys, and why."""
    given: list[str]
    """The keys that the user had set, of those that the rules look at."""

    def asked(self, chosen: Params) -> Params:
        """Return the params as they were before this choice."""
        tree = chosen.model_dump(exclude_unset=True)
        for section in _SECTIONS:
            values = _section(tree, section)
            for key in [key for key in values if f"{section}.{key}" not in self.given]:
                del values[key]
        for section, _, key in (key.rpartition(".") for key in self.settings):
            if section in _OPTIONS:
                _section(tree, section).pop(key, None)
        return load_params(tree, {"train.strategy": "auto"})

    def without_paths(self) -> "Choice":
        name = self.settings.get("model.backbone")
        changed = {"model.backbone": public_name(name)} if name else {}
        return self.model_copy(update={"settings": self.settings | changed})

    def lines(self) -> list[str]:
        """Say what was chosen, and why."""
        lines = ["auto has chosen:"]
        for keys, reason in self.reasons:
            lines.append(f"  {as_settings({key: self.settings[key] for key in keys})[1:-1]}")
            lines.append(f"    {reason}")
        return lines

    def with_results(self, metrics: dict[str, float], params: Params) -> dict[str, Any]:
        """Return the settings, with what the closed-form head chose in place of how to choose."""
        chosen = {
            key: value
            for key, value in self.settings.items()
            if key == LEAVE_GROUPS_OUT or not key.startswith("train.closed_form.")
        }
        if "model.features" in chosen:  # The head may have used only some.
            uses = (n for n in params.model.features if metrics.get(f"closed_form/uses_{n}", 1))
            chosen["model.features"] = list(uses)
        fitted = (key for key in ("ridge", "scale") if f"closed_form/{key}" in metrics)
        return chosen | {f"train.closed_form.{k}": metrics[f"closed_form/{k}"] for k in fitted}


def given_keys(params: Params) -> list[str]:
    """Return the keys that the user has set, of those that the rules look at."""
    tree = params.model_dump(exclude_unset=True)
    given = [f"{s}.{key}" for s in (*_SECTIONS, *_OPTIONS) for key in _section(tree, s)]
    return [key for key in given if key != "train.strategy"]


def choose(
    params: Params, sites: Sequence[SiteSummary], are_sites: bool, hides_each: bool = False
) -> tuple[Params, Choice]:
    """Apply the rules.

    `are_sites`: whether each client is a site, and not a share of the images. `hides_each`: whether
    a site refuses a sum that it alone adds to.
    """
    given = given_keys(params)
    settings: dict[str, Any] = {}
    reasons, sites = [], [site for site in sites if site.images]
    if hides_each and not params.privacy.dp and sum(bool(site.masks) for site in sites) == 1:
        sites = [site.model_copy(update={"masks": 0}) for site in sites]
    rules = MaskRules if params.segments else Rules
    for values, reason in rules(params, given, sites, are_sites):
        if free := {key: value for key, value in values.items() if key not in given}:
            settings |= free
            reasons.append((list(free), reason))
    return load_params(params, settings), Choice(settings=settings, reasons=reasons, given=given)


def _section(tree: dict[str, Any], path: str) -> dict[str, Any]:
    for name in path.split("."):
        tree = tree.get(name, {})
    return tree
