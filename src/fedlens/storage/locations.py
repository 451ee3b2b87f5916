"""The folders that fedlens uses."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit
from urllib.request import url2pathname

from platformdirs import user_cache_path

from fedlens.params.base import absolute


def cache_folder() -> Path:
    if chosen := os.environ.get("FEDLENS_CACHE"):
        return absolute(chosen)
    return user_cache_path("fedlens", appauthor=False)


def runs_folder() -> Path:
    """Manifests, predictions and executed notebooks: local, since they identify patients."""
    return Path.cwd() / "runs"


def weights_folder() -> Path:
    """Return one link to each file of frozen weights that a run holds."""
    return runs_folder() / "weights"


def data_folder() -> Path:
    """Generated, downloaded and unpacked images. Not in the cache: stored runs refer to them."""
    return Path.cwd() / "data"


def template_folder() -> Path:
    """Return what `fedlens init` copies: a folder of the package, or a checkout's root."""
    package = Path(__file__).parents[1]
    return package / "template" if (package / "template").is_dir() else package.parents[1]


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(Path.cwd() / "mlruns" / "mlflow.db")


def sqlite_uri(file: Path) -> str:
    """Return the URI of an SQLite file.

    In a URI, `?` would end the path and `%20` would be a space.
    """
    return "sqlite:///" + re.sub("[?%]", lambda sign: quote(sign[0]), file.as_posix())


def sqlite_file() -> Path | None:
    uri = tracking_uri()
    if not uri.startswith("sqlite:///"):
        return None
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])).absolute()


def file_of(uri: str) -> Path | None:
    if not uri.startswith("file:"):
        return None
    _, server, path, *_ = urlsplit(uri)  # A folder on a Windows share has one.
    return Path(url2pathname(path if server in ("", "localhost") else f"//{server}{path}"))
