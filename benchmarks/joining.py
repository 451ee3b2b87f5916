"""Whether each site gains by joining, as cases of `make acceptance`.

A draw redraws the split. A third of each site is the test, and no validation images are needed.
"""

import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import fedlens
from benchmarks.auto import AUTO, data_folder, prepared, skin_params
from benchmarks.common import report, with_interval
from fedlens.data.cohort import Cohort
from fedlens.data.splits import FEWEST_GROUPS_LEFT
from fedlens.experiments.baselines import baseline_params
from fedlens.experiments.plan import resolve
from fedlens.experiments.simulation import simulate
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.loading import merged
from fedlens.progress import quiet, track

PRESETS = Path(__file__).parents[1].absolute() / "params"
DRAWS, MOST_LOSS, LABELLED = 20, 0.01, 30
BORROW = {"train.strategy": "borrow"}
SMALL = {"data.split.train_images": 80}


def data_of(preset: str) -> dict[str, Any]:
    """Its data, with the model and the image size left to `auto`."""
    if not Path("data").exists():
        Path("data").symlink_to(data_folder())
    data = merged(PRESETS / f"{preset}.yaml")["data"]
    return {"data": {key: value for key, value in data.items() if key != "image"}}


def draws(
    source: Any, more: Mapping[str, Any] | None = None, count: int = DRAWS
) -> Iterator[tuple[Params, Cohort, Engine]]:
    for draw in track(range(count), "Draws"):
        split = {"data.split.seed": draw, "data.split.val": 0, "data.split.test": 1 / 3}
        params, cohort = prepared(source, AUTO | split | dict(more or {}))
        params = resolve(params, cohort).params
        yield params, cohort, Engine(params, len(cohort.classes))


def site_aucs(predictions: pd.DataFrame, positive: str | None) -> pd.Series:
    return predictions.groupby("client")[["label", f"p_{positive}"]].apply(
        lambda rows: roc_auc_score(rows["label"] == positive, rows[f"p_{positive}"])
    )


def trained(params: Params, cohort: Cohort, engine: Engine) -> pd.Series:
    with quiet(logging.ERROR):
        return site_aucs(simulate(params, cohort, engine).predictions, cohort.positive)


def gains(preset: str, by_site: bool = False) -> pd.DataFrame:
    """One row for each draw and site. It prints each site's means."""
    tables = []
    for draw, (params, cohort, engine) in enumerate(draws(data_of(preset))):
        arms = {"alone": baseline_params(params, "standalone"), "together": params}
        if by_site:
            arms["by site"] = fedlens.load_params(params, {"train.borrow.by_site": True})
        table = pd.DataFrame({name: trained(own, cohort, engine) for name, own in arms.items()})
        images = cohort.manifest.query("split == 'train'")["client"].value_counts()
        tables.append(table.assign(images=images, draw=draw).reset_index())
    table = pd.concat(tables).eval("gain = together - alone")
    print(
        preset, table.drop(columns="draw").groupby("client").mean().round(3), sep="\n", flush=True
    )
    return table


def no_site_loses(table: pd.DataFrame) -> Iterator[bool]:
    for site, own in table.groupby("client"):
        yield report(f"Gain at {site}", own["gain"], -MOST_LOSS)


def ultrasound() -> Iterator[bool]:
    yield from no_site_loses(table := gains("ultrasound"))
    yield report("Gain at BUS-UCLM", table.query("client == 'uclm'")["gain"], 0.015)


def ultrasound_small() -> Iterator[bool]:
    yield from no_site_loses(table := gains("ultrasound-small"))
    small = table.query("client == 'uclm'")
    yield report("AUC at the small BUS-UCLM", small["together"], 0.86)
    yield report("Its gain", small["gain"], 0.05)


def skin_full() -> Iterator[bool]:
    return no_site_loses(gains("skin"))


def skin_small() -> Iterator[bool]:
    yield from no_site_loses(table := gains("skin-small", by_site=True))
    means = table.drop(columns="client").groupby("draw").mean()
    yield report("Mean AUC of the four", means["together"], 0.81)
    yield report("Their mean gain", means["gain"], 0.03)
    print(f"What by_site adds: {with_interval(means['by site'] - means['together'])}", flush=True)


def three_modalities() -> Iterator[bool]:
    return no_site_loses(gains("three-sites"))


