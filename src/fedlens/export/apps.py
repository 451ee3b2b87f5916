"""The web app and the iOS project: fixed files around a model and its description."""

import base64
import hashlib
import json
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from fedlens.errors import ModelError
from fedlens.export.description import DESCRIPTION
from fedlens.progress import log
from fedlens.storage.files import signature, staged, writing
from fedlens.storage.locations import cache_folder

_TEMPLATES = Path(__file__).parent
_COLOUR = "#12436d"
_ICONS = (180, 192, 512)


def write_web_app(
    folder: Path, model: Path, description: Mapping[str, Any], runtime: Path | None
) -> None:
    shutil.copytree(_TEMPLATES / "web", folder)
    copy_runtime(folder, runtime)
    shutil.copyfile(model, folder / "model.onnx")
    # With its model's digest, so that no page can pair it with another's weights.
    (folder / DESCRIPTION).write_text(json.dumps({**description, "model": _integrity(model)}))
    for side in _ICONS:
        _icon(side).save(folder / f"icon-{side}.png")
    manifest = {
        "name": description["title"],
        "description": description["texts"]["warning"],
        "lang": description["language"],
        "start_url": ".",
        "display": "standalone",
        "theme_color": _COLOUR,
        "background_color": "#ffffff",
        "icons": [
            {"src": f"icon-{side}.png", "sizes": f"{side}x{side}", "type": "image/png"}
            for side in _ICONS
        ],
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    worker = folder / "worker.js"
    files = sorted(set(folder.iterdir()) - {worker})
    # Any change to a file changes the worker, which is what makes a phone fetch them anew.
    digests = {file.name: _integrity(file) for file in files}
    known = {"version": signature(digests), "files": digests}
    worker.write_bytes(f"const APP = {json.dumps(known)};\n".encode() + worker.read_bytes())


def _integrity(file: Path) -> str:
    """Return a file's digest, as a browser's `fetch` checks it."""
    return f"sha256-{base64.b64encode(hashlib.sha256(file.read_bytes()).digest()).decode()}"


def _icon(side: int) -> Image.Image:
    large = Image.new("RGB", (1024, 1024), _COLOUR)
    pen = ImageDraw.Draw(large)
    pen.ellipse((262, 262, 682, 682), outline="white", width=56)
    pen.line((610, 610, 770, 770), fill="white", width=72)
    return large.resize((side, side), Image.Resampling.LANCZOS)


def write_ios_project(folder: Path, model: Path, description: Mapping[str, Any]) -> None:
    project = shutil.copytree(_TEMPLATES / "ios", folder / "Screening.swiftpm")
    resources = project / "Sources" / "Model"
    shutil.copytree(model, resources / "model.mlpackage")
    (resources / DESCRIPTION).write_text(json.dumps(description))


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
        if not (archives := list(Path(folder).glob("*.tgz"))):
            raise ModelError(f"npm could not fetch {PACKAGE}. Check the network. {_BY_HAND}")
        with writing(archive.parent), staged(archive) as scratch:
            shutil.copyfile(archives[0], scratch)
