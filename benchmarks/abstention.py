"""What a model refuses to judge, whether its level holds, and whether Chromium agrees with Python.

python -m benchmarks.abstention [CASE]... [--browser 20]. Its runs stay in the working folder.
"""

import argparse
import logging
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import roc_auc_score

import fedlens
from benchmarks import auto
from benchmarks.common import chosen_cases, with_interval
from fedlens.data.images.formats import is_image
from fedlens.experiments.run import Run
from fedlens.models.limits import read_limits
from fedlens.models.predict import Predictor
from fedlens.params import Params

DATA = Path(os.environ.get("FEDLENS_TEST_DATA", "data")).absolute()
PHONE = Path(__file__).parents[1] / "params" / "oral-phone.yaml"
KINDS = ("busi", "mias", "breakhis", "ham10000", "oral-kaggle", "oct-dme", "odir5k")
OTHER_HOSPITAL = {"busi": "bus-uclm/images", "uclm": "busi"}
CASES = ("oral", "busi", "uclm", "oral-level", "busi-level", "oral-uses")
SPLITS = 50


def oral_params() -> Params:
    folders = {"photos": "oral-kaggle", "lips-tongue": "oral-lips-tongue"}
    return fedlens.load_params(
        PHONE, {f"data.sites.{k}.path": DATA / v for k, v in folders.items()}
    )


def ultrasound_params(hospital: str) -> Params:
    data = auto.ultrasound_params()["data"]
    data |= {"sites": {hospital: data["sites"][hospital]}, "split": {"val": 0.15, "test": 0.15}}
    return fedlens.load_params({"data": data}, {"data.image.size": 224})


def sample_of(kind: str, most: int) -> list[Path]:
    files = sorted(p for p in (DATA / kind).rglob("*") if p.is_file() and "mask" not in p.name)
    images = list(filter(is_image, files))
    return [images[at] for at in np.random.default_rng(0).permutation(len(images))[:most]]


def saved(name: str, pictures: list[np.ndarray]) -> list[Path]:
    (folder := Path("changed") / name).mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / f"{number}.png")
    return [folder / f"{number}.png" for number in range(len(pictures))]


