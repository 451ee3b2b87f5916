"""Getting a weights file from the hub, and loading it strictly: timm's loader skips keys."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from torch import nn

from fedlens.errors import ModelError, first_line, listed
from fedlens.params.model import BranchSettings
from fedlens.progress import log

WEIGHTS_FILE = "model.safetensors"


def hub_file(repository: str, name: str, remedy: str) -> Path:
    try:
        # A copy at hand means no network call, and the same weights as last time.
        if isinstance(cached := try_to_load_from_cache(repository, name), str):
            return Path(cached)
        log.info(f"Downloading {name} of {repository} from the Hugging Face hub")
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # Offline, refused, gated: the remedy is the same.
        raise ModelError(
            f"Cannot get {repository} from the Hugging Face hub ({name}: {type(error).__name__}). "
            f"Check the name and the connection. {remedy}"
        ) from error


def load_file(
    backbone: nn.Module,
    file: Path,
    settings: BranchSettings,
    convert: Callable[[Any, nn.Module], Any] | None = None,
    ignored: tuple[str, ...] = (),
) -> None:
    """Fill every tensor of the backbone, or fail. The file may have more under `ignored`."""
    try:
        state = timm.models.load_state_dict(str(file))
        missing, extra = backbone.load_state_dict(
            convert(state, backbone) if convert else state, strict=False
        )
    except Exception as error:  # Each file format fails in its own way.
        raise ModelError(
            f"{file} does not hold weights for {settings.backbone} ({first_line(error)}). "
            "Give a safetensors or PyTorch state dict of that architecture."
        ) from error
    if wrong := missing + [key for key in extra if not key.startswith(ignored)]:
        raise ModelError(
            f"{file} does not fit {settings.backbone}: they differ in {listed(wrong, 3)}. "
            f"Set {settings.key}.backbone to the architecture that the file was saved from."
        )
