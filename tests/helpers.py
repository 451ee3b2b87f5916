import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedlens
from fedlens.report.methods import methods_of

REPOSITORY = Path(__file__).parents[1]
TINY = {
    "data.image.size": 32,
    "data.split.val": 0.2,
    "data.split.test": 0.2,
    "model.backbone": "test_resnet",
    "model.weights": "random",
    "train.rounds": 2,
    "train.local_epochs": 2,
    "train.batch_size": 8,
    "evaluate.resamples": 100,
    "runtime.device": "cpu",
}
TINY_WORDS = [f"{key}={value}" for key, value in TINY.items()]


def sweep(cases, in_ci):
    """Parameters for `make test-release`. CI runs those `in_ci`: a list, or the first so many."""
    cases = list(cases)
    in_ci = cases[:in_ci] if isinstance(in_ci, int) else in_ci
    assert all(case in cases for case in in_ci)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in in_ci else pytest.mark.release,
        )
        for case in cases
    ]


def write_image(path, seed, brightness=100, size=(40, 36)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).normal(brightness, 40, (*size, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def write_class_folders(root, classes=("benign", "malignant"), each=20, seed=0, stem="scan"):
    """Noise whose brightness overlaps between the classes."""
    for index, name in enumerate(classes):
        for number in range(each):
            brightness = 90 + 25 * index + 2 * number
            write_image(root / name / f"{stem}{number}.png", (seed, index, number), brightness)
    return root


def tiny_params(folder, overrides=None):
    return fedlens.load_params({"data": {"sites": {"a": folder}}}, TINY | (overrides or {}))


def simulated(params):
    """An untracked run with its probabilities as trained, and its engine."""
    from fedlens.experiments.simulation import simulate
    from fedlens.models.engine import Engine

    params = fedlens.load_params(params, {"evaluate.calibration.temperature": False})
    cohort = fedlens.prepare(params)
    engine = Engine(params, len(cohort.classes))
    return simulate(params, cohort, engine), engine


def weights_of(params):
    return simulated(params)[0].kept[None].checkpoint.arrays


def trained_state(run):
    """A run's weights with its head as it trained: on standardised features."""
    from safetensors.torch import load_file

    return run.state_dict() | load_file(run.folder / "trained-head.safetensors")


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key, strict=True)


def command(*words, **options):
    return subprocess.run(
        [sys.executable, "-m", "fedlens", *map(str, words)],
        capture_output=True,
        text=True,
        **options,
    )


def cohort_of(source, overrides=None):
    return fedlens.prepare(tiny_params(source, overrides))


def by_name(cohort, column):
    """A column of the manifest, by file name."""
    names = cohort.manifest["path"].map(lambda path: Path(path).name)
    return dict(zip(names, cohort.manifest[column], strict=True))


def write_xlsx(path, rows):
    import openpyxl

    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    path.parent.mkdir(parents=True, exist_ok=True)
    book.save(path)
    return path


def write_xls(path, rows):
    import xlwt

    book = xlwt.Workbook()
    tab = book.add_sheet("Sheet1")
    for number, row in enumerate(rows):
        for column, value in enumerate(row):
            tab.write(number, column, value)
    book.save(path)
    return path


def independent_epsilon(charges, delta):
    import dp_accounting as dp

    accountant = dp.pld.PLDAccountant(value_discretization_interval=3e-4)
    for noise, rate, steps in charges:
        event = dp.GaussianDpEvent(noise)
        accountant.compose(event if rate == 1 else dp.PoissonSampledDpEvent(rate, event), steps)
    return accountant.get_epsilon(delta)


def charges_of(entries):
    return [(e["noise_multiplier"], e["sample_rate"], e["steps"]) for e in entries]


def write_clinic(root, classes, sites, patients, column="sex", values=("F", "M"), seed=0):
    """Two images for each patient, and a label sheet. It returns the source."""
    import pandas as pd

    rng, rows = np.random.default_rng(seed), []
    for patient in range(patients):
        label, site = patient // len(sites) % len(classes), patient % len(sites)
        traits = {column: rng.choice(values), "age": rng.integers(30, 90)}
        for view in range(2):
            name = f"IMG{patient}x{view}.png"
            write_image(
                root / "scans" / name,
                (patient + 1000 * seed, view),
                rng.normal(80 + 15 * label, 15),
            )
            own = {"file": name, "patient": f"PAT{patient}", "label": classes[label]}
            rows.append(own | {"site": sites[site]} | traits)
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    return {"path": root / "scans", "sheet": root / "labels.csv"}


def make(*words, environment=None):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "FEDLENS_MAKE"))}
    return subprocess.run(
        ["make", "--no-print-directory", *words],
        capture_output=True,
        text=True,
        env=clean | (environment or {}),
    )