def image_sets(run: Run, own: str, most: int) -> Iterator[tuple[str, list[Path]]]:
    by_split = {
        split: [*map(Path, rows["path"])] for split, rows in run.predictions.groupby("split")
    }
    yield from ((f"its {s} images", by_split[s]) for s in ("test", "external") if s in by_split)
    if own in OTHER_HOSPITAL:
        yield "the other hospital", sample_of(OTHER_HOSPITAL[own], 2 * most)
    alike = (own, OTHER_HOSPITAL.get(own))
    yield from ((kind, sample_of(kind, most)) for kind in KINDS if kind not in alike)
    pictures, rng = list(map(fedlens.load_image, by_split["test"])), np.random.default_rng(0)
    blurred = [cv2.GaussianBlur(x, (0, 0), 0.02 * max(x.shape)) for x in pictures]
    yield "blurred", saved("blurred", blurred)
    yield "darkened", saved("darkened", [x // 10 for x in pictures])
    colours = [*rng.integers(256, size=(10, 3)), *([level] * 3 for level in range(0, 256, 51))]
    yield "blank", saved("blank", [np.full((300, 400, 3), c, np.uint8) for c in colours])
    noise = [
        rng.normal(mean, deviation, (side, side, channels)).clip(0, 255).repeat(3 // channels, 2)
        for mean, deviation in ((128, 80), (128, 10), (60, 30))
        for side in (224, 1000)
        for channels in (1, 3)
    ]
    yield "noise", saved("noise", [x.astype(np.uint8) for x in noise])


def refusals(run: Run, own: str, arguments: argparse.Namespace) -> None:
    print(run, {k: round(v, 3) for k, v in run.metrics.items() if k.startswith("external/auc")})
    tables = []
    for name, paths in image_sets(run, own, arguments.most):
        tables.append(table := fedlens.predict(run, paths).assign(kind=name))
        share = table["status"].isin(["unfamiliar", "poor_quality"]).mean()
        reasons = table["reason"].replace("", "ok").value_counts().to_dict()
        print(f"  {name}: {share:.1%} of {len(table)} not judged; {reasons}", flush=True)
    if arguments.browser:
        in_chromium(run, pd.concat(tables).groupby("kind").head(arguments.browser))


def in_chromium(run: Run, expected: pd.DataFrame) -> None:
    from playwright.sync_api import sync_playwright

    from tests.test_web_app import pick, served

    print(exported := fedlens.export_model(run, {"export.formats": ["web"], "export.images": 50}))
    differing, seconds = [], []
    with sync_playwright() as playwright, served(exported.folder / "web") as (address, _):
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(address)
        for row in expected.itertuples():
            if (path := Path(row.path)).suffix == ".pgm":  # No browser reads it.
                (path,) = saved("converted", [fedlens.load_image(path)])
            began = time.perf_counter()
            pick(page, path)
            seconds.append(time.perf_counter() - began)
            if (found := page.get_attribute("#result", "data-status")) != row.status:
                differing.append((row.kind, row.status, found))
    print(f"  Chromium differs on {len(differing)} of {len(expected)}: {differing}")
    print(f"  Median time for one photo, with the test's own: {np.median(seconds):.2f} s")


def what_it_uses(run: Run) -> None:
    # Size alone predicts the label. A model that leans on it fails once all have one resolution.
    changes = {
        "as they are": lambda x: x,
        "all reduced to 96 px": lambda x: cv2.resize(x, (96, 96), interpolation=cv2.INTER_AREA),
        "the middle hidden": lambda x: _filled(x, inside=True),
        "the rim hidden": lambda x: _filled(x, inside=False),
    }
    predictor, positive = Predictor(run.bundle), run.bundle.positive
    for split, rows in run.predictions.query("split != 'val'").groupby("split"):
        pictures, truth = list(map(fedlens.load_image, rows["path"])), rows["label"] == positive
        scores = {k: predictor([*map(f, pictures)])[f"p_{positive}"] for k, f in changes.items()}
        print(f"  AUC, {split}:", {k: round(roc_auc_score(truth, v), 3) for k, v in scores.items()})


def _filled(pixels: np.ndarray, inside: bool) -> np.ndarray:
    (height, width), middle = pixels.shape[:2], np.zeros(pixels.shape[:2], bool)
    middle[height // 6 : -height // 6, width // 6 : -width // 6] = True
    return np.where(middle[..., None] == inside, pixels.mean((0, 1)), pixels).astype(np.uint8)


def level(params: Params) -> None:
    """The share of cancers that get a sure no, over new splits."""
    missed, answered, refused = [], [], []
    for seed in range(SPLITS):
        run = fedlens.train(fedlens.load_params(params, {"data.split.seed": seed}))
        answers = read_limits(run.model_dir)[1]["answers"]
        counts = np.sum([own["counts"] for own in answers if own["split"] == "test"], axis=0)
        positive = run.bundle.positive_index
        assert positive is not None
        missed.append(counts[positive, 0, 1 - positive] / counts[positive].sum())
        answered.append(counts[:, 0].sum() / counts.sum())
        refused.append(counts[:, 2:].sum() / counts.sum())
    print(f"  Level {params.evaluate.abstention.level}: sure misses {with_interval(missed)}")
    print(f"  Answered {with_interval(answered)}; not judged {with_interval(refused)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=200, help="images of each other kind")
    parser.add_argument("--browser", type=int, default=0, help="images of each kind in Chromium")
    parser.add_argument("--run", help="the id of an oral run, in place of oral-phone.yaml's")
    arguments = chosen_cases(parser, CASES)
    logging.getLogger("fedlens").setLevel(logging.ERROR)
    for case in arguments.cases:
        params = oral_params() if case.startswith("oral") else ultrasound_params(case[:4])
        if case.endswith("level"):
            print(case)
            level(params)
        elif case == "oral-uses":
            what_it_uses(
                fedlens.load_run(arguments.run) if arguments.run else fedlens.train(params)
            )
        else:
            run = fedlens.load_run(arguments.run) if arguments.run else fedlens.train(params)
            refusals(run, "oral-kaggle" if case == "oral" else case, arguments)


if __name__ == "__main__":
    main()
