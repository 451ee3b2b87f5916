"""Backbones from timm, open_clip, transformers and the user, behind one interface."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from fedlens.errors import ModelError, ParamsError
from fedlens.models.backbones import timm_models, transformers_models
from fedlens.models.backbones.base import IMAGENET_MEAN, IMAGENET_STD, Backbone, Blueprint
from fedlens.models.backbones.given_features import GivenFeatures
from fedlens.models.backbones.repository import CONFIG, WEIGHTS_FILES, Repository, read_json
from fedlens.models.backbones.timm_models import OPEN_CLIP_CONFIG
from fedlens.models.backbones.transformers_models import FROM_FOLDER, Transformer, is_checkpoint
from fedlens.models.backbones.weights_file import load_file
from fedlens.params.base import LOCAL_DIR
from fedlens.params.checks import require_weights
from fedlens.params.messages import validated
from fedlens.params.model import (
    GIVEN_FEATURES,
    HF_HUB,
    BranchSettings,
    Model,
    PixelStatistics,
)
from fedlens.plugins import find_class, is_plugin

_NAMED_STATISTICS = {
    "imagenet": PixelStatistics(mean=IMAGENET_MEAN, std=IMAGENET_STD),
    "none": PixelStatistics(mean=(0, 0, 0), std=(1, 1, 1)),
}


def create_backbone(blueprint: Blueprint, size: int) -> nn.Module:
    """Make a backbone with random weights. It takes normalised images to features."""
    name, options = blueprint
    if backbone_class := _class_of(name):
        return backbone_class(validated(backbone_class.Options, options, "model.options"), size)
    if is_checkpoint(name):
        return Transformer(transformers_models.known_config(options), size)
    return timm_models.create(blueprint, size)


def _class_of(name: str) -> type[Backbone] | None:
    """Return the class of a backbone that no library has."""
    if name == GIVEN_FEATURES:
        return GivenFeatures
    return find_class(name, Backbone) if is_plugin(name) else None


def require_backbones(model: Model) -> None:
    """Refuse a name or a checkpoint that cannot be used, before any work on the data."""
    require_weights(model)
    for settings in model.branches:
        source = BackboneSource(settings)
        _ = source.blueprint, source.pixel_statistics(_class_of(settings.backbone))


@dataclass(frozen=True)
class BackboneSource:
    """What a branch's settings name: an architecture, its weights, and what comes with them."""

    settings: BranchSettings

    @cached_property
    def blueprint(self) -> Blueprint:
        name, key, options = self.settings.backbone, self.settings.key, self.settings.options
        if own := _class_of(name):
            valid = validated(own.Options, options, f"{key}.options")
            return Blueprint(name, valid.model_dump(mode="json"))
        if self._repository is None:
            timm_models.published(name)
            return Blueprint(name, options)
        if "architecture" in self._config:
            saved = timm_models.of_config(self._config)
        elif "model_type" not in self._config:
            saved = timm_models.of_open_clip(self._config)
        elif options:
            raise ParamsError(f"{name} is a checkpoint of transformers. Remove {key}.options.")
        else:
            name = FROM_FOLDER if name.startswith(LOCAL_DIR) else name.removeprefix(HF_HUB)
            name = name if is_checkpoint(name) else FROM_FOLDER
            return Blueprint(name, transformers_models.known_config(self._config))
        timm_models.published(saved.name)
        if not self._names_a_repository and name.partition(".")[0] != saved.name:
            raise ModelError(
                f"{self._repository.place} holds {saved.name}, and not {name}. Set {key}.backbone "
                f"to {LOCAL_DIR}{self._repository.place}."
            )
        return Blueprint(saved.name if self._names_a_repository else name, saved.options | options)

    def load_weights(self, backbone: nn.Module) -> None:
        settings, file = self.settings, self._lone_file
        if settings.weights == "random":
            return
        if isinstance(backbone, Transformer):
            assert self._repository
            if file:
                raise ModelError(
                    f"transformers needs a config.json beside {file}. Set {settings.key}.weights "
                    "to the folder that the model was saved in."
                )
            place = self._repository.place
            backbone.load(place if isinstance(place, Path) else self._published_file().parent)
        elif not isinstance(backbone, Backbone):
            timm_models.load(backbone, file or self._published_file(), settings)
        elif settings.weights_path:
            load_file(backbone, settings.weights_path, settings)
        else:
            backbone.load_pretrained()

    def pixel_statistics(self, backbone: Any) -> PixelStatistics:
        """Return the mean and deviation that the weights' images were normalised with."""
        settings, asked = self.settings, self.settings.normalize
        if asked not in ("backbone", "published"):
            return _NAMED_STATISTICS[asked] if isinstance(asked, str) else asked
        if _class_of(settings.backbone):
            return PixelStatistics.model_construct(mean=backbone.pixel_mean, std=backbone.pixel_std)
        stated = self._stated_statistics()
        if settings.weights == "random":
            return stated or _NAMED_STATISTICS["imagenet"]
        if stated and (asked == "published" or not self._lone_file):
            return stated
        usual = f" For the {stated} of {settings.backbone}, set it to published." if stated else ""
        raise ModelError(
            f"{self._lone_file or settings.backbone} does not say which pixel mean and deviation "
            f"it was trained with, and wrong ones would spoil its features. Set {settings.key}."
            f"normalize to imagenet, or to those on its card, as in {{mean: 0.5, std: 0.5}}.{usual}"
        )

    @property
    def licence(self) -> str | None:
        """That of the weights, as their publisher states it."""
        if self.settings.weights == "random":
            return "none, since it began with random weights"
        if self._lone_file or _class_of(self.settings.backbone):
            return None
        if self._repository is None:
            return timm_models.published(self.settings.backbone).license
        return self._repository.licence or self._config.get("pretrained_cfg", {}).get("license")

    @property
    def _names_a_repository(self) -> bool:
        name = self.settings.backbone
        return name.startswith((HF_HUB, LOCAL_DIR)) or is_checkpoint(name)

    @cached_property
    def _lone_file(self) -> Path | None:
        """The file of weights, if it came without its config."""
        file = self.settings.weights_path
        if file is None or file.is_dir():
            return None
        has_config = Repository(file.parent, "").find([CONFIG, OPEN_CLIP_CONFIG])
        return None if has_config and file.name in WEIGHTS_FILES else file

    @cached_property
    def _repository(self) -> Repository | None:
        """Where its config is. A name of timm's own needs none."""
        name, key, path = self.settings.backbone, self.settings.key, self.settings.weights_path
        is_path = Path(name).is_absolute() or name.startswith((".", "~"))
        if path and not (self._lone_file or is_path):
            return Repository(path if path.is_dir() else path.parent, key)
        if self.settings.folder:
            return Repository(self.settings.folder, key)
        if name == FROM_FOLDER or is_path or (is_checkpoint(name) and Path(name).is_dir()):
            raise ModelError(
                f"'{name}' is not a name on the hub. For a model in a folder, set {key}.backbone "
                f"to {LOCAL_DIR}FOLDER."
            )
        return Repository(name.removeprefix(HF_HUB), key) if self._names_a_repository else None

    @cached_property
    def _config(self) -> dict[str, Any]:
        assert self._repository
        config = read_json(self._repository.file([CONFIG, OPEN_CLIP_CONFIG]))
        if config.keys() & {"architecture", "model_type", "model_cfg"}:
            return config
        return read_json(self._repository.file([OPEN_CLIP_CONFIG]))

    def _stated_statistics(self) -> PixelStatistics | None:
        if self._repository is None:
            config = vars(timm_models.published(self.settings.backbone))
        elif is_checkpoint(self.blueprint.name):
            return transformers_models.read_pixel_statistics(self._repository)
        else:
            config = self._config
            config = config.get("pretrained_cfg") or config.get("preprocess_cfg") or config
        stated = {key: config.get(key) for key in ("mean", "std")}
        return validated(PixelStatistics, stated, "its config") if all(stated.values()) else None

    def _published_file(self) -> Path:
        settings = self.settings
        if self._repository:
            named = settings.weights_path
            return named if named and named.is_file() else self._repository.file(WEIGHTS_FILES)
        if not (name := timm_models.published(settings.backbone).hf_hub_id):
            raise ModelError(
                f"{settings.backbone} has no pretrained weights on the Hugging Face hub. Set "
                f"{settings.key}.weights to a local file, or to 'random' to train from scratch."
            )
        return Repository(name, settings.key).file(WEIGHTS_FILES)
