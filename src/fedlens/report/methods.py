"""A methods paragraph, from what a run was really given."""

from collections.abc import Iterator, Mapping
from itertools import chain

from fedlens import __version__
from fedlens.data.splits import RANKED_SPLITS
from fedlens.errors import listed, plural
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.experiments.evidence import Evidence, Roster
from fedlens.experiments.run import Run
from fedlens.methods.pipeline import Pipeline
from fedlens.models.adjustment import is_measured, rule_in_words
from fedlens.params.evaluate import Evaluate
from fedlens.params.model import FEATURES, NOT_FILES
from fedlens.params.schedule import plan_round
from fedlens.privacy.accounts import rounded_up
from fedlens.report.performance import MASK_METRICS

_FITS = {
    "resize": "resized",
    "pad": "padded and resized",
    "crop": "cropped and resized",
    "center": "padded or cropped, unscaled,",
}
_AUGMENTATIONS = {
    "none": "no augmentation",
    "flip": "random horizontal flips",
    "dihedral": "random flips and quarter turns",
    "octa": "random quarter turns, zoom, noise, contrast, smoothing and histogram shifts",
    "stain": "random flips, quarter turns and changes in the amounts of haematoxylin and eosin",
}
_FROZEN = {
    "none": "no layer frozen",
    "early": "about a quarter of its layers frozen",
    "partial": "about half of its layers frozen",
    "most": "about three quarters of its layers frozen",
    "full": "fully frozen",
}
_SPLITS = {
    "train": "training",
    "val": "validation",
    "test": "test",
    "external": "external test",
    "calibration": "calibration",
}


def methods_paragraph(run: Run, settings: Evaluate, calibrated: Calibrated | None) -> str:
    if run.deployed:
        roster, bundle = Evidence.read(run.folder).roster, run.bundle
        data = _declared_data(roster, _outcome(run), bundle.synthetic)
        counts = {split: roster.images(split) for split in _SPLITS if roster.holding(split)}
        data, trainers = chain(data, _sizes(run, counts)), len(roster.holding("train"))
    else:
        data = _data(run)
        trainers = run.manifest.loc[run.manifest["split"] == "train", "client"].nunique()
    scoring = _scoring(run, settings, calibrated)
    parts = (data, _images(run), _model(run), _training(run, trainers), _privacy(run), scoring)
    return " ".join(sentence for part in parts for sentence in part)


def _outcome(run: Run) -> str:
    target, names = run.bundle.target, listed(run.bundle.classes, 20)
    return {
        "classes": f"in the classes {names}",
        "ordinal": f"in the ordered grades {names}",
        "multilabel": f"with the findings {names}",
        "mask": f"with masks of {names}",
        "number": f"to predict {listed(run.params.data.target.columns) or 'a number'}",
    }[target.kind]


def _data(run: Run) -> Iterator[str]:
    manifest, data = run.manifest, run.params.data
    units = "synthetic " * run.bundle.synthetic + ("cases" if run.bundle.has_cases else "images")
    yield (
        f"We used {len(manifest):,} {units} from "
        f"{plural(manifest['site'].nunique(), 'source')}, {_outcome(run)}."
    )
    near = "nearly identical images and neighbouring frames of a video"
    copies = near if data.duplicates == "near" else "identical files"
    known = manifest["patient"].notna()
    joined = (
        "Each patient's images"
        if known.all()
        else "Images with one patient id"
        if known.any()
        else ""
    )
    yield (
        f"{joined + ' and all' if joined else 'There were no patient ids; all'} {copies} were "
        f"joined, which gave {manifest['group'].nunique():,} groups that no split divided."
    )
    yield from _sizes(run, manifest["split"].value_counts())
    if flipped := data.partition.flipped:
        yield f"All training labels of {plural(flipped, 'client')} were made wrong on purpose."
    training = manifest[manifest["split"] == "train"]
    clients, kind = (
        training["client"].nunique(),
        data.partition.kind_for(training["site"].nunique()),
    )
    if run.params.train.pools_data:
        yield "All training images were pooled in one place."
    elif (training["client"] == training["site"]).all():
        yield "Each source that trained was one site."
    else:
        how = (
            f"with Dirichlet label skew (alpha {data.partition.alpha:g})"
            if kind == "dirichlet"
            else "by class"
        )
        how = "as the manifest says" if kind == "site" else how
        yield f"Groups were dealt to {plural(clients, 'simulated site')} {how}."


