"""timm backbones and their weights."""

import sys
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from fedlens.errors import ModelError, listed, suggest
from fedlens.params.checks import require_weights
from fedlens.params.schema import Model
from fedlens.progress import log

_HUB_FILE = "model.safetensors"


def create_backbone(name: str, image_size: int) -> Any:
    """The architecture with random weights and no classifier."""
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


def load_weights(backbone: Any, settings: Model) -> None:
    """Fill every tensor of the backbone, or fail: timm's own loader skips keys that it lacks."""
    require_weights(settings)
    file = settings.weights_file or _hub_file(backbone, settings.backbone)
    try:
        state = timm.models.load_state_dict(str(file))
        # Converts other sources' names, and fits position embeddings to the image size.
        convert = getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None)
        missing, extra = backbone.load_state_dict(
            convert(state, backbone) if convert else state, strict=False
        )
    except Exception as error:  # Each file format fails in its own way.
        raise ModelError(
            f"{file} does not hold weights for {settings.backbone} "
            f"({str(error).splitlines()[0][:120] if str(error) else type(error).__name__}). "
            "Give a safetensors or PyTorch state dict of that architecture."
        ) from error
    classifiers = backbone.pretrained_cfg.get("classifier") or ()
    classifiers = (classifiers,) if isinstance(classifiers, str) else tuple(classifiers)
    if wrong := missing + [key for key in extra if not key.startswith(classifiers)]:
        raise ModelError(
            f"{file} does not fit {settings.backbone}: they differ in {listed(wrong, 3)}. "
            "Set model.backbone to the architecture that the file was saved from."
        )


def _hub_file(backbone: torch.nn.Module, name: str) -> Path:
    remedy = "Set model.weights to a local file, or to 'random' to train from scratch."
    repository = getattr(backbone, "pretrained_cfg", {}).get("hf_hub_id")
    if not repository:
        raise ModelError(f"{name} has no pretrained weights on the Hugging Face hub. {remedy}")
    # A copy at hand means no network call, and the same weights as last time.
    if isinstance(cached := try_to_load_from_cache(repository, _HUB_FILE), str):
        return Path(cached)
    log.info(f"Downloading {repository} from the Hugging Face hub")
    try:
        return Path(hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # Offline, refused, gated: the remedy is the same.
        raise ModelError(
            f"Cannot get {repository} from the Hugging Face hub ({type(error).__name__}). "
            f"Check the connection. {remedy}"
        ) from error
