"""Openly licensed data sets that fedlens fetches when one is asked for by name."""

import hashlib
import http.client
import os
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from fedlens.errors import DataError
from fedlens.progress import log
from fedlens.storage.files import staged
from fedlens.storage.locations import data_folder

_MOST_BYTES = 50 * 2**20
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Download:
    folder_url: str
    file: str
    sha256: str
    credit: str


DOWNLOADS = {
    "breastmnist": Download(
        "https://zenodo.org/records/10519652/files",
        "breastmnist.npz",
        "3a22d2a4625e7dd8903f0f59030e81a3d0c222bece2e5e10927456cb50efdec1",
        "BreastMNIST (Yang et al. 2023, from Al-Dhabyani et al. 2020), CC BY 4.0",
    ),
}


def fetch(name: str) -> Path:
    download = DOWNLOADS[name]
    target = data_folder() / "downloads" / download.file
    if target.is_file():
        _require_hash(target.read_bytes(), download, target, "Delete it, and it is fetched again.")
        return target
    url = f"{os.environ.get('FEDLENS_MIRROR', download.folder_url).rstrip('/')}/{download.file}"
    log.info(f"Downloading {download.credit}: {url}")
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MOST_BYTES)
        _require_hash(content, download, url, "Nothing was saved. Try again later.")
        with staged(target) as scratch:
            scratch.write_bytes(content)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(
            f"Cannot download {url}: {error}. Check the connection, or save it as {target}."
        ) from error
    return target


def _require_hash(content: bytes, download: Download, origin: object, remedy: str) -> None:
    if hashlib.sha256(content).hexdigest() != download.sha256:
        raise DataError(f"{origin} is not the published file: its SHA-256 differs. {remedy}")
