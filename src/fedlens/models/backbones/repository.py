"""A published model's files: on the Hugging Face hub, or in a folder."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

from fedlens.errors import ModelError, listed
from fedlens.progress import log

CONFIG = "config.json"
WEIGHTS_FILES = (
    "model.safetensors",
    "open_clip_model.safetensors",
    "pytorch_model.bin",
    "open_clip_pytorch_model.bin",
)


@dataclass(frozen=True)
class Repository:
    place: Path | str
    """A folder, or a name on the hub, which may end in `@revision`."""
    key: str
    """The section of the params that names it, for messages."""

    def find(self, names: Sequence[str]) -> Path | None:
        """Return the first of these files that it has."""
        if isinstance(self.place, Path):
            return next(filter(Path.is_file, map(self.place.joinpath, names)), None)
        name, _, revision = self.place.partition("@")
        at: dict[str, Any] = {"revision": revision or None}
        try:
            copies = {file: try_to_load_from_cache(name, file, **at) for file in names}
            # A copy at hand means no network call, and the same weights as last time.
            if copy := next((one for one in copies.values() if isinstance(one, str)), None):
                return Path(copy)
            for file in (file for file, known_absent in copies.items() if known_absent is None):
                with suppress(RemoteEntryNotFoundError):
                    if file in WEIGHTS_FILES:
                        log.info(f"Downloading {file} of {name} from the Hugging Face hub")
                    return Path(hf_hub_download(name, file, **at))
        except GatedRepoError as error:
            raise ModelError(
                f"{name} is a gated model. Ask for access at https://huggingface.co/{name}, and "
                "once it is granted, run `hf auth login` here or set HF_TOKEN."
            ) from error
        except Exception as error:  # Offline, misspelt or refused: each fails in its own way.
            raise ModelError(
                f"Cannot get {name} from the Hugging Face hub ({type(error).__name__}). Check the "
                f"name and the connection, or set {self.key}.weights to a folder with its files."
            ) from error
        return None

    def file(self, names: Sequence[str]) -> Path:
        if (file := self.find(names)) is None:
            raise ModelError(
                f"There is no {' or '.join(names[:2])} in {self.place}. Name a model that timm, "
                f"open_clip or transformers has saved, or give its file as {self.key}.weights, "
                f"with timm's name for its architecture as {self.key}.backbone."
            )
        return file

    @property
    def licence(self) -> str | None:
        """The one that its model card states."""
        with suppress(ModelError, OSError, ValueError, yaml.YAMLError):
            header = next(yaml.safe_load_all(self.file(["README.md"]).read_text("utf-8")), None)
            if isinstance(header, dict) and (name := header.get("license")):
                name = header.get("license_name", name)
                return listed(name) if isinstance(name, list) else str(name)
        return None


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"{file} is damaged. Download or save the checkpoint again.") from error
