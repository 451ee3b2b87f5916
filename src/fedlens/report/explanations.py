"""The sections on saliency maps: their scores, and the galleries."""

import math
from collections.abc import Mapping

import pandas as pd

from fedlens.display.plots.explanations import gallery
from fedlens.display.plots.style import short
from fedlens.display.sections import Section
from fedlens.display.table import EstimateCell, Table, any_undefined, on_synthetic
from fedlens.evaluation.explain.explanations import CENTRE, MOST_GALLERIES, RANDOM, Explanations
from fedlens.experiments.run import Run
from fedlens.metrics.intervals import mean_of

_SHARES = ("deletion", "insertion", "pointing", "overlap", "dice", "iou")


def galleries(explanations: Explanations) -> Section:
    section, synthetic = Section("Galleries", local=True), explanations.run.bundle.synthetic
    section.items["about"] = (
        "The surest example of each kind that a site has. Maps explain the predicted class, from "
        "dark (nothing) to yellow (most); a blue outline is the lesion's mask."
        + (
            " An orange one is what the lesion head finds."
            if "lesion" in explanations.run.bundle.features
            else ""
        )
        + (
            f" These are the first {MOST_GALLERIES} sites."
            if explanations.run.predictions["client"].nunique() > MOST_GALLERIES
            else ""
        )
    )
    for number, (site, examples) in enumerate(explanations.galleries.items(), 1):
        section.items[f"gallery-{number}"] = gallery(short(site, 50), examples, synthetic)
    return section


_FEWER = (
    "This model is slow to run, so this table and the scrambled models have only some of the "
    "images. For a paper, raise evaluate.perturbed_images."
)


def scores(run: Run, scored: pd.DataFrame) -> Section:
    section, table = Section("Are the explanations sound?"), _Tables(run, scored)
    section.items["faithfulness"] = table.faithfulness()
    if "pointing" in scored:
        section.items["localisation"] = table.localisation()
    else:
        section.items["localisation"] = (
            "No scored image has a lesion mask, so the maps are not compared with one."
        )
    section.items["randomisation"] = table.randomisation()
    if scored["client"].nunique() > 1:
        section.items["explanations-by-site"] = table.by_site()
    return section


class _Tables:
    def __init__(self, run: Run, scored: pd.DataFrame) -> None:
        self._run = run
        self._by_method = {
            m: rows.set_index("image_id") for m, rows in scored.groupby("method", sort=False)
        }
        self._real = {m: rows for m, rows in self._by_method.items() if m not in (RANDOM, CENTRE)}

    def faithfulness(self) -> Table:
        rows = [
            {"map": method}
            | {name: self._mean(scored, scored[name]) for name in ("deletion", "insertion")}
            | {
                f"{name} minus random": self._lead(scored, name, RANDOM)
                if method in self._real
                else ""
                for name in ("deletion", "insertion")
            }
            for method, scored in self._by_method.items()
            if method != CENTRE
        ]
        return self._table(
            f"Deletion and insertion, {self._by_method[RANDOM]['deletion'].count():,} images",
            rows,
            "The predicted class's mean probability while the map's top pixels are removed, or are "
            "added to a blank image. A faithful map is below the random one in deletion, and above "
            "it in insertion.",
            *[_FEWER] * bool(self._by_method[RANDOM]["deletion"].hasnans),
        )

    def localisation(self) -> Table:
        masked = {
            method: scored.dropna(subset="pointing") for method, scored in self._by_method.items()
        }
        labels = sorted(masked[CENTRE]["label"].unique())
        rows = []
        for label in [None, *labels[: len(labels) * (len(labels) > 1)]]:
            for method, whole in masked.items():
                scored = whole if label is None else whole[whole["label"] == label]
                rows.append(
                    {"images": f"{label or 'all'} ({len(scored)})", "map": method}
                    | {name: self._mean(scored, scored[name]) for name in ("pointing", "overlap")}
                    | {
                        heading: self._mean(scored, scored[name]) if method in self._real else ""
                        for name, heading in (("dice", "Dice"), ("iou", "IoU"))
                        if name in scored
                    }
                    | {
                        "overlap minus centre": self._lead(scored, "overlap", CENTRE)
                        if method in self._real
                        else ""
                    }
                )
        return self._table(
            "Maps against the lesion masks",
            rows,
            "Pointing: how often the top pixel lies on the lesion. Overlap: the IoU of the mask "
            "with as many top pixels. Dice and IoU: of the mask with where the map is above 0.5. "
            "Lesions tend to be central, so a map must beat the centre.",
        )

    def randomisation(self) -> Table:
        columns = {"random_head": "head shuffled", "random_weights": "all weights shuffled"}
        rows = [{"map": m} | self._means(scored, columns) for m, scored in self._real.items()]
        return self._table(
            "Rank correlation with the map of a scrambled model",
            rows,
            "Near 0, the map depends on what was learnt. Near 1, it would look the same without "
            "it. Attention rollout and the lesion head's map never depend on the head.",
        )

    def by_site(self) -> Table:
        columns = {
            "pointing": "pointing",
            "overlap": "overlap",
            "other_site": "like another site's",
        }
        rows = [
            {"map": method, "site": site, "n": len(part)}
            | {f"{n} minus random": self._lead(part, n, RANDOM) for n in ("deletion", "insertion")}
            | self._means(part, {key: name for key, name in columns.items() if key in part})
            for method, whole in self._real.items()
            for site, part in whole.groupby("client")
        ]
        notes = [
            "A site that stands out may be judged on something else, such as its scanner's marks."
        ]
        if self._run.bundle.clients:
            notes.append(
                "The last column is the rank correlation with the map of another site's model."
            )
        if any_undefined(pd.DataFrame(rows)):
            notes.append("Undefined: no scored image there has a mask, or a model of its own.")
        return self._table("Consistency across sites", rows, *notes)

    def _means(self, rows: pd.DataFrame, columns: Mapping[str, str]) -> dict[str, EstimateCell]:
        return {name: self._mean(rows, rows[key]) for key, name in columns.items()}

    def _lead(self, rows: pd.DataFrame, name: str, baseline: str) -> EstimateCell:
        return self._mean(rows, rows[name] - self._by_method[baseline].loc[rows.index, name], "+")

    def _mean(self, rows: pd.DataFrame, values: pd.Series, sign: str = "") -> EstimateCell:
        if not (known := values.notna()).any():
            return EstimateCell(math.nan, math.nan, math.nan)
        is_share = not sign and values.name in _SHARES
        resamples = self._run.params.evaluate.resamples
        estimate = mean_of(values[known], rows.loc[known, "group"], resamples, is_share)
        return EstimateCell(estimate.value, *estimate.interval, sign=sign)

    def _table(self, title: str, rows: list[dict], *notes: str) -> Table:
        title += on_synthetic(self._run.bundle.synthetic)
        return Table(title, pd.DataFrame(rows), notes, most_rows=None)
