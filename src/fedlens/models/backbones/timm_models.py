"""timm backbones and their weights."""

import sys
from typing import Any

import timm

from fedlens.errors import ModelError, suggest
from fedlens.models.backbones.weights_file import WEIGHTS_FILE, hub_file, load_file
from fedlens.params.model import BranchSettings


def create(name: str, image_size: int) -> Any:
    """Return the architecture with random weights and no classifier."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise ModelError(f"timm has no backbone '{name}'. {suggest(name, timm.list_models())}")
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        tagged = timm.list_pretrained(f"{architecture}.*")
        raise ModelError(f"timm has no weights '{name}'. {suggest(name, tagged)}") from error
    sized: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
    return timm.create_model(name, pretrained=False, num_classes=0, **sized)


def load(backbone: Any, settings: BranchSettings) -> None:
    file, config = settings.weights_path, backbone.pretrained_cfg
    if file is None:
        remedy = (
            f"Set {settings.key}.weights to a local file, or to 'random' to train from scratch."
        )
        if not config.get("hf_hub_id"):
            raise ModelError(
                f"{settings.backbone} has no pretrained weights on the Hugging Face hub. {remedy}"
            )
        file = hub_file(config["hf_hub_id"], WEIGHTS_FILE, remedy)
    # Converts other sources' names, and fits position embeddings to the image size.
    convert = getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None)
    classifiers = config.get("classifier") or ()
    ignored = (classifiers,) if isinstance(classifiers, str) else tuple(classifiers)
    load_file(backbone, file, settings, convert, ignored)
