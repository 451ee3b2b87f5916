"""The folders that fedlens uses."""

import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname


def cache_folder() -> Path:
    if chosen := os.environ.get("FEDLENS_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedlens"


def runs_folder() -> Path:
    """Manifests, predictions and executed notebooks: local, since they identify patients."""
    return Path.cwd() / "runs"


def weights_folder() -> Path:
    """One link to each file of frozen weights that a run holds."""
    return runs_folder() / "weights"


def data_folder() -> Path:
    """Generated, downloaded and unpacked images. Not in the cache: stored runs refer to them."""
    return Path.cwd() / "data"


def template_folder() -> Path:
    """What `fedlens init` copies: inside an installed package, or the repository in a checkout."""
    package = Path(__file__).parents[1]
    return package / "template" if (package / "template").is_dir() else package.parents[1]


def tracking_uri() -> str:
    default = f"sqlite:///{Path.cwd() / 'mlruns' / 'mlflow.db'}"
    return os.environ.get("MLFLOW_TRACKING_URI") or default


def sqlite_file() -> Path | None:
    uri = tracking_uri()
    if not uri.startswith("sqlite:///"):
        return None
    return Path(uri.removeprefix("sqlite:///").partition("?")[0]).absolute()


def file_of(uri: str) -> Path | None:
    return Path(url2pathname(urlsplit(uri).path)) if uri.startswith("file:") else None