def wrong_labels() -> Iterator[bool]:
    """Small skin sites, where borrowing counts most, against the same without the faulty one."""
    changes: dict[str, list[float]] = {}
    for draw, (params, cohort, engine) in enumerate(draws(skin_params(), SMALL)):
        unchecked = fedlens.load_params(params, {"train.borrow.agreement": False})
        alone = trained(baseline_params(params, "standalone"), cohort, engine)
        faulty, *others = np.roll(cohort.clients, -draw)
        others = np.roll(others, draw // len(cohort.clients)).tolist()
        for honest in (others, others[:2]):
            without = trained(params, _only(cohort, honest), engine)
            for fault in ("shuffled", "inverted"):
                spoilt = _spoilt(_only(cohort, [faulty, *honest]), faulty, fault, draw)
                found, plain = (trained(p, spoilt, engine)[honest] for p in (params, unchecked))
                against = {
                    "": found - without,
                    ", against alone": found - alone,
                    ", no agreement": plain - without,
                }
                for how, change in against.items():
                    changes.setdefault(f"{len(honest) + 1} sites, one {fault}{how}", []).append(
                        change.mean()
                    )
    for title, values in changes.items():
        if title.endswith("agreement"):
            print(f"{title}: {with_interval(values)}", flush=True)
        else:
            yield report(title, values, -MOST_LOSS)


def later_site() -> Iterator[bool]:
    """A site is left out of the run. Then 30 of its images train, and its other patients test."""
    skin = skin_params()
    for title, source, names, more in (
        ("BUS-UCLM", data_of("ultrasound"), ["uclm"], BORROW),
        ("BUS-UCLM, from closed_form with no sums", data_of("ultrasound"), ["uclm"], {}),
        ("The skin sources", skin, sorted(pd.read_csv("skin.csv")["site"].unique()), BORROW),
    ):
        table = pd.concat(_adapted(source, name, more) for name in names)
        print(title, table.groupby("site").mean().round(3), sep="\n", flush=True)
        means = table.drop(columns="site").groupby(level=0).mean()
        for rival in ("unadapted", "alone"):
            yield report(f"{title}, adapted minus {rival}", means["adapted"] - means[rival], 0)


def _adapted(source: Any, site: str, strategy: Mapping[str, str]) -> pd.DataFrame:
    settings = {"data.hold_out": site, "data.split.test": 0, "evaluate.resamples": 100}
    with quiet(logging.ERROR):
        params = resolve(*prepared(source, AUTO | settings)).params
        run = fedlens.train(fedlens.load_params(params, strategy))
    rows, found = run.predictions.query("split == 'external'"), []
    positive = run.bundle.positive
    for draw in track(range(DRAWS), site):
        few = _labelled(rows, draw)
        test = rows[~rows["group"].isin(few["group"])]
        both = pd.concat([few.assign(split="train"), test.assign(split="test")])
        both[["path", "label", "patient", "masks", "split"]].to_csv("later.csv", index=False)
        aucs = {"unadapted": site_aucs(test, positive)[site]}
        for arm, more in (("adapted", {}), ("alone", {"train.borrow.amounts": [0]})):
            quick = {"data.duplicates": "exact", "evaluate.resamples": 100}
            with quiet(logging.ERROR):
                own = fedlens.adapt(run, "later.csv", quick | more)
            aucs[arm] = own.metrics["test/auc"]
            shutil.rmtree(own.folder)
        found.append(aucs | {"site": site})
    return pd.DataFrame(found)


def _labelled(rows: pd.DataFrame, draw: int) -> pd.DataFrame:
    """Images at random, with three groups of each class at least."""
    rows = rows.sample(frac=1, random_state=draw)
    first = rows.drop_duplicates(["label", "group"]).groupby("label").head(FEWEST_GROUPS_LEFT)
    return pd.concat([first, rows.drop(first.index)]).head(LABELLED)


def _only(cohort: Cohort, clients: list[str]) -> Cohort:
    rows = cohort.manifest[cohort.manifest["client"].isin(clients)]
    return replace(cohort, manifest=rows, clients=tuple(clients))


def _spoilt(cohort: Cohort, site: str, fault: str, seed: int) -> Cohort:
    rows = cohort.manifest.copy()
    labels = rows.loc[(rows["client"] == site) & (rows["split"] == "train"), "label"]
    rows.loc[labels.index, "label"] = (
        np.random.default_rng(seed).permutation(labels)
        if fault == "shuffled"
        else labels.map(dict(zip(cohort.classes, reversed(cohort.classes), strict=True)))
    )
    return replace(cohort, manifest=rows)


CASES = (
    ultrasound,
    ultrasound_small,
    skin_full,
    skin_small,
    three_modalities,
    wrong_labels,
    later_site,
)
