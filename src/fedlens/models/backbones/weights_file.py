"""Loading a state dict strictly: timm's own loader skips the keys that it lacks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
from torch import nn

from fedlens.errors import ModelError, first_line, listed
from fedlens.params.model import BranchSettings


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
