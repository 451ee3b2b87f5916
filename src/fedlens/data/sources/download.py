"""Openly licensed data sets that fedlens fetches when one is asked for by name."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from fedlens.errors import DataError
from fedlens.progress import log
from fedlens.storage.locations import data_folder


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
    """Return the file of a data set, which is downloaded unless it is there with the right hash."""
    import pooch  # Slow to import.

    download = DOWNLOADS[name]
    target = data_folder() / "downloads" / download.file
    url = f"{os.environ.get('FEDLENS_MIRROR', download.folder_url).rstrip('/')}/{download.file}"
    if not target.is_file():
        log.info(f"Downloading {download.credit}: {url}")
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, download.sha256, target.name, target.parent)
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot download {url}: {str(error).rstrip('.')}. Check the connection, or save it "
            f"as {target}."
        ) from error
    return target
