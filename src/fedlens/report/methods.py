"""A methods paragraph, from what a run was really given."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from fedlens import __version__
from fedlens.data.splits import RANKED_SPLITS
from fedlens.display.table import METRIC_NAMES
from fedlens.errors import listed
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.experiments.evidence import Evidence, Roster
from fedlens.experiments.run import Run
from fedlens.models.adjustment import is_measured, rule_in_words
from fedlens.params import Params
from fedlens.params.evaluate import Evaluate
from fedlens.params.model import FEATURES, NOT_FILES
from fedlens.params.schedule import backbone_trains, centres_features, plan_round
from fedlens.privacy.accounts import rounded_up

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
_AT_A_SITE = {
    "standalone": "trained by itself, and was tested with its own model",
    "fedper": "kept its own head, and was tested with it",
    "fedbn": "kept its own normalisation layers, and was tested with them",
    "ditto": "also trained a model of its own, near the shared one, and was tested with it",
}
_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}


def methods_paragraph(run: Run, settings: Evaluate, calibrated: Calibrated | None) -> str:
    if run.deployed:
        roster, bundle = Evidence.read(run.folder).roster, run.bundle
        data = _declared_data(roster, listed(bundle.classes, 20), bundle.synthetic)
        counts = {split: roster.images(split) for split in _SPLITS if roster.holding(split)}
        data, trainers = chain(data, _sizes(run, counts)), len(roster.holding("train"))
    else:
        data = _data(run)
        trainers = run.manifest.loc[run.manifest["split"] == "train", "client"].nunique()
    scoring = _scoring(settings, calibrated, run.deployed)
    parts = (data, _images(run), _model(run), _training(run, trainers), _privacy(run), scoring)
    return " ".join(sentence for part in parts for sentence in part)


def _data(run: Run) -> Iterator[str]:
    manifest, data = run.manifest, run.params.data
    yield (
        f"We used {len(manifest):,} {'synthetic ' * run.bundle.synthetic}images from "
        f"{_counted(manifest['site'].nunique(), 'source')}, in the classes "
        f"{listed(run.bundle.classes, 20)}."
    )
    copies = (
        "identical or nearly identical images" if data.duplicates == "near" else "identical files"
    )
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
        yield f"All training labels of {_counted(flipped, 'client')} were made wrong on purpose."
    training = manifest[manifest["split"] == "train"]
    clients, kind = (
        training["client"].nunique(),
        data.partition.kind_for(training["site"].nunique()),
    )
    if run.params.train.strategy == "centralized":
        yield "All training images were pooled at one client."
    elif (training["client"] == training["site"]).all():
        yield "Each source that trained was one client."
    else:
        how = (
            f"with Dirichlet label skew (alpha {data.partition.alpha:g})"
            if kind == "dirichlet"
            else "by class"
        )
        how = "as the manifest says" if kind == "site" else how
        yield f"Groups were dealt to {_counted(clients, 'simulated client')} {how}."


def _sizes(run: Run, counts: Mapping[str, int]) -> Iterator[str]:
    split = run.params.data.split
    sizes = ", ".join(f"{counts[key]:,} {name}" for key, name in _SPLITS.items() if key in counts)
    fold = f", fold {split.fold + 1} of {split.folds}" if split.folds else ""
    yield f"There were {sizes} images (split seed {split.seed}{fold})."
    if len(run.folds) > 1:
        yield (
            f"A model was trained for each of the {split.folds} folds, so every image was tested "
            "once. AUCs compare only images of the same fold."
        )
    if limits := split.train_images:
        where = limits if isinstance(limits, dict) else {"each site": limits}
        cuts = listed([f"{count:,} images at {site}" for site, count in where.items()], 20)
        yield f"Whole training groups were left out at random, to leave about {cuts}."


def _images(run: Run) -> Iterator[str]:
    data = run.params.data
    augment = (
        "no augmentation"
        if run.params.train.closed_form_only
        else _AUGMENTATIONS[data.augment.recipe]
    )
    if data.augment.continuous and data.augment.views != "fresh" and augment != "no augmentation":
        augment += f", as {data.augment.views} fixed views of each image"
    steps = ["cropped to their lesion masks"] * run.bundle.cropped
    steps += ["stretched to the full intensity range"] * (data.image.intensity == "minmax")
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
    yield f"The model was {run.bundle.head.wording} on the features of {' and '.join(branches)}."
    if "layers" in params.model.features:
        yield "It saw the pooled outputs of the blocks at half, three quarters and the full depth."
    if "lesion" in params.model.features:
        how = "A ridge regression from patch features to the training images' masks"
        if params.train.averages_heads:
            how = "The mean of each client's ridge regression from patch features to its masks"
        if params.privacy.dp:
            how = "The noisy mean contrast between patch features inside and outside the masks"
        yield (
            f"{how} located the lesion, and features were averaged over what it found and over "
            "the ring around that."
        )
        if params.model.lesion_contrast:
            yield "The mean over the whole image was subtracted from both."
        if (most := params.model.most_masks) and not params.privacy.dp:
            yield f"It used at most {most:,} masks of each client."
    if run.auto:
        how = "by leaving each site out" if "closed_form/left_out_auc" in run.metrics else "alone"
        yield (
            "The backbone, input size, features and penalty, where not given, were chosen "
            f"automatically from the training and validation images {how}."
        )
        if dropped := [n for n in FEATURES if run.metrics.get(f"closed_form/uses_{n}") == 0]:
            yield f"That choice gave no weight to the features of the kind {listed(dropped)}."
    if centres_features(params):
        how = (
            "centred on a differentially private mean"
            if params.privacy.dp
            else "standardised over the training images"
        )
        yield f"Frozen features were {how}."


_NOISY_HEADS = (
    "A client with few images added noise to the heads that it sent, by objective perturbation and "
    "with no formal guarantee."
)


def _training(run: Run, clients: int) -> Iterator[str]:
    params, train = run.params, run.params.train
    if train.solves_at_sites:
        yield from _own_heads(run)
    elif train.solves_a_head and params.privacy.dp:
        products = ", and from noisy products of features" * bool(
            run.metrics.get("closed_form/products")
        )
        yield f"The head was a linear discriminant, from each class's noisy feature sum{products}."
    elif train.solves_a_head and train.averages_heads:
        yield (
            f"The head was {'' if train.closed_form_only else 'at first '}the mean of ridge "
            "regressions that each client solved on its own standardised features."
        )
        yield _NOISY_HEADS
    elif train.solves_a_head:
        ridge = run.metrics.get("closed_form/ridge")
        yield (
            f"The head was {'fitted' if train.closed_form_only else 'first fitted'} in closed "
            "form, by ridge regression on sums from the clients"
            f"{f' (penalty {ridge:.3g})' if ridge else ''}."
        )
    if train.fine_tunes:
        yield (
            "At the end, each client trained its own copy of the kept model for "
            f"{_counted(train.fine_tune.epochs, 'epoch')}, at a learning rate of "
            f"{train.fine_tune.lr or train.lr:g}, and that copy was scored there."
        )
    if train.closed_form_only:
        return
    own = getattr(train, train.strategy, None) if train.federates else None
    options = ", ".join(
        f"{key} {value}" for key, value in (own.model_dump() if own else train.options).items()
    )
    rounds = _counted(int(run.history["round"].max()), "round")
    where = "ran at the sites, over Flower," if run.deployed else "was simulated in one process"
    yield (
        f"Training {where} with the strategy {train.strategy}"
        f"{f' ({options})' if options else ''}, for {rounds} of "
        f"{_counted(train.local_epochs, 'local epoch')}, with seed {params.seed}."
    )
    if train.strategy in _AT_A_SITE:
        yield f"Each client {_AT_A_SITE[train.strategy]}."
    if train.strategy == "fedmri" and (params.privacy.dp or not backbone_trains(params)):
        yield "Its contrastive term had no effect in this setting."
    if train.federates:
        drawn = f", and {train.clients_drawn(clients)} of {clients} trained in each round"
        weighted = (
            "by size" if train.weighting == "size" and train.strategy != "median" else "equally"
        )
        yield f"Clients were weighted {weighted}{drawn * (train.fraction < 1)}."
    if train.quantized_bits:
        bits = _counted(train.quantized_bits, "bit")
        yield f"Each update was sent in {bits} for each weight, with unbiased random rounding."
    if run.history["round"].max() < train.rounds:
        yield f"It ended before the {train.rounds} rounds that were planned."
    settings = ", ".join(_optimizer_settings(params))
    yield f"The optimiser was {_OPTIMIZERS[train.optimizer]}, with {settings}."
    for stage in train.stages_reached:
        changes = stage.model_dump(exclude_none=True, exclude={"from_round"})
        yield f"From round {stage.from_round}: {', '.join(f'{k} {v}' for k, v in changes.items())}."
    kept = f" (round {run.metrics['kept_round']:.0f})" if "kept_round" in run.metrics else ""
    ranked = train.select == "best" and run.history.get(f"val/{train.select_metric}") is not None
    if ranked and run.history[f"val/{train.select_metric}"].notna().any():
        metric = METRIC_NAMES[train.select_metric]
        yield f"The round with the best validation {metric} was kept{kept}."
    else:
        yield "The last round was kept."
    if train.patience:
        yield f"Training could stop after {_counted(train.patience, 'round')} without improvement."


def _own_heads(run: Run) -> Iterator[str]:
    train = run.params.train
    borrows = train.strategy == "borrow" and any(train.borrow.amounts)
    yield (
        "Each client fitted its own head by ridge regression, and blended the fits at the "
        f"penalties {_numbers(train.borrow.penalties)} by their errors on each training group when "
        "that was left out."
    )
    if borrows:
        whose = "heads from an earlier run" if run.adapted_from else "the others' mean heads"
        yield (
            f"The fits began from {whose}, at the multiples {_numbers(train.borrow.amounts)}, "
            "which were blended in the same way."
        )
    if borrows and not run.adapted_from:
        yield _NOISY_HEADS
    if borrows and any(key.endswith("/agreement") for key in run.metrics):
        yield "In those means, a client counted less if the others' heads contradicted its labels."
    if borrows and train.borrow.by_site:
        yield "Each other client's heads were also offered by themselves."
    if train.class_weights != "none":
        yield f"Class weights were {train.class_weights}."


def _numbers(values: Iterable[float]) -> str:
    return listed([f"{value:g}" for value in values], 20)


def _optimizer_settings(params: Params) -> Iterator[str]:
    train = params.train
    yield f"learning rate {train.lr:g}"
    if train.backbone_lr and backbone_trains(params):
        yield f"{train.backbone_lr:g} for the backbone"
    if train.schedule == "cosine":
        yield f"cosine annealing to {train.min_lr:g} over the rounds"
    if train.optimizer == "sgd" and train.momentum:
        yield f"momentum {train.momentum:g}"
    if train.weight_decay:
        yield f"weight decay {train.weight_decay:g}"
    if train.clients:
        yield f"settings of their own at {listed(list(train.clients))}"
    if train.class_weights != "none":
        yield f"class weights {train.class_weights}"
    if train.buffers == "keep" and backbone_trains(params) and not params.privacy.dp:
        yield "BatchNorm statistics kept at each client"
    sampled = "Poisson-sampled batches of an expected size of at most"
    yield f"{sampled if params.privacy.dp else 'batches of'} {train.batch_size}"


def _privacy(run: Run) -> Iterator[str]:
    privacy, guarantee = run.params.privacy, run.bundle.privacy
    if privacy.dp and guarantee:
        how = f"DP-SGD with gradients clipped at {privacy.dp.clip:g}"
        if run.params.train.closed_form_only:
            how = "the Gaussian mechanism, with features of unit length"
        yield (
            f"Training used {how} and a noise "
            f"multiplier of at least {run.metrics['privacy/noise_multiplier']:.3g}, which gives "
            f"epsilon {rounded_up(guarantee.epsilon)} at delta {guarantee.delta:g} per training "
            f"{guarantee.unit} over the whole run"
            + ("." if guarantee.holds else "; the noise was seeded, so no guarantee holds.")
        )
        if privacy.dp.epsilon and privacy.dp.noise_multiplier:
            yield f"A client stopped before it would have passed epsilon {privacy.dp.epsilon:g}."
    if privacy.secure_aggregation and run.secure:
        threshold = privacy.secure_aggregation.threshold
        yield f"All sums used secure aggregation, with a threshold of {threshold:g}."


def _scoring(settings: Evaluate, calibrated: Calibrated | None, deployed: bool) -> Iterator[str]:
    unit = (
        "image"
        if settings.unit == "image"
        else f"patient, by the {settings.pooling} of their images"
    )
    yield (
        f"Metrics are per {unit}, with 95% score intervals (Wilson's for shares, Newcombe's for "
        f"the AUC) whose variance was corrected by {settings.resamples:,} bootstrap resamples of "
        "whole groups. Differences are paired, with Student's intervals. The overall gain is the "
        "plain mean of the gains within sites, with Welch's interval, and the sites' verdicts "
        "have Bonferroni's correction."
    )
    if deployed:
        yield (
            "For figures of all sites together, each site gave its groups random weights (the "
            "Bayesian bootstrap) and sent only sums."
        )
    if calibrated:
        own, sites = calibrated.adjustments.values(), calibrated.summary.sites
        warmed = any(one.statistics for one in own) or any(sites.get("warmed_up", ()))
        temperatures = [*(one.temperature for one in own), *sites.get("temperature", ())]
        steps = ["BatchNorm warm-up"] * warmed
        if any(value != 1 for value in temperatures):
            shifts = calibrated.settings.operating_point and is_measured(calibrated.run.model_dir)
            steps.append(f"temperature scaling{' with an offset for each class' if shifts else ''}")
        if steps:
            yield f"The model was then calibrated by {' and '.join(steps)}, on {calibrated.source}."
        rule = rule_in_words(calibrated.run.bundle)
        yield f"It predicts {rule}. No test image had a part in that rule."
    yield f"This report was made with fedlens {__version__}."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _declared_data(roster: Roster, classes: str, synthetic: bool) -> Iterator[str]:
    images = sum(map(roster.images, RANKED_SPLITS))
    yield (
        f"We used {images:,} {'synthetic ' * synthetic}images at {len(roster.sites)} site(s), "
        f"{listed(list(roster.sites), 20)}, in the classes {classes}."
    )
    joined = "each patient's images and " * roster.has_ids
    yield (
        f"Each site joined {joined}its duplicates, which gave "
        f"{sum(map(roster.groups, RANKED_SPLITS)):,} groups that no split divided."
    )
