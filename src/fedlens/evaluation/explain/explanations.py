"""Saliency maps of a stored run's model: examples to look at, and scores."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from fedlens.data.images.decode import fit_square
from fedlens.data.images.masks import lesion_mask
from fedlens.display.plots.explanations import LESION_MAP, Example
from fedlens.errors import DataError, listed
from fedlens.evaluation.choice import Overrides, held_out_split, with_settings
from fedlens.evaluation.explain import map_scores
from fedlens.evaluation.explain.grad_cam import grad_cam
from fedlens.evaluation.explain.rollout import Rollout
from fedlens.evaluation.feature_map import sample_evenly
from fedlens.evaluation.lesions import agreement
from fedlens.evaluation.stored_model import StoredPixels, by_model
from fedlens.experiments.run import Run
from fedlens.models.inference import from_pixels, logits_of
from fedlens.models.kernels import quick_linear_layers
from fedlens.models.network import Network
from fedlens.models.outlines import square_maps
from fedlens.models.predict import PathLike, Predictor, image_files
from fedlens.models.readout import Extracted
from fedlens.params.evaluate import Evaluate
from fedlens.progress import track
from fedlens.seeds import generator
from fedlens.storage.files import staged, writing
from fedlens.targets.classes import labels_and_probabilities

SCORES_FILE = "explanations.parquet"
RANDOM, CENTRE = "random map", "centre of image"
MOST_GALLERIES = 10
_IMAGES_FOR_A_SCRAMBLE = 8

_IMAGES_AT_ONCE = 2
_EVENLY = ["client", "label"]
# About half a minute on two cores.
_OPERATIONS_TO_PERTURB, _PASSES_TO_PERTURB, _FEWEST_PERTURBED = 6e12, 60, 4


def explain(run: Run, overrides: Overrides = None) -> "Explanations":
    """Draw and score saliency maps of a stored run's model.

    Args:
        run: What `train` or `load_run` gave.
        overrides: Keys under `evaluate`, as in `{"evaluate.explained_images": 100}`.

    Returns:
        Explanations, each part of which is worked out when it is first asked for.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params())
        >>> [example] = fedlens.explain(run).of(run.manifest["path"][0])
        >>> example.maps["Grad-CAM"].shape
        (32, 32)
    """
    run.bundle.require_plain("Saliency maps")
    return Explanations(with_settings(run, overrides))


@dataclass(frozen=True, repr=False)
class Explanations:
    """Saliency maps of a run's model. `of(images)` draws them for any files.

    Attributes:
        galleries: By site, its most confident hits and misses.
        scores: One row for each scored image and method: is the map faithful, and on the lesion?
    """

    run: Run

    @property
    def settings(self) -> Evaluate:
        return self.run.params.evaluate

    def of(self, images: PathLike | Iterable[PathLike], client: str | None = None) -> list[Example]:
        """Explain files and folders: each image's `pixels`, `prediction`, and `maps` by method."""
        if needed := [*self.run.bundle.inputs.covariates]:
            raise DataError(
                f"This model's answer also needs {listed(needed)}, which a file does not give. Use "
                "the galleries of its held-out images."
            )
        paths = image_files(images)
        settings, network = self.run.bundle.image, (served := self._served(client)).network
        inputs = self._pixels.from_squares(
            [fit_square(self.run.bundle.load_image(path), settings) for path in paths]
        )
        logits = np.log(probabilities_of(network, inputs).astype(float).clip(1e-300))
        answers = served.adjustment.answers(logits, target := self.run.bundle.target)
        _, probabilities, decided, _ = target.cases(answers.assign(label=""))
        maps = saliency_maps(network, inputs, decided)
        return [
            Example(
                Path(path).name,
                self._verdict(probabilities[at], decided[at]),
                *_pictures(inputs, maps, at),
            )
            for at, path in enumerate(paths)
        ]

    @cached_property
    def galleries(self) -> dict[str, list[Example]]:
        """Each site's surest true and false positive and negative; or surest hits and misses."""
        by_site = list(self._rows.groupby("client"))[:MOST_GALLERIES]
        return {site: list(self._gallery(rows)) for site, rows in by_site}

    @cached_property
    def scores(self) -> pd.DataFrame:
        """One row for each scored image and `method`. They are stored with the run."""
        rows = sample_evenly(self._rows, _EVENLY, self.settings.explained_images)
        count = self.settings.perturbed_images or self._affordable(rows)
        rows = rows.assign(perturbed=rows.index.isin(sample_evenly(rows, _EVENLY, count).index))
        records = [
            record
            for client, own in by_model(self.run, rows)
            for perturbed, part in own.groupby("perturbed")
            for record in self._score(client, part, perturbed)
        ]
        scores = pd.DataFrame(records)
        with writing(self.run.folder), staged(self.run.folder / SCORES_FILE) as scratch:
            scores.to_parquet(scratch)
        return scores

    @cached_property
    def _pixels(self) -> StoredPixels:
        return StoredPixels(self.run)

    @cached_property
    def _served(self) -> Callable[[str | None], Predictor]:
        return lru_cache(2)(partial(Predictor, self.run.bundle, device=str(self._pixels.device)))

    @cached_property
    def _rows(self) -> pd.DataFrame:
        rows = self.run.predictions
        rows = rows[rows["split"].isin((held_out_split(rows), "external"))]
        _, probabilities, target, _ = self.run.bundle.target.cases(rows)
        return rows.assign(target=target, sureness=probabilities[np.arange(len(rows)), target])

    def _verdict(self, probabilities: np.ndarray, decided: int) -> str:
        return f"{self.run.bundle.classes[decided]}, {probabilities[decided]:.2f}"

    def _gallery(self, rows: pd.DataFrame) -> Iterator[Example]:
        bundle, rows = self.run.bundle, rows.sort_values("sureness", ascending=False, kind="stable")
        said = rows["target"].map(bundle.classes.__getitem__)
        if bundle.positive:
            is_positive, called = rows["label"] == bundle.positive, said == bundle.positive
            kinds = (is_positive == called).map({True: "true ", False: "false "})
            kinds += called.map({True: "positive", False: "negative"})
            order = ["true positive", "false positive", "false negative", "true negative"]
        else:
            kinds, order = (
                (rows["label"] == said).map({True: "right", False: "wrong"}),
                ["right", "wrong"],
            )
        each = 4 // len(order)
        chosen = pd.concat(
            rows[kinds == kind].drop_duplicates("label").head(each) for kind in order
        )
        for client, part in by_model(self.run, chosen):
            inputs, probabilities = (
                self._pixels.of(part),
                labels_and_probabilities(part, bundle.classes)[1],
            )
            maps = saliency_maps(self._served(client).network, inputs, part["target"].to_numpy())
            for at, (index, row) in enumerate(part.iterrows()):
                title, mask = f"{kinds[index]}: {row['label']}", lesion_mask(row, bundle.image)
                yield Example(
                    title,
                    self._verdict(probabilities[at], row["target"]),
                    *_pictures(inputs, maps, at),
                    mask,
                )

    def _affordable(self, rows: pd.DataFrame) -> int:
        """Return how many images can be perturbed, by the model's count of operations."""
        if self._pixels.device.type != "cpu":
            return len(rows)
        client, part = next(by_model(self.run, rows))
        network, image = self._served(client).network, self._pixels.of(part[:1])
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            network(image)
        each = _PASSES_TO_PERTURB * max(counter.get_total_flops(), 1)
        return max(int(_OPERATIONS_TO_PERTURB / each), _FEWEST_PERTURBED)

    def _score(
        self, client: str | None, rows: pd.DataFrame, perturbs: bool
    ) -> Iterator[dict[str, object]]:
        bundle, network = self.run.bundle, (served := self._served(client)).network
        peers = [name for name in bundle.clients if name != client]
        peer = self._served(peers[0]).network if peers and client and perturbs else None
        starts = range(0, len(rows), _IMAGES_FOR_A_SCRAMBLE)
        for start in track(starts, "Scoring explanations"):
            part = rows.iloc[start : start + _IMAGES_FOR_A_SCRAMBLE]
            inputs, targets = self._pixels.of(part), part["target"].to_numpy()
            twins = {
                name: map_scores.scrambled(network, head_only, part["digest"].iloc[0])
                for name, head_only in (("random_head", True), ("random_weights", False))
                if perturbs
            } | ({"other_site": peer} if peer else {})
            maps = saliency_maps(network, inputs, targets)
            others = {name: saliency_maps(twin, inputs, targets) for name, twin in twins.items()}
            for at, (_, row) in enumerate(part.iterrows()):
                rng, size = generator("maps", row["digest"]), bundle.image.size
                image_maps = {method: stack[at] for method, stack in maps.items()}
                plain = {
                    RANDOM: map_scores.random_map(size, rng),
                    CENTRE: map_scores.centre_map(size),
                }
                mask = lesion_mask(row, bundle.image)
                for method, saliency in (image_maps | plain).items():
                    ranks = map_scores.pixel_ranks(saliency, rng)
                    record = {**row[["image_id", "group", "client", "label"]], "method": method}
                    if mask is not None:
                        record |= map_scores.against_mask(ranks, mask)
                    if mask is not None and method in image_maps:
                        record = agreement(saliency, mask) | record
                    if perturbs and method != CENTRE:
                        record |= map_scores.deletion_and_insertion(
                            network, inputs[at], targets[at], ranks, served.adjustment
                        )
                    if method in image_maps:
                        record |= {
                            n: map_scores.likeness(saliency, m[method][at])
                            for n, m in others.items()
                        }
                    yield record

    def __repr__(self) -> str:
        return f"Explanations of {self.run!r}"