def _sizes(run: Run, counts: Mapping[str, int]) -> Iterator[str]:
    split = run.params.data.split
    sizes = ", ".join(f"{counts[key]:,} {name}" for key, name in _SPLITS.items() if key in counts)
    fold = f", fold {split.fold + 1} of {split.folds}" if split.folds else ""
    yield f"There were {sizes} images (split seed {split.seed}{fold})."
    if len(run.folds) > 1:
        yield (
            f"A model was trained for each of the {split.folds} folds, so every image was tested "
            "once." + " AUCs compare only images of the same fold." * run.bundle.outcome.has_auc
        )
    if limits := split.train_images:
        where = limits if isinstance(limits, dict) else {"each site": limits}
        cuts = listed([f"{count:,} images at {site}" for site, count in where.items()], 20)
        yield f"Whole training groups were left out at random, to leave about {cuts}."


def _images(run: Run) -> Iterator[str]:
    data = run.params.data
    augment = _AUGMENTATIONS[data.augment.recipe if run.params.train.in_rounds else "none"]
    if data.augment.continuous and data.augment.views != "fresh" and augment != "no augmentation":
        augment += f", as {data.augment.views} fixed views of each image"
    steps = ["cropped to their lesion masks"] if run.bundle.cropped else []
    if data.image.intensity == "minmax":
        steps.append("stretched to the full intensity range")
    steps.append(f"{_FITS[data.image.fit]} to {data.image.size} by {data.image.size} pixels")
    yield f"Images were {' and '.join(steps)}, with {augment} in training."


def _model(run: Run) -> Iterator[str]:
    params = run.params
    branches = [
        f"{b.backbone} "
        f"({b.weights + ' weights' if b.weights in NOT_FILES else 'weights from a local file'}, "
        f"{_FROZEN[level]})"
        for b, level in zip(params.model.branches, plan_round(params, 1).levels, strict=True)
    ]
    if params.segments:
        yield from _model_of_masks(run, " and ".join(branches))
        return
    yield f"The model was a linear head on the features of {' and '.join(branches)}."
    if "layers" in params.model.features:
        yield "It saw the pooled outputs of the blocks at half, three quarters and the full depth."
    if run.bundle.has_cases:
        how = {"mean": "mean", "max": "maximum", "best": "mean or maximum"}[params.model.pooling]
        yield (
            f"A case had the {how} of its images' features, from at most "
            f"{params.data.image.most_frames} evenly spaced frames of a clip, volume or series."
        )
    if params.covariates:
        yield (
            f"The head also saw {listed(params.covariates, 20)}: numbers standardised, with an "
            "indicator where they were missing, and categories as one column each."
        )
    if run.auto:
        how = "by leaving each site out" if "closed_form/left_out_auc" in run.metrics else "alone"
        yield (
            "The backbone, input size, features and penalty, where not given, were chosen "
            f"automatically from the training and validation images {how}."
        )
        if dropped := [n for n in FEATURES if run.metrics.get(f"closed_form/uses_{n}") == 0]:
            yield f"That choice gave no weight to the features of the kind {listed(dropped)}."


def _model_of_masks(run: Run, backbones: str) -> Iterator[str]:
    params = run.params
    head = "a convolutional decoder" if params.train.in_rounds else "a linear head"
    yield (
        f"The model was {head} on the patch features of {backbones}, from the blocks at half, "
        "three quarters and the full depth."
    )
    if params.train.in_rounds and not params.train.loss:
        yield "Its loss was the cross-entropy plus the soft Dice loss."
    if run.bundle.has_cases:
        yield (
            f"It trained on at most {params.data.image.most_frames} evenly spaced slices of each "
            "volume, and drew every slice by itself."
        )
    if run.auto:
        yield "Settings that were not given were chosen by rule, from the sizes of the data."


def _training(run: Run, sites: int) -> Iterator[str]:
    pipeline, train = Pipeline.of(run.params), run.params.train
    steps = [*pipeline.preparation, pipeline.method]
    if train.keeps_the_head and "lesion" in run.params.model.features:
        yield "The lesion head was that of an earlier run."
    yield from filter(None, (step.describe(run, sites) for step in steps))
    if train.fine_tunes:
        yield (
            "At the end, each site trained its own copy of the kept model for "
            f"{plural(train.fine_tune.epochs, 'epoch')}, at a learning rate of "
            f"{train.fine_tune.lr or train.lr:g}{' that fell to 0' * train.fine_tune.anneal}, and "
            "that copy was scored there."
        )
    if train.fine_tunes and train.fine_tune.amounts != (1,):
        shares = listed([f"{amount:g}" for amount in train.fine_tune.amounts], 20)
        yield f"Of {shares} times that copy's change, a site kept the best in validation."


