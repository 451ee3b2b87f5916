"""The runs in tests/fixtures/0.1.0, whose model is timm's.

Of each safetensors file the fixture keeps the header. The values are made from the tensors' names.
"""

import hashlib
import json
import shutil
import struct
from pathlib import Path

import numpy as np
from PIL import Image

import fedlens
from tests.helpers import REPOSITORY

FIXTURES = REPOSITORY / "tests" / "fixtures"
ELSEWHERE = "/study"
DTYPES = {"F32": "<f4", "F64": "<f8", "I64": "<i8"}


def noise(name, count):
    """From 0 to 1, and the same whatever becomes of NumPy's generators."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8) / 255


def write_images(root):
    for index, label in enumerate(("benign", "malignant")):
        (root / label).mkdir(parents=True)
        for number in range(40):
            name = f"p{index}{number // 2:02}-{number % 2}.png"
            pixels = 255 * noise(name, 40 * 30 * 3) ** (1 + index / 2 + number / 40)
            Image.fromarray(pixels.reshape(40, 30, 3).astype(np.uint8)).save(root / label / name)


def fill(header_file):
    header = header_file.read_bytes()
    tensors = {k: v for k, v in json.loads(header).items() if k != "__metadata__"}
    body = b""
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1]["data_offsets"]):
        values = noise(header_file.name + name, int(np.prod(tensor["shape"])))
        if len(tensor["shape"]) > 1:
            values = (values - 0.5) * 4 / np.sqrt(np.prod(tensor["shape"][1:]))
        else:
            values = (
                values + 0.5 if name.endswith(("var", "weight", "scale")) else (values - 0.5) / 10
            )
        body += values.astype(DTYPES[tensor["dtype"]]).tobytes()
    header_file.with_suffix(".safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + body
    )
    header_file.unlink()


def restore(fixture, project):
    shutil.copytree(fixture, project, dirs_exist_ok=True)
    write_images(project / "images")
    for header_file in list(project.rglob("*.header")):
        fill(header_file)


def predicted(run, **options):
    client = next(iter(run.bundle.clients), None)
    images = [Path("images/benign/p000-0.png"), Path("images/malignant/p119-1.png")]
    return fedlens.predict(run.model_dir, images, client, **options)["p_malignant"].tolist()
