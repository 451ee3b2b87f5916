"""Backbones from timm, from transformers and from the user, behind the same four calls."""

from typing import Any, NamedTuple

from torch import nn

from fedlens.errors import ParamsError
from fedlens.models.backbones import timm_models, transformers_models
from fedlens.models.backbones.base import Backbone
from fedlens.models.backbones.transformers_models import Transformer, is_checkpoint
from fedlens.models.backbones.weights_file import load_file
from fedlens.params.messages import validated
from fedlens.params.model import BranchSettings
from fedlens.plugins import find_class, is_plugin


class Blueprint(NamedTuple):
    """All that building an architecture takes, with no hub and no other file."""

    name: str
    options: dict[str, Any]


def blueprint_of(settings: BranchSettings) -> Blueprint:
    name = settings.backbone
    if is_plugin(name):
        schema = find_class(name, Backbone).Options
        options = validated(schema, settings.options, f"{settings.key}.options")
        return Blueprint(name, options.model_dump(mode="json"))
    if settings.options:
        raise ParamsError(f"{settings.key}.options is for a backbone of your own. Remove it.")
    return Blueprint(name, transformers_models.read_config(settings) if is_checkpoint(name) else {})


def create_backbone(blueprint: Blueprint, image_size: int) -> nn.Module:
    """Make a backbone with random weights. It takes normalised images to features."""
    name, options = blueprint
    if is_plugin(name):
        backbone_class = find_class(name, Backbone)
        return backbone_class(
            validated(backbone_class.Options, options, "model.options"), image_size
        )
    if is_checkpoint(name):
        return Transformer(transformers_models.known_config(options), image_size)
    return timm_models.create(name, image_size)


def load_weights(backbone: nn.Module, settings: BranchSettings) -> None:
    if settings.weights == "random":
        return
    if isinstance(backbone, Transformer):
        backbone.load(settings)
    elif not isinstance(backbone, Backbone):
        timm_models.load(backbone, settings)
    elif settings.weights_path:
        load_file(backbone, settings.weights_path, settings)
    else:
        backbone.load_pretrained()


def pixel_statistics(backbone: Any, settings: BranchSettings) -> tuple[Any, Any]:
    """Return the mean and deviation that the backbone's inputs were normalised with."""
    if isinstance(backbone, Transformer):
        return transformers_models.read_pixel_statistics(settings)
    if isinstance(backbone, Backbone):
        return backbone.pixel_mean, backbone.pixel_std
    return backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"]
