"""The web app and the iOS project: fixed files around a model and its description."""

import base64
import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from fedlens.export.description import DESCRIPTION
from fedlens.export.web_runtime import copy_runtime
from fedlens.storage.files import signature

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
    """As a browser's `fetch` checks it."""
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
