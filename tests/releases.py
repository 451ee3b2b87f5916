"""What a release stored and offered, kept in tests/fixtures/<version> for all later ones to open.

`python -m tests.releases` adds the current version. Never change a folder that is there.

The repository holds no weights. Of each safetensors file it keeps the header, and the values are
made from the tensors' names.
"""

import hashlib
import inspect
import json
import os
import re
import shutil
import struct
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from PIL import Image

import fedlens
from fedlens.cli import app
from fedlens.params.reference import reference_table
from tests.helpers import REPOSITORY

FIXTURES = REPOSITORY / "tests" / "fixtures"
ELSEWHERE = "/study"
DTYPES = {"F32": "<f4", "F64": "<f8", "I64": "<i8"}
PARAMS = """\
seed: 7
data:
  sites:
    clinic: {path: images, patient_pattern: '^(p\\d+)'}
  positive: malignant
  image: {size: 32, fit: pad, intensity: minmax}
  split: {val: 0.3, test: 0.25}
model: {backbone: test_resnet, weights: random, freeze: most}
train: {strategy: fedbn, rounds: 2, local_epochs: 1, batch_size: 8}
evaluate:
  baselines: []
  resamples: 100
  calibration: {warm_up: always, sensitivity: 0.9}
runtime: {device: cpu}
"""
RUNS = {
    "own layers": {},
    "private": {
        "train.strategy": "fedavg",
        "model.freeze": "full",
        "privacy": {"dp": {"epsilon": 4}, "secure_aggregation": {}},
        "evaluate.calibration.warm_up": "never",
    },
}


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


def interface():
    def options(command, name):
        found = {name: sorted(word for p in command.params for word in p.opts if word[0] == "-")}
        for word, inner in getattr(command, "commands", {}).items():
            found |= options(inner, f"{name} {word}")
        return found

    public = {name: getattr(fedlens, name) for name in fedlens.__all__}
    makefile = (REPOSITORY / "Makefile").read_text()
    return {
        "names": sorted(public),
        "arguments": {
            name: list(inspect.signature(value).parameters)
            for name, value in public.items()
            if inspect.isfunction(value)
        },
        "commands": options(typer.main.get_command(app), "fedlens"),
        "params keys": re.findall(r"^\| `(.+?)`", reference_table(), re.M),
        "make targets": " ".join(re.findall(r"^\.PHONY: (.*)", makefile, re.M)).split(),
    }


def _strip(project):
    """No weights, and no path of the machine that made it."""
    for path in [path for path in project.rglob("*") if path.is_file()]:
        if path.suffix == ".safetensors":
            content = path.read_bytes()
            path.with_suffix(".header").write_bytes(
                content[8 : 8 + struct.unpack("<Q", content[:8])[0]]
            )
            path.unlink()
        elif path.suffix == ".parquet":
            table = pd.read_parquet(path)
            if "path" in table:
                table["path"] = table["path"].str.replace(str(project), ELSEWHERE)
                table.to_parquet(path)
        elif path.suffix == ".json":
            path.write_text(
                re.sub(f"{project.parent}(/{project.name})?", ELSEWHERE, path.read_text())
            )
        elif path.suffix == ".csv":
            path.write_bytes(path.read_bytes().replace(f"{project}/".encode(), b""))
        elif path.suffix != ".yaml":
            path.unlink()


def keep_this_version(scratch):
    target = FIXTURES / fedlens.__version__
    if target.exists():
        raise SystemExit(f"Error: {target} exists. Raise fedlens.__version__ first.")
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch / 'mlflow.db'}"
    os.environ["FEDLENS_CACHE"] = str(scratch / "cache")
    write_images((project := scratch / "made") / "images")
    with chdir(project):
        Path("params.yaml").write_text(PARAMS)
        fedlens.prepare(fedlens.load_params("params.yaml")).export("manifest.csv")
        runs = {
            name: fedlens.train(fedlens.load_params("params.yaml", changes))
            for name, changes in RUNS.items()
        }
        for run in runs.values():
            fedlens.calibrate(run)
    for folder in [*project.glob("*/"), *project.glob("runs/*/")]:
        if folder.name not in {"runs", *(run.run_id for run in runs.values())}:
            shutil.rmtree(folder, ignore_errors=True)
    _strip(project)
    restore(project, scratch / "restored")
    with chdir(scratch / "restored"):
        expected = {
            run.run_id: {
                "raw": predicted(run, calibrated=False),
                "calibrated": predicted(run),
            }
            for run in (fedlens.load_run(run.run_id) for run in runs.values())
        }
    for name, content in {"predictions": expected, "interface": interface()}.items():
        (project / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    shutil.copytree(project, target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        keep_this_version(Path(folder).resolve())
