"""A seeded generator of synthetic scans: one lesion in speckled tissue.

Malignant lesions tend to be more spiculated. Everything else varies by patient and scanner, so
a few patients are too few to learn what matters.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock
from numpy.random import Generator
from PIL import Image
from scipy.ndimage import gaussian_filter

from fedlens.params.base import drop_idle_additions
from fedlens.params.source import Phantom
from fedlens.progress import track
from fedlens.seeds import generator
from fedlens.storage.csv_files import write_csv
from fedlens.storage.files import signature, staged
from fedlens.storage.locations import data_folder

# Raise this when a change alters any generated pixel.
GENERATOR_VERSION = 1
SIDE = 96


@dataclass(frozen=True)
class Scanner:
    blur: float
    noise: float
    gain: float
    gamma: float


SCANNERS = {
    "sharp": Scanner(blur=0.5, noise=0.02, gain=1.0, gamma=1.0),
    "soft": Scanner(blur=1.1, noise=0.015, gain=1.15, gamma=0.85),
    "noisy": Scanner(blur=0.7, noise=0.04, gain=0.9, gamma=1.1),
}


def generate_site(name: str, settings: Phantom) -> Path:
    """Return the folder of this site's images and masks, written on first use."""
    drop_idle_additions(settings, tree := settings.model_dump())
    folder = data_folder() / "synthetic" / signature(GENERATOR_VERSION, name, tree)[:12]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / ".lock"):
            if not folder.exists():
                with staged(folder) as scratch:
                    _write_site(scratch, name, settings)
    return folder


def _write_site(folder: Path, name: str, settings: Phantom) -> None:
    malignant_patients, sheet = round(settings.prevalence * settings.patients), []
    for number in track(range(settings.patients), f"Generating {name}"):
        malignant = number < malignant_patients
        class_folder = folder / ("malignant" if malignant else "benign")
        class_folder.mkdir(parents=True, exist_ok=True)
        view = generator(settings.seed, name, number, "views")
        for index in range(view.integers(1, 4)):
            # Drawn anew for each image, so that a patient's images share their anatomy.
            patient = generator(settings.seed, name, number, "anatomy")
            suspicion = float(np.clip(patient.normal(0.8 if malignant else 0.15, 0.13), 0, 1))
            mask = _lesion(patient, view, suspicion)
            scan = _acquire(_echo(patient, view, mask), view, SCANNERS[settings.scanner])
            stem = f"phantom-{number:04d}-{index}"
            Image.fromarray(scan).save(class_folder / f"{stem}.png")
            Image.fromarray(mask).save(class_folder / f"{stem}_mask.png")
            chart = generator(settings.seed, name, number, "chart")
            row = {"file": f"{stem}.png", "patient": number, "diagnosis": class_folder.name}
            sheet.append(row | _clinical(chart, suspicion, scan, mask))
    if settings.clinical:
        write_csv(pd.DataFrame(sheet), folder / "sheet.csv")


def _clinical(
    chart: Generator, suspicion: float, scan: np.ndarray, mask: np.ndarray
) -> dict[str, object]:
    """Make up an image's row. The grade follows from the lesion's outline, and from age."""
    age, is_smoker = int(np.clip(chart.normal(58, 12), 20, 90)), chart.random() < 0.3
    risk = suspicion + (age - 58) / 70 + 0.15 * is_smoker
    return {
        "grade": int(np.digitize(risk, [0.2, 0.5, 0.85])),
        "spiculated": int(suspicion > 0.5),
        "bright": int(scan[mask].mean() > scan[~mask].mean()),
        "large": int(mask.mean() > 0.12),
        "diameter": round((mask.sum() / np.pi) ** 0.5, 1),
        "age": age if chart.random() > 0.05 else "",
        "sex": chart.choice(["female", "male"]),
        "smoker": "yes" if is_smoker else "no",
    }


def _lesion(patient: Generator, view: Generator, suspicion: float) -> np.ndarray:
    y, x = np.indices((SIDE, SIDE)) - SIDE * view.uniform(0.34, 0.66, (2, 1, 1))
    stretch = patient.uniform(0.8, 1.25)
    y, x = y * stretch, x / stretch
    angle = np.arctan2(y, x) + view.normal(0, 0.5)
    outline = np.ones_like(angle)
    for lobes in range(2, 12):
        strength = (0.08 if lobes < 5 else 0.15 * suspicion) * patient.uniform(0.5, 1)
        outline += strength * np.cos(lobes * angle + patient.uniform(0, 2 * np.pi))
    return np.hypot(y, x) < SIDE * patient.uniform(0.13, 0.25) * outline


def _echo(patient: Generator, view: Generator, mask: np.ndarray) -> np.ndarray:
    """Return the anatomy around and inside the lesion, none of which depends on the class."""

    def texture(scale: float | np.ndarray) -> np.ndarray:
        field = gaussian_filter(view.normal(size=mask.shape), scale)
        return field / field.std()

    tissue = patient.uniform(0.42, 0.6) + patient.uniform(0.02, 0.09) * texture(
        np.exp(patient.uniform(0.2, 2.5, 2))
    )
    y, x = np.indices(mask.shape)
    for _ in range(patient.integers(0, 5)):  # Ligaments and vessels.
        slope, offset = patient.uniform(0, np.pi), view.uniform(-0.45, 0.45) * SIDE
        distance = (y - SIDE / 2) * np.cos(slope) + (x - SIDE / 2) * np.sin(slope) - offset
        tissue += patient.uniform(-0.25, 0.25) * np.exp(-((distance / patient.uniform(1, 4)) ** 2))
    contrast = patient.choice([-1, -1, 1]) * patient.uniform(0.22, 0.38)
    lesion = tissue.mean() + contrast + patient.uniform(0, 0.05) * texture(1.5)
    inside = gaussian_filter(mask.astype(float), 0.7)
    speckle = 1 + patient.uniform(0.03, 0.14) * texture(0.7)
    return (tissue * (1 - inside) + lesion * inside) * speckle


def _acquire(echo: np.ndarray, view: Generator, scanner: Scanner) -> np.ndarray:
    scan = gaussian_filter(echo, scanner.blur).clip(0) ** scanner.gamma * scanner.gain
    scan += view.normal(0, scanner.noise, echo.shape)
    return (scan.clip(0, 1) * 255).round().astype(np.uint8)