def warm_up_on(network, images):
    from types import SimpleNamespace

    import pandas as pd

    from fedlens.models.adjustment import warm_up

    pixels = SimpleNamespace(of=lambda rows: images[rows["digest"].tolist()])
    return warm_up(network, pixels, pd.DataFrame({"digest": range(len(images))}))


def write_lesions(root, each=30, seed=0, masked=None, marks=False, shape=(80, 120)):
    """Noise with a disc, which is redder where malignant. `marks` shows the class in a corner."""
    rng, (y, x) = np.random.default_rng(seed), np.indices(shape)
    for number in range(2 * each):
        folder = root / ("benign", "malignant")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        mask = np.hypot(y - rng.uniform(25, shape[0] - 25), x - rng.uniform(25, shape[1] - 25)) < 20
        pixels = rng.normal(60, 12, (*shape, 3))
        pixels[mask] += (120 + 50 * (number % 2) + rng.normal(0, 20), 120, 120)
        if marks and number % 2:
            pixels[:14, :20] = (0, 255, 0)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        if masked is None or number < masked:
            Image.fromarray(mask).save(folder / f"{number}_mask.png")
    return root


LESION = {
    "data.image.size": 96,
    "data.duplicates": "exact",
    "model.backbone": "test_vit",
    "model.features": ["layers", "lesion"],
    "train.strategy": "closed_form",
}


SOLVED = {key: value for key, value in TINY.items() if not key.startswith("train.")} | {
    "data.duplicates": "exact"
}
"""A tiny study in which `auto` is free to solve for a head."""
OUTCOMES = {
    "ordinal": {"kind": "ordinal", "columns": ["grade"], "cuts": {"referable": 2}},
    "multilabel": {"kind": "multilabel", "columns": ["dark", "green", "red"]},
    "number": {"kind": "number", "columns": ["size"]},
}


def write_ward(root, sites=("north", "south"), patients=120, seed=0):
    """Two images for each patient, and a sheet with each of `OUTCOMES`. It returns the source.

    Brightness shows the grade, the size and `dark`, and tints show the rest. Only age tells `risk`.
    """
    import pandas as pd

    rng, rows = np.random.default_rng(seed), []
    for patient in range(patients):
        level, tints, age = rng.random(), rng.random(2) < (0.35, 0.5), rng.integers(30, 90)
        row = {"patient": f"PAT{patient}", "site": sites[patient % len(sites)], "age": age}
        row |= {
            "sex": rng.choice(["F", "M"]),
            "grade": int(4 * level),
            "size": round(900 + 400 * level),
        }
        row |= {"dark": int(level < 0.4), "green": int(tints[1])}
        row |= {"red": "" if rng.random() < 0.15 else int(tints[0])}
        row["risk"] = "high" if age + rng.normal(0, 6) > 60 else "low"
        for view in range(2):
            colour = 60 + 110 * level + rng.normal(0, 8) + 35 * np.append(tints, 0)
            write_image(root / "scans" / f"IMG{patient}x{view}.png", (seed, patient, view), colour)
            rows.append({"file": f"IMG{patient}x{view}.png", **row})
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    return {"path": root / "scans", "sheet": root / "labels.csv"}


MASKS = {key: value for key, value in SOLVED.items() if key != "model.backbone"} | {
    "data.image.size": 96,
    "model.backbone": "test_vit",
}
"""A tiny study of masks."""
DECODER = {"train.rounds": 3, "train.local_epochs": 4, "train.lr": 0.005}


def write_outlines(root, count=30, seed=0, values=(255,), empty=0, shape=(80, 120)):
    """Noise with a disc for each of the masks' `values`. Every `empty`-th image has none."""
    rng, (y, x) = np.random.default_rng(seed), np.indices(shape)
    for number in range(count):
        pixels, mask = rng.normal(60, 12, (*shape, 3)), np.zeros((*shape, *np.shape(values[0])))
        for place, value in enumerate(values if not empty or number % empty else ()):
            across = (place + rng.uniform(0.35, 0.65)) * shape[1] / len(values)
            disc = np.hypot(y - rng.uniform(0.3, 0.7) * shape[0], x - across) < shape[0] / 4
            pixels[disc] += np.roll((170, 120, 0), place)
            mask[disc] = value
        for folder, array in (("images", pixels.clip(0, 255)), ("masks", mask)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(root / folder / f"{number}.png")
    return root


def mask_params(root, overrides=None, **drawn):
    sites = {name: write_outlines(root / name, seed=n, **drawn) for n, name in enumerate("ab")}
    return fedlens.load_params({"data": {"sites": sites}}, MASKS | (overrides or {}))


def methods_text(run):
    return " ".join(" ".join(part) for part in methods_of(run, run.params.evaluate, None).values())


def write_blank(path):
    """Write a PNG in place of a figure, whatever its suffix."""
    Image.new("L", (4, 4)).save(path, "PNG")
