"""timm's architectures, which also run the image towers of open_clip."""

import sys
from pathlib import Path
from typing import Any

import timm
from torch import nn

from fedlens.errors import ModelError, first_line, listed, suggest
from fedlens.models.backbones.base import INPUT_SIZE, Blueprint
from fedlens.models.backbones.weights_file import load_file
from fedlens.params.model import BranchSettings

OPEN_CLIP_CONFIG = "open_clip_config.json"
# They would have timm read a file or call a host. A bundle or a coordinator could name them too.
_OF_LOADING = ("pretrained", "checkpoint", "cache_dir", "features_only", "device")
_OPEN_CLIP_VIT = {"layers": 12, "width": 768, "head_width": 64, "mlp_ratio": 4.0, "patch_size": 16}
_OPEN_CLIP_UNUSED = ("image_size", "patch_dropout", "output_tokens")
_OPEN_CLIP_DEFAULTS = {"pool_type": "tok", "pos_embed_type": "learnable"}


def published(name: str) -> Any:
    """Return what timm knows of a name's weights, or say which name was meant."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise ModelError(f"timm has no backbone '{name}'. {suggest(name, timm.list_models())}")
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        tagged = timm.list_pretrained(f"{architecture}.*")
        raise ModelError(f"timm has no weights '{name}'. {suggest(name, tagged)}") from error


def of_config(config: dict[str, Any]) -> Blueprint:
    """Read the `config.json` of a model that timm has saved."""
    options = dict(config.get("model_args") or {})
    options.pop(INPUT_SIZE, None)  # That of its training. The positions are fitted to ours.
    return Blueprint(str(config["architecture"]), options)


def of_open_clip(config: dict[str, Any]) -> Blueprint:
    """Return the image tower of an `open_clip_config.json`, up to its projection."""
    model = config.get("model_cfg", config)
    tower = dict(model.get("vision_cfg") or {"layers": None})
    if name := tower.get("timm_model_name"):
        pool = tower.get("timm_pool", "avg")
        options = dict(tower.get("timm_model_kwargs") or {})
        return Blueprint(name, options | ({"global_pool": pool} if pool else {}))
    sizes = {key: tower.pop(key, default) for key, default in _OPEN_CLIP_VIT.items()}
    others = [
        key
        for key, value in tower.items()
        if value and key not in _OPEN_CLIP_UNUSED and value != _OPEN_CLIP_DEFAULTS.get(key)
    ]
    if others or not isinstance(sizes["layers"], int):
        raise ModelError(
            f"This open_clip tower is no plain ViT, by its {listed(others or ['layers'])}. Name "
            "timm's copy of it, such as resnet50_clip.openai, or give its features in a table."
        )
    options = {"patch_size": sizes["patch_size"], "mlp_ratio": sizes["mlp_ratio"]}
    options |= {"embed_dim": sizes["width"], "depth": sizes["layers"]}
    options |= {"num_heads": sizes["width"] // sizes["head_width"]}
    quick = "_quickgelu" if model.get("quick_gelu") else ""
    return Blueprint(f"vit_base_patch16_clip{quick}_224", options)


def create(blueprint: Blueprint, size: int) -> Any:
    """Return the architecture with random weights and no classifier."""
    name, given = blueprint
    if refused := [key for key in given if key.startswith(_OF_LOADING)]:
        raise ModelError(
            f"{listed(refused)} is no option of an architecture. Remove it from model.options, "
            "and name the weights in model.weights."
        )
    options = {key: _layer(key, value) for key, value in given.items() if key != INPUT_SIZE}
    options |= {"num_classes": 0} | ({INPUT_SIZE: size} if published(name).fixed_input_size else {})
    try:
        return timm.create_model(name, pretrained=False, **options)
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"timm cannot build {name} for {size} px{f' with {given}' if given else ''} "
            f"({first_line(error)}). Correct model.options or data.image.size."
        ) from error


def _layer(key: str, value: Any) -> Any:
    """Turn a layer's name into its class, where a card passes `mlp_layer=SwiGLUPacked`."""
    if not (key.endswith("_layer") and isinstance(value, str) and value != value.lower()):
        return value
    name = value.rpartition(".")[2]
    if layer := getattr(timm.layers, name, None) or getattr(nn, name, None):
        return layer
    raise ModelError(f"Neither timm.layers nor torch.nn has '{name}'. Correct the option {key}.")


def load(backbone: Any, file: Path, settings: BranchSettings) -> None:
    # Converts other sources' names, and fits position embeddings to the image size.
    convert = getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None)
    classifiers = backbone.pretrained_cfg.get("classifier") or ()
    paths = [classifiers] if isinstance(classifiers, str) else classifiers
    # Without classes, timm leaves out more of a head than its last layer.
    load_file(backbone, file, settings, convert, tuple(path.split(".")[0] for path in paths))
