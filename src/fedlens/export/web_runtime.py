"""onnxruntime-web, fetched once with the user's own npm, and checked against its known digest."""

import base64
import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from fedlens.errors import ModelError
from fedlens.progress import log
from fedlens.storage.files import staged, writing
from fedlens.storage.locations import cache_folder

PACKAGE = "onnxruntime-web@1.31.1"
_SHA512 = "5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw=="
# Not .mjs, which some servers send with a type that browsers refuse to run.
_FILES = {"ort.wasm.bundle.min.mjs": "ort.js", "ort-wasm-simd-threaded.wasm": "ort.wasm"}
_BY_HAND = f"Or run `npm pack {PACKAGE}` elsewhere, and name its file in export.web_runtime."


def copy_runtime(folder: Path, archive: Path | None) -> None:
    if archive is None:
        archive = cache_folder() / "web" / f"{PACKAGE}.tgz"
        if not _is_genuine(archive):
            _fetch(archive)
    if not _is_genuine(archive):
        raise ModelError(f"{archive} is missing, or is not {PACKAGE}. Fetch it with npm pack.")
    with tarfile.open(archive) as files:
        for name, target in _FILES.items():
            source = files.extractfile(f"package/dist/{name}")
            assert source
            (folder / target).write_bytes(source.read())


def _is_genuine(archive: Path) -> bool:
    if not archive.is_file():
        return False
    return base64.b64encode(hashlib.sha512(archive.read_bytes()).digest()).decode() == _SHA512


def _fetch(archive: Path) -> None:
    if not (npm := shutil.which("npm")):
        raise ModelError(f"The web app needs npm, to fetch its runtime. Install it. {_BY_HAND}")
    log.info(f"Fetching {PACKAGE} with npm (35 MB, once)")
    with tempfile.TemporaryDirectory() as folder:
        command = [npm, "pack", PACKAGE, "--ignore-scripts", "--no-update-notifier"]
        subprocess.run(command, cwd=folder, capture_output=True, check=False)
        if not (found := list(Path(folder).glob("*.tgz"))):
            raise ModelError(f"npm could not fetch {PACKAGE}. Check the network. {_BY_HAND}")
        with writing(archive.parent), staged(archive) as scratch:
            shutil.copyfile(found[0], scratch)
