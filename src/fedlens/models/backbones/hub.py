"""Files from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from fedlens.errors import ModelError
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
