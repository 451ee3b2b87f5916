"""A stored model at a hospital that took no part in its run, with whatever lies beside it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedlens.errors import ParamsError, listed
from fedlens.experiments.run import MODEL, Run, read_run
from fedlens.models.bundle import Bundle
from fedlens.models.predict import PathLike
from fedlens.params import Params, load_params
from fedlens.params.loading import Tree, overlay
from fedlens.plugins import is_plugin
from fedlens.storage.run_index import SUMMARY

NewData = PathLike | Mapping[str, Any] | Params

NEW_SITE = "new"
_OF_THE_DATA = ("sites", "relabel", "skip", "duplicates")
_CHANGEABLE = (
    *(f"data.{key}" for key in _OF_THE_DATA),
    "data.target.columns",
    "data.case",
    "data.image.frame",
    "data.image.window",
    "evaluate",
    "runtime",
)


@dataclass(frozen=True)
class ExternalModel:
    bundle: Bundle

    def beside(self, name: str) -> Path | None:
        """Return a file of the model's run, if it came along."""
        file = self.bundle.folder.parent / name
        return file if self.bundle.folder.name == MODEL and file.exists() else None

    @cached_property
    def run(self) -> Run | None:
        return read_run(file.parent) if (file := self.beside(SUMMARY)) else None

    def params(
        self,
        data: NewData,
        overrides: Mapping[str, Any] | None,
        defaults: Mapping[str, Any],
        changeable: tuple[str, ...] = (),
    ) -> Params:
        """Return params for the new images. What the model was built with comes from the model."""
        allowed = (*_CHANGEABLE, *changeable)
        if fixed := [
            key
            for key in _keys(overrides or {})
            if not f"{key}.".startswith(tuple(f"{start}." for start in allowed))
        ]:
            raise ParamsError(
                f"{listed(fixed)} cannot change a model that is trained already. Set only keys "
                f"under {listed(allowed, 20)}."
            )
        bundle = self.bundle
        from_model: Tree = {"image": bundle.image.model_dump(), "case": bundle.case}
        from_model |= {"classes": None if bundle.outcome.kind == "number" else bundle.classes}
        from_model |= {
            "target": bundle.outcome.model_dump(),
            "covariates": [*bundle.inputs.covariates],
        }
        from_model |= {
            "encoding": {name: one.model_dump() for name, one in bundle.encoding.items()}
        }
        from_model |= {"positive": bundle.positive, "split": {"val": 0, "test": 0}}
        tree = overlay({"data": from_model, "model": self._model}, defaults)
        if bundle.outcome.kind == "mask":  # Its features follow the strategy.
            tree["train"] = {
                "strategy": "fedavg" if "patches" in bundle.features else "closed_form"
            }
        if self.run:
            tree["data"]["relabel"] = self.run.params.data.relabel
        return load_params(overlay(tree, {"data": _described(data)}), overrides)

    @property
    def _model(self) -> Tree:
        first, *second = (
            {"backbone": name, "options": options if is_plugin(name) else {}}
            | ({} if self.bundle.has_given_features else {"weights": str(self.bundle.folder)})
            for name, options in self.bundle.backbones
        )
        return {
            **first,
            "features": self.bundle.features,
            "lesion_contrast": self.bundle.lesion_contrast,
            "pooling": self.bundle.inputs.pooling,
            "inputs": "both" if self.bundle.inputs.sees_images else "covariates",
            "second": next(iter(second), None),
        }


def _keys(overrides: Mapping[str, Any]) -> list[str]:
    nested = (
        [f"{key}.{inner}" for inner in _keys(value)] if isinstance(value, Mapping) else [key]
        for key, value in overrides.items()
    )
    return [key for keys in nested for key in keys]


def _described(data: NewData) -> Tree:
    """Return the keys that say how to read the images, from params, their file or a source."""
    if isinstance(data, Mapping):
        are_params = "data" in data or "extends" in data
    else:
        are_params = isinstance(data, Params) or Path(data).suffix.lower() in (".yaml", ".yml")
    if not are_params:
        return {"sites": {NEW_SITE: data if isinstance(data, Mapping) else Path(str(data))}}
    section = load_params(data).data.model_dump(exclude_unset=True)
    return {key: section[key] for key in _OF_THE_DATA if key in section}
