"""Preparing and auditing many small images with planted copies: `make bench-data [SIZES=10000]`."""

import argparse
import resource
import sys
import time
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

import fedlens
from benchmarks.common import describe_machine, scratch_project
from benchmarks.timing import peak_gb
from fedlens.progress import quiet

SIDE, SITES, PLANTED = 64, 2, 300
LIMIT_SECONDS, LIMIT_GB, LEAST_FOUND = 30 * 60, 4, 0.95


def write_images(count: int) -> list[tuple[str, str]]:
    """Textured discs that all share their outline, as scans share their anatomy."""
    rng = np.random.default_rng(0)
    disc = 90 * (np.hypot(*(np.indices((SIDE, SIDE)) - SIDE / 2)) < 0.4 * SIDE)
    planted = []
    for number in range(count - PLANTED):
        folder = Path(f"images/site{number % SITES}/{('benign', 'malignant')[number // SITES % 2]}")
        folder.mkdir(parents=True, exist_ok=True)
        fine, coarse = (cv2.GaussianBlur(rng.normal(size=disc.shape), (0, 0), s) for s in (1, 4))
        pixels = 70 + disc + 12 * fine / fine.std() + 20 * coarse / coarse.std()
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(original := folder / f"{number}.png", compress_level=1)
        if number < PLANTED:  # All copies go to the first site, so half of them cross sites.
            copy = Path("images/site0/benign") / f"copy{number}.{'jpg' if number % 3 else 'png'}"
            changed = (image.resize((48, 48)), image, ImageOps.mirror(image))[number % 3]
            changed.save(copy, quality=60)
            planted.append((str(original.absolute()), str(copy.absolute())))
    return planted


def measure(count: int) -> None:
    from fedlens.evaluation.feature_map import map_features

    with scratch_project():
        planted = write_images(count)
        params = fedlens.load_params(
            {"data": {"sites": {"all": "images"}, "image": {"size": SIDE}}}
        )
        began = time.perf_counter()
        with quiet():
            cohort = fedlens.prepare(params)
            findings = cohort.audit.findings
            map_features(cohort, params)
        seconds = time.perf_counter() - began
    peak = peak_gb(resource.RUSAGE_SELF)
    sets = {frozenset(paths) for paths in cohort.audit.duplicates}
    found = len(sets & set(map(frozenset, planted)))
    print(
        f"{len(cohort.manifest):,} images: {seconds:.0f} s, peak {peak:.2f} GB, {found} of "
        f"{PLANTED} planted copies found, {len(sets) - found} other sets, {len(findings)} findings",
        flush=True,
    )
    sys.exit(not (seconds < LIMIT_SECONDS and peak < LIMIT_GB and found >= LEAST_FOUND * PLANTED))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000, 100_000])
    print(describe_machine(), flush=True)
    failures = 0
    for count in parser.parse_args().sizes:
        process = get_context("spawn").Process(target=measure, args=(count,))
        process.start()
        process.join()
        failures += bool(process.exitcode)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