def _privacy(run: Run) -> Iterator[str]:
    privacy, guarantee = run.params.privacy, run.bundle.privacy
    if privacy.dp and guarantee:
        how = f"DP-SGD with gradients clipped at {privacy.dp.clip:g}"
        if not run.params.train.in_rounds:
            how = "the Gaussian mechanism, with features of unit length"
        whose = "What the sites lent" if run.params.borrows_privately else "Training"
        yield (
            f"{whose} used {how} and a noise "
            f"multiplier of at least {run.metrics['privacy/noise_multiplier']:.3g}, which gives "
            f"epsilon {rounded_up(guarantee.epsilon)} at delta {guarantee.delta:g} per training "
            f"{guarantee.unit} over the whole run"
            + ("." if guarantee.holds else "; the noise was seeded, so no guarantee holds.")
        )
        if privacy.dp.epsilon and privacy.dp.noise_multiplier:
            yield f"A site stopped before it would have passed epsilon {privacy.dp.epsilon:g}."
    if privacy.secure_aggregation and run.secure:
        yield "All sums used secure aggregation, by pairwise masks."


def _scoring(run: Run, settings: Evaluate, calibrated: Calibrated | None) -> Iterator[str]:
    unit = (
        ("case" if run.bundle.has_cases else "image")
        if settings.unit == "image"
        else f"patient, by the {settings.pooling} of their images"
    )
    how = (
        "score intervals (Wilson's for shares, Newcombe's for the AUC) whose variance was "
        "corrected by"
    )
    if run.params.segments:
        how = "intervals from"
        yield MASK_METRICS
    yield (
        f"Metrics are per {unit}, with 95% {how} {settings.resamples:,} bootstrap resamples of "
        "whole groups. Differences are paired, with Student's intervals. The overall gain is the "
        "plain mean of the gains within sites, with Welch's interval, and the sites' verdicts "
        "have Bonferroni's correction."
    )
    if run.bundle.outcome.kind in ("ordinal", "number"):
        yield "Kappa was weighted quadratically. " * run.bundle.target.is_ordered + (
            "Errors and agreement have Student's intervals from the same resamples."
        )
    if run.deployed:
        yield (
            "For figures of all sites together, each site sent only sums over its groups and "
            "their variances, from which the resamples were drawn."
        )
    if calibrated and not run.params.segments:
        rules, sites = calibrated.adjustments.values(), calibrated.summary.sites
        warmed = any(one.statistics for one in rules) or any(sites.get("warmed_up", ()))
        temperatures = [*(one.temperature for one in rules), *sites.get("temperature", ())]
        steps = ["BatchNorm warm-up"] if warmed else []
        if any(own.rescales for one in rules for own in one.questions.values()):
            steps.append("Platt scaling of each finding or cut")
        if run.bundle.target.is_exclusive and any(value != 1 for value in temperatures):
            shifts = calibrated.settings.operating_point and is_measured(calibrated.run.model_dir)
            steps.append(f"temperature scaling{' with an offset for each class' if shifts else ''}")
        if steps:
            yield f"The model was then calibrated by {' and '.join(steps)}, on {calibrated.source}."
        rule = rule_in_words(calibrated.run.bundle)
        yield f"It predicts {rule}. No test image had a part in that rule."
    yield f"This report was made with fedlens {__version__}."


def _declared_data(roster: Roster, outcome: str, synthetic: bool) -> Iterator[str]:
    images = sum(map(roster.images, RANKED_SPLITS))
    kind = "synthetic images" if synthetic else "images"
    yield (
        f"We used {images:,} {kind} at {len(roster.sites)} site(s), "
        f"{listed(list(roster.sites), 20)}, {outcome}."
    )
    joined = "each patient's images and " if roster.has_ids else ""
    yield (
        f"Each site joined {joined}its duplicates, which gave "
        f"{sum(map(roster.groups, RANKED_SPLITS)):,} groups that no split divided."
    )