def _pictures(
    inputs: Tensor, maps: dict[str, np.ndarray], at: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    return inputs[at].permute(1, 2, 0).cpu().numpy(), {name: m[at] for name, m in maps.items()}


def saliency_maps(network: Network, images: Tensor, targets: np.ndarray) -> dict[str, np.ndarray]:
    """Return by method: (N, size, size), from 0 to 1. A hybrid has maps for each branch."""
    places = (slice(at, at + _IMAGES_AT_ONCE) for at in range(0, len(images), _IMAGES_AT_ONCE))
    with quick_linear_layers(images.device):
        parts = [_from_one_pass(network, images[part], targets[part]) for part in places]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _from_one_pass(network: Network, images: Tensor, targets: np.ndarray) -> dict[str, np.ndarray]:
    """Run each branch once, for Grad-CAM, and take what the other maps need along the way."""
    maps, patches = {}, []

    def keep(readout: object, given: tuple[Extracted]) -> None:
        patches.append(given[0].patches.detach())

    families = ["ViT" if branch.is_vit else "CNN" for branch in network.branches]
    for index, branch in enumerate(network.branches):
        whose = ""
        if len(families) > 1:
            telling = len(set(families)) > 1 and "swin" not in str(branch.blueprint.name)
            whose = f", {families[index]}" if telling else f", branch {index + 1}"
        with ExitStack() as watching:
            rollout = watching.enter_context(Rollout(branch)) if branch.is_vit else None
            if branch.readout:
                watching.enter_context(branch.readout.register_forward_pre_hook(keep))
            maps[f"Grad-CAM{whose}"] = grad_cam(network, index, images, targets)
        if rollout:
            maps[f"rollout{whose}"] = rollout.maps()
    if network.lesion_heads:
        maps[LESION_MAP] = np.sum(square_maps(network, patches), axis=1)
    return maps


def probabilities_of(network: Network, images: Tensor) -> np.ndarray:
    feed = from_pixels(network, images.split(_IMAGES_AT_ONCE))
    return logits_of(network, feed).softmax(dim=1).numpy()
